"""Scripts and functions that operate the page, for the browser tests."""

import base64
import json
from dataclasses import dataclass

import numpy as np

# Captures the input frame, mesh and canvas of the next `frameCount` frames that have no reset between them.
CAPTURE_FRAMES_SCRIPT = """async (frameCount) => {
  const { pipeline } = await import("./main.js");
  const { IDENTITY_MESH } = await import("./renderer.js");
  const captures = [];
  const controller = new AbortController();
  pipeline.addEventListener("reset", () => captures.splice(0), controller);
  await new Promise((resolve) => pipeline.addEventListener("frame", ({ detail: { renderer, frame, mesh, crop } }) => {
    const output = renderer.readCanvas();
    renderer.drawFrame(frame, IDENTITY_MESH);
    captures.push({ ...frame, ...mesh, points: [...mesh.points], crop, output, source: renderer.readCanvas() });
    if (captures.length === frameCount) resolve();
  }, controller));
  controller.abort();
  return JSON.stringify(captures, (_, value) => (value instanceof Uint8Array ? value.toBase64() : value));
}"""
# A busy computer drops frames, and the smoother follows the camera more closely over the longer intervals.
FIX_FRAME_INTERVAL_SCRIPT = """async () => {
  const { ServerEngine, WasmEngine } = await import("./engines.js");
  for (const { prototype } of [ServerEngine, WasmEngine]) {
    prototype.originalProcessFrame ??= prototype.processFrame;
    prototype.processFrame = function (gray, timestampS, settings) {
      this.fixedTimestampS = (this.fixedTimestampS ?? timestampS) + 1 / 30;
      return this.originalProcessFrame(gray, this.fixedTimestampS, settings);
    };
  }
}"""
# A mock camera. Resizing `cameraCanvas` simulates a rotation of the phone.
MOCK_CAMERA_SCRIPT = """
window.cameraCanvas = Object.assign(document.createElement("canvas"), { width: 96, height: 54 });
window.tracks = [];
setInterval(() => cameraCanvas.getContext("2d").fillRect(0, 0, 9, 9), 50);
navigator.mediaDevices.getUserMedia = async () => {
  const stream = cameraCanvas.captureStream();
  tracks.push(...stream.getTracks());
  return stream;
};"""
HAS_CONTENT_SCRIPT = """(canvas) =>
  canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)"""


@dataclass
class CapturedFrame:
    source: np.ndarray
    output: np.ndarray
    mesh: np.ndarray
    crop: float


def decode_frame(encoded_frame, width, height):
    return np.frombuffer(base64.b64decode(encoded_frame), np.uint8).reshape(height, width, 4)[..., :3].copy()


def capture_frames(page, frame_count):
    return [
        CapturedFrame(
            source=decode_frame(capture["source"], capture["width"], capture["height"]),
            output=decode_frame(capture["output"], capture["width"], capture["height"]),
            mesh=np.reshape(capture["points"], (capture["rows"], -1, 2)),
            crop=capture["crop"],
        )
        for capture in json.loads(page.evaluate(CAPTURE_FRAMES_SCRIPT, frame_count))
    ]


def drag_divider(page, fraction):
    box = page.locator("#view").bounding_box()
    center_y = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + box["width"] / 2, center_y)
    page.mouse.down()
    page.mouse.move(box["x"] + fraction * box["width"], center_y)
    page.mouse.up()


def wait_for_first_frame(page, expected_engine_info=""):
    page.locator("#record:enabled, #retry:visible").wait_for()
    assert not page.is_visible("#retry"), page.inner_text("#message")
    assert expected_engine_info in page.inner_text("#engineInfo")
