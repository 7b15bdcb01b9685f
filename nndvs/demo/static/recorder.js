// Records the view into the browser's memory. Nothing is sent to the server.

const MIME_TYPES = ["video/mp4;codecs=avc1", "video/webm;codecs=vp9", "video/webm", "video/mp4"];
const BITS_PER_SECOND = 12e6;
const MAX_DURATION_S = 120; // 180 MB at `BITS_PER_SECOND`, which fits in a phone's memory.
const FONT_SIZE_FRACTION = 0.05; // Of the frame's shorter side.

function formatDuration(durationS) {
  return `${Math.floor(durationS / 60)}:${String(durationS % 60).padStart(2, "0")}`;
}

/** Draws the text and colors of the element `badge` at the top of the canvas, clipped to x in [left, right]. */
function drawBadge(context, badge, [left, right], fontSize) {
  const { color, backgroundColor, fontFamily } = getComputedStyle(badge);
  context.save();
  context.beginPath();
  context.rect(left, 0, right - left, context.canvas.height);
  context.clip();
  Object.assign(context, { font: `${fontSize}px ${fontFamily}`, textBaseline: "middle", fillStyle: backgroundColor });
  const margin = fontSize / 2;
  const width = context.measureText(badge.textContent).width + 2 * margin;
  const x = left === 0 ? margin : right - margin - width;
  context.fillRect(x, margin, width, fontSize + margin);
  context.fillStyle = color;
  context.fillText(badge.textContent, x + margin, margin + (fontSize + margin) / 2);
  context.restore();
}

/** One recording of the output canvas with the divider and its labels. It stops itself after `MAX_DURATION_S`. */
export class Recording {
  #view;
  #context;
  #recorder;
  #hasFrames = false;

  /**
   * Starts recording.
   * @param {{canvas: HTMLCanvasElement, inputBadge: HTMLElement, stabilizedBadge: HTMLElement}} view
   * @param {(text: string) => void} onTick Receives the elapsed and the maximum duration, now and every second.
   * @param {(file: ?File) => void} onStop Receives the recording, or null if it has no frames.
   * @throws {Error} If the browser supports none of `MIME_TYPES`.
   */
  constructor(view, onTick, onStop) {
    const mimeType = MIME_TYPES.find((type) => window.MediaRecorder?.isTypeSupported(type));
    if (!mimeType) throw new Error("This browser cannot record video. Use its screen recorder instead.");
    const { width, height } = view.canvas;
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    this.#view = view;
    this.#context = canvas.getContext("2d");
    const stream = canvas.captureStream();
    this.#recorder = new MediaRecorder(stream, { mimeType, videoBitsPerSecond: BITS_PER_SECOND });
    this.#recorder.start();

    const startMs = performance.now();
    const updateTimer = () => {
      const elapsedS = Math.round((performance.now() - startMs) / 1000);
      if (elapsedS >= MAX_DURATION_S) this.stop();
      else onTick(`${formatDuration(elapsedS)} / ${formatDuration(MAX_DURATION_S)}`);
    };
    const timer = setInterval(updateTimer, 1000);
    updateTimer();

    const chunks = [];
    this.#recorder.ondataavailable = ({ data }) => chunks.push(data);
    this.#recorder.onstop = () => {
      clearInterval(timer);
      stream.getTracks().forEach((track) => track.stop());
      const [containerType] = mimeType.split(";");
      const [, extension] = containerType.split("/");
      const file = new File(chunks, `nndvs.${extension}`, { type: containerType });
      onStop(this.#hasFrames && file.size ? file : null);
    };
  }

  /**
   * Appends the output canvas's current frame.
   * @param {number} dividerFraction At 0 or 1 only one side shows, so the divider and the labels are omitted.
   */
  addFrame(dividerFraction) {
    if (this.#recorder.state === "inactive") return;
    const context = this.#context;
    const { width, height } = context.canvas;
    this.#hasFrames = true;
    context.drawImage(this.#view.canvas, 0, 0);
    if (dividerFraction === 0 || dividerFraction === 1) return;
    const dividerX = Math.round(dividerFraction * width);
    const fontSize = FONT_SIZE_FRACTION * Math.min(width, height);
    drawBadge(context, this.#view.inputBadge, [0, dividerX], fontSize);
    drawBadge(context, this.#view.stabilizedBadge, [dividerX, width], fontSize);
    const dividerHalfWidth = Math.ceil(fontSize / 20);
    context.fillStyle = "#fff";
    context.fillRect(dividerX - dividerHalfWidth, 0, 2 * dividerHalfWidth, height);
  }

  stop() {
    if (this.#recorder.state !== "inactive") this.#recorder.stop();
  }
}
