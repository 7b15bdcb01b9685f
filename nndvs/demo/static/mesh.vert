#version 300 es
// Draws a regular grid whose texture coordinates are a mesh. With mesh.frag, it runs steps 1 and 5 of docs/porting.md.
// GLSL ES 3.00, for WebGL 2 and OpenGL ES 3.0 alike.

layout(location = 0) in vec2 aPosition; // The grid vertex, from (0, 0) at the output's top left to (1, 1).
layout(location = 1) in vec2 aTexCoord; // The mesh vertex: the source position to sample, in the same coordinates.
// (1, 1) writes the top row first, for a texture or glReadPixels. (1, -1) is upright on a screen or an encoder's
// surface. A negative x mirrors the output.
uniform vec2 uFlip;
out vec2 vTexCoord;

void main() {
  vTexCoord = aTexCoord;
  gl_Position = vec4((2.0 * aPosition - 1.0) * uFlip, 0.0, 1.0);
}
