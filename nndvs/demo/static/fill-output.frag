#version 300 es
// Step F6 of docs/porting-fill.md: draws the output. Draw the wider mesh with mesh.vert, in place of mesh.frag.

precision highp float;
precision highp sampler2D;

const float MARGIN = 0.125;
const float EXTENT = 1.25;
const vec2 OPACITY_RANGE = vec2(0.4, 0.9);
const float LEVEL_WEIGHT_RATIO = 0.03;
const float SEAM_DECAY = 0.008;
// Four bilinear taps this many texels from a point approximate a quadratic B-spline, which shows no mipmap blocks.
const float TAP_OFFSET = 0.29;

uniform sampler2D uFrame;
uniform sampler2D uHistory; // Without this frame.
uniform sampler2D uPreviousGuide; // Its alpha is the history's weight.
uniform sampler2D uGuide; // With mipmaps.
uniform sampler2D uField; // xy: the inverse of the displacement.
uniform float uGain; // The frame's exposure over the history's.
in vec2 vTexCoord;
out vec4 fragColor;

vec3 extendGuide(vec2 point) {
  vec4 sum = vec4(0.0);
  for (float level = 6.0; level >= 1.0; level--) {
    vec2 offset = vec2(1.0, -1.0) * TAP_OFFSET * exp2(level) / float(textureSize(uGuide, 0).x);
    sum *= LEVEL_WEIGHT_RATIO;
    sum += textureLod(uGuide, point + offset.xx, level) + textureLod(uGuide, point + offset.xy, level);
    sum += textureLod(uGuide, point + offset.yx, level) + textureLod(uGuide, point + offset.yy, level);
  }
  return sum.rgb / sum.a;
}

vec3 computeFill(vec2 position) {
  vec2 point = (position + MARGIN) / EXTENT;
  point += textureLod(uField, point, 0.0).xy / EXTENT;
  float weight = textureLod(uPreviousGuide, point, 0.0).a;
  float opacity = clamp((weight - OPACITY_RANGE.x) / (OPACITY_RANGE.y - OPACITY_RANGE.x), 0.0, 1.0);
  vec3 history = textureLod(uHistory, point, 0.0).rgb * uGain;
  return opacity == 1.0 ? history : mix(extendGuide(point), history, opacity);
}

void main() {
  vec2 halfPixel = 0.5 / vec2(textureSize(uFrame, 0));
  vec2 edge = clamp(vTexCoord, halfPixel, 1.0 - halfPixel);
  vec3 color = textureLod(uFrame, edge, 0.0).rgb;
  if (edge != vTexCoord) {
    vec2 distances = abs(vTexCoord - edge);
    color = computeFill(vTexCoord) + (color - computeFill(edge)) * exp(-(distances.x + distances.y) / SEAM_DECAY);
  }
  fragColor = vec4(color, 1.0);
}
