// Step F2 of docs/porting-fill.md: the estimator's motion, refined near the frame's edge.

/**
 * @import { Mesh } from "./host.js"
 * @typedef {{width: number, height: number, values: ArrayLike<number>}} Grid One channel, in row-major order.
 */

const NODE_SPACING_PX = 16;
const LEVEL_STRIDES = [2, 2, 1];
const ITERATION_LEVELS = [2, 1, 1, 0];
const NOISE_PX = [0.07, 0.2, 0.2];
const DAMPING = 0.25;
const RELATIVE_DAMPING = 0.05;
const PRIOR = 0.1;
const MAX_STEP_PX = 1.5;
const NOISE_LEVELS = 1.5;
const UNCLIPPED_RANGE = [20, 235];
const MIN_GAIN_NODE_COUNT = 16;
const REFINED_DEPTH = 0.25;
const RESIDUAL_ERROR_RATIO = 0.5;
const ERROR_SCALE_PX = 5;
const LIFETIME_S = 30;
const STATIC_ERROR_PX = 0.2;
const PADDING_NODES = 6;

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
/** Returns the distance of a position from the frame's edge: positive outside, and negative inside. */
export const getEdgeDistance = (x, y) => Math.max(Math.abs(x - 0.5), Math.abs(y - 0.5)) - 0.5;
/** Returns the upper median. */
export const getMedian = (values) => Float32Array.from(values).sort()[values.length >> 1];

/** @returns {Grid} */
export function createGrid(width, height, getValue = () => 0) {
  const values = new Float32Array(width * height);
  for (let y = 0, i = 0; y < height; y++) for (let x = 0; x < width; x++, i++) values[i] = getValue(x, y, i);
  return { width, height, values };
}

/** Samples `grid` bilinearly at the fractional indices `x` and `y`, with clamp-to-edge. */
export function sampleGrid({ width, height, values }, x, y) {
  const left = clamp(Math.floor(x), 0, width - 2);
  const top = clamp(Math.floor(y), 0, height - 2);
  const u = clamp(x - left, 0, 1);
  const v = clamp(y - top, 0, 1);
  const i = top * width + left;
  const upper = values[i] + (values[i + 1] - values[i]) * u;
  return upper + (values[i + width] + (values[i + width + 1] - values[i + width]) * u - upper) * v;
}

/**
 * @param {Grid} gray The thumbnail's gray levels, in the frame's orientation.
 * @returns {Grid[]} `gray` and two halvings of it, each blurred by (1, 2, 1) / 4 along both axes.
 */
export function buildPyramid(gray) {
  const halve = (grid) =>
    createGrid(grid.width / 2, grid.height / 2, (x, y) => sampleGrid(grid, 2 * x + 0.5, 2 * y + 0.5));
  const blur = ({ width, height, values }) => {
    const rows = createGrid(width, height, (x, _, i) => {
      return values[x > 0 ? i - 1 : i] + 2 * values[i] + values[x < width - 1 ? i + 1 : i];
    }).values;
    return createGrid(width, height, (_, y, i) => {
      return (rows[y > 0 ? i - width : i] + 2 * rows[i] + rows[y < height - 1 ? i + width : i]) / 16;
    });
  };
  const half = halve(gray);
  return [gray, half, halve(half)].map(blur);
}

/** Returns, for each node, the window means of `termCount` terms, which `computeTerms` writes for each pixel. */
function computeWindowMeans(source, target, level, positions, termCount, computeTerms) {
  const { width, height, values } = source[level];
  const stride = LEVEL_STRIDES[level];
  const spacing = NODE_SPACING_PX >> level;
  const nodeColumns = positions[0].width;
  const sums = new Float64Array(positions[0].values.length * termCount);
  const terms = new Float64Array(termCount);
  for (let y = 1; y < height - 1; y += stride) {
    for (let x = 1; x < width - 1; x += stride) {
      const u = (x + 0.5) / spacing;
      const v = (y + 0.5) / spacing;
      const targetX = sampleGrid(positions[0], u, v) * width - 0.5;
      const targetY = sampleGrid(positions[1], u, v) * height - 0.5;
      if (targetX < 1 || targetX > width - 2 || targetY < 1 || targetY > height - 2) continue;
      const i = y * width + x;
      const gradientX = (values[i + 1] - values[i - 1]) / 2;
      const gradientY = (values[i + width] - values[i - width]) / 2;
      computeTerms(terms, values[i], sampleGrid(target[level], targetX, targetY), gradientX, gradientY);
      for (let corner = 0; corner < 4; corner++) {
        const column = Math.floor(u) + (corner & 1);
        const row = Math.floor(v) + (corner >> 1);
        const weight = (1 - Math.abs(u - column)) * (1 - Math.abs(v - row)) * (stride / spacing) ** 2;
        const offset = (row * nodeColumns + column) * termCount;
        for (let term = 0; term < termCount; term++) sums[offset + term] += weight * terms[term];
      }
    }
  }
  return Array.from(positions[0].values, (_, node) => sums.subarray(node * termCount, (node + 1) * termCount));
}

function measureGain(source, target, positions) {
  const means = computeWindowMeans(source, target, ITERATION_LEVELS[0], positions, 3, (terms, level, movedLevel) => {
    terms[0] = movedLevel;
    terms[1] = level;
    terms[2] = 1;
  });
  const [low, high] = UNCLIPPED_RANGE;
  const ratios = means
    .filter(([moved, level, weight]) => Math.min(moved, level) > low * weight && Math.max(moved, level) < high * weight)
    .map(([moved, level]) => moved / level);
  return ratios.length >= MIN_GAIN_NODE_COUNT ? getMedian(ratios) : 1;
}

/** Refines `positions`, the x and y grids of where each node of the pyramid `source` is in `target`. */
function alignPyramids(source, target, positions) {
  const gain = measureGain(source, target, positions);
  const { width: columns, height: rows } = positions[0];
  const residual = positions.map(() => createGrid(columns, rows));
  const computeTerms = (terms, level, movedLevel, gradientX, gradientY) => {
    const difference = level - movedLevel / gain;
    terms[0] = gradientX * gradientX;
    terms[1] = gradientX * gradientY;
    terms[2] = gradientY * gradientY;
    terms[3] = gradientX * difference;
    terms[4] = gradientY * difference;
    terms[5] = difference * difference - NOISE_LEVELS ** 2;
  };
  let means;
  for (const level of ITERATION_LEVELS) {
    const { width, height } = source[level];
    const refined = positions.map(({ values }, axis) =>
      createGrid(columns, rows, (_x, _y, i) => values[i] + residual[axis].values[i]),
    );
    means = computeWindowMeans(source, target, level, refined, 6, computeTerms);
    means.forEach(([xx, xy, yy, xd, yd], node) => {
      let x = residual[0].values[node] * width;
      let y = residual[1].values[node] * height;
      const damping = DAMPING + RELATIVE_DAMPING * (xx + yy);
      const rhsX = xd - PRIOR * damping * x;
      const rhsY = yd - PRIOR * damping * y;
      const determinant = (xx + damping) * (yy + damping) - xy * xy;
      x += clamp(((yy + damping) * rhsX - xy * rhsY) / determinant, -MAX_STEP_PX, MAX_STEP_PX);
      y += clamp(((xx + damping) * rhsY - xy * rhsX) / determinant, -MAX_STEP_PX, MAX_STEP_PX);
      const factor = (x * x + y * y) / (x * x + y * y + NOISE_PX[level] ** 2);
      residual[0].values[node] = (x * factor) / width;
      residual[1].values[node] = (y * factor) / height;
    });
  }
  const errorsPx = means.map(([xx, , yy, , , dd]) => Math.sqrt(Math.max(dd, 0) / (xx + yy + DAMPING)));
  return { residual, errorsPx, gain };
}

/** Returns each vertex's weight at `position` on a line from 0 to 1. Beyond it, the least-squares slope applies. */
function getVertexWeights(position, vertexCount) {
  const index = position * (vertexCount - 1);
  const clampedIndex = clamp(index, 0, vertexCount - 1);
  const slopeScale = ((index - clampedIndex) * 12) / (vertexCount ** 3 - vertexCount);
  return Array.from({ length: vertexCount }, (_, vertex) => {
    return Math.max(1 - Math.abs(clampedIndex - vertex), 0) + slopeScale * (vertex - (vertexCount - 1) / 2);
  });
}

/**
 * @param {Mesh} mesh The estimator's displacement of each vertex, in frame widths and heights.
 * @param {number} intervalS
 * @param {Grid[]} previous The previous frame's pyramid.
 * @param {Grid[]} current
 * @returns {{gain: number, sample: (x: number, y: number) => number[]}} `sample` returns the x and y motion and the
 *   loss, at a position in the previous frame.
 */
export function refineMotion(mesh, intervalS, previous, current) {
  const { width, height } = previous[0];
  const cells = [width / NODE_SPACING_PX, height / NODE_SPACING_PX];
  const [columnWeights, rowWeights] = [mesh.columns, mesh.rows].map((vertexCount, axis) =>
    Array.from({ length: cells[axis] + 1 + 2 * PADDING_NODES }, (_, node) =>
      getVertexWeights((node - PADDING_NODES) / cells[axis], vertexCount),
    ),
  );
  const motion = [0, 1].map((axis) =>
    createGrid(columnWeights.length, rowWeights.length, (x, y) => {
      let sum = 0;
      for (let row = 0, i = axis; row < mesh.rows; row++) {
        for (const columnWeight of columnWeights[x]) {
          sum += rowWeights[y][row] * columnWeight * mesh.points[i];
          i += 2;
        }
      }
      return sum;
    }),
  );
  const createNodeGrid = (getValue) => createGrid(cells[0] + 1, cells[1] + 1, getValue);
  const positions = motion.map((grid, axis) =>
    createNodeGrid((x, y) => [x, y][axis] / cells[axis] + sampleGrid(grid, x + PADDING_NODES, y + PADDING_NODES)),
  );
  const { residual, errorsPx, gain } = alignPyramids(previous, current, positions);
  const getFade = (x, y) => clamp(1.5 + (1.5 * getEdgeDistance(x / cells[0], y / cells[1])) / REFINED_DEPTH, 0, 1);
  const faded = residual.map(({ values }) => createNodeGrid((x, y, i) => values[i] * getFade(x, y)));
  const loss = createNodeGrid((_x, _y, i) => {
    const residualPx = Math.hypot(residual[0].values[i] * width, residual[1].values[i] * height);
    const errorPx = Math.max(errorsPx[i] + RESIDUAL_ERROR_RATIO * residualPx - STATIC_ERROR_PX, 0);
    return errorPx / ERROR_SCALE_PX + intervalS / LIFETIME_S;
  });
  const sample = (x, y) => {
    const u = x * cells[0];
    const v = y * cells[1];
    const getMotion = (axis) =>
      sampleGrid(motion[axis], u + PADDING_NODES, v + PADDING_NODES) + sampleGrid(faded[axis], u, v);
    return [getMotion(0), getMotion(1), sampleGrid(loss, u, v)];
  };
  return { gain, sample };
}
