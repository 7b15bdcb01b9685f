"""Operations on a guide: a fine field of colors times their weights, with the weights as its last channel."""

from itertools import chain

import cv2
import numpy as np

from nndvs.runtime.fill.fields import FINE_SIZE, resize_field
from nndvs.runtime.fill.frame import SourceFrame

# Between these weights, the fill goes from the smooth extension to another frame's pixels. The lower one is
# nearly 0.5, the interpolated weight at the edge of what was seen, so that stale pixels beyond that edge stay hidden.
OPACITY_RANGE = (0.4, 0.9)
# Each mipmap level counts this much less than the finer one, so the nearest known colors dominate.
LEVEL_WEIGHT_RATIO = 0.03
LEVEL_COUNT = 6


def compute_opacity(weight: np.ndarray) -> np.ndarray:
    """Return the opacity, from 0 to 1, with which content of `weight` is drawn over the smooth extension."""
    low, high = OPACITY_RANGE
    return np.asarray(np.clip((weight - low) / (high - low), 0, 1))


def apply_gain(guide: np.ndarray, frame: SourceFrame, gain: float) -> None:
    """Change the exposure of `guide`, which has the channels of `frame`, in place."""
    transforms = chain.from_iterable(frame.compute_level_transforms(gain))
    for channel, (scale, offset) in zip(guide[:-1], transforms, strict=True):
        cv2.addWeighted(channel, scale, guide[-1], offset, 0, channel)


def extend_guide(guide: np.ndarray) -> np.ndarray:
    """Return a smooth field of colors that is defined everywhere, and follows `guide` where that has weight."""
    # With the channels interleaved, each level takes one call.
    levels = [cv2.merge(list(resize_field(guide, FINE_SIZE // 2)))]
    while len(levels) < LEVEL_COUNT:
        levels.append(cv2.resize(levels[-1], None, fx=0.5, fy=0.5))
    total = levels.pop()
    for finer in reversed(levels):
        total = cv2.scaleAdd(cv2.resize(total, finer.shape[:2]), LEVEL_WEIGHT_RATIO, finer)
    total = resize_field(np.array(cv2.split(total)), FINE_SIZE)
    return np.asarray(total[:-1] / total[-1])
