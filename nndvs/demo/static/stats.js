// The statistics panel: frame rate, dropped frames and mean duration of each stage.

/** @import { FrameDetail } from "./pipeline.js" */

const UPDATE_INTERVAL_MS = 500;

function createElement(tagName, ...children) {
  const element = document.createElement(tagName);
  element.append(...children);
  return element;
}

/** Shows means over each `UPDATE_INTERVAL_MS`, and the number of frames dropped since `clear`. */
export class StatsPanel {
  #listElement;
  #intervalStartMs = null;
  #frameTimings = [];
  #droppedFrameCount = 0;

  /** @param {HTMLDListElement} listElement */
  constructor(listElement) {
    this.#listElement = listElement;
  }

  clear() {
    this.#intervalStartMs = null;
    this.#frameTimings = [];
    this.#droppedFrameCount = 0;
    this.#render([]);
  }

  /**
   * Records one frame, and updates the panel if the interval has elapsed.
   * @param {FrameDetail} detail
   */
  addSample({ timingsMs, droppedFrameCount }) {
    const nowMs = performance.now();
    this.#droppedFrameCount += droppedFrameCount;
    if (this.#intervalStartMs === null) {
      this.#intervalStartMs = nowMs;
      return;
    }
    this.#frameTimings.push(timingsMs);
    const elapsedMs = nowMs - this.#intervalStartMs;
    if (elapsedMs < UPDATE_INTERVAL_MS) return;
    const samples = this.#frameTimings.splice(0);
    const computeMeanMs = (stage) => samples.reduce((sum, sample) => sum + sample[stage], 0) / samples.length;
    this.#render([
      ["fps", ((1000 * samples.length) / elapsedMs).toFixed(0)],
      ["dropped", this.#droppedFrameCount],
      ...Object.keys(timingsMs).map((stage) => [stage, `${computeMeanMs(stage).toFixed(1)} ms`]),
    ]);
    this.#intervalStartMs = nowMs;
  }

  #render(entries) {
    const items = entries.map(([name, value]) =>
      createElement("div", createElement("dt", name), createElement("dd", value)),
    );
    this.#listElement.replaceChildren(...items);
  }
}
