// The frame loop: read from the source, downsample, run the engine, and draw. One frame is in flight at a time.

/**
 * @import { Engine } from "./engines.js"
 * @import { Mesh } from "./host.js"
 * @import { Frame, Renderer } from "./renderer.js"
 * @import { FrameSource } from "./sources.js"
 *
 * @typedef {object} FrameDetail The `detail` of a "frame" event.
 * @property {Frame} frame The input frame. Its texture is valid only until the listener returns.
 * @property {Mesh} mesh
 * @property {number} crop
 * @property {boolean} fill
 * @property {number} confidence
 * @property {boolean} mirror
 * @property {[number, number]} inputPosition The cumulative motion in x and y, in percent of the frame's size.
 * @property {[number, number]} stabilizedPosition The same after the warp.
 * @property {number} droppedFrameCount The number of source frames that were skipped just before this one.
 * @property {Object<string, number>} timingsMs The duration of each stage.
 * @property {Renderer} renderer
 */

import { getPathCrop, widenMesh } from "./fill-host.js";
import { DEFAULT_INTERVAL_S, DEFAULT_SMOOTHNESS, createCropMesh, transposeMesh } from "./host.js";

/** Returns the mean [x, y] of x, y pairs if `interleaved`, otherwise of all x values followed by all y values. */
function computeMeanPoint(values, { interleaved }) {
  const pointCount = values.length / 2;
  const mean = [0, 0];
  values.forEach((value, i) => {
    const axis = interleaved ? i & 1 : Math.floor(i / pointCount);
    mean[axis] += value / pointCount;
  });
  return mean;
}

/** Returns the mean [x, y] displacement of a `FrameResult`, on the axes of the source frame. */
function computeDisplacement({ motion, confidence }, { width, height }) {
  if (confidence === 0) return [0, 0]; // At a cut, `motion` is a nonzero signal and not a measurement.
  const displacement = computeMeanPoint(motion, { interleaved: false });
  return height > width ? displacement.reverse() : displacement;
}

/** Dispatches "frame" after each draw, and "reset", with `detail.sizeChanged`, before a stream's first draw. */
export class Pipeline extends EventTarget {
  /** The fraction of each side to keep. */
  crop = 0.9;
  /** From 0, which follows the camera closely, to 1, the slowest path. */
  smoothness = DEFAULT_SMOOTHNESS;
  /** Whether the view may leave the frame, with that border filled from earlier frames. */
  fill = false;
  /** The fraction of the canvas width, from the left, that shows the input. */
  dividerFraction = 0.5;

  /**
   * Processes frames until `signal` aborts. Rejects if the source or the engine fails.
   * @param {Renderer} renderer
   * @param {FrameSource} source
   * @param {Engine} engine
   * @param {AbortSignal} signal
   */
  async run(renderer, source, engine, signal) {
    const { lookahead, preprocessing } = engine.contract;
    // Each frame is drawn `lookahead` frames after it arrives, even if its stream ends first, as when a file loops.
    const queue = [];
    let view = null; // The crop and the fill setting of the engine's last call.
    const assignMesh = (mesh) =>
      Object.assign(queue.find((entry) => !entry.mesh), view, { mesh: view.fill ? widenMesh(mesh, view.crop) : mesh });
    let previous = null;
    let position = [0, 0];
    try {
      while (!signal.aborted) {
        const current = await source.readFrame();
        const { width, height, timestampS } = current;
        if (!width || !height) continue;
        const sizeChanged = previous !== null && (width !== previous.width || height !== previous.height);
        const isStreamStart = !previous || sizeChanged || timestampS < previous.timestampS;
        const droppedFrameCount = isStreamStart ? 0 : Math.max(0, current.sequenceNumber - previous.sequenceNumber - 1);

        const resizeStartMs = performance.now();
        const frame = renderer.uploadFrame(current.image, width, height);
        const entry = { frame, droppedFrameCount, isStreamStart, sizeChanged };
        queue.push(entry);
        const gray = renderer.downsampleFrame(frame, preprocessing.width, preprocessing.height);
        const resizeMs = performance.now() - resizeStartMs;

        if (isStreamStart && previous) {
          (await engine.endStream()).forEach(assignMesh);
          position = [0, 0];
        }
        const intervalS = isStreamStart ? DEFAULT_INTERVAL_S : timestampS - previous.timestampS;
        previous = current;
        view = { crop: this.crop, fill: this.fill };
        const crop = view.fill ? getPathCrop(view.crop) : view.crop;
        const settings = { crop, aspect: Math.max(width / height, height / width), smoothness: this.smoothness };
        const result = await engine.processFrame(gray, timestampS, settings);
        if (result.mesh) assignMesh(result.mesh);
        position = computeDisplacement(result, frame).map((offset, axis) => position[axis] + offset);
        Object.assign(entry, { inputPosition: position, confidence: result.confidence });
        entry.fillInputs = {
          gray: { width: preprocessing.width, height: preprocessing.height, values: gray },
          estimate: { motion: result.motion, confidence: result.confidence, intervalS },
        };
        if (queue.length <= lookahead || signal.aborted) continue;

        this.#presentFrame(renderer, queue[0], source.mirror, { resize: resizeMs, ...result.timingsMs });
        renderer.releaseFrame(queue.shift().frame);
      }
    } finally {
      for (const { frame } of queue) renderer.releaseFrame(frame);
    }
  }

  /** Draws one entry of the queue, and dispatches its events. */
  #presentFrame(renderer, { isStreamStart, sizeChanged, fillInputs, ...entry }, mirror, stageTimingsMs) {
    if (isStreamStart) this.dispatchEvent(new CustomEvent("reset", { detail: { sizeChanged } }));
    const { frame, crop, fill, inputPosition } = entry;
    if (isStreamStart || !fill) renderer.resetFill();
    const mesh = frame.height > frame.width ? transposeMesh(entry.mesh) : entry.mesh;
    const warpMs = this.#drawComparison(renderer, frame, mesh, crop, mirror, fill ? fillInputs : null);
    const timingsMs = { ...stageTimingsMs, warp: warpMs };
    const meshCenter = computeMeanPoint(mesh.points, { interleaved: true });
    const stabilizedPosition = meshCenter.map((center, axis) => inputPosition[axis] - 100 * (center - 0.5));
    const detail = { ...entry, stabilizedPosition, mesh, timingsMs, mirror, renderer };
    this.dispatchEvent(new CustomEvent("frame", { detail }));
  }

  /** Draws the input left of the divider and the stabilized frame right of it. Returns the duration in milliseconds. */
  #drawComparison(renderer, frame, mesh, crop, mirror, fillInputs) {
    const startMs = performance.now();
    if (fillInputs) renderer.drawFilledFrame(frame, mesh, { ...fillInputs, mirror });
    else renderer.drawFrame(frame, mesh, { mirror });
    // The input gets the same crop, so that the two sides differ only by the warp.
    renderer.drawFrame(frame, createCropMesh(2, 2, crop), { mirror, widthFraction: this.dividerFraction });
    renderer.waitForGpu();
    return performance.now() - startMs;
  }
}
