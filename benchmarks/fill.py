"""Measure the time that border filling adds at 1080p, to `Stabilizer.process` and to `nndvs stabilize`.

    python benchmarks/fill.py CLIP [--frames 150] [--runs 3]

CLIP is an unstabilized video; it is looped and scaled. The runs with and without filling are interleaved. Each cell has
the change in wall time, and in parentheses the change in CPU time. Requires ffmpeg.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from nndvs import Stabilizer
from nndvs.jobs.stabilize import stabilize_file
from nndvs.video import read_frames

# The crop, and whether to fill. The first is the baseline.
CASES = ((0.9, False), (0.9, True), (1.0, True))


def time_workloads(workloads: Sequence[Callable[[], object]]) -> np.ndarray:
    """Run each of `workloads` once, and return [workloads, 2]: its wall time and CPU time in milliseconds."""
    times_s = []
    for workload in workloads:
        start_s = np.array([time.perf_counter(), time.process_time()])
        workload()
        times_s.append([time.perf_counter(), time.process_time()] - start_s)
    return 1000 * np.array(times_s)


def print_row(label: str, times_ms: np.ndarray) -> None:
    baseline_ms = times_ms[0]
    cells = [f"{baseline_ms[0]:.1f} ms"]
    cells += ["{:+.0%} ({:+.0%})".format(*(case_ms / baseline_ms - 1)) for case_ms in times_ms[1:]]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--frames", type=int, default=150)
    parser.add_argument("--runs", type=int, default=3, help="runs of each file, of which the median is shown")
    options = parser.parse_args()
    print("| Workload | A frame, without fill | With `--fill` | With `--fill --crop 1` |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "in.mp4")
        inputs = ["-stream_loop", "-1", "-i", f"file:{options.clip.resolve()}", "-frames:v", str(options.frames)]
        outputs = ["-s", "1920x1080", "-an", "-crf", "18", "-preset", "veryfast", source]
        subprocess.run(["ffmpeg", "-v", "error", *inputs, *outputs], check=True)
        run_job = partial(stabilize_file, source, Path(directory, "out.mp4"), force=True)
        for mode in ("live", "buffered", "offline"):
            jobs = [partial(run_job, mode=mode, crop=crop, fill=fill) for crop, fill in CASES]
            times_ms = np.median([time_workloads(jobs) for _ in range(options.runs)], 0)
            print_row(f"`nndvs stabilize`, {mode}", times_ms / options.frames)
        for mode in ("live", "buffered"):
            stabilizers = [Stabilizer(crop=crop, mode=mode, fill=fill) for crop, fill in CASES]
            frame_times_ms = [
                time_workloads(
                    [partial(stabilizer.process, frame.planes, frame.timestamp_s) for stabilizer in stabilizers]
                )
                for frame in read_frames(source)
            ]
            print_row(f"`process`, {mode}, YUV", np.mean(frame_times_ms, 0))


if __name__ == "__main__":
    main()
