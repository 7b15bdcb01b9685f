"""The optimal warps for a whole clip, solved shot by shot in overlapping spans.

The spans keep time and memory linear in the clip's length. `span_solver` states the optimization problem.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nndvs.bundle.signals import DEFAULT_SMOOTHNESS
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.runtime.offline.span_solver import PathConfig, SpanSolver, get_outward_signs

SPAN_S = 20
OVERLAP_S = 4
MIN_SPAN_FRAMES = 100
MAX_SPAN_FRAMES = 4000
AUTO_CROP_RANGE = (0.75, 1.0)

FOLLOW = PathConfig(centering_ticks=(90, 90, 60, 40, 7, 7, 20, 20), travel_weight=4e-4)
TRIPOD = PathConfig(centering_ticks=(70, 70, 70, 70, 6, 6, 70, 70), damping_ticks=0.3)
# For measuring the margin that a clip needs: it keeps only motion slower than about 0.4 Hz.
_LOW_PASS = PathConfig(centering_ticks=(12, 12, 12, 6, 6, 6, 8, 8))


def build_follow_config(smoothness: float) -> PathConfig:
    """Return `FOLLOW` with its time constants scaled for `smoothness`, in [0, 1]."""
    scale = 250 ** (smoothness - DEFAULT_SMOOTHNESS)
    shift_and_roll = tuple(ticks * scale for ticks in FOLLOW.centering_ticks[:3])
    return replace(FOLLOW, centering_ticks=shift_and_roll + FOLLOW.centering_ticks[3:])


def find_required_crop(sequence: MotionSequence, tripod: bool = False) -> float:
    """Return the largest crop in `AUTO_CROP_RANGE` whose margin holds a smooth path for `sequence`.

    Unless `tripod` is true, 2% of the frames may still reach the margin.
    """
    warps = solve_warps(sequence, AUTO_CROP_RANGE[0], TRIPOD if tripod else _LOW_PASS)
    outward_signs = get_outward_signs(sequence.grid)
    used_margins = [(warp * outward_signs).max() for warp in warps]
    crop = 1 - np.percentile(used_margins, 100 if tripod else 98) / 50
    return float(np.floor(100 * np.clip(crop, *AUTO_CROP_RANGE)) / 100)


def solve_warps(sequence: MotionSequence, crop: float, config: PathConfig = FOLLOW) -> Iterator[np.ndarray]:
    """Yield each frame's [2, vertices] warp, in the unit and sign of a smoother's output, for the margin of `crop`."""
    for shot in sequence.split_shots():
        yield from _solve_shot(shot, crop, config)


def _solve_shot(shot: MotionSequence, crop: float, config: PathConfig) -> Iterator[np.ndarray]:
    frame_count = len(shot.motions)
    if frame_count < 3:  # too short to have an acceleration
        yield from np.zeros_like(shot.motions)
        return
    span_length = int(np.clip(SPAN_S * shot.fps, MIN_SPAN_FRAMES, MAX_SPAN_FRAMES))
    stride = span_length - span_length * OVERLAP_S // SPAN_S
    start = 0
    fixed_warps = shot.motions[:0]
    while start + span_length < frame_count:
        warps = SpanSolver(shot[start : start + span_length], crop).solve(config, fixed_warps)
        yield from warps[:stride]
        start += stride
        # Two frames of this span fix the next span's initial position and velocity.
        fixed_warps = warps[stride : stride + 2]
    yield from SpanSolver(shot[start:], crop).solve(config, fixed_warps)
