// The 2D canvases: the camera path plot and the mesh overlay.

/** @import { FrameDetail } from "./pipeline.js" */

const MAX_SAMPLE_COUNT = 150;
const MIN_RANGE_PERCENT = 2;
const LABEL_FONT = "12px system-ui";

/** Clears `canvas`, matches its resolution to the display, and returns a context that draws in CSS pixels. */
function resetCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const deviceWidth = Math.round(width * devicePixelRatio);
  const deviceHeight = Math.round(height * devicePixelRatio);
  if (canvas.width !== deviceWidth || canvas.height !== deviceHeight) {
    canvas.width = deviceWidth;
    canvas.height = deviceHeight;
  }
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  return { context, width, height };
}

function drawPolyline(context, points, color, lineWidth) {
  Object.assign(context, { strokeStyle: color, lineWidth, lineJoin: "round" });
  context.beginPath();
  for (const [x, y] of points) context.lineTo(x, y);
  context.stroke();
}

/** A scrolling plot of the input and stabilized camera paths, with one panel for x and one for y. */
export class PathPlot {
  #canvas;
  #series;
  #labelColor;
  #samples = [];

  /** @param {HTMLCanvasElement} canvas */
  constructor(canvas) {
    const style = getComputedStyle(canvas);
    this.#canvas = canvas;
    this.#labelColor = style.getPropertyValue("--muted-color");
    this.#series = [
      { key: "inputPosition", color: style.getPropertyValue("--input-color"), lineWidth: 1 },
      { key: "stabilizedPosition", color: style.getPropertyValue("--stabilized-color"), lineWidth: 2 },
    ];
  }

  clear() {
    this.#samples = [];
    resetCanvas(this.#canvas);
  }

  /**
   * Appends one frame's positions and redraws the plot.
   * @param {FrameDetail} detail
   */
  addSample({ inputPosition, stabilizedPosition }) {
    this.#samples = [...this.#samples.slice(1 - MAX_SAMPLE_COUNT), { inputPosition, stabilizedPosition }];
    const { context, width, height } = resetCanvas(this.#canvas);
    const panelWidth = width / 2;
    for (const [axis, label] of ["x", "y"].entries()) {
      const values = this.#samples.flatMap((sample) => this.#series.map(({ key }) => sample[key][axis]));
      const min = Math.min(...values);
      const max = Math.max(...values);
      const scale = (height - 8) / Math.max(max - min, MIN_RANGE_PERCENT);
      for (const { key, color, lineWidth } of this.#series) {
        const points = this.#samples.map((sample, i) => [
          axis * panelWidth + 16 + (i / MAX_SAMPLE_COUNT) * (panelWidth - 22),
          height / 2 + (sample[key][axis] - (min + max) / 2) * scale,
        ]);
        drawPolyline(context, points, color, lineWidth);
      }
      Object.assign(context, { fillStyle: this.#labelColor, font: LABEL_FONT });
      context.fillText(label, axis * panelWidth + 5, height / 2 + 4);
    }
  }
}

/**
 * Draws the mesh at its position on the cropped input frame, from red (confidence 0) to green (confidence 1).
 * @param {HTMLCanvasElement} canvas
 * @param {FrameDetail} detail
 */
export function drawMeshOverlay(canvas, { mesh: { rows, columns, points }, crop, confidence, mirror }) {
  const { context, width, height } = resetCanvas(canvas);
  const getVertexPosition = (row, column) => {
    const [x, y] = [0, 1].map((axis) => (points[2 * (row * columns + column) + axis] - 0.5) / crop);
    return [(0.5 + (mirror ? -x : x)) * width, (0.5 + y) * height];
  };
  const color = `hsl(${120 * confidence} 90% 60%)`;
  for (let row = 0; row < rows; row++) {
    drawPolyline(context, Array.from({ length: columns }, (_, column) => getVertexPosition(row, column)), color, 1);
  }
  for (let column = 0; column < columns; column++) {
    drawPolyline(context, Array.from({ length: rows }, (_, row) => getVertexPosition(row, column)), color, 1);
  }
  const label = `confidence ${confidence.toFixed(2)}`;
  Object.assign(context, { fillStyle: "#000a", font: LABEL_FONT });
  context.fillRect(6, height - 26, context.measureText(label).width + 12, 20);
  context.fillStyle = color;
  context.fillText(label, 12, height - 12);
}
