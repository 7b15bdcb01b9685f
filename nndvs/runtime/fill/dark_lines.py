"""Repairing the dark outermost lines that some files have. They would show as a line across a filled output."""

import math
from collections.abc import Iterable

import numpy as np

from nndvs.runtime.image import Image, Planes

MAX_LINE_COUNT = 2
# A line is dark if most of it is this many 8-bit levels below the first line that is assumed clean.
MIN_DARKNESS_LEVELS = 4
_SAMPLE_COUNT = 31


def repair_dark_lines(image: Image) -> Planes:
    """Return the planes of `image`. If a side has dark lines, they are copies that repeat the nearest clean line."""
    line_count = count_dark_lines(image)
    if not line_count:
        return image.planes
    planes = tuple(plane.copy() for plane in image.planes)
    replace_outer_lines(planes, line_count / len(planes[0]))
    return planes


def count_dark_lines(image: Image) -> int:
    """Return the largest number of dark lines along any side of the first plane."""
    luma = image.planes[0][..., 1] if image.is_packed else image.planes[0]
    if min(luma.shape) < 16 * MAX_LINE_COUNT:
        return 0
    sides = [
        side[: MAX_LINE_COUNT + 1, np.arange(1, _SAMPLE_COUNT + 1) * side.shape[1] // (_SAMPLE_COUNT + 1)]
        for side in (luma, luma[::-1], luma.T, luma.T[::-1])
    ]
    lines = np.array(sides, np.float32) * (256 / (image.max_level + 1))
    medians = np.sort(lines[:, -1:] - lines[:, :-1])[..., _SAMPLE_COUNT // 2]
    return int((medians > MIN_DARKNESS_LEVELS).sum(1).max())


def replace_outer_lines(planes: Iterable[np.ndarray], depth: float) -> None:
    """Repeat the nearest inner line over each side of `planes`, in place. `depth` is a fraction of the height."""
    for plane in planes:
        # The tolerance is for a chroma plane whose height is rounded up.
        count = min(math.ceil(depth * len(plane) - 0.1), (min(plane.shape[:2]) - 1) // 2)
        if count > 0:
            plane[:count] = plane[count]
            plane[-count:] = plane[-count - 1]
            plane[:, :count] = plane[:, count, None]
            plane[:, -count:] = plane[:, -count - 1, None]
