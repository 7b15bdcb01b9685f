#version 300 es
// Step F5 of docs/porting-fill.md: updates the guide. Draw a full quad with mesh.vert.

precision highp float;
precision highp sampler2D;

const float MARGIN = 0.125;
const float EXTENT = 1.25;
const float GUIDE_INSET = 0.0025;

uniform sampler2D uPreviousGuide; // The colors times their weight, and the weight.
uniform sampler2D uThumbnail;
uniform sampler2D uField; // xy: the displacement. z: exp(-loss).
uniform float uGain; // The frame's exposure over the previous frame's.
in vec2 vTexCoord;
out vec4 fragColor;

void main() {
  vec3 field = texture(uField, vTexCoord).xyz;
  vec2 position = vTexCoord * EXTENT - MARGIN + field.xy;
  if (position == clamp(position, GUIDE_INSET, 1.0 - GUIDE_INSET)) {
    fragColor = vec4(textureLod(uThumbnail, position, 0.0).rgb, 1.0);
  } else {
    fragColor = textureLod(uPreviousGuide, vTexCoord, 0.0) * vec4(vec3(uGain), 1.0) * field.z;
  }
}
