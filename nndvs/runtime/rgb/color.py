"""Conversions between a YUV frame and the regressor's RGB. The planes are never re-encoded from RGB."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from nndvs.runtime.downsample import downsample_frame
from nndvs.runtime.image import Image, Planes

# The luma coefficients of red and blue.
_BT601 = (0.299, 0.114)
_BT709 = (0.2126, 0.0722)
_BT2020 = (0.2627, 0.0593)
_COEFFICIENTS_BY_MATRIX = {1: _BT709, 9: _BT2020, 10: _BT2020}


@dataclass(frozen=True)
class YuvFrame:
    """Y, U and V planes. `matrix` is the H.273 matrix coefficients code."""

    planes: Planes
    bit_depth: int = 8
    pixel_aspect: float = 1.0
    matrix: int = 1
    full_range: bool = False
    alpha: np.ndarray | None = None

    def with_planes(self, planes: Planes) -> Self:
        """Return a copy with other `planes`. A fourth plane is the alpha channel."""
        return replace(self, planes=planes[:3], alpha=planes[3] if len(planes) > 3 else None)

    @cached_property
    def image(self) -> Image:
        return Image.from_frame(self)

    @cached_property
    def _rgb_matrix(self) -> np.ndarray:
        """3x4: from (Y, U, V, 1) in stored levels to (R, G, B) in [0, 1]."""
        red, blue = _COEFFICIENTS_BY_MATRIX.get(self.matrix, _BT601)
        luma = np.array([red, 1 - red - blue, blue])
        to_yuv = np.array([luma, ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)])
        level_scale = 2 ** (self.bit_depth - 8)
        ranges = np.full(3, 256 * level_scale - 1) if self.full_range else np.array([219, 224, 224]) * level_scale
        matrix = np.linalg.inv(to_yuv) / ranges
        black = (0 if self.full_range else 16, 128, 128)
        return np.asarray(np.c_[matrix, -matrix @ black * level_scale], np.float32)

    def _convert_to_rgb(self, planes: list[np.ndarray]) -> np.ndarray:
        gains = self._rgb_matrix[:, :3]
        offsets = self._rgb_matrix[:, 3:, None]
        yuv = np.array(planes, np.float32)
        rgb: np.ndarray = np.tensordot(gains, yuv, 1)
        return np.asarray(rgb + offsets)

    def downsample_rgb(self, width: int, height: int) -> np.ndarray:
        """Return [3, height, width] RGB in [0, 1]. A portrait frame is transposed."""
        if self.image.is_portrait:
            return self._convert_to_rgb([downsample_frame(plane, height, width).T for plane in self.planes])
        return self._convert_to_rgb([downsample_frame(plane, width, height) for plane in self.planes])

    @cached_property
    def _upsampled_planes(self) -> list[np.ndarray]:
        luma, *chroma = self.planes
        return [luma, *(cv2.resize(plane, luma.shape[::-1]) for plane in chroma)]

    def crop_rgb(self, region: tuple[slice, slice]) -> np.ndarray:
        """Return [3, rows, columns] RGB in [0, 1], for `region` of the luma plane."""
        return self._convert_to_rgb([plane[region] for plane in self._upsampled_planes])

    def add_rgb_residual(self, rgb_residual: np.ndarray) -> Planes:
        """Return new planes with the [3, height, width] `rgb_residual` added."""
        planes = []
        for plane, weights in zip(self.planes, np.linalg.inv(self._rgb_matrix[:, :3]), strict=True):
            residual = np.tensordot(weights, rgb_residual, 1)
            residual = cv2.resize(residual, plane.shape[::-1], interpolation=cv2.INTER_AREA)
            planes.append(np.rint(plane + residual).clip(0, 2**self.bit_depth - 1).astype(plane.dtype))
        return tuple(planes)
