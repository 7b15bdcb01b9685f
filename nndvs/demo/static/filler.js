// Steps F4 to F7 of docs/porting-fill.md in WebGL 2.

/**
 * @import { Grid } from "./fill-motion.js"
 * @import { Mesh, MotionEstimate } from "./host.js"
 * @import { Frame } from "./renderer.js"
 */

import { EXTENT, FIELD_SIZE, FillHost, invertDisplacement } from "./fill-host.js";
import { createProgram, createTexture } from "./gl.js";
import { createCropMesh } from "./host.js";

export const FILL_PASSES = ["recenter", "guide", "output", "paint"];
const GUIDE_SIZE = 128;
const GUIDE_LEVEL_COUNT = 7;
const FULL_QUAD = createCropMesh(2, 2, 1);

/** Fills the borders of one stream of frames of one size. */
export class Filler {
  host = new FillHost();
  #gl;
  #drawGrid;
  #programs;
  #framebuffer;
  #fieldTexture;
  // Pairs of render targets. The first of each is current, and a pass that reads it writes the second.
  #histories;
  #guides;

  /**
   * @param {WebGL2RenderingContext} gl
   * @param {{vertex: string, fill: Object<string, string>}} shaders
   * @param {{width: number, height: number}} frameSize
   * @param {(mesh: Mesh) => void} drawGrid Draws a mesh with the current program.
   * @throws {Error} If the GPU cannot render to half-float textures.
   */
  constructor(gl, shaders, frameSize, drawGrid) {
    if (!gl.getExtension("EXT_color_buffer_float") && !gl.getExtension("EXT_color_buffer_half_float")) {
      throw new Error("Filling needs half-float render targets, which this GPU lacks. Turn Fill off.");
    }
    this.#gl = gl;
    this.#drawGrid = drawGrid;
    this.#programs = Object.fromEntries(
      FILL_PASSES.map((name) => [name, createProgram(gl, shaders.vertex, shaders.fill[name])]),
    );
    this.#framebuffer = gl.createFramebuffer();
    this.#fieldTexture = createTexture(gl);
    const createTarget = (format, levelCount, width, height) => {
      const texture = createTexture(gl);
      gl.texStorage2D(gl.TEXTURE_2D, levelCount, format, width, height);
      if (levelCount > 1) gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.LINEAR_MIPMAP_NEAREST);
      return { texture, width, height };
    };
    const getSide = (frameSide) => FIELD_SIZE * Math.ceil((frameSide * EXTENT) / FIELD_SIZE);
    this.#histories = [0, 1].map(() => createTarget(gl.RGBA8, 1, getSide(frameSize.width), getSide(frameSize.height)));
    this.#guides = [0, 1].map(() => createTarget(gl.RGBA16F, GUIDE_LEVEL_COUNT, GUIDE_SIZE, GUIDE_SIZE));
  }

  /**
   * Draws the next frame, and adds it to the history.
   * @param {Frame} frame
   * @param {Mesh} mesh From `widenMesh`, in the frame's orientation.
   * @param {object} inputs
   * @param {Grid} inputs.gray The thumbnail's gray levels, in the frame's orientation.
   * @param {WebGLTexture} inputs.thumbnail Its colors.
   * @param {MotionEstimate} inputs.estimate
   * @param {[number, number]} inputs.flip The output's `uFlip`.
   * @param {() => void} inputs.bindOutput Binds the output's framebuffer and viewport.
   */
  drawFrame(frame, mesh, { gray, thumbnail, estimate, flip, bindOutput }) {
    const gl = this.#gl;
    const { host } = this;
    const grid = frame.height > frame.width ? { rows: mesh.columns, columns: mesh.rows } : mesh;
    const { isShotStart, frameGain, recentering } = host.advance(gray, estimate, grid);
    if (isShotStart) {
      this.#bindTarget(this.#guides[0]);
      gl.clearBufferfv(gl.COLOR, 0, [0, 0, 0, 0]);
    }
    if (recentering) {
      this.#uploadField(recentering.offsets);
      for (const [pair, uIsGuide] of [[this.#histories, 0], [this.#guides, 1]]) {
        this.#bindTarget(pair[1]);
        this.#runPass("recenter", { uSource: pair[0].texture }, { uGain: recentering.gain, uIsGuide });
        pair.reverse();
      }
    }
    const [{ texture: uPreviousGuide }, guide] = this.#guides;
    const decay = { values: host.loss[0].values.map((loss) => Math.exp(-loss)) };
    this.#uploadField([...host.displacement, decay]);
    this.#bindTarget(guide);
    this.#runPass("guide", { uPreviousGuide, uThumbnail: thumbnail }, { uGain: frameGain });
    gl.bindTexture(gl.TEXTURE_2D, guide.texture);
    gl.generateMipmap(gl.TEXTURE_2D);
    this.#guides.reverse();

    this.#uploadField(invertDisplacement(host.displacement));
    bindOutput();
    const [history] = this.#histories;
    const textures = { uFrame: frame.texture, uHistory: history.texture, uGuide: guide.texture, uPreviousGuide };
    this.#runPass("output", textures, { uGain: host.gain }, mesh, flip);

    this.#uploadField(host.displacement);
    this.#bindTarget(history);
    this.#runPass("paint", { uFrame: frame.texture }, { uGain: host.gain, uIsShotStart: Number(isShotStart) });
  }

  /** Releases the GPU resources. */
  dispose() {
    const gl = this.#gl;
    for (const { texture } of [...this.#histories, ...this.#guides]) gl.deleteTexture(texture);
    for (const program of Object.values(this.#programs)) gl.deleteProgram(program);
    gl.deleteTexture(this.#fieldTexture);
    gl.deleteFramebuffer(this.#framebuffer);
  }

  #uploadField(grids) {
    const gl = this.#gl;
    const texels = new Float32Array(4 * FIELD_SIZE ** 2);
    grids.forEach(({ values }, channel) => values.forEach((value, i) => (texels[4 * i + channel] = value)));
    gl.bindTexture(gl.TEXTURE_2D, this.#fieldTexture);
    gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA16F, FIELD_SIZE, FIELD_SIZE, 0, gl.RGBA, gl.FLOAT, texels);
  }

  #bindTarget({ texture, width, height }) {
    const gl = this.#gl;
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.#framebuffer);
    gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0, gl.TEXTURE_2D, texture, 0);
    gl.viewport(0, 0, width, height);
  }

  /** Draws `mesh` with a pass's program. `textures` and `scalars` map uniform names to values; `uField` is implied. */
  #runPass(name, textures, scalars, mesh = FULL_QUAD, flip = [1, 1]) {
    const gl = this.#gl;
    const program = this.#programs[name];
    const locate = (uniformName) => gl.getUniformLocation(program, uniformName);
    gl.useProgram(program);
    Object.entries({ uField: this.#fieldTexture, ...textures }).forEach(([uniformName, texture], unit) => {
      gl.activeTexture(gl.TEXTURE0 + unit);
      gl.bindTexture(gl.TEXTURE_2D, texture);
      gl.uniform1i(locate(uniformName), unit);
    });
    gl.activeTexture(gl.TEXTURE0);
    for (const [uniformName, value] of Object.entries(scalars)) gl.uniform1f(locate(uniformName), value);
    gl.uniform2fv(locate("uFlip"), flip);
    this.#drawGrid(mesh);
  }
}
