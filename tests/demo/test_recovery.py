"""The page's reports of failures, and its recovery from them."""

import signal
import time

import pytest
from playwright.sync_api import expect

from tests.demo.conftest import TIMEOUT_MS
from tests.demo.harness import PHONE_CONTEXT_OPTIONS
from tests.demo.page_driver import HAS_CONTENT_SCRIPT, MOCK_CAMERA_SCRIPT, capture_frames, wait_for_first_frame

RESPONSE_TIMEOUT_MS = 15_000
RETRY_DELAY_MS = 2000
CONNECTION_LOST = "The connection to the computer is lost"

# Starts a download from a mock `fetch`, whose body the test controls through `body`.
START_DOWNLOAD_SCRIPT = """async () => {
  window.fetch = async (_, { signal }) => {
    signal.onabort = () => body.error(signal.reason);
    return new Response(new ReadableStream({ start: (controller) => (window.body = controller) }));
  };
  window.download = (await import("./network.js")).fetchText("file").catch((error) => error.message);
}"""
GET_CONTEXT_EXTENSION_SCRIPT = """(canvas) => canvas.getContext("webgl2").getExtension("WEBGL_lose_context")"""


def install_clock(page):
    page.clock.install()


def advance_clock_until(page, is_done):
    """Fire the page's timers repeatedly, until `is_done()`."""
    deadline_s = time.monotonic() + TIMEOUT_MS / 1000
    while not is_done():
        assert time.monotonic() < deadline_s
        page.clock.fast_forward(RESPONSE_TIMEOUT_MS)


def wait_for_figures(page):
    expect(page.locator("#stats")).to_contain_text("fps")
    assert page.locator("#plot").evaluate(HAS_CONTENT_SCRIPT)


def assert_figures_are_cleared(page):
    assert page.inner_text("#stats") == page.inner_text("#streamInfo").strip() == ""
    assert not page.locator("#plot").evaluate(HAS_CONTENT_SCRIPT)
    assert not page.is_visible("#view")


def test_times_out_and_retries_while_server_is_suspended(default_server, open_page):
    page = open_page(default_server, init_script=MOCK_CAMERA_SCRIPT, before_load=install_clock)
    page.select_option("#engine", "server")
    wait_for_first_frame(page, "on the computer")
    wait_for_figures(page)
    timed_out_requests = []
    page.on("requestfailed", lambda request: timed_out_requests.append(request.url))
    default_server.process.send_signal(signal.SIGSTOP)
    try:
        advance_clock_until(page, lambda: CONNECTION_LOST in page.inner_text("#message"))
        assert_figures_are_cleared(page)

        def has_retried_twice():
            assert CONNECTION_LOST in page.inner_text("#message")
            return len(timed_out_requests) >= 2

        advance_clock_until(page, has_retried_twice)
        page.click("#benchmark")
        advance_clock_until(page, lambda: "lost its connection" in page.inner_text("#result"))
    finally:
        default_server.process.send_signal(signal.SIGCONT)
    wait_for_first_frame(page, "on the computer")


def test_download_fails_only_if_it_stalls_or_disconnects(default_server, open_page):
    page = open_page(default_server, before_load=install_clock, path="style.css")
    page.evaluate(START_DOWNLOAD_SCRIPT)
    for _ in range(3):
        page.clock.fast_forward(RESPONSE_TIMEOUT_MS // 2)
        page.evaluate("body.enqueue(Uint8Array.of(97))")
    assert page.evaluate("body.close(), download") == "aaa"

    page.evaluate(START_DOWNLOAD_SCRIPT)
    page.clock.fast_forward(RESPONSE_TIMEOUT_MS)
    assert CONNECTION_LOST in page.evaluate("download")

    page.evaluate(START_DOWNLOAD_SCRIPT)
    assert CONNECTION_LOST in page.evaluate("body.error(new TypeError()), download")


def test_recovers_from_each_failed_download(default_server, open_page):
    def inject_faults(page):
        page.clock.install()
        page.on("requestfailed", lambda _: page.clock.fast_forward(RETRY_DELAY_MS))
        page.route("**/*.wasm", lambda route: route.fulfill(body="not WASM"), times=1)
        for pattern in ("config.json", "mesh.frag", "*.wasm", "*.mjs", "smoother.onnx"):
            page.route(f"**/{pattern}", abort_request, times=1)

    def abort_request(route):
        aborted_urls.append(route.request.url)
        route.abort()

    aborted_urls = []
    page = open_page(default_server, init_script=MOCK_CAMERA_SCRIPT, before_load=inject_faults)
    expect(page.locator("#retry")).to_be_visible()
    assert len(aborted_urls) == 5
    assert "The models did not load" in page.inner_text("#message")
    page.click("#retry")
    wait_for_first_frame(page, "WASM")


def test_recovers_from_lost_webgl_context_and_clears_figures(default_server, open_page):
    page = open_page(default_server, init_script=MOCK_CAMERA_SCRIPT)
    wait_for_figures(page)
    extension = page.locator("#output").evaluate_handle(GET_CONTEXT_EXTENSION_SCRIPT)
    extension.evaluate("(extension) => extension.loseContext()")
    expect(page.locator("#message")).to_contain_text("WebGL context is lost")
    assert_figures_are_cleared(page)
    page.click("#retry")
    expect(page.locator("#message")).to_contain_text("WebGL context is lost")

    page.evaluate("cameraCanvas.getContext('2d').fillStyle = '#fff'")
    extension.evaluate("(extension) => extension.restoreContext()")
    wait_for_figures(page)
    assert capture_frames(page, 1)[0].output.max() == 255

    page.set_input_files("#file", {"name": "x.mp4", "mimeType": "video/mp4", "buffer": b"not a video"})
    expect(page.locator("#message")).to_contain_text("cannot play x.mp4")
    assert_figures_are_cleared(page)


def test_benchmark_names_phone_and_reports_incorrect_shader(default_server, open_page):
    def invert_gray(route):
        route.fulfill(body=route.fetch().text().replace("vec3(dot(", "vec3(1.0 - dot("))

    page = open_page(default_server, init_script=MOCK_CAMERA_SCRIPT)
    page.select_option("#engine", "server")
    wait_for_first_frame(page, "on the computer")
    page.route("**/mesh.frag", invert_gray)
    page.click("#benchmark")
    assert "computer" not in page.inner_text("#streamInfo")
    expect(page.locator("#result")).not_to_be_empty()
    result = page.inner_text("#result")
    assert result.startswith("Measured on this phone, not on the computer, in live mode.")
    assert "The golden vectors do not match." in result
    assert "'small'" in result
    assert "Keeps up with 30 fps: " in result


@pytest.mark.parametrize(
    ("path", "expected_status", "expected_text"), [("/", 403, "Scan the QR code"), ("/{token}/x", 404, "Not Found")]
)
def test_error_page_is_readable_on_phone(default_server, browser, path, expected_status, expected_text):
    with browser.new_context(**PHONE_CONTEXT_OPTIONS, is_mobile=True) as context:
        page = context.new_page()
        assert page.goto(default_server.origin + path.format(token=default_server.token)).status == expected_status
        assert expected_text in page.inner_text("p")
        assert page.evaluate("innerWidth") == PHONE_CONTEXT_OPTIONS["viewport"]["width"]
        assert page.locator("p").bounding_box()["height"] >= 16
        assert default_server.token not in page.content()
