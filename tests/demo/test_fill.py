"""Border filling in WebGL, against the Python runtime."""

import base64
import json

import cv2
import numpy as np
import pytest

from nndvs.validation.dump import describe_first_failure, score_stages
from nndvs.validation.golden_fill import create_fill_golden
from tests.demo.harness import generate_jittered_frames
from tests.demo.page_driver import capture_frames, decode_frame, wait_for_first_frame

RUN_FILL_SCRIPT = """async ({ frames, width, height, motions, confidences, meshes, crop }) => {
  const { widenMesh } = await import("./fill-host.js");
  const { transposeMesh } = await import("./host.js");
  const { Renderer, loadShaders } = await import("./renderer.js");
  const renderer = new Renderer(document.createElement("canvas"), await loadShaders());
  const rows = frames.map((encoded, index) => {
    const image = new ImageData(new Uint8ClampedArray(Uint8Array.fromBase64(encoded).buffer), width, height);
    const frame = renderer.uploadFrame(image, width, height);
    const gray = { width: 256, height: 144, values: renderer.downsampleFrame(frame, 256, 144) };
    const estimate = { motion: motions[index], confidence: confidences[index], intervalS: 1 / 30 };
    const mesh = widenMesh({ rows: 7, columns: 9, points: meshes[index] }, crop);
    renderer.drawFilledFrame(frame, height > width ? transposeMesh(mesh) : mesh, { gray, estimate });
    renderer.releaseFrame(frame);
    const { gain, displacement } = renderer.filler.host;
    return {
      fill_mesh: [...mesh.points],
      fill_gain: gain,
      fill_displacement: displacement.map(({ values }) => [...values]),
      fill_output: renderer.readCanvas().toBase64(),
    };
  });
  return JSON.stringify(rows);
}"""

# Feeds every frame at 30 fps, so that the result does not depend on the computer's load.
RUN_PIPELINE_SCRIPT = """async ({ frames, width, height }) => {
  const { WasmEngine } = await import("./engines.js");
  const { Pipeline } = await import("./pipeline.js");
  const { Renderer, loadShaders } = await import("./renderer.js");
  const engine = await WasmEngine.open((await (await fetch("config.json")).json()).bundles.live);
  const renderer = new Renderer(document.createElement("canvas"), await loadShaders());
  const pipeline = Object.assign(new Pipeline(), { crop: 1, fill: true, dividerFraction: 0 });
  const outputs = [];
  const controller = new AbortController();
  pipeline.addEventListener("frame", () => {
    if (outputs.push(renderer.readCanvas().toBase64()) === frames.length) controller.abort();
  });
  const readFrame = async () => {
    const index = outputs.length;
    const image = new ImageData(new Uint8ClampedArray(Uint8Array.fromBase64(frames[index]).buffer), width, height);
    return { image, width, height, timestampS: index / 30, sequenceNumber: index };
  };
  await pipeline.run(renderer, { readFrame }, engine, controller.signal);
  return outputs;
}"""


def encode_frames(frames):
    height, width = frames.shape[1:3]
    encoded_frames = [base64.b64encode(cv2.cvtColor(frame, cv2.COLOR_RGB2RGBA)).decode() for frame in frames]
    return {"frames": encoded_frames, "width": width, "height": height}


@pytest.mark.parametrize("is_portrait", [False, True])
def test_webgl_matches_golden_vectors(default_server, open_page, is_portrait):
    golden = create_fill_golden()
    frames = golden.inputs["frames"].swapaxes(1, 2) if is_portrait else golden.inputs["frames"]
    frame_count, height, width = frames.shape[:3]
    arguments = {
        **encode_frames(frames),
        "motions": golden.inputs["motions"].reshape(frame_count, -1).tolist(),
        "confidences": golden.inputs["confidences"].tolist(),
        "meshes": golden.inputs["path_meshes"].reshape(frame_count, -1).tolist(),
        "crop": golden.index.crop,
    }
    rows = json.loads(open_page(default_server, permissions=()).evaluate(RUN_FILL_SCRIPT, arguments))
    for row in rows:
        rgb = decode_frame(row["fill_output"], width, height)
        displacement = np.reshape(row["fill_displacement"], (2, 32, 32))
        row["fill_output"] = rgb.swapaxes(0, 1) if is_portrait else rgb
        row["fill_displacement"] = displacement[::-1].swapaxes(1, 2) if is_portrait else displacement
    outputs = {name: np.reshape([row[name] for row in rows], value.shape) for name, value in golden.expected.items()}
    assert describe_first_failure(score_stages(golden, outputs)) is None


def test_switch_lets_view_leave_frame_at_full_crop(default_server, open_page):
    page = open_page(default_server)
    wait_for_first_frame(page)
    page.fill("#crop", "1")
    page.check("#fill")
    frames = capture_frames(page, 14)[2:]
    assert 0.005 < max(np.abs(frame.mesh - 0.5).max() - 0.5 for frame in frames) <= 0.0501
    page.uncheck("#fill")
    assert np.abs(capture_frames(page, 3)[-1].mesh - 0.5).max() <= 0.5


def test_filled_output_of_static_scene_changes_less_than_input(default_server, open_page):
    frames = np.array(list(generate_jittered_frames(32, 320, 180)))
    encoded_outputs = open_page(default_server, permissions=()).evaluate(RUN_PIPELINE_SCRIPT, encode_frames(frames))
    outputs = np.array([decode_frame(encoded_output, 320, 180) for encoded_output in encoded_outputs])
    for region in (np.s_[8:], np.s_[8:, :3], np.s_[8:, :, :3]):  # the whole frame, and two borders
        assert outputs[region].std(0).mean() < 0.65 * frames[region].std(0).mean()
