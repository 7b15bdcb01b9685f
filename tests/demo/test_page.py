"""The page in headless Chromium, with a generated clip as its camera."""

import json
import shlex
import subprocess
import sys

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from nndvs.bundle.reader import Bundle
from nndvs.profiling.phones import load_phone_results
from nndvs.runtime.image import Image
from nndvs.runtime.loading import SHIPPED_BUNDLES
from nndvs.validation.dump import describe_first_failure, score_stages
from nndvs.validation.golden import read_golden
from nndvs.video import write_video
from tests.demo.harness import generate_jittered_frames, launch_chromium, start_server
from tests.demo.page_driver import (
    FIX_FRAME_INTERVAL_SCRIPT,
    HAS_CONTENT_SCRIPT,
    MOCK_CAMERA_SCRIPT,
    capture_frames,
    drag_divider,
    wait_for_first_frame,
)

MIN_PSNR_DB = 35

RUN_GOLDEN_SCRIPT = """async (mode) => {
  const { loadGolden, runGolden } = await import("./benchmark.js");
  const { loadGraphs } = await import("./engines.js");
  const { Renderer, loadShaders } = await import("./renderer.js");
  const bundle = (await (await fetch("config.json")).json()).bundles[mode];
  const renderer = new Renderer(document.createElement("canvas"), await loadShaders());
  const graphs = await loadGraphs(bundle);
  const golden = await loadGolden(bundle);
  return JSON.stringify(await runGolden(bundle.manifest.contract, graphs, renderer, golden));
}"""
SET_HIDDEN_SCRIPT = """(value) => {
  Object.defineProperty(document, "hidden", { value, configurable: true });
  document.dispatchEvent(new Event("visibilitychange"));
}"""
TRACK_SOCKETS_SCRIPT = """
window.sockets = [];
window.WebSocket = class extends WebSocket { constructor(url) { super(url); sockets.push(this); } };"""
FITS_HORIZONTALLY_SCRIPT = """
[...document.querySelectorAll("html, aside")].every((element) => element.scrollWidth <= element.clientWidth)"""


def warp_in_python(rgb, mesh):
    return Image(rgb).warp_planes(mesh)[0]


def measure_jitter_px(images):
    """Return the RMS second difference of the image position, by phase correlation and not the project's estimator."""
    grays = [image[..., 1].astype(np.float32) for image in images]
    window = cv2.createHanningWindow(grays[0].shape[::-1], cv2.CV_32F)
    positions = [cv2.phaseCorrelate(grays[0].copy(), gray.copy(), window)[0] for gray in grays]
    return np.sqrt(np.mean(np.diff(positions, 2, axis=0) ** 2))


def assert_stabilizes(page):
    page.evaluate(FIX_FRAME_INTERVAL_SCRIPT)
    drag_divider(page, -0.01)
    frames = capture_frames(page, 24)
    for frame in frames:
        assert cv2.PSNR(frame.output, warp_in_python(frame.source, frame.mesh)) >= MIN_PSNR_DB
    input_jitter_px = measure_jitter_px([frame.source for frame in frames])
    output_jitter_px = measure_jitter_px([frame.output for frame in frames])
    assert input_jitter_px > 1
    assert output_jitter_px < 0.7 * input_jitter_px
    return frames


def assert_matches_golden(page, mode, bundle):
    golden = read_golden(bundle)
    flat_outputs = json.loads(page.evaluate(RUN_GOLDEN_SCRIPT, mode))
    outputs = {name: np.reshape(flat_outputs[name], expected.shape) for name, expected in golden.expected.items()}
    assert describe_first_failure(score_stages(golden, outputs)) is None


def test_javascript_host_matches_golden_vectors(default_server, open_page):
    page = open_page(default_server, permissions=())
    for mode in ("live", "buffered"):
        assert_matches_golden(page, mode, SHIPPED_BUNDLES / mode)


@pytest.mark.parametrize("precision", ["fp16", "w8", "int8"])
def test_reduced_precision_matches_golden_vectors_in_wasm(ort_web, bundles, open_page, precision):
    bundle = bundles("onnx", precision)
    with start_server("--bundle", bundle) as server:
        assert_matches_golden(open_page(server, permissions=()), "live", bundle)


@pytest.mark.parametrize(("engine", "engine_info"), [("wasm", "WASM"), ("server", "on the computer")])
def test_stabilizes_camera_and_matches_python_warp(default_server, open_page, engine, engine_info):
    page = open_page(default_server)
    wait_for_first_frame(page)
    page.select_option("#engine", engine)
    wait_for_first_frame(page, engine_info)
    assert assert_stabilizes(page)[0].output.shape == (180, 320, 3)
    page.select_option("#mode", "buffered")
    wait_for_first_frame(page, "7 frames behind")
    assert_stabilizes(page)


def test_reports_invalid_file_and_stabilizes_portrait_file(default_server, open_page, portrait_video):
    page = open_page(default_server, permissions=())
    expect(page.locator("#message")).to_contain_text("The camera is not allowed")
    page.set_input_files("#file", {"name": "<i>x.mp4", "mimeType": "video/mp4", "buffer": b"not a video"})
    expect(page.locator("#message")).to_contain_text("cannot play <i>x.mp4")
    page.set_input_files("#file", portrait_video)
    wait_for_first_frame(page)
    expect(page.locator("#fileOption")).to_have_text(portrait_video.name)
    assert assert_stabilizes(page)[0].output.shape == (320, 180, 3)


def test_controls(default_server, open_page):
    page = open_page(default_server)
    wait_for_first_frame(page)
    page.fill("#crop", "0.7")
    page.check("#mesh")
    drag_divider(page, 0.25)
    frame = capture_frames(page, 2)[-1]
    assert np.ptp(frame.mesh[..., 0], axis=1).mean() == pytest.approx(0.7, abs=0.04)
    crop_mesh = np.array([[[0.15, 0.15], [0.85, 0.15]], [[0.15, 0.85], [0.85, 0.85]]])
    assert cv2.PSNR(frame.output[:, :78], warp_in_python(frame.source, crop_mesh)[:, :78]) >= MIN_PSNR_DB
    assert cv2.PSNR(frame.output[:, 82:], warp_in_python(frame.source, frame.mesh)[:, 82:]) >= MIN_PSNR_DB
    assert page.locator("#overlay").evaluate(HAS_CONTENT_SCRIPT)
    assert page.locator("#plot").evaluate(HAS_CONTENT_SCRIPT)
    expect(page.locator("figcaption .legend")).to_have_text(["Before", "After"])
    expect(page.locator("#stats dt")).to_have_text(["fps", "dropped", "resize", "estimator", "smoother", "warp"])

    page.select_option("#source", "user")
    wait_for_first_frame(page)
    drag_divider(page, -0.01)
    (frame,) = capture_frames(page, 1)
    assert cv2.PSNR(frame.output[:, ::-1].copy(), warp_in_python(frame.source, frame.mesh)) >= MIN_PSNR_DB


def test_plays_and_reopens_files_shorter_than_lookahead(default_server, open_page, tmp_path):
    page = open_page(default_server, init_script=MOCK_CAMERA_SCRIPT)
    page.select_option("#mode", "buffered")
    for frame_count in (3, 1):
        path = tmp_path / f"{frame_count}.mp4"
        write_video(path, generate_jittered_frames(frame_count, 96, 64), 30)
        page.set_input_files("#file", path)
        expect(page.locator("#frameSize")).to_contain_text("96\u00d764")
        page.select_option("#source", "environment")
        expect(page.locator("#frameSize")).to_contain_text("96\u00d754")
    assert page.input_value("#file") == ""  # A browser fires no change event for an unchanged value.
    page.set_input_files("#file", path)
    expect(page.locator("#frameSize")).to_contain_text("96\u00d764")


def test_smoothness_slider_sets_pipeline_and_is_hidden_for_unet(default_server, open_page):
    page = open_page(default_server, permissions=())
    expect(page.locator("#retry")).to_be_visible()
    page.fill("#smoothness", "0.8")
    assert page.inner_text("#smoothnessValue") == "0.80"
    assert page.evaluate("import('./main.js').then(({ pipeline }) => pipeline.smoothness)") == 0.8
    with start_server("--bundle", SHIPPED_BUNDLES / "unet") as server:
        page = open_page(server, init_script=MOCK_CAMERA_SCRIPT)
        wait_for_first_frame(page)
        assert not page.is_visible("#smoothness")


def test_handles_rotation_hidden_tab_and_viewport_sizes(default_server, open_page):
    page = open_page(default_server, init_script=MOCK_CAMERA_SCRIPT)
    expect(page.locator("#frameSize")).to_contain_text("96\u00d754")
    page.evaluate("Object.assign(cameraCanvas, { width: 54, height: 96 })")
    expect(page.locator("#frameSize")).to_contain_text("54\u00d796")
    assert capture_frames(page, 1)[0].output.shape == (96, 54, 3)

    page.evaluate(SET_HIDDEN_SCRIPT, True)
    assert page.evaluate("tracks.map((track) => track.readyState)") == ["ended"]
    page.evaluate(SET_HIDDEN_SCRIPT, False)
    wait_for_first_frame(page)
    assert page.evaluate("tracks.map((track) => track.readyState)") == ["ended", "live"]

    for width, height in ((320, 568), (390, 780), (568, 320), (844, 390)):
        page.set_viewport_size({"width": width, "height": height})
        box = page.locator("#view").bounding_box()
        assert 0.35 * height < box["height"] <= height
        assert page.evaluate(FITS_HORIZONTALLY_SCRIPT)


def test_reports_missing_camera(default_server, playwright, open_page):
    with launch_chromium(playwright, None) as browser_without_camera:
        page = open_page(default_server, browser=browser_without_camera)
        expect(page.locator("#message")).to_contain_text("No camera was found")
        expect(page.locator("#retry")).to_be_visible()


def test_benchmark_result_appears_in_profile(ort_web, custom_bundle, open_page):
    with start_server("--bundle", custom_bundle) as server:
        page = open_page(server, init_script=MOCK_CAMERA_SCRIPT)
        wait_for_first_frame(page)
        expect(page.locator("#mode option")).to_have_text(["Live"])
        page.click("#benchmark")
        expect(page.locator("#result")).not_to_be_empty()
        expect(page.locator("#result")).to_contain_text("The golden vectors match", timeout=1000)
        wait_for_first_frame(page)
        server_output = server.stop()
    assert "Median ms at 96x54" in server_output
    suggested_command = shlex.split(server_output.partition("run: ")[2])
    command = [sys.executable, "-m", *suggested_command, "--frames", "10", "--size", "96x54", "--json"]
    assert "Chrome" in subprocess.check_output(command, text=True)
    (result,) = load_phone_results(Bundle.open(custom_bundle))
    assert result.golden_passed
    assert "Chrome" in result.measurement.device
    assert [len(times_ms) for times_ms in result.measurement.stages_ms.values()] == [100] * 4
    assert min(result.measurement.stages_ms["estimator"]) > 0


def test_server_camera_runs_without_npm_and_reconnects(environment_without_npm, portrait_video, open_page):
    with start_server("--camera", portrait_video, **environment_without_npm) as server:
        assert "npm is missing" in server.banner
        page = open_page(server, permissions=(), init_script=TRACK_SOCKETS_SCRIPT)
        wait_for_first_frame(page, "on the computer")
        expect(page.locator("#result")).to_contain_text("Install Node.js")
        expect(page.locator("#benchmark")).to_be_disabled()
        assert assert_stabilizes(page)[0].output.shape == (320, 180, 3)

        with page.expect_websocket(lambda socket: socket.url.endswith("/camera")):
            page.evaluate("sockets.forEach((socket) => socket.close())")
        wait_for_first_frame(page)
        assert server.stop() == ""
        expect(page.locator("#message")).to_contain_text("The connection to the computer is lost")


def test_both_engines_run_over_https(lan_server, open_page):
    page = open_page(lan_server)
    assert page.url.startswith("https://127.0.0.1:")
    wait_for_first_frame(page, "WASM")
    with page.expect_websocket() as socket:
        page.select_option("#engine", "server")
    assert socket.value.url.startswith("wss://127.0.0.1:")
    wait_for_first_frame(page, "on the computer")
