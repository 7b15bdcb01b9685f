#version 300 es
// Samples the source at the coordinates from mesh.vert. GLSL ES 3.00, for WebGL 2 and OpenGL ES 3.0 alike.

precision highp float; // With mediump, a texture coordinate is only accurate to about a pixel at 1080p.

// A GL_TEXTURE_2D with the top row first, GL_LINEAR filters and GL_CLAMP_TO_EDGE. Android's SurfaceTexture is an
// external texture, so copy each camera frame into a 2D texture first.
uniform highp sampler2D uTexture;
uniform bool uGrayscale; // Writes the estimator's gray to all three channels. Set it for the last downsampling pass.
in vec2 vTexCoord;
out vec4 fragColor;

void main() {
  vec3 rgb = texture(uTexture, vTexCoord).rgb;
  fragColor = vec4(uGrayscale ? vec3(dot(rgb, vec3(0.25, 0.5, 0.25))) : rgb, 1.0);
}
