#version 300 es
// Step F4 of docs/porting-fill.md: moves the history or the guide. Draw a full quad with mesh.vert.

precision highp float;
precision highp sampler2D;

const float EXTENT = 1.25;
const float CUBIC_A = -0.75;

uniform sampler2D uSource;
uniform sampler2D uField; // xy: the offset to each texel's source.
uniform float uGain;
uniform bool uIsGuide;
in vec2 vTexCoord;
out vec4 fragColor;

// Returns the weights of the four texels around a sample that is `fraction` past the second.
vec4 getCubicWeights(float fraction) {
  vec2 inner = vec2(fraction, 1.0 - fraction);
  vec2 innerWeights = ((CUBIC_A + 2.0) * inner - (CUBIC_A + 3.0)) * inner * inner + 1.0;
  vec2 outerWeights = CUBIC_A * inner * inner.yx * inner.yx;
  return vec4(outerWeights.x, innerWeights, outerWeights.y);
}

void main() {
  vec2 source = vTexCoord + texture(uField, vTexCoord).xy / EXTENT;
  if (uIsGuide) {
    fragColor = source == clamp(source, 0.0, 1.0) ? textureLod(uSource, source, 0.0) : vec4(0.0);
    return;
  }
  ivec2 size = textureSize(uSource, 0);
  vec2 index = source * vec2(size) - 0.5;
  vec4 columnWeights = getCubicWeights(fract(index.x));
  vec4 rowWeights = getCubicWeights(fract(index.y));
  vec3 sum = vec3(0.0);
  for (int row = 0; row < 4; row++) {
    for (int column = 0; column < 4; column++) {
      ivec2 texel = clamp(ivec2(floor(index)) + ivec2(column, row) - 1, ivec2(0), size - 1);
      sum += rowWeights[row] * columnWeights[column] * texelFetch(uSource, texel, 0).rgb;
    }
  }
  fragColor = vec4(sum * uGain, 1.0);
}
