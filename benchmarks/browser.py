"""Measure the demo page in headless Chromium: graph latency in single-threaded WASM, and memory over a long run.

    python -m benchmarks.browser

Run it from the repository root, with the dev extra installed. It prints the two tables of docs/demo.md.
"""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import psutil
import typer
from playwright.sync_api import Browser, sync_playwright

from nndvs.demo.ort_web import VERSION, get_ort_web_files
from nndvs.progress import create_progress_bar
from nndvs.synthetic.clip import generate_frames
from tests.demo.harness import (
    NO_BROWSER,
    PHONE_CONTEXT_OPTIONS,
    find_chromium,
    launch_chromium,
    start_server,
    write_y4m,
)

WARMUP_FRAME_COUNT = 100
MEMORY_SAMPLE_COUNT = 5
CAMERA_SIZE = (320, 180)  # A low resolution, because WebGL runs in software.

TIME_GRAPHS_SCRIPT = """async ([mode, frameCount]) => {
  const { loadGolden } = await import("./benchmark.js");
  const { WasmEngine } = await import("./engines.js");
  const bundle = (await (await fetch("config.json")).json()).bundles[mode];
  const engine = await WasmEngine.open(bundle);
  const { frames, order, crop, aspect } = await loadGolden(bundle);
  const samples = [];
  for (let index = 0; index < frameCount; index++) {
    const { timingsMs } = await engine.processFrame(frames[order[index % order.length]], index / 30, { crop, aspect });
    samples.push([timingsMs.estimator, timingsMs.smoother]);
  }
  return samples;
}"""
TRACK_WASM_MEMORIES_SCRIPT = """
window.memories = [];
WebAssembly.Memory = class extends WebAssembly.Memory { constructor(limits) { super(limits); memories.push(this); } };
"""
COUNT_FRAMES_SCRIPT = """async () => {
  window.drawnFrameCount = 0;
  (await import("./main.js")).pipeline.addEventListener("frame", () => drawnFrameCount++);
}"""


def print_latency_table(browser: Browser, url: str, frame_count: int) -> None:
    """Time both graphs of each mode over `frame_count` frames, after a warmup."""
    print("| Mode | Estimator, p50 ms | Smoother, p50 ms | Both, p50 ms | Both, p95 ms |\n|---|---|---|---|---|")
    with browser.new_context(**PHONE_CONTEXT_OPTIONS) as context:
        context.grant_permissions([])  # Without a camera, the page's pipeline stays idle.
        page = context.new_page()
        page.goto(url)
        for mode in ("live", "buffered"):
            samples = page.evaluate(TIME_GRAPHS_SCRIPT, [mode, WARMUP_FRAME_COUNT + frame_count])
            times_ms = np.array(samples)[WARMUP_FRAME_COUNT:]
            statistics_ms = [*np.median(times_ms, 0), *np.percentile(times_ms.sum(1), [50, 95])]
            print(f"| {mode} | {' | '.join(f'{value:.1f}' for value in statistics_ms)} |")


def print_memory_table(browser: Browser, url: str, frame_count: int) -> None:
    """Sample memory use at regular intervals, after a garbage collection, while the page draws `frame_count` frames."""
    rows = []
    with (
        browser.new_context(**PHONE_CONTEXT_OPTIONS, permissions=["camera"]) as context,
        create_progress_bar() as progress,
    ):
        task = progress.add_task("Frames", total=frame_count)
        page = context.new_page()
        page.add_init_script(TRACK_WASM_MEMORIES_SCRIPT)
        page.goto(url)
        page.evaluate(COUNT_FRAMES_SCRIPT)
        page_session = context.new_cdp_session(page)
        browser_session = browser.new_browser_cdp_session()
        for sample_number in range(1, MEMORY_SAMPLE_COUNT + 1):
            while (drawn_count := page.evaluate("drawnFrameCount")) < frame_count * sample_number / MEMORY_SAMPLE_COUNT:
                if page.is_visible("#retry"):
                    sys.exit(page.inner_text("#message"))
                progress.update(task, completed=drawn_count)
                page.wait_for_timeout(200)
            page_session.send("HeapProfiler.collectGarbage")
            processes = browser_session.send("SystemInfo.getProcessInfo")["processInfo"]
            sizes_bytes = [
                page_session.send("Runtime.getHeapUsage")["usedSize"],
                page.evaluate("Math.max(...memories.map((memory) => memory.buffer.byteLength))"),
                get_max_rss_bytes(processes, "renderer"),
                get_max_rss_bytes(processes, "GPU"),
            ]
            rows.append(f"| {drawn_count} | {' | '.join(f'{size / 1e6:.1f}' for size in sizes_bytes)} |")
    print("| Frames | JavaScript heap, MB | WASM memory, MB | Page process, MB | GPU process, MB |")
    print("|---|---|---|---|---|", *rows, sep="\n")


def get_max_rss_bytes(processes: list[dict], process_type: str) -> int:
    """Return the largest resident set size among Chromium's `processes` of `process_type`."""
    return max(psutil.Process(info["id"]).memory_info().rss for info in processes if info["type"] == process_type)


def main(
    timed_frames: Annotated[int, typer.Option(min=1, help="Number of frames to time in each mode.")] = 500,
    memory_frames: Annotated[
        int, typer.Option(min=MEMORY_SAMPLE_COUNT, help="Number of frames to draw while sampling memory.")
    ] = 5000,
) -> None:
    """Print the latency and memory tables of docs/demo.md."""
    if not find_chromium():
        sys.exit(NO_BROWSER)
    get_ort_web_files()
    with tempfile.TemporaryDirectory() as directory, start_server() as server, sync_playwright() as playwright:
        camera_file = write_y4m(Path(directory, "camera.y4m"), generate_frames(150, *CAMERA_SIZE))
        with launch_chromium(playwright, camera_file) as browser:
            print(f"Chromium {browser.version}, onnxruntime-web {VERSION}.\n")
            print_latency_table(browser, server.url, timed_frames)
            print()
            print_memory_table(browser, server.url, memory_frames)


if __name__ == "__main__":
    typer.run(main)
