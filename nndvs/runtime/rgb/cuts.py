"""Cut detection by block matching on thumbnails."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, product

import cv2
import numpy as np

THUMBNAIL_SIZE = (96, 54)
BLOCK_SIZE = (24, 15)
SEARCH_RADII = (18, 12)
_BLOCK_ORIGINS = list(product(range(6, 67, 20), range(4, 36, 15)))
# Consecutive frames with a lower `compute_similarity` belong to different shots.
MIN_SIMILARITY = 0.5
# A block with no texture carries no information, and one or two textured blocks match anywhere by chance.
MIN_BLOCK_DEVIATION = 0.01
MIN_BLOCK_COUNT = 4


def split_shots[Item](frames: Iterable[Item], get_thumbnail: Callable[[Item], np.ndarray]) -> Iterator[Iterator[Item]]:
    """Return the runs of `frames` between cuts. `get_thumbnail` returns float gray of `THUMBNAIL_SIZE`, in [0, 255]."""
    previous: np.ndarray | None = None
    shot_index = 0

    def get_shot_index(frame: Item) -> int:
        nonlocal previous, shot_index
        current = _apply_band_pass(get_thumbnail(frame))
        if previous is not None and compute_similarity(previous, current) < MIN_SIMILARITY:
            shot_index += 1
        previous = current
        return shot_index

    return (shot for _, shot in groupby(frames, get_shot_index))


def _apply_band_pass(thumbnail: np.ndarray) -> np.ndarray:
    """Remove the low frequencies, in which any two landscapes correlate, and compress the contrast."""
    detail = cv2.GaussianBlur(thumbnail, (0, 0), 0.6) - cv2.GaussianBlur(thumbnail, (0, 0), 2)
    return np.asarray(detail / (np.abs(detail) + 3))


def compute_similarity(previous: np.ndarray, current: np.ndarray) -> float:
    """Return the mean correlation of the best two thirds of the blocks, at their best common shift. At most 1."""
    width, height = BLOCK_SIZE
    radius_x, radius_y = SEARCH_RADII
    padded = cv2.copyMakeBorder(current, radius_y, radius_y, radius_x, radius_x, cv2.BORDER_REFLECT)
    correlations = []
    for left, top in _BLOCK_ORIGINS:
        block = previous[top : top + height, left : left + width]
        if block.std() > MIN_BLOCK_DEVIATION:
            search_region = padded[top : top + height + 2 * radius_y, left : left + width + 2 * radius_x]
            correlation = cv2.matchTemplate(search_region, block, cv2.TM_CCOEFF_NORMED)
            # A block may deviate from the common shift by a pixel, as under roll or parallax.
            correlations.append(cv2.dilate(correlation, np.ones((3, 3))))
    if not correlations:
        return 0
    best_correlations = np.sort(correlations, axis=0)[len(correlations) // 3 :]
    return float(best_correlations.sum(0).max() / max(len(best_correlations), MIN_BLOCK_COUNT))
