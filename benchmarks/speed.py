"""Compare the speed of nndvs with other stabilizers. The tools run interleaved on one clip, and medians are compared.

    pip install -c constraints.txt ".[peers]"
    python benchmarks/speed.py CLIP... [--only frames|files] [--sizes 360 1080 2160]

Requires an ffmpeg build with vid.stab. Clips are looped and scaled as needed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from vidgear.gears.stabilizer import Stabilizer as VidGearStabilizer

from nndvs import Stabilizer
from nndvs.bundle.reader import Bundle
from nndvs.runtime.downsample import downsample_frame
from nndvs.runtime.loading import SHIPPED_BUNDLES
from nndvs.runtime.stream import MotionStream
from nndvs.validation.closed_loop import get_ping_pong_indices
from nndvs.video import read_frames, to_rgb

FRAME_COUNT = 100
ITERATION_COUNT = 330
WARMUP_COUNT = 30
FRAME_INDICES = get_ping_pong_indices(FRAME_COUNT, ITERATION_COUNT)
# Maps a frame height to the clip's duration in seconds and the number of iterations.
FILE_CASES = {360: (30, 3), 1080: (15, 3), 2160: (30, 1)}
ENCODER_ARGUMENTS = ("-an", "-c:v", "libx264", "-crf", "18", "-preset", "veryfast")

# The work of one iteration. It takes the iteration's index.
type Workload = Callable[[int], object]


def time_interleaved(workloads: dict[str, Workload], iteration_count: int, warmup_count: int) -> dict[str, list[float]]:
    """Run `workloads` round-robin, and return each one's durations in seconds after the first `warmup_count`."""
    times_s: dict[str, list[float]] = {name: [] for name in workloads}
    for iteration in range(iteration_count):
        for name, workload in workloads.items():
            start_s = time.perf_counter()
            workload(iteration)
            times_s[name].append(time.perf_counter() - start_s)
    return {name: durations_s[warmup_count:] for name, durations_s in times_s.items()}


def print_rows(clip: Path, times_s: dict[str, list[float]], baseline: str, unit: str = "ms") -> None:
    """Print one row for each entry of `times_s` against the entry `baseline`, in `unit` ("ms" or "s")."""
    scale = 1000 if unit == "ms" else 1
    baseline_p50 = np.median(times_s[baseline]) * scale
    for name, durations_s in times_s.items():
        if name == baseline:
            continue
        p50, p99 = np.percentile(durations_s, [50, 99]) * scale
        speedup = f"{baseline_p50 / p50:.2f}x"
        tail_ratio = f"{p99 / p50:.2f}" if unit == "ms" else ""
        cells = [clip.stem, name, f"{p50:.1f} {unit}", baseline, f"{baseline_p50:.1f} {unit}", speedup, tail_ratio]
        print("|", " | ".join(cells), "|", flush=True)


def compare_graphs_with_klt(clip: Path, bgr_frames: Sequence[np.ndarray]) -> None:
    """Time both graphs against classical feature tracking, each on one thread."""
    grays = [cv2.cvtColor(cv2.resize(frame, (640, 360)), cv2.COLOR_BGR2GRAY) for frame in bgr_frames]
    downsampled_frames = [downsample_frame(gray, 256, 144) for gray in grays]

    def estimate_homography(iteration: int) -> None:
        previous = grays[FRAME_INDICES[iteration - 1]]
        current = grays[FRAME_INDICES[iteration]]
        corners = cv2.goodFeaturesToTrack(previous, 500, 0.01, 8)
        cv2.findHomography(corners, cv2.calcOpticalFlowPyrLK(previous, current, corners, None)[0], cv2.RANSAC)

    def create_graph_workload(bundle: Path) -> Workload:
        stream = MotionStream(Bundle.open(bundle).load(threads=1))
        return lambda iteration: stream.push(downsampled_frames[FRAME_INDICES[iteration]], None, 0.9, 16 / 9)

    baseline = "500 corners, KLT and RANSAC"
    workloads = {
        "Both graphs, ONNX Runtime, one thread": create_graph_workload(SHIPPED_BUNDLES / "live"),
        "Both graphs, LiteRT, one thread": create_graph_workload(SHIPPED_BUNDLES / "live-tflite"),
        baseline: estimate_homography,
    }
    previous_thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    print_rows(clip, time_interleaved(workloads, ITERATION_COUNT, WARMUP_COUNT), baseline)
    cv2.setNumThreads(previous_thread_count)


def compare_process_with_vidgear(clip: Path, bgr_frames: Sequence[np.ndarray], width: int, height: int) -> None:
    """Time `Stabilizer.process` on each pixel format against VidGear on BGR, at `width` x `height`."""
    resized_frames = [cv2.resize(frame, (width, height)) for frame in bgr_frames]
    i420_frames = (cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420) for frame in resized_frames)
    yuv_frames = [(i420[:height], *i420[height:].reshape(2, height // 2, width // 2)) for i420 in i420_frames]
    nv12_frames = [(y, cv2.merge([u, v])) for y, u, v in yuv_frames]

    def create_workload(process_frame: Callable[[Any], object], frames: Sequence[Any]) -> Workload:
        return lambda iteration: process_frame(frames[FRAME_INDICES[iteration]])

    workloads = {
        f"`process`, {width}x{height} {pixel_format}": create_workload(Stabilizer().process, frames)
        for pixel_format, frames in {"BGR": resized_frames, "YUV": yuv_frames, "NV12": nv12_frames}.items()
    }
    workloads["VidGear"] = create_workload(VidGearStabilizer().stabilize, resized_frames)
    print_rows(clip, time_interleaved(workloads, ITERATION_COUNT, WARMUP_COUNT), "VidGear")


def compare_files_with_vidstab(clip: Path, working_directory: Path, height: int) -> None:
    """Time `nndvs stabilize` and a plain transcode against both passes of vid.stab, as whole processes."""
    run_command = partial(subprocess.run, cwd=working_directory, check=True, capture_output=True)
    ffmpeg = ["ffmpeg", "-nostdin", "-y"]
    size = f"{height * 16 // 9}x{height}"
    duration_s, iteration_count = FILE_CASES[height]
    looped_input = ["-stream_loop", "-1", "-i", f"file:{clip.resolve()}", "-t", str(duration_s)]
    run_command([*ffmpeg, *looped_input, "-s", size, *ENCODER_ARGUMENTS, "in.mp4"])

    def run_nndvs(mode: str, _: int) -> None:
        run_command([sys.executable, "-m", "nndvs", "stabilize", "in.mp4", "-o", "out.mp4", "--force", "--mode", mode])

    def run_transcode(_: int) -> None:
        run_command([*ffmpeg, "-i", "in.mp4", *ENCODER_ARGUMENTS, "out.mp4"])

    def run_vidstab(_: int) -> None:
        run_command([*ffmpeg, "-i", "in.mp4", "-vf", "vidstabdetect", "-f", "null", "-"])
        run_command([*ffmpeg, "-i", "in.mp4", "-vf", "vidstabtransform", *ENCODER_ARGUMENTS, "out.mp4"])

    modes = ["live", "offline"] if height < 2160 else ["live"]
    workloads = {f"`nndvs stabilize`, {mode}, {size}": partial(run_nndvs, mode) for mode in modes}
    workloads[f"A plain transcode, {size}"] = run_transcode
    workloads["vid.stab"] = run_vidstab
    print_rows(clip, time_interleaved(workloads, iteration_count, warmup_count=0), "vid.stab", "s")


def load_bgr_frames(clip: Path) -> list[np.ndarray]:
    """Return `FRAME_COUNT` frames of `clip`. A shorter clip is played forward and backward."""
    frames = [to_rgb(frame)[..., ::-1].copy() for frame in islice(read_frames(clip), FRAME_COUNT)]
    return [frames[index] for index in get_ping_pong_indices(len(frames), FRAME_COUNT)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", nargs="+", type=Path)
    parser.add_argument("--only", choices=["frames", "files"], help="run only the per-frame or the whole-file cases")
    heights = list(FILE_CASES)
    parser.add_argument("--sizes", nargs="+", type=int, choices=heights, default=heights, help="heights of the files")
    options = parser.parse_args()
    print("| Clip | Workload | Time | Baseline | Time | Speedup | p99 over p50 |\n|---|---|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        if options.only != "files":
            for clip in options.clips:
                bgr_frames = load_bgr_frames(clip)
                compare_graphs_with_klt(clip, bgr_frames)
                for width, height in ((640, 360), (1920, 1080)):
                    compare_process_with_vidgear(clip, bgr_frames, width, height)
        if options.only != "frames":
            for height in options.sizes:
                for clip in options.clips:
                    compare_files_with_vidstab(clip, Path(directory), height)


if __name__ == "__main__":
    main()
