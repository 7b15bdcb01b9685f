"""Score smoothers with no rendering: move each clip's tracked corners through the warps, and measure their shake.

Each cell is jitter and sway, output over input. Offline mode at a wide margin shows what the estimator and parallax
leave; offline mode at the default crop adds the margin; and a smoother adds its own choices and its short lookahead.

python benchmarks/smoothers.py CLIPS [--weights FILE...]
"""

import argparse
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from nndvs.evaluation.metrics import compute_sway
from nndvs.evaluation.tracking import track_points
from nndvs.geometry import compute_vertex_weights
from nndvs.jobs.measure import measure_motion
from nndvs.models.contract import torch_graphs
from nndvs.models.weights import load_estimator, load_smoother
from nndvs.runtime.image import Image
from nndvs.runtime.loading import load_graphs
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.runtime.offline.path import solve_warps
from nndvs.runtime.stream import Motion, MotionSmoother
from nndvs.video import find_videos, read_frames

CROP = 0.9
WIDE_MARGIN_CROP = 0.7
MAX_FRAME_COUNT = 300
WIDTH_PX = 640
# By frame index, [3, corners, 2]: positions in the previous frame, this one and the next, in [0, 1].
type Tracks = dict[int, np.ndarray]


def track_corners(grays: list[np.ndarray]) -> Tracks:
    tracks = {}
    for index in range(1, len(grays) - 1):
        corners = cv2.goodFeaturesToTrack(grays[index], 100, 0.003, 30)
        if corners is None:
            continue
        before, is_found_before = track_points(grays[index], grays[index - 1], corners[:, 0], levels=4)
        after, is_found_after = track_points(grays[index], grays[index + 1], corners[:, 0], levels=4)
        positions = np.stack([before, corners[:, 0], after])[:, is_found_before & is_found_after]
        if positions.size:
            tracks[index] = (positions + 0.5) / grays[index].shape[::-1]
    return tracks


def measure_shake(tracks: Tracks, sequence: MotionSequence, warps: np.ndarray, crop: float) -> np.ndarray:
    """Return the jitter and sway of `tracks` in the output of `warps`, in source frame widths."""
    accelerations = []
    shifts = []
    for index, positions in tracks.items():
        outputs = []
        for source, warp in zip(positions, warps[index - 1 : index + 2], strict=True):
            output = source
            for _ in range(3):  # A mesh maps the output to the source, so it is inverted by iteration.
                output = 0.5 + (source - 0.5 - compute_vertex_weights(output, sequence.grid) @ warp.T / 100) / crop
            outputs.append(output * (crop, crop / sequence.aspect))
        before, current, after = outputs
        accelerations.append(np.median(np.linalg.norm(before + after - 2 * current, axis=1)))
        shifts.append(np.median(after - current, axis=0))
    return np.array([np.mean(accelerations), compute_sway(np.cumsum(shifts, axis=0), sequence.fps)])


def compute_warps(smooth_motion: MotionSmoother, sequence: MotionSequence, lookahead: int) -> np.ndarray:
    motions = [*map(Motion, sequence.motions, sequence.confidences, sequence.intervals_s), *[None] * lookahead]
    return np.array([smooth_motion(motion, CROP, sequence.aspect) for motion in motions][lookahead:])


def print_row(name: str, scores: np.ndarray) -> None:
    print(f"| {name} |", " | ".join(f"{jitter:.3f}, {sway:.3f}" for jitter, sway in scores), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", type=Path, nargs="+", help="videos with no cut, or directories of them")
    parser.add_argument("--weights", type=Path, nargs="+", default=[], help="smoothers to add to the shipped ones")
    options = parser.parse_args()
    smoothers = {mode: load_graphs(None, mode) for mode in ("buffered", "live")}
    smoothers |= {path.stem: torch_graphs(load_estimator(), load_smoother(path)) for path in options.weights}
    print(f"| Clip | Offline, crop {WIDE_MARGIN_CROP} | Offline |", " | ".join(smoothers), "|")
    rows = []
    for video in find_videos(options.clips):
        frames = list(islice(read_frames(video), MAX_FRAME_COUNT))
        sequence = measure_motion(frames, smoothers["live"])
        size = (WIDTH_PX, round(WIDTH_PX / sequence.aspect))
        tracks = track_corners([Image.from_frame(frame).downsample_gray(*size).astype(np.uint8) for frame in frames])
        runs = [(np.array(list(solve_warps(sequence, crop))), crop) for crop in (WIDE_MARGIN_CROP, CROP)]
        for graphs in smoothers.values():
            runs.append((compute_warps(MotionSmoother(graphs), sequence, graphs.contract.lookahead), CROP))
        input_shake = measure_shake(tracks, sequence, np.zeros_like(sequence.motions), 1)
        rows.append(np.array([measure_shake(tracks, sequence, *run) for run in runs]) / input_shake)
        print_row(video.stem, rows[-1])
    print_row("Geometric mean", np.exp(np.log(rows).mean(0)))


if __name__ == "__main__":
    main()
