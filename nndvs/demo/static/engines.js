// The two inference engines: onnxruntime-web in the page, and the Python runtime over a WebSocket.

/**
 * @import { Graph, Mesh } from "./host.js"
 * @typedef {{url: string, backend: string, manifest: object, has_smoothness: boolean}} BundleConfig
 *   An entry of `bundles` in config.json.
 * @typedef {{estimator: Graph, smoother: Graph, engineName: string, loadMs: number, release: Function}} LoadedGraphs
 *
 * @typedef {{crop: number, aspect: number, smoothness?: number}} Settings See `Host.smoothMotion`.
 *
 * @typedef {object} FrameResult
 * @property {?Mesh} mesh The mesh of the frame `lookahead` frames back, or null until that frame exists.
 * @property {ArrayLike<number>} motion The newest frame's motion: all x offsets, then all y offsets.
 * @property {number} confidence The confidence in `motion`, in [0, 1].
 * @property {Object<string, number>} timingsMs The duration of each stage.
 *
 * @typedef {object} Engine
 * @property {string} name
 * @property {object} contract
 * @property {(gray: Uint8Array, timestampS: number, settings: Settings) => Promise<FrameResult>} processFrame
 * @property {() => Promise<Mesh[]>} endStream Returns the meshes that still wait for their lookahead, with the last
 *   frame's settings. The next frame starts a new stream.
 * @property {() => void} close
 */

import { Host, computeSafeMesh } from "./host.js";
import { Channel, fetchBlob, fetchBytes } from "./network.js";

const ORT_MODULE_URL = "ort/ort.wasm.bundle.min.mjs";
const ORT_WASM_URL = "ort/ort-wasm-simd-threaded.wasm";
const SESSION_OPTIONS = { executionProviders: ["wasm"], logSeverityLevel: 3 };
const promiseCache = new Map();

/** Returns the promise of `load()` that is cached under `key`. A rejected one is evicted, so the next call retries. */
function loadOnce(key, load) {
  if (!promiseCache.has(key)) {
    promiseCache.set(key, load());
    promiseCache.get(key).catch(() => promiseCache.delete(key));
  }
  return promiseCache.get(key);
}

function throwLoadError(error) {
  promiseCache.delete(ORT_MODULE_URL); // An instance of onnxruntime-web never recovers from a failed initialization.
  throw new Error(`The models did not load in this browser (${error.message}). Try again, or choose "On computer".`);
}

/**
 * Downloads and imports onnxruntime-web. `import()` and the library's own download have no timeout, and both cache a
 * failure, so neither gets a network URL.
 */
async function loadOrt() {
  const moduleBlob = new Blob([await fetchBlob(ORT_MODULE_URL)], { type: "text/javascript" });
  const wasmBinary = await fetchBytes(ORT_WASM_URL);
  const moduleUrl = URL.createObjectURL(moduleBlob);
  const ort = await import(moduleUrl)
    .catch(throwLoadError)
    .finally(() => URL.revokeObjectURL(moduleUrl));
  Object.assign(ort.env.wasm, { wasmBinary, numThreads: 1 });
  return ort;
}

/**
 * Creates an onnxruntime-web session for each of a bundle's graphs.
 * @param {BundleConfig} bundle
 * @returns {Promise<LoadedGraphs>} The sessions stay allocated until the caller calls `release`.
 */
export async function loadGraphs({ url, manifest }) {
  const ort = await loadOnce(ORT_MODULE_URL, loadOrt);
  const models = new Map(); // Every download precedes the first session, so that a failed one leaks none.
  for (const [graphName, fileName] of Object.entries(manifest.graph_files)) {
    models.set(graphName, await fetchBytes(url + fileName));
  }
  const graphs = { loadMs: 0, engineName: `onnxruntime-web ${ort.env.versions.web}, WASM` };
  const sessions = [];
  for (const [graphName, model] of models) {
    const startMs = performance.now();
    const session = await ort.InferenceSession.create(model, SESSION_OPTIONS).catch(throwLoadError);
    graphs.loadMs += performance.now() - startMs;
    sessions.push(session);
    graphs[graphName] = async (inputs) => {
      const inputSpecs = manifest.contract[graphName].inputs;
      const feeds = inputSpecs.map(({ name, shape }) => [name, new ort.Tensor("float32", inputs[name], shape)]);
      const outputs = await session.run(Object.fromEntries(feeds));
      return Object.fromEntries(Object.entries(outputs).map(([name, tensor]) => [name, tensor.data]));
    };
  }
  graphs.release = () => Promise.all(sessions.map((session) => session.release()));
  return graphs;
}

/**
 * Runs the graphs in the page. The UI calls this "On phone".
 * @implements {Engine}
 */
export class WasmEngine {
  #graphs;
  #host;
  #settings;

  /**
   * Loads a bundle's graphs, or reuses those of an earlier call.
   * @param {BundleConfig} bundle
   * @returns {Promise<WasmEngine>}
   */
  static async open(bundle) {
    return new WasmEngine(bundle.manifest.contract, await loadOnce(bundle.url, () => loadGraphs(bundle)));
  }

  constructor(contract, graphs) {
    this.contract = contract;
    this.name = graphs.engineName;
    this.#graphs = graphs;
    this.#host = new Host(contract, graphs);
  }

  async endStream() {
    const meshes = [];
    for (let i = 0; i < this.contract.lookahead; i++) meshes.push(await this.#computeMesh(this.#host.endOfStream));
    this.#host = new Host(this.contract, this.#graphs);
    return meshes.filter(Boolean);
  }

  async processFrame(gray, timestampS, settings) {
    this.#settings = settings;
    const estimatorStartMs = performance.now();
    const estimate = await this.#host.estimateMotion(gray, timestampS);
    const smootherStartMs = performance.now();
    const mesh = await this.#computeMesh(estimate);
    const timingsMs = { estimator: smootherStartMs - estimatorStartMs, smoother: performance.now() - smootherStartMs };
    return { mesh, motion: estimate.motion, confidence: estimate.confidence, timingsMs };
  }

  close() {} // The graphs stay in `promiseCache` for the next `open`.

  async #computeMesh(estimate) {
    const { crop, aspect, smoothness } = this.#settings;
    const warp = await this.#host.smoothMotion(estimate, crop, aspect, smoothness);
    return warp && computeSafeMesh(warp, this.contract.mesh_rows, this.contract.mesh_columns, crop);
  }
}

/**
 * Sends each downsampled frame to the server, which runs the graphs. The UI calls this "On computer".
 * @implements {Engine}
 */
export class ServerEngine {
  #channel;

  /**
   * @param {BundleConfig} bundle
   * @returns {Promise<ServerEngine>}
   */
  static async open(bundle) {
    return new ServerEngine(bundle, await Channel.open(`${bundle.url}meshes`));
  }

  constructor(bundle, channel) {
    this.contract = bundle.manifest.contract;
    this.name = `${bundle.backend} on the computer`;
    this.#channel = channel;
  }

  async endStream() {
    const { meshes } = JSON.parse(await this.#channel.request("end"));
    return meshes.map((points) => this.#createMesh(points));
  }

  async processFrame(gray, timestampS, { crop, aspect, smoothness }) {
    const header = new Uint8Array(Float64Array.of(timestampS, crop, aspect, smoothness).buffer);
    const message = new Uint8Array(header.length + gray.length);
    message.set(header);
    message.set(gray, header.length);
    const startMs = performance.now();
    const { mesh, motion, confidence, timings_ms: serverMs } = JSON.parse(await this.#channel.request(message));
    const graphsMs = Object.values(serverMs).reduce((a, b) => a + b);
    return {
      mesh: mesh && this.#createMesh(mesh),
      motion,
      confidence,
      timingsMs: { ...serverMs, network: performance.now() - startMs - graphsMs },
    };
  }

  close() {
    this.#channel.close();
  }

  #createMesh(points) {
    return { rows: this.contract.mesh_rows, columns: this.contract.mesh_columns, points: Float32Array.from(points) };
  }
}
