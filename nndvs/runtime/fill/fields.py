"""Low-resolution fields around a frame, and their resampling.

A position is in frame widths and heights, so the frame spans [0, 1]. A field is a float32 array of
[channels, size, size] that spans [-MARGIN, 1 + MARGIN] like a texture: its values are at the texel centers, and
sampling is bilinear with clamp-to-edge. A set of positions is a field with the channels x and y.
"""

import math
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

MARGIN = 0.125
EXTENT = 1 + 2 * MARGIN
COARSE_SIZE = 32  # for motion
FINE_SIZE = 128  # for colors and weights
INVERSION_STEP_COUNT = 5


@cache
def get_texel_positions(size: int) -> np.ndarray:
    """Return [2, size, size]: the position of each texel of a field. The array is cached; do not modify it."""
    centers = ((np.arange(size) + 0.5) * EXTENT / size - MARGIN).astype(np.float32)
    return np.stack(np.meshgrid(centers, centers))


def sample_texels(channels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Sample each of `channels` at `indices`, which are [2, rows, columns] fractional column and row indices."""
    samples = np.empty((len(channels), *indices.shape[1:]), np.float32)
    for channel, sample in zip(channels, samples, strict=True):
        cv2.remap(channel, indices[0], indices[1], cv2.INTER_LINEAR, sample, cv2.BORDER_REPLICATE)
    return samples


def sample_field(field: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the values of `field` at `positions`."""
    scale = field.shape[1] / EXTENT
    return sample_texels(field, positions * scale + (MARGIN * scale - 0.5))


def sample_thumbnail(thumbnail: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the values at `positions` of a [channels, height, width] image that spans the frame."""
    size = np.array(thumbnail.shape[:0:-1], np.float32)[:, None, None]
    return sample_texels(thumbnail, positions * size - 0.5)


def resize_field(field: np.ndarray, size: int) -> np.ndarray:
    """Resample `field` bilinearly to `size`. Halving it gives the mean of each four texels, as in a mipmap."""
    resized = np.empty((len(field), size, size), np.float32)
    for channel, target in zip(field, resized, strict=True):
        cv2.resize(channel, (size, size), target)
    return resized


def apply_displacement(displacement: np.ndarray) -> np.ndarray:
    """Return the position to which the coarse field `displacement` moves each texel of a fine field."""
    return np.asarray(get_texel_positions(FINE_SIZE) + resize_field(displacement, FINE_SIZE))


def invert_displacement(displacement: np.ndarray) -> np.ndarray:
    """Return the displacement that undoes the coarse field `displacement`, by fixed-point iteration."""
    inverse = -displacement
    for _ in range(INVERSION_STEP_COUNT - 1):
        inverse = -sample_field(displacement, get_texel_positions(COARSE_SIZE) + inverse)
    return inverse


def compute_edge_distance(positions: np.ndarray) -> np.ndarray:
    """Return each position's distance from the frame's edge: positive outside, and negative inside."""
    offsets = np.abs(positions - 0.5)
    return np.asarray(np.maximum(offsets[0], offsets[1]) - 0.5)


@dataclass(frozen=True)
class Region:
    """A rectangle of pixels in a plane. The plane's pixel (0, 0) has its top left corner at `origin`."""

    rows: slice
    columns: slice
    origin: tuple[float, float]
    pixel_size: tuple[float, float]

    @property
    def index(self) -> tuple[slice, slice]:
        return self.rows, self.columns

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def get_texel_index(self, size: int) -> tuple[slice, slice]:
        """Return the texels of a field of `size` that the pixels interpolate."""
        (x_step, left), (y_step, top) = self._get_texel_axes(size)
        height, width = self.shape
        rows, columns = (
            slice(min(max(int(start), 0), size - 1), max(int(start + step * count), 0) + 2)
            for start, step, count in ((top, y_step, height), (left, x_step, width))
        )
        return rows, columns

    def crop_to_nonzero(self, channel: np.ndarray) -> "Region | None":
        """Return the part in which one channel of a field interpolates to a nonzero value, or None if there is none."""
        texel_rows, texel_columns = self.get_texel_index(len(channel))
        left, top, width, height = cv2.boundingRect((channel[texel_rows, texel_columns] != 0).view(np.uint8))
        if not width:
            return None

        def crop_axis(pixels: slice, first_texel: int, texel_count: int, step: float, origin: float) -> slice:
            """An outermost texel also applies beyond the field."""
            start = math.ceil((first_texel - 1 - origin) / step) if first_texel else 0
            stop = math.ceil((first_texel + texel_count - origin) / step)
            is_last = first_texel + texel_count == len(channel)
            return slice(
                pixels.start + max(start, 0), pixels.stop if is_last else min(pixels.start + stop, pixels.stop)
            )

        x_axis, y_axis = self._get_texel_axes(len(channel))
        rows = crop_axis(self.rows, texel_rows.start + top, height, *y_axis)
        columns = crop_axis(self.columns, texel_columns.start + left, width, *x_axis)
        region = Region(rows, columns, self.origin, self.pixel_size)
        return region if min(region.shape) > 0 else None

    def upsample_channel(self, channel: np.ndarray) -> np.ndarray:
        """Return the value of one channel of a field at each pixel."""
        (x_step, left), (y_step, top) = self._get_texel_axes(len(channel))
        matrix = np.array([[x_step, 0, left], [0, y_step, top]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(channel, matrix, self.shape[::-1], None, flags, cv2.BORDER_REPLICATE)

    def _get_texel_axes(self, size: int) -> tuple[tuple[float, float], tuple[float, float]]:
        """Return, for x and y, a pixel's size in texels and the first pixel's fractional texel index."""
        scale = size / EXTENT
        width, height = self.pixel_size
        left = (self.origin[0] + (self.columns.start + 0.5) * width + MARGIN) * scale - 0.5
        top = (self.origin[1] + (self.rows.start + 0.5) * height + MARGIN) * scale - 0.5
        return (width * scale, left), (height * scale, top)
