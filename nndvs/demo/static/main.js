// The entry point: binds the controls and the browser's events to the pipeline.

import { runBenchmark } from "./benchmark.js";
import { PathPlot, drawMeshOverlay } from "./charts.js";
import { ServerEngine, WasmEngine } from "./engines.js";
import { ConnectionLostError, fetchJson } from "./network.js";
import { Pipeline } from "./pipeline.js";
import { Recording } from "./recorder.js";
import { Renderer, loadShaders } from "./renderer.js";
import { openCamera, openFile, openServerCamera } from "./sources.js";
import { StatsPanel } from "./stats.js";

const RETRY_DELAY_MS = 2000;
const DEFAULT_FRAME_SIZE = [1280, 720]; // The benchmark's frame size until a source has delivered a frame.
const BENCHMARK_CONNECTION_LOST_MESSAGE = "The benchmark lost its connection to the computer. Run it again.";
const DIVIDER_STEPS = { ArrowLeft: -0.05, ArrowRight: 0.05 };
const ENGINE_CLASSES = { wasm: WasmEngine, server: ServerEngine };

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
/** The page's pipeline. Tests and benchmarks listen to its events. */
export const pipeline = new Pipeline();
const pathPlot = new PathPlot(ui.plot);
const statsPanel = new StatsPanel(ui.stats);
let config = null;
let shaders = null;
let renderer = null;
let activeController = new AbortController();
let recording = null;
let selectedFile = null;
let frameSize = DEFAULT_FRAME_SIZE;
let isBenchmarking = false;

/** Shows `text` over the video, or hides the notice if `text` is empty. */
function setNotice(text, { canRetry = false } = {}) {
  ui.notice.hidden = !text;
  ui.message.textContent = text;
  ui.retry.hidden = !canRetry;
}

function filterOptions(select, allowedValues) {
  for (const option of [...select.options]) if (!allowedValues.includes(option.value)) option.remove();
}

async function loadConfig() {
  config = await fetchJson("config.json");
  filterOptions(ui.mode, Object.keys(config.bundles));
  ui.smoothnessControl.hidden = !Object.values(config.bundles).every((bundle) => bundle.has_smoothness);
  if (config.has_server_camera) ui.source.value = "server";
  else filterOptions(ui.source, ["environment", "user", "file"]);
  if (config.wasm_error) {
    filterOptions(ui.engine, ["server"]);
    ui.result.textContent = config.wasm_error;
  }
  ui.benchmark.disabled = Boolean(config.wasm_error);
}

function openSelectedSource() {
  if (ui.source.value === "server") return openServerCamera();
  return ui.source.value === "file" ? openFile(selectedFile) : openCamera(ui.source.value);
}

/** Returns `resource`, to be closed when `signal` aborts. If `signal` has already aborted, closes it and throws. */
function closeOnAbort(resource, signal) {
  if (signal.aborted) resource.close();
  signal.throwIfAborted();
  signal.addEventListener("abort", () => resource.close());
  return resource;
}

/** Stops the source and the engine, and clears everything that describes their frames. */
function stopPipeline() {
  activeController.abort();
  recording?.stop();
  pathPlot.clear();
  statsPanel.clear();
  ui.frameSize.textContent = "";
  ui.engineInfo.textContent = "";
  ui.view.hidden = true;
  ui.record.disabled = true;
}

/** Runs the selected source and engine. If `isAutomaticRetry`, the error's notice stays until the engine opens. */
async function restartPipeline({ isAutomaticRetry = false } = {}) {
  stopPipeline();
  if (document.hidden || isBenchmarking) return;
  const controller = new AbortController();
  activeController = controller;
  const { signal } = controller;
  try {
    if (!isAutomaticRetry) setNotice("Loading the models…");
    if (!config) await loadConfig();
    shaders ??= await loadShaders();
    renderer ??= new Renderer(ui.output, shaders);
    const bundle = config.bundles[ui.mode.value];
    const engine = closeOnAbort(await ENGINE_CLASSES[ui.engine.value].open(bundle), signal);
    setNotice("Waiting for the first frame…");
    const source = closeOnAbort(await openSelectedSource(), signal);
    const delayText = engine.contract.lookahead ? `, ${engine.contract.lookahead} frames behind` : "";
    ui.engineInfo.textContent = `${bundle.manifest.precision} on ${engine.name}${delayText}`;
    await pipeline.run(renderer, source, engine, signal);
  } catch (error) {
    if (signal.aborted) return;
    stopPipeline();
    const isConnectionLost = error instanceof ConnectionLostError;
    setNotice(error.message, { canRetry: !isConnectionLost });
    if (isConnectionLost) {
      setTimeout(() => {
        if (activeController === controller) restartPipeline({ isAutomaticRetry: true });
      }, RETRY_DELAY_MS);
    }
  }
}

function setDividerFraction(fraction) {
  pipeline.dividerFraction = Math.min(1, Math.max(0, fraction));
  ui.view.style.setProperty("--divider-fraction", pipeline.dividerFraction);
  ui.divider.ariaValueNow = Math.round(100 * pipeline.dividerFraction);
}

function dragDivider(event) {
  if (!event.buttons) return;
  ui.view.setPointerCapture(event.pointerId);
  const { left, width } = ui.view.getBoundingClientRect();
  setDividerFraction((event.clientX - left) / width);
}

/** Keeps `pipeline[name]` and the slider's displayed value equal to the slider whose id is `name`. */
function bindSlider(name) {
  const updateValue = () => {
    pipeline[name] = ui[name].valueAsNumber;
    ui[`${name}Value`].textContent = pipeline[name].toFixed(2);
  };
  ui[name].oninput = updateValue;
  updateValue();
}

function onRecordingTick(text) {
  ui.recordingTimer.textContent = text;
}

function onRecordingStop(file) {
  recording = null;
  ui.record.textContent = "Record";
  ui.recordingTimer.textContent = "";
  if (!file) {
    ui.recordingError.textContent = "The recording is empty. Record for longer.";
    return;
  }
  URL.revokeObjectURL(ui.save.href);
  Object.assign(ui.save, { href: URL.createObjectURL(file), download: file.name, hidden: false });
}

pipeline.addEventListener("reset", ({ detail }) => {
  pathPlot.clear();
  if (detail.sizeChanged) recording?.stop(); // A video file has a fixed frame size.
});

pipeline.addEventListener("frame", ({ detail }) => {
  const { width, height } = detail.frame;
  if (ui.record.disabled || width !== frameSize[0] || height !== frameSize[1]) {
    frameSize = [width, height];
    ui.view.style.setProperty("--aspect", width / height);
    ui.frameSize.textContent = `${width}×${height},`;
    ui.view.hidden = false;
    ui.record.disabled = false;
    setNotice("");
  }
  recording?.addFrame(pipeline.dividerFraction);
  pathPlot.addSample(detail);
  statsPanel.addSample(detail);
  if (!ui.overlay.hidden) drawMeshOverlay(ui.overlay, detail);
});

ui.view.onpointerdown = dragDivider;
ui.view.onpointermove = dragDivider;
ui.divider.onkeydown = ({ key }) => setDividerFraction(pipeline.dividerFraction + (DIVIDER_STEPS[key] ?? 0));
bindSlider("crop");
bindSlider("smoothness");
ui.fill.onchange = () => {
  pipeline.fill = ui.fill.checked;
};
ui.mesh.onchange = () => {
  ui.overlay.hidden = !ui.mesh.checked;
};
for (const select of [ui.engine, ui.mode, ui.source]) select.onchange = restartPipeline;
ui.retry.onclick = restartPipeline;
ui.open.onclick = () => ui.file.click();
ui.file.onchange = () => {
  if (!ui.file.files.length) return;
  [selectedFile] = ui.file.files;
  ui.file.value = ""; // Otherwise choosing the same file again fires no change event.
  Object.assign(ui.fileOption, { hidden: false, disabled: false, selected: true, textContent: selectedFile.name });
  restartPipeline();
};

ui.record.onclick = () => {
  if (recording) {
    recording.stop();
    return;
  }
  try {
    const view = { canvas: ui.output, inputBadge: ui.inputBadge, stabilizedBadge: ui.stabilizedBadge };
    recording = new Recording(view, onRecordingTick, onRecordingStop);
    ui.record.textContent = "Stop";
    ui.recordingError.textContent = "";
  } catch (error) {
    ui.recordingError.textContent = error.message;
  }
};

ui.benchmark.onclick = async () => {
  stopPipeline();
  isBenchmarking = true;
  ui.benchmark.disabled = true;
  ui.result.textContent = "";
  try {
    const showProgress = (fraction) => setNotice(`Benchmarking this phone: ${Math.round(100 * fraction)}%`);
    showProgress(0);
    const mode = ui.mode.value;
    const report = await runBenchmark(config.bundles[mode], frameSize, showProgress);
    ui.result.textContent = `Measured on this phone, not on the computer, in ${mode} mode. ${report.summary}`;
  } catch (error) {
    const isConnectionLost = error instanceof ConnectionLostError;
    ui.result.textContent = isConnectionLost ? BENCHMARK_CONNECTION_LOST_MESSAGE : error.message;
  }
  ui.result.scrollIntoView({ block: "nearest" });
  isBenchmarking = false;
  ui.benchmark.disabled = false;
  restartPipeline();
};

// A hidden tab releases the camera. The pipeline restarts when the tab becomes visible.
document.addEventListener("visibilitychange", restartPipeline);
ui.output.addEventListener("webglcontextlost", (event) => {
  event.preventDefault(); // Allows the browser to restore the context.
  renderer = null;
  restartPipeline(); // Reports the lost context.
});
ui.output.addEventListener("webglcontextrestored", restartPipeline);

restartPipeline();
