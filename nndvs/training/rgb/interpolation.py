"""Stabilization by iterative frame interpolation (section 3 of the RGB regressor paper). Frames are HxWx3 uint8."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise, starmap, tee

import cv2
import numpy as np

from nndvs.runtime.rgb.window import MIDDLE_INDEX, WINDOW_FRAME_COUNT

# Maps two frames to the frame halfway between them.
Interpolator = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Maps an interpolated frame and the five original frames around its time to a restored frame.
RefineFunction = Callable[[np.ndarray, Sequence[np.ndarray]], np.ndarray]

ITERATIONS_PER_ROUND = 4
ROUND_COUNT = 5
TRIMMED_FRAME_COUNT = ITERATIONS_PER_ROUND * ROUND_COUNT // 2  # at each end of a shot


class FlowInterpolator:
    """Warps both frames halfway along OpenCV's DIS optical flow, and blends them."""

    def __init__(self) -> None:
        self._dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._dis.setFinestScale(1)
        self._dis.setVariationalRefinementIterations(2)

    def __call__(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        grays = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in (before, after)]
        flow: np.ndarray = self._dis.calc(grays[0], grays[1], None)  # type: ignore[call-overload]
        half_flow = np.array(cv2.split(flow / 2))
        half_flow = np.array([_remap(component, -half_flow) for component in half_flow])  # on the new frame's grid
        ones = np.ones(before.shape[:2], np.float32)
        # Near an edge, a pixel may be visible in only one of the frames.
        before_weights, after_weights = (
            _remap(ones, offsets, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT) + 1e-3 for offsets in (-half_flow, half_flow)
        )
        return cv2.blendLinear(_warp(before, -half_flow), _warp(after, half_flow), before_weights, after_weights)


def _warp(frame: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Mix cubic and linear sampling. OpenCV's cubic kernel alone sharpens, which compounds over twenty iterations."""
    return cv2.addWeighted(_remap(frame, offsets, cv2.INTER_CUBIC), 2 / 3, _remap(frame, offsets), 1 / 3, 0)


def _remap(
    image: np.ndarray, offsets: np.ndarray, interpolation: int = cv2.INTER_LINEAR, border: int = cv2.BORDER_REPLICATE
) -> np.ndarray:
    return cv2.remap(image, offsets[0], offsets[1], interpolation | cv2.WARP_RELATIVE_MAP, borderMode=border)


def interpolate_round(frames: Iterable[np.ndarray], interpolate: Interpolator) -> Iterator[np.ndarray]:
    """Apply one round of iterations, which trims two frames from each end.

    Each interpolates adjacent frames. Interpolating a frame's two neighbors would pass shake at half the frame rate.
    """
    for _ in range(ITERATIONS_PER_ROUND):
        frames = starmap(interpolate, pairwise(frames))
    return iter(frames)


def stabilize_frames(
    frames: Iterable[np.ndarray], interpolate: Interpolator, refine: RefineFunction
) -> Iterator[np.ndarray]:
    """Lazily stabilize `frames`, except the first and last `TRIMMED_FRAME_COUNT`."""
    stabilized, *copies = tee(frames, 1 + ROUND_COUNT)
    for round_number, originals in enumerate(copies, 1):
        first_index = round_number * ITERATIONS_PER_ROUND // 2 - MIDDLE_INDEX
        offset_copies = enumerate(tee(originals, WINDOW_FRAME_COUNT), first_index)
        windows = zip(*(islice(copy, start, None) for start, copy in offset_copies), strict=False)
        stabilized = map(refine, interpolate_round(stabilized, interpolate), windows)
    return stabilized
