// Steps 1 and 5 of docs/porting.md in WebGL 2.

/**
 * @import { Mesh, MotionEstimate } from "./host.js"
 * @typedef {{vertex: string, fragment: string, fill: Object<string, string>}} ShaderSources
 * @typedef {{texture: WebGLTexture, width: number, height: number}} Frame The texture holds the top row first.
 */

import { FILL_PASSES, Filler } from "./filler.js";
import { createProgram, createTexture } from "./gl.js";
import { createCropMesh, transposeGray } from "./host.js";
import { fetchText } from "./network.js";

// The attribute locations that mesh.vert declares.
const POSITION_LOCATION = 0;
const TEXTURE_COORDINATE_LOCATION = 1;

// `preserveDrawingBuffer` lets a recording read the canvas between frames.
const CONTEXT_OPTIONS = { alpha: false, antialias: false, depth: false, preserveDrawingBuffer: true };
const NO_FLIP = [1, 1];

/** @type {Mesh} Draws a whole frame with no crop and no warp. */
export const IDENTITY_MESH = createCropMesh(2, 2, 1);
const TRANSPOSE_MESH = { rows: 2, columns: 2, points: Float32Array.of(0, 0, 0, 1, 1, 0, 1, 1) };

/** @returns {Promise<ShaderSources>} */
export async function loadShaders() {
  const fill = {};
  for (const name of FILL_PASSES) fill[name] = await fetchText(`fill-${name}.frag`);
  return { vertex: await fetchText("mesh.vert"), fragment: await fetchText("mesh.frag"), fill };
}

/** Throws if the context is lost. WebGL itself then ignores every call, and reads zeros. */
function checkContext(gl) {
  if (gl.isContextLost()) {
    throw new Error("The browser's WebGL context is lost. Try again, and reload the page if that fails.");
  }
}

/** Downsamples and warps frames on the GPU. */
export class Renderer {
  /** @type {?Filler} It exists from `drawFilledFrame` until `resetFill`. */
  filler = null;
  #gl;
  #shaders;
  #program;
  #uniforms;
  #textureCoordinateBuffer;
  #gridCache = new Map();
  #texturePool = [];
  #renderTargets = []; // One for each downsampling pass.

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {ShaderSources} shaders
   * @throws {Error} If the browser has no WebGL 2, or the canvas's context is lost.
   */
  constructor(canvas, shaders) {
    const gl = canvas.getContext("webgl2", CONTEXT_OPTIONS);
    if (!gl) throw new Error("This browser has no WebGL 2. Turn on hardware acceleration, or use a newer browser.");
    checkContext(gl);
    const program = createProgram(gl, shaders.vertex, shaders.fragment);
    gl.disable(gl.DITHER);
    this.#gl = gl;
    this.#shaders = shaders;
    this.#program = program;
    this.#uniforms = {
      flip: gl.getUniformLocation(program, "uFlip"),
      grayscale: gl.getUniformLocation(program, "uGrayscale"),
    };
    this.#textureCoordinateBuffer = gl.createBuffer();
    this.#bindAttribute(TEXTURE_COORDINATE_LOCATION, this.#textureCoordinateBuffer);
  }

  /**
   * Copies an image to a texture.
   * @param {HTMLVideoElement | ImageBitmap | ImageData} image
   * @param {number} width The image's width in pixels.
   * @param {number} height The image's height in pixels.
   * @returns {Frame} The caller must pass it to `releaseFrame`.
   */
  uploadFrame(image, width, height) {
    const gl = this.#gl;
    const texture = this.#texturePool.pop() ?? createTexture(gl);
    gl.bindTexture(gl.TEXTURE_2D, texture);
    gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, gl.RGBA, gl.UNSIGNED_BYTE, image);
    return { texture, width, height };
  }

  /**
   * Returns a frame's texture to the pool.
   * @param {Frame} frame
   */
  releaseFrame(frame) {
    this.#texturePool.push(frame.texture);
  }

  /**
   * Step 1: downsamples a frame to gray, and transposes it if it is portrait.
   * @param {Frame} frame
   * @param {number} width The estimator's input width in pixels.
   * @param {number} height The estimator's input height in pixels.
   * @returns {Uint8Array} One byte for each pixel, in row-major order.
   */
  downsampleFrame(frame, width, height) {
    const isPortrait = frame.height > frame.width;
    const halved = this.#halveFrame(frame, isPortrait ? [height, width] : [width, height]);
    this.#bindRenderTarget(halved.passCount, width, height);
    this.#drawMesh(halved.texture, isPortrait ? TRANSPOSE_MESH : IDENTITY_MESH, NO_FLIP, { grayscale: true });
    const rgba = this.#readPixels(width, height);
    const gray = new Uint8Array(width * height);
    for (let i = 0; i < gray.length; i++) gray[i] = rgba[4 * i];
    return gray;
  }

  /**
   * Step 5: warps a frame onto the canvas, which is resized to match it.
   * @param {Frame} frame
   * @param {Mesh} mesh
   * @param {object} [options]
   * @param {boolean} [options.mirror] Flip the output horizontally.
   * @param {number} [options.widthFraction] Draw only this fraction of the canvas, from its left edge.
   */
  drawFrame(frame, mesh, { mirror = false, widthFraction = 1 } = {}) {
    const gl = this.#gl;
    const { width, height } = frame;
    this.#bindCanvas(frame);
    gl.enable(gl.SCISSOR_TEST);
    gl.scissor(0, 0, Math.round(widthFraction * width), height);
    this.#drawMesh(frame.texture, mesh, [mirror ? -1 : 1, -1]);
    gl.disable(gl.SCISSOR_TEST);
  }

  /**
   * Like `drawFrame`, for a mesh that may leave the frame. Call it once for each frame of a stream, in order.
   * @param {Frame} frame
   * @param {Mesh} mesh
   * @param {object} inputs
   * @param {{width: number, height: number, values: Uint8Array}} inputs.gray From `downsampleFrame`, with its size.
   * @param {MotionEstimate} inputs.estimate The motion from the previous frame.
   * @param {boolean} [inputs.mirror]
   */
  drawFilledFrame(frame, mesh, { gray: { width, height, values }, estimate, mirror = false }) {
    const gray =
      frame.height > frame.width
        ? { width: height, height: width, values: transposeGray(values, width, height) }
        : { width, height, values };
    const halved = this.#halveFrame(frame, [gray.width, gray.height]);
    const thumbnail = this.#bindRenderTarget(halved.passCount + 1, gray.width, gray.height);
    this.#drawMesh(halved.texture, IDENTITY_MESH, NO_FLIP);
    this.filler ??= new Filler(this.#gl, this.#shaders, frame, (grid) => this.#drawGrid(grid));
    const flip = [mirror ? -1 : 1, -1];
    this.filler.drawFrame(frame, mesh, { gray, thumbnail, estimate, flip, bindOutput: () => this.#bindCanvas(frame) });
    this.#bindCanvas(frame);
  }

  /** Discards what `drawFilledFrame` has seen. Call it before a new stream or frame size. */
  resetFill() {
    this.filler?.dispose();
    this.filler = null;
  }

  /** Blocks until the GPU has executed every draw call. `drawFrame` only queues them. */
  waitForGpu() {
    this.#readPixels(1, 1);
  }

  /**
   * Reads the result of the last `drawFrame`.
   * @returns {Uint8Array} RGBA bytes, top row first.
   */
  readCanvas() {
    const { width, height } = this.#gl.canvas;
    const bottomUpRgba = this.#readPixels(width, height);
    const rgba = new Uint8Array(bottomUpRgba.length);
    const stride = 4 * width;
    for (let row = 0; row < height; row++) {
      rgba.set(bottomUpRgba.subarray(row * stride, (row + 1) * stride), (height - 1 - row) * stride);
    }
    return rgba;
  }

  /** Releases the WebGL context and all its resources. */
  dispose() {
    this.#gl.getExtension("WEBGL_lose_context")?.loseContext();
  }

  #readPixels(width, height) {
    const gl = this.#gl;
    const rgba = new Uint8Array(4 * width * height);
    gl.readPixels(0, 0, width, height, gl.RGBA, gl.UNSIGNED_BYTE, rgba);
    checkContext(gl);
    return rgba;
  }

  #bindCanvas({ width, height }) {
    const gl = this.#gl;
    if (gl.canvas.width !== width || gl.canvas.height !== height) Object.assign(gl.canvas, { width, height });
    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    gl.viewport(0, 0, width, height);
  }

  /** Halves each side of `frame` while it is at least twice that of `targetSize`. */
  #halveFrame(frame, targetSize) {
    let texture = frame.texture;
    let size = [frame.width, frame.height];
    let passCount = 0;
    while (size.some((length, axis) => length >= 2 * targetSize[axis])) {
      size = size.map((length, axis) => (length >= 2 * targetSize[axis] ? length >> 1 : length));
      const targetTexture = this.#bindRenderTarget(passCount++, ...size);
      this.#drawMesh(texture, IDENTITY_MESH, NO_FLIP);
      texture = targetTexture;
    }
    return { texture, passCount };
  }

  /** Binds the framebuffer of pass `passIndex`, allocated at the given size, and returns its texture. */
  #bindRenderTarget(passIndex, width, height) {
    const gl = this.#gl;
    this.#renderTargets[passIndex] ??= { texture: createTexture(gl), framebuffer: gl.createFramebuffer() };
    const target = this.#renderTargets[passIndex];
    gl.bindFramebuffer(gl.FRAMEBUFFER, target.framebuffer);
    if (target.width !== width || target.height !== height) {
      gl.bindTexture(gl.TEXTURE_2D, target.texture);
      gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, width, height, 0, gl.RGBA, gl.UNSIGNED_BYTE, null);
      gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0, gl.TEXTURE_2D, target.texture, 0);
      Object.assign(target, { width, height });
    }
    gl.viewport(0, 0, width, height);
    return target.texture;
  }

  #bindAttribute(location, buffer) {
    const gl = this.#gl;
    gl.bindBuffer(gl.ARRAY_BUFFER, buffer);
    gl.enableVertexAttribArray(location);
    gl.vertexAttribPointer(location, 2, gl.FLOAT, false, 0, 0);
  }

  /** Returns the cached position and index buffers of a regular grid with two triangles in each cell. */
  #getGrid(rows, columns) {
    const gl = this.#gl;
    const key = `${rows}x${columns}`;
    if (!this.#gridCache.has(key)) {
      const indices = [];
      for (let row = 0; row < rows - 1; row++) {
        for (let column = 0; column < columns - 1; column++) {
          const topLeft = row * columns + column;
          const bottomLeft = topLeft + columns;
          indices.push(topLeft, topLeft + 1, bottomLeft, topLeft + 1, bottomLeft + 1, bottomLeft);
        }
      }
      const grid = { positionBuffer: gl.createBuffer(), indexBuffer: gl.createBuffer(), indexCount: indices.length };
      gl.bindBuffer(gl.ARRAY_BUFFER, grid.positionBuffer);
      gl.bufferData(gl.ARRAY_BUFFER, createCropMesh(rows, columns, 1).points, gl.STATIC_DRAW);
      gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, grid.indexBuffer);
      gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, Uint16Array.from(indices), gl.STATIC_DRAW);
      this.#gridCache.set(key, grid);
    }
    return this.#gridCache.get(key);
  }

  #drawMesh(texture, mesh, flip, { grayscale = false } = {}) {
    const gl = this.#gl;
    gl.useProgram(this.#program);
    gl.bindTexture(gl.TEXTURE_2D, texture);
    gl.uniform2fv(this.#uniforms.flip, flip);
    gl.uniform1i(this.#uniforms.grayscale, grayscale);
    this.#drawGrid(mesh);
  }

  #drawGrid(mesh) {
    const gl = this.#gl;
    const grid = this.#getGrid(mesh.rows, mesh.columns);
    this.#bindAttribute(POSITION_LOCATION, grid.positionBuffer);
    gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, grid.indexBuffer);
    gl.bindBuffer(gl.ARRAY_BUFFER, this.#textureCoordinateBuffer);
    gl.bufferData(gl.ARRAY_BUFFER, mesh.points, gl.DYNAMIC_DRAW);
    gl.drawElements(gl.TRIANGLES, grid.indexCount, gl.UNSIGNED_SHORT, 0);
  }
}
