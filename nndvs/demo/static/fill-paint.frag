#version 300 es
// Step F7 of docs/porting-fill.md: paints the frame into the history. Draw a full quad with mesh.vert.

precision highp float;
precision highp sampler2D;

const float MARGIN = 0.125;
const float EXTENT = 1.25;

uniform sampler2D uFrame;
uniform sampler2D uField; // xy: the displacement.
uniform float uGain; // The frame's exposure over the history's.
uniform bool uIsShotStart; // Overwrites the whole history, so that nothing of the previous shot remains.
in vec2 vTexCoord;
out vec4 fragColor;

void main() {
  vec2 position = vTexCoord * EXTENT - MARGIN + texture(uField, vTexCoord).xy;
  if (!uIsShotStart && position != clamp(position, 0.0, 1.0)) discard;
  fragColor = vec4(textureLod(uFrame, position, 0.0).rgb / uGain, 1.0);
}
