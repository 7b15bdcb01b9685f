// Steps 2 to 4 of docs/porting.md, independent of the inference engine.

/**
 * @typedef {(inputs: Object<string, Float32Array>) => Promise<Object<string, Float32Array>>} Graph
 *   Runs one graph. The output arrays must be newly allocated, because they become the next call's state.
 * @typedef {{rows: number, columns: number, points: Float32Array}} Mesh
 *   `points` holds source coordinates in [0, 1] as x, y pairs, in row-major order.
 * @typedef {{motion: Float32Array, confidence: number, intervalS: number}} MotionEstimate
 */

export const DEFAULT_SMOOTHNESS = 0.5;
export const DEFAULT_INTERVAL_S = 1 / 30;
const MAX_INTERVAL_S = 1;
const MAX_EDGE_CHANGE = 0.45;
const MARGIN_TOLERANCE = 0.0002;

function createZeroTensors(tensorSpecs) {
  const countElements = (shape) => shape.reduce((a, b) => a * b);
  return Object.fromEntries(tensorSpecs.map(({ name, shape }) => [name, new Float32Array(countElements(shape))]));
}

function isAllFinite(values) {
  for (let i = 0; i < values.length; i++) if (!Number.isFinite(values[i])) return false;
  return true;
}

/** Wraps `graph` so that its state outputs feed its next call. A non-finite output zeroes the state and the outputs. */
function createStatefulGraph(graph, graphSpec) {
  let state = createZeroTensors(graphSpec.inputs);
  return async (inputs) => {
    const outputs = await graph({ ...state, ...inputs });
    if (!Object.values(outputs).every(isAllFinite)) {
      state = createZeroTensors(graphSpec.inputs);
      return createZeroTensors(graphSpec.outputs);
    }
    for (const [outputName, inputName] of Object.entries(graphSpec.state)) state[inputName] = outputs[outputName];
    return outputs;
  };
}

/** The state of one stream of frames. To reset it, construct a new Host. */
export class Host {
  #estimator;
  #smoother;
  #buffers;
  #remainingLookahead;
  #isFirstFrame = true;
  #previousTimestampS = null;
  #intervalS = DEFAULT_INTERVAL_S;

  /**
   * @param {object} contract The manifest's `contract` field.
   * @param {{estimator: Graph, smoother: Graph}} graphs
   */
  constructor(contract, graphs) {
    this.#estimator = createStatefulGraph(graphs.estimator, contract.estimator);
    this.#smoother = createStatefulGraph(graphs.smoother, contract.smoother);
    const { motions, confidences, intervals } = createZeroTensors(contract.smoother.inputs);
    this.#buffers = { motions, confidences, intervals };
    this.#remainingLookahead = contract.lookahead;
    /** @type {MotionEstimate} Padding to pass to `smoothMotion`, `lookahead` times, after the last frame. */
    this.endOfStream = {
      motion: new Float32Array(motions.length / contract.window),
      confidence: 0,
      intervalS: 0,
    };
  }

  /**
   * Step 2: estimates the motion since the previous frame.
   * @param {Uint8Array} gray The downsampled frame, at the estimator's input size.
   * @param {?number} timestampS The capture time in seconds, or null to reuse the previous interval.
   * @returns {Promise<MotionEstimate>}
   */
  async estimateMotion(gray, timestampS) {
    if (timestampS !== null && this.#previousTimestampS !== null && timestampS > this.#previousTimestampS) {
      this.#intervalS = Math.min(timestampS - this.#previousTimestampS, MAX_INTERVAL_S);
    }
    this.#previousTimestampS = timestampS;
    const outputs = await this.#estimator({ frame: new Float32Array(gray) });
    const isFirstFrame = this.#isFirstFrame;
    this.#isFirstFrame = false;
    return {
      motion: isFirstFrame ? new Float32Array(outputs.motion.length) : outputs.motion,
      confidence: isFirstFrame ? 0 : outputs.confidence[0],
      intervalS: this.#intervalS,
    };
  }

  /**
   * Step 3: appends one estimate to the buffers and runs the smoother.
   * @param {MotionEstimate} estimate
   * @param {number} crop The fraction of each side to keep.
   * @param {number} aspect The ratio of the frame's longer side to its shorter side.
   * @param {number} [smoothness] In [0, 1]. A smoother without that input ignores it.
   * @returns {Promise<?Float32Array>} The warp of the frame `lookahead` frames back, or null until that frame exists.
   */
  async smoothMotion({ motion, confidence, intervalS }, crop, aspect, smoothness = DEFAULT_SMOOTHNESS) {
    const newEntries = { motions: motion, confidences: [confidence], intervals: [intervalS] };
    for (const [name, entry] of Object.entries(newEntries)) {
      const buffer = this.#buffers[name];
      buffer.copyWithin(0, entry.length);
      buffer.set(entry, buffer.length - entry.length);
    }
    if (this.#remainingLookahead > 0) {
      this.#remainingLookahead -= 1;
      return null;
    }
    const outputs = await this.#smoother({
      ...this.#buffers,
      crop: Float32Array.of(crop),
      aspect: Float32Array.of(aspect),
      smoothness: Float32Array.of(smoothness - DEFAULT_SMOOTHNESS),
    });
    return outputs.warp;
  }
}

/**
 * Creates the mesh of a centered crop with no warp.
 * @param {number} rows
 * @param {number} columns
 * @param {number} crop The fraction of each side to keep.
 * @returns {Mesh}
 */
export function createCropMesh(rows, columns, crop) {
  const points = new Float32Array(2 * rows * columns);
  for (let vertex = 0; vertex < rows * columns; vertex++) {
    points[2 * vertex] = 0.5 + crop * ((vertex % columns) / (columns - 1) - 0.5);
    points[2 * vertex + 1] = 0.5 + crop * (Math.floor(vertex / columns) / (rows - 1) - 0.5);
  }
  return { rows, columns, points };
}

/**
 * Step 4: scales `warp` down until the mesh lies inside the source and no cell folds.
 * @param {Float32Array} warp All x offsets, then all y offsets, in percent of the frame's width and height.
 * @param {number} rows
 * @param {number} columns
 * @param {number} crop The fraction of each side to keep.
 * @returns {Mesh} The centered crop if `warp` has a non-finite value.
 */
export function computeSafeMesh(warp, rows, columns, crop) {
  if (!isAllFinite(warp)) return createCropMesh(rows, columns, crop);
  return limitOffsets((vertex, axis) => warp[axis * rows * columns + vertex] / 100, rows, columns, crop, 0);
}

/**
 * Scales the offsets from the centered crop down until no cell folds and the mesh is within `overscan` of the source.
 * @param {(vertex: number, axis: number) => number} getOffset
 * @returns {Mesh}
 */
export function limitOffsets(getOffset, rows, columns, crop, overscan) {
  const cropMesh = createCropMesh(rows, columns, crop);
  const vertexCount = rows * columns;
  let divisor = 1;
  for (const [axis, cellCount] of [columns - 1, rows - 1].entries()) {
    const getEdgeRatio = (a, b) =>
      (Math.abs(getOffset(a, axis) - getOffset(b, axis)) * cellCount) / crop / MAX_EDGE_CHANGE;
    for (let vertex = 0; vertex < vertexCount; vertex++) {
      const position = cropMesh.points[2 * vertex + axis];
      const offset = getOffset(vertex, axis);
      const margin = (offset > 0 ? 1 - position : position) + overscan;
      divisor = Math.max(divisor, Math.abs(offset) / (margin + MARGIN_TOLERANCE));
      if (vertex % columns > 0) divisor = Math.max(divisor, getEdgeRatio(vertex, vertex - 1));
      if (vertex >= columns) divisor = Math.max(divisor, getEdgeRatio(vertex, vertex - columns));
    }
  }
  const points = cropMesh.points.map((position, i) =>
    Math.min(1 + overscan, Math.max(-overscan, position + getOffset(i >> 1, i & 1) / divisor)),
  );
  return { rows, columns, points };
}

/**
 * Swaps the x and y axes of a landscape mesh, for a portrait frame.
 * @param {Mesh} mesh
 * @returns {Mesh}
 */
export function transposeMesh({ rows, columns, points }) {
  const transposedPoints = new Float32Array(points.length);
  for (let row = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++) {
      const index = 2 * (row * columns + column);
      transposedPoints.set([points[index + 1], points[index]], 2 * (column * rows + row));
    }
  }
  return { rows: columns, columns: rows, points: transposedPoints };
}

/** Returns the row-major image `gray`, of `width` x `height`, with its axes swapped. */
export function transposeGray(gray, width, height) {
  return gray.map((_, i) => gray[(i % height) * width + Math.floor(i / height)]);
}
