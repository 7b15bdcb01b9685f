"""Refining the alignment of two gray thumbnails, by Lucas-Kanade at the nodes of a regular grid.

The estimator follows the background, but what crosses the frame's edge is often nearer, or moves by itself.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import cv2
import numpy as np

from nndvs.geometry import build_interpolation_matrix

NODE_SPACING_PX = 16
LEVEL_STRIDES = (2, 2, 1)
# The pyramid level of each iteration. Level 0 is the thumbnail.
ITERATION_LEVELS = (2, 1, 1, 0)
# A residual of about this many pixels of each level is taken for noise, and shrunk.
NOISE_PX = (0.07, 0.2, 0.2)
# The damping of a step: a squared gradient, in gray levels per pixel, plus a fraction of the window's own. The second
# keeps a node from sliding along a straight edge.
DAMPING = 0.25
RELATIVE_DAMPING = 0.05
PRIOR = 0.1  # the pull of the residual toward zero, relative to the damping
MAX_STEP_PX = 1.5
NOISE_LEVELS = 1.5
# Gray levels outside this range may be clipped, so they do not follow the exposure.
UNCLIPPED_RANGE = (20, 235)
MIN_GAIN_NODE_COUNT = 16


class Level(NamedTuple):
    """One level of a pyramid. Only every `stride`-th pixel of each axis is compared."""

    image: np.ndarray
    stride: int
    samples: np.ndarray  # [3, rows, columns]: the gray level and its x and y gradients, at the compared pixels


class Pyramid:
    """A gray thumbnail and two halvings of it, each slightly blurred."""

    def __init__(self, gray: np.ndarray) -> None:
        #: [2, rows, columns]: x and y of each node, from 0 to 1.
        self.node_positions = _get_node_positions(*gray.shape)
        self.levels = []
        for stride in LEVEL_STRIDES:
            image = cv2.GaussianBlur(gray, (3, 3), 0, borderType=cv2.BORDER_REPLICATE)
            # The outermost pixels are left out, since their blur and gradient are one-sided.
            rows = image[1:-1:stride]
            columns = image[:, 1:-1:stride]
            samples = np.empty((3, len(rows), columns.shape[1]), np.float32)
            samples[0] = rows[:, 1:-1:stride]
            np.subtract(rows[:, 2::stride], rows[:, :-2:stride], out=samples[1])
            np.subtract(columns[2::stride], columns[:-2:stride], out=samples[2])
            samples[1:] /= 2
            self.levels.append(Level(image, stride, samples))
            gray = cv2.resize(gray, None, fx=0.5, fy=0.5)

    @cached_property
    def sharpness(self) -> float:
        """A positive value that motion blur lowers."""
        return 1 + float(np.square(self.levels[0].samples[1:]).mean())


@dataclass(frozen=True)
class Alignment:
    """The result of `align_pyramids`."""

    residual: np.ndarray  # [2, rows, columns]: the correction of each node's position
    error_px: np.ndarray  # [rows, columns]: the misalignment that the remaining difference implies, in thumbnail pixels
    gain: float  # the target's exposure over the source's


def align_pyramids(source: Pyramid, target: Pyramid, positions: np.ndarray) -> Alignment:
    """Refine `positions`, which are [2, rows, columns]: where each node of `source` is in `target`."""
    residual = np.zeros_like(positions)
    gain = None
    for level in ITERATION_LEVELS:
        image, stride, samples = source.levels[level]
        height, width = image.shape
        size = np.array([width, height], np.float32)[:, None, None]
        row_weights = _get_node_weights(height, stride, positions.shape[1])
        column_weights = _get_node_weights(width, stride, positions.shape[2])
        x, y = row_weights @ (((positions + residual) * size - 0.5) @ column_weights.T)
        moved = cv2.remap(target.levels[level].image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        mask = ((x >= 1) & (x <= width - 2) & (y >= 1) & (y <= height - 2)).astype(np.float32)
        if gain is None:
            gain = _measure_gain(row_weights.T @ np.array([moved * mask, samples[0] * mask, mask]) @ column_weights)
        terms = samples * mask  # the difference, and the gradients
        terms[0] -= cv2.multiply(moved, mask, scale=1 / gain)
        products = np.empty((6, *mask.shape), np.float32)
        np.multiply(terms[1], terms[1:], out=products[:2])
        np.square(terms[2], out=products[2])
        np.multiply(terms[0], terms[1:], out=products[3:5])
        products[5] = np.square(terms[0]) - mask * NOISE_LEVELS**2
        means = row_weights.T @ products @ column_weights / ((NODE_SPACING_PX >> level) / stride) ** 2
        residual = _update_residual(residual * size, means, NOISE_PX[level]) / size
    assert gain is not None
    error_px = np.sqrt(np.maximum(means[5], 0) / (means[0] + means[2] + DAMPING))
    return Alignment(residual, error_px, gain)


def _update_residual(residual_px: np.ndarray, means: np.ndarray, noise_px: float) -> np.ndarray:
    """Take one damped Gauss-Newton step. `means` are of xx, xy, yy, xd and yd: gradients and difference."""
    damping = DAMPING + RELATIVE_DAMPING * (means[0] + means[2])
    xx = means[0] + damping
    xy = means[1]
    yy = means[2] + damping
    rhs_x, rhs_y = means[3:5] - PRIOR * damping * residual_px
    step_px = np.array([yy * rhs_x - xy * rhs_y, xx * rhs_y - xy * rhs_x]) / (xx * yy - xy * xy)
    residual_px = residual_px + np.clip(step_px, -MAX_STEP_PX, MAX_STEP_PX)
    squared_px = np.square(residual_px).sum(0)
    return np.asarray(residual_px * (squared_px / (squared_px + noise_px**2)))


def _measure_gain(sums: np.ndarray) -> float:
    """Return the median ratio of two images' local means, or 1 if too few are unclipped.

    `sums` is [3, rows, columns]: the weighted sum of each image around each node, and the sum of the weights.
    """
    low, high = UNCLIPPED_RANGE
    is_valid = ((sums[:2] > low * sums[2]) & (sums[:2] < high * sums[2])).all(0)
    ratios = np.sort(sums[0, is_valid] / sums[1, is_valid])
    return float(ratios[len(ratios) // 2]) if len(ratios) >= MIN_GAIN_NODE_COUNT else 1.0


@cache
def _get_node_positions(height: int, width: int) -> np.ndarray:
    axes = (np.linspace(0, 1, side // NODE_SPACING_PX + 1, dtype=np.float32) for side in (width, height))
    return np.stack(np.meshgrid(*axes))


@cache
def _get_node_weights(pixel_count: int, stride: int, node_count: int) -> np.ndarray:
    """Return [compared pixels, node_count]: the weight of each node in the linear interpolation at each pixel."""
    weights = build_interpolation_matrix(node_count, 2 * pixel_count + 1)[1::2]
    return weights[1:-1:stride].astype(np.float32)
