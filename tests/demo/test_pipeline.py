"""The page's frame loop and both engines, on a scripted source that drops no frame."""

import base64

import cv2
import numpy as np
import pytest

from nndvs import Stabilizer
from nndvs.runtime.image import Image
from tests.demo.harness import generate_jittered_frames

FRAME_SIZE = (256, 144)  # The estimator's input size, so that WebGL and Python downsample identically.

# Plays `frames` (base64 gray images) in a loop, and returns the details of the first `outputCount` draws.
# The result of frame `cutIndex` is replaced with the estimator's signal for a cut.
RUN_PIPELINE_SCRIPT = """async (options) => {
  const { engineClass, mode, frames, size: [width, height], smoothness, outputCount, cutIndex } = options;
  const { Pipeline } = await import("./pipeline.js");
  const { Renderer, loadShaders } = await import("./renderer.js");
  const bundle = (await (await fetch("config.json")).json()).bundles[mode];
  const engine = await (await import("./engines.js"))[engineClass].open(bundle);
  const images = frames.map((frame) => {
    const gray = Uint8Array.fromBase64(frame);
    return new ImageData(new Uint8ClampedArray(4 * gray.length).map((_, i) => (i % 4 < 3 ? gray[i >> 2] : 255)), width);
  });
  let sequenceNumber = -1;
  const readFrame = async () => {
    const index = ++sequenceNumber % images.length;
    return { image: images[index], width, height, timestampS: index / 30, sequenceNumber };
  };
  const processFrame = engine.processFrame.bind(engine);
  engine.processFrame = async (...inputs) => {
    const result = await processFrame(...inputs);
    return sequenceNumber === cutIndex ? { ...result, motion: result.motion.map(() => 1), confidence: 0 } : result;
  };
  const pipeline = Object.assign(new Pipeline(), { smoothness });
  const controller = new AbortController();
  const outputs = [];
  pipeline.addEventListener("frame", ({ detail: { mesh, inputPosition } }) => {
    if (outputs.push({ points: [...mesh.points], inputPosition }) === outputCount) controller.abort();
  });
  const renderer = new Renderer(document.createElement("canvas"), await loadShaders());
  await pipeline.run(renderer, { readFrame }, engine, controller.signal);
  engine.close();
  return outputs;
}"""


@pytest.fixture
def run_pipeline(default_server, open_page):
    page = open_page(default_server, path="style.css")  # A document of the page's origin that runs nothing.

    def run_on_frames(engine_class, mode, grays, output_count, smoothness=0.5, cut_index=None):
        arguments = {
            "engineClass": engine_class,
            "mode": mode,
            "frames": [base64.b64encode(gray.tobytes()).decode() for gray in grays],
            "size": list(FRAME_SIZE),
            "smoothness": smoothness,
            "outputCount": output_count,
            "cutIndex": cut_index,
        }
        return page.evaluate(RUN_PIPELINE_SCRIPT, arguments)

    return run_on_frames


def generate_grays(frame_count):
    return [cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) for rgb in generate_jittered_frames(frame_count, *FRAME_SIZE)]


def compute_buffered_meshes(grays, smoothness):
    stabilizer = Stabilizer(mode="buffered", smoothness=smoothness)
    outputs = [stabilizer.compute_mesh(Image(np.dstack([gray] * 3)), index / 30) for index, gray in enumerate(grays)]
    return np.array([task.mesh.ravel() for task in filter(None, [*outputs, *stabilizer.drain_meshes()])])


def test_each_loop_of_clip_matches_python_meshes(run_pipeline):
    for frame_count in (3, 9):  # Shorter and longer than the look-ahead.
        grays = generate_grays(frame_count)
        expected_meshes = compute_buffered_meshes(grays, smoothness=0)
        assert np.abs(expected_meshes - compute_buffered_meshes(grays, smoothness=0.5)).max() > 1e-4
        for engine_class in ("WasmEngine", "ServerEngine"):
            outputs = run_pipeline(engine_class, "buffered", grays, 2 * frame_count, smoothness=0)
            actual_meshes = [output["points"] for output in outputs]
            np.testing.assert_allclose(actual_meshes, [*expected_meshes, *expected_meshes], atol=1e-5)


def test_path_does_not_move_at_cut(run_pipeline):
    outputs = run_pipeline("ServerEngine", "live", generate_grays(4), 4, cut_index=2)
    steps = np.diff([output["inputPosition"] for output in outputs], axis=0)
    assert steps.any(axis=1).tolist() == [True, False, True]
