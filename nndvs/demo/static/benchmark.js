// Runs a bundle's golden vectors and a timing pass on this device. The server validates and saves the result.

/** @import { BundleConfig, LoadedGraphs } from "./engines.js" */

import { WasmEngine, loadGraphs } from "./engines.js";
import { Host, computeSafeMesh, transposeGray, transposeMesh } from "./host.js";
import { fetchBytes, fetchJson } from "./network.js";
import { Renderer, loadShaders } from "./renderer.js";

const WARMUP_FRAME_COUNT = 10;
const TIMED_FRAME_COUNT = 100;
const FRAME_RATE = 30;
const MAX_DEVICE_NAME_LENGTH = 120;

/**
 * Loads a bundle's golden inputs.
 * @param {BundleConfig} bundle
 * @returns {Promise<object>} The fields of golden.json, and one field for each input: `source` is a flat typed array,
 *   and every other input is an array of its slices along the first axis.
 */
export async function loadGolden({ url }) {
  const golden = await fetchJson(`${url}golden/golden.json`);
  for (const [name, { file, dtype, shape }] of Object.entries(golden.inputs)) {
    const ArrayType = dtype === "uint8" ? Uint8Array : Float32Array;
    const values = new ArrayType(await fetchBytes(`${url}golden/${file}`));
    const sliceLength = values.length / shape[0];
    const getSlice = (_, i) => values.subarray(i * sliceLength, (i + 1) * sliceLength);
    golden[name] = name === "source" ? values : Array.from({ length: shape[0] }, getSlice);
  }
  return golden;
}

function createGrayImage(gray, width, height) {
  const image = new ImageData(width, height);
  gray.forEach((level, i) => image.data.fill(level, 4 * i, 4 * i + 3));
  for (let alphaIndex = 3; alphaIndex < image.data.length; alphaIndex += 4) image.data[alphaIndex] = 255;
  return image;
}

/** Wraps `graph` so that the outputs in a scenario's `nan_calls` start with a NaN on the given calls. */
function injectNan(graph, nanCalls) {
  let callIndex = 0;
  return async (inputs) => {
    const outputs = await graph(inputs);
    for (const [name, values] of Object.entries(outputs)) if (nanCalls[name] === callIndex) values[0] = NaN;
    callIndex += 1;
    return outputs;
  };
}

/** Runs a golden scenario from a reset, and returns the points of all its meshes. */
async function runScenario(contract, graphs, frames, { width, height, steps, nan_calls: nanCalls }) {
  const estimator = injectNan(graphs.estimator, nanCalls);
  const smoother = injectNan(graphs.smoother, nanCalls);
  const host = new Host(contract, { estimator, smoother });
  const aspect = Math.max(width, height) / Math.min(width, height);
  const points = [];
  const appendMesh = async (estimate, { crop, smoothness }) => {
    const warp = await host.smoothMotion(estimate, crop, aspect, smoothness);
    if (!warp) return;
    const mesh = computeSafeMesh(warp, contract.mesh_rows, contract.mesh_columns, crop);
    points.push(...(height > width ? transposeMesh(mesh) : mesh).points);
  };
  for (const step of steps) await appendMesh(await host.estimateMotion(frames[step.frame], step.timestamp_s), step);
  for (let i = 0; i < contract.lookahead; i++) await appendMesh(host.endOfStream, steps.at(-1));
  return points;
}

/**
 * Computes every stage of the golden vectors with this port.
 * @param {object} contract The manifest's `contract` field.
 * @param {LoadedGraphs} graphs
 * @param {Renderer} renderer
 * @param {object} golden The result of `loadGolden`.
 * @returns {Promise<Object<string, number[]>>} A flat array for each stage name in golden.json.
 */
export async function runGolden(contract, graphs, renderer, golden) {
  const { width, height } = contract.preprocessing;
  const computeMesh = (warp) => computeSafeMesh(warp, contract.mesh_rows, contract.mesh_columns, golden.crop);
  const host = new Host(contract, graphs);
  const estimates = [];
  const warps = [];
  for (const [step, frameIndex] of golden.order.entries()) {
    estimates.push(await host.estimateMotion(golden.frames[frameIndex], golden.timestamps_s[step]));
  }
  for (const estimate of [...estimates, ...Array(contract.lookahead).fill(host.endOfStream)]) {
    const warp = await host.smoothMotion(estimate, golden.crop, golden.aspect);
    if (warp) warps.push(warp);
  }
  const safeMeshes = golden.wild_warps.map(computeMesh);
  const scenarioMeshes = {};
  for (const [name, scenario] of Object.entries(golden.scenarios ?? {})) {
    scenarioMeshes[name] = await runScenario(contract, graphs, golden.frames, scenario);
  }

  const [sourceHeight, sourceWidth] = golden.inputs.source.shape;
  const downsampleGray = (gray, ...size) => {
    const frame = renderer.uploadFrame(createGrayImage(gray, ...size), ...size);
    const downsampled = renderer.downsampleFrame(frame, width, height);
    renderer.releaseFrame(frame);
    return [...downsampled];
  };
  const transposedSource = transposeGray(golden.source, sourceWidth, sourceHeight);
  const firstFrame = renderer.uploadFrame(createGrayImage(golden.frames[0], width, height), width, height);
  renderer.drawFrame(firstFrame, safeMeshes[0]);
  const warped = renderer.readCanvas().filter((_, i) => i % 4 === 0);
  renderer.releaseFrame(firstFrame);
  return {
    small: downsampleGray(golden.source, sourceWidth, sourceHeight),
    transposed_small: downsampleGray(transposedSource, sourceHeight, sourceWidth),
    motion: estimates.flatMap(({ motion }) => [...motion]),
    confidence: estimates.map(({ confidence }) => confidence),
    warp: warps.flatMap((warp) => [...warp]),
    mesh: warps.flatMap((warp) => [...computeMesh(warp).points]),
    safe_mesh: safeMeshes.flatMap(({ points }) => [...points]),
    picture: [...warped],
    ...scenarioMeshes,
  };
}

/**
 * Returns the duration of each stage, in milliseconds, for each output frame. The graphs run on the golden frames;
 * the resize and warp stages run on a frame of `width` x `height`.
 */
async function measureStageTimings(engine, renderer, golden, [width, height], frameCount, onProgress) {
  const { width: inputWidth, height: inputHeight } = engine.contract.preprocessing;
  const goldenImage = createGrayImage(golden.frames[0], inputWidth, inputHeight);
  const image = await createImageBitmap(goldenImage, { resizeWidth: width, resizeHeight: height });
  const settings = { crop: golden.crop, aspect: golden.aspect };
  const frameTimings = [];
  for (let index = 0; index < frameCount; index++) {
    const resizeStartMs = performance.now();
    const frame = renderer.uploadFrame(image, width, height);
    renderer.downsampleFrame(frame, inputWidth, inputHeight);
    const resizeMs = performance.now() - resizeStartMs;
    const gray = golden.frames[golden.order[index % golden.order.length]];
    const { mesh, timingsMs } = await engine.processFrame(gray, index / FRAME_RATE, settings);
    if (mesh) {
      const warpStartMs = performance.now();
      renderer.drawFrame(frame, height > width ? transposeMesh(mesh) : mesh);
      renderer.waitForGpu();
      frameTimings.push({ resize: resizeMs, ...timingsMs, warp: performance.now() - warpStartMs });
    }
    renderer.releaseFrame(frame);
    await onProgress(index / frameCount);
  }
  image.close();
  return frameTimings;
}

async function getDeviceName() {
  const clientHints = await navigator.userAgentData?.getHighEntropyValues(["model"]).catch(() => null);
  const platform = navigator.userAgent.match(/\(([^)]*)\)/)?.[1];
  const browser = navigator.userAgent.match(/(Firefox|FxiOS|CriOS|\w*Chrome|Version)\/\d+/)?.[0];
  const parts = [clientHints?.model || platform, browser?.replace("Version", "Safari")];
  return parts.filter(Boolean).join(", ").slice(0, MAX_DEVICE_NAME_LENGTH) || "unknown device";
}

/**
 * Times each stage, runs the golden vectors, and submits both to the server.
 * @param {BundleConfig} bundle
 * @param {[number, number]} frameSize The width and height, in pixels, for the resize and warp stages.
 * @param {(fraction: number) => void} onProgress Receives the completed fraction of the timing pass.
 * @returns {Promise<{device: string, passed: boolean, summary: string}>} The server's report.
 * @throws {Error} If the tab is hidden during the timing pass, WebGL fails, or the server rejects the submission.
 */
export async function runBenchmark(bundle, frameSize, onProgress) {
  const { contract } = bundle.manifest;
  const golden = await loadGolden(bundle);
  const shaders = await loadShaders();
  const graphs = await loadGraphs(bundle); // Not from the cache, so that the load and the first frame can be timed.
  const renderer = new Renderer(document.createElement("canvas"), shaders);
  let wasHidden = false;
  const onVisibilityChange = () => {
    wasHidden = true;
  };
  const onFrameTimed = (fraction) => {
    if (wasHidden) throw new Error("The benchmark stopped, because a hidden tab is throttled. Run it again.");
    onProgress(fraction);
    return new Promise((resolve) => setTimeout(resolve)); // Yields to the event loop, so that the page repaints.
  };
  document.addEventListener("visibilitychange", onVisibilityChange);
  try {
    const engine = new WasmEngine(contract, graphs);
    const frameCount = contract.lookahead + WARMUP_FRAME_COUNT + TIMED_FRAME_COUNT;
    const frameTimings = await measureStageTimings(engine, renderer, golden, frameSize, frameCount, onFrameTimed);
    const warmTimings = frameTimings.slice(WARMUP_FRAME_COUNT);
    const stages = Object.keys(warmTimings[0]);
    const measurement = {
      device: await getDeviceName(),
      engine: graphs.engineName,
      size: frameSize,
      load_ms: graphs.loadMs,
      first_frame_ms: Object.values(frameTimings[0]).reduce((a, b) => a + b),
      stages_ms: Object.fromEntries(stages.map((stage) => [stage, warmTimings.map((timingsMs) => timingsMs[stage])])),
    };
    const outputs = await runGolden(contract, graphs, renderer, golden);
    const body = JSON.stringify({ measurement, outputs });
    return await fetchJson(`${bundle.url}benchmark`, { method: "POST", body });
  } finally {
    document.removeEventListener("visibilitychange", onVisibilityChange);
    renderer.dispose();
    await graphs.release();
  }
}
