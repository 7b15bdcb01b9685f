// Steps F1 and F3 of docs/porting-fill.md: the wider mesh, and the history's state on the CPU.

/**
 * @import { Grid } from "./fill-motion.js"
 * @import { Mesh, MotionEstimate } from "./host.js"
 */

import {
  buildPyramid,
  clamp,
  createGrid,
  getEdgeDistance,
  getMedian,
  refineMotion,
  sampleGrid,
} from "./fill-motion.js";
import { createCropMesh, limitOffsets, transposeMesh } from "./host.js";

const OVERSCAN = 0.05;
const MARGIN = 0.125;
export const EXTENT = 1 + 2 * MARGIN;
export const FIELD_SIZE = 32;
const TEXEL = EXTENT / FIELD_SIZE;
const INVERSION_STEP_COUNT = 5;
const MIN_TRACKED_CONFIDENCE = 0.1;
const MAX_DISPLACEMENT = 0.07;
const MAX_STRAIN = 0.5;
const MAX_GAIN = 1.06;
const RIGID_TOLERANCE = 0.005;
const LOSS_REACH = 0.02;
const LOSS_RATE = 0.5;

/** Returns the crop to pass to the smoother and to the safe mesh. */
export const getPathCrop = (crop) => crop - 2 * OVERSCAN;

/**
 * Step F1: zooms the view of a safe mesh for `getPathCrop(crop)` out to `crop`.
 * @param {Mesh} mesh
 * @param {number} crop
 * @returns {Mesh}
 */
export function widenMesh({ rows, columns, points }, crop) {
  const locate = (vertex, count) => {
    const index = (count - 1) * (0.5 + (crop / getPathCrop(crop)) * (vertex / (count - 1) - 0.5));
    const cell = clamp(Math.floor(index), 0, count - 2);
    return [cell, index - cell];
  };
  const mix = (a, b, fraction) => a + (b - a) * fraction;
  const cropPoints = createCropMesh(rows, columns, crop).points;
  const getOffset = (vertex, axis) => {
    const [left, u] = locate(vertex % columns, columns);
    const [top, v] = locate(Math.floor(vertex / columns), rows);
    const getPoint = (row, column) => points[2 * (row * columns + column) + axis];
    const getRow = (row) => mix(getPoint(row, left), getPoint(row, left + 1), u);
    return mix(getRow(top), getRow(top + 1), v) - cropPoints[2 * vertex + axis];
  };
  return limitOffsets(getOffset, rows, columns, crop, OVERSCAN);
}

/** Returns `channelCount` grids over the history. `getValues` maps a texel's x, y and index to its channels. */
function createField(channelCount, getValues = () => [0, 0]) {
  const field = Array.from({ length: channelCount }, () => createGrid(FIELD_SIZE, FIELD_SIZE));
  for (let i = 0; i < FIELD_SIZE ** 2; i++) {
    const [x, y] = [i % FIELD_SIZE, Math.floor(i / FIELD_SIZE)].map((index) => (index + 0.5) * TEXEL - MARGIN);
    const values = getValues(x, y, i);
    field.forEach((grid, channel) => (grid.values[i] = values[channel]));
  }
  return field;
}

const getTexel = (field, i) => field.map(({ values }) => values[i]);
const sampleField = (field, x, y) =>
  field.map((grid) => sampleGrid(grid, (x + MARGIN) / TEXEL - 0.5, (y + MARGIN) / TEXEL - 0.5));

/** Returns the displacement field that undoes `displacement`. */
export function invertDisplacement(displacement) {
  return createField(2, (x, y) => {
    let offset = [0, 0];
    for (let step = 0; step < INVERSION_STEP_COUNT; step++) {
      offset = sampleField(displacement, x + offset[0], y + offset[1]).map((value) => -value);
    }
    return offset;
  });
}

/** Returns the estimator's motion as a mesh of displacements, in the frame's orientation. */
function convertMotion({ motion, confidence }, { rows, columns }, isPortrait) {
  const vertexCount = rows * columns;
  const points = Float32Array.from(motion, (_, i) => motion[(i & 1) * vertexCount + (i >> 1)] / (100 * confidence));
  return isPortrait ? transposeMesh({ rows, columns, points }) : { rows, columns, points };
}

/** The state of one stream. To reset it, construct a new FillHost. */
export class FillHost {
  /** The x and y grids from each position in the history to the same content in the frame. */
  displacement = null;
  /** One grid: how much the log weight of each texel's content falls in a frame. */
  loss = null;
  /** The frame's exposure over the history's. */
  gain = 1;
  #pyramid = null;

  /**
   * Steps F2 and F3: advances by one frame.
   * @param {Grid} gray The thumbnail's gray levels, in the frame's orientation.
   * @param {MotionEstimate} estimate
   * @param {{rows: number, columns: number}} grid The size of the estimator's mesh.
   * @returns {{isShotStart: boolean, frameGain: number, recentering: ?{offsets: Grid[], gain: number}}}
   */
  advance(gray, estimate, grid) {
    const previousPyramid = this.#pyramid;
    this.#pyramid = buildPyramid(gray);
    if (!previousPyramid || estimate.confidence < MIN_TRACKED_CONFIDENCE) {
      Object.assign(this, { displacement: createField(2), loss: createField(1), gain: 1 });
      return { isShotStart: true, frameGain: 1, recentering: null };
    }
    const mesh = convertMotion(estimate, grid, gray.height > gray.width);
    const motion = refineMotion(mesh, estimate.intervalS, previousPyramid, this.#pyramid);
    const losses = this.loss[0].values;
    this.displacement = createField(2, (x, y, i) => {
      const [dx, dy] = getTexel(this.displacement, i);
      const [motionX, motionY, loss] = motion.sample(x + dx, y + dy);
      losses[i] += (loss - losses[i]) * clamp(1 - getEdgeDistance(x + dx, y + dy) / LOSS_REACH, 0, 1) * LOSS_RATE;
      return [dx + motionX, dy + motionY];
    });
    this.gain *= motion.gain;
    const recentering = this.#needsRecentering() ? this.#recenter() : null;
    return { isShotStart: false, frameGain: motion.gain, recentering };
  }

  #needsRecentering() {
    const isExcessive = (value, i, values) =>
      Math.abs(value) > MAX_DISPLACEMENT ||
      (i % FIELD_SIZE > 0 && Math.abs(value - values[i - 1]) > MAX_STRAIN * TEXEL) ||
      (i >= FIELD_SIZE && Math.abs(value - values[i - FIELD_SIZE]) > MAX_STRAIN * TEXEL);
    const isDisplaced = this.displacement.some(({ values }) => values.some(isExcessive));
    return isDisplaced || this.gain >= MAX_GAIN || this.gain <= 1 / MAX_GAIN;
  }

  #recenter() {
    const { displacement, loss, gain } = this;
    const translation = displacement.map(({ values }) => getMedian(values));
    const movement = createField(2, (_x, _y, i) => {
      const deformation = getTexel(displacement, i).map((value, axis) => value - translation[axis]);
      const removedFraction = clamp(Math.max(...deformation.map(Math.abs)) / RIGID_TOLERANCE - 1, 0, 1);
      return deformation.map((value, axis) => Math.round(translation[axis] / TEXEL) * TEXEL + value * removedFraction);
    });
    const offsets = invertDisplacement(movement);
    const sampleMoved = (field, x, y, i) => sampleField(field, x + offsets[0].values[i], y + offsets[1].values[i]);
    this.displacement = createField(2, (x, y, i) =>
      sampleMoved(displacement, x, y, i).map((value, axis) => value + offsets[axis].values[i]),
    );
    this.loss = createField(1, (x, y, i) => sampleMoved(loss, x, y, i));
    this.gain = 1;
    return { offsets, gain };
  }
}
