"""A validated input frame: packed RGB, BGR, RGBA or BGRA, or YUV planes."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Protocol, Self

import cv2
import numpy as np

from nndvs.errors import FrameError
from nndvs.runtime.downsample import downsample_frame
from nndvs.runtime.mesh import transpose_mesh
from nndvs.runtime.warp import Interpolation, warp_plane

MAX_SIDE = 16384
Planes = tuple[np.ndarray, ...]
_ALL_UINT8 = {np.dtype(np.uint8)}
_ALL_UINT16 = {np.dtype(np.uint16)}
_EXPECTED_LAYOUTS = (
    "Expected an HxWx3 uint8 array, one of HxWx4, or a tuple of planes: (Y, U, V), or (Y, UV) with UV as hxwx2"
)


class DecodedFrame(Protocol):
    """A frame from a video file."""

    @property
    def planes(self) -> Planes: ...
    @property
    def bit_depth(self) -> int: ...
    @property
    def pixel_aspect(self) -> float: ...
    @property
    def alpha(self) -> np.ndarray | None: ...


class Image:
    """Takes the arguments of `Stabilizer.process`, and raises `FrameError` if one is invalid. It copies no pixels."""

    def __init__(
        self, frame: np.ndarray | Sequence[np.ndarray], bit_depth: int | None = None, pixel_aspect: float = 1.0
    ) -> None:
        self.is_packed = not isinstance(frame, tuple | list)
        self.planes: Planes = tuple([frame] if self.is_packed else frame)  # type: ignore[list-item]
        self._check_planes()
        height, width = self.planes[0].shape[:2]
        if not 1 <= min(height, width) <= max(height, width) <= MAX_SIDE:
            raise FrameError(f"Expected sides from 1 to {MAX_SIDE} pixels, got {width}x{height}.")
        is_uint16 = self.planes[0].dtype == np.uint16
        if bit_depth not in (range(9, 17) if is_uint16 else (None, 8)):
            raise FrameError(f"Expected bit_depth 8 with uint8 or 9 to 16 with uint16 (P010 is 16), got {bit_depth}.")
        if not (math.isfinite(pixel_aspect) and pixel_aspect > 0):
            raise FrameError(f"Expected a positive pixel_aspect, got {pixel_aspect}.")
        self._level_scale = 2 ** ((bit_depth or 8) - 8)  # stored levels in one 8-bit level
        self.max_level = 256 * self._level_scale - 1
        display_width = width * pixel_aspect
        self.is_portrait = height > display_width
        self.aspect = max(display_width / height, height / display_width)
        #: The width and height of each warped plane, if they differ from the plane's own.
        self.output_sizes: tuple[tuple[int, int], ...] | None = None

    @classmethod
    def from_frame(cls, frame: DecodedFrame) -> Self:
        """Wrap `frame`. Its alpha channel, if any, becomes the last plane and is warped with the others."""
        image = cls(frame.planes, frame.bit_depth, frame.pixel_aspect)
        if frame.alpha is not None:
            image.planes += (frame.alpha,)
        return image

    def _check_planes(self) -> None:
        if not all(isinstance(plane, np.ndarray) for plane in self.planes):
            actual = ", ".join(type(plane).__name__ for plane in self.planes[:4])
            raise FrameError(f"{_EXPECTED_LAYOUTS}; got {actual}.")
        channels = [plane.shape[2:] if plane.ndim > 1 else None for plane in self.planes]
        dtypes = {plane.dtype for plane in self.planes}
        if self.is_packed:
            is_valid = channels in ([(3,)], [(4,)]) and dtypes == _ALL_UINT8
        else:
            is_valid = channels in ([()], [(), (2,)], [(), (), ()]) and dtypes in (_ALL_UINT8, _ALL_UINT16)
        is_valid = is_valid and all(
            _is_subsampled_side(chroma_side, luma_side)
            for plane in self.planes[1:]
            for chroma_side, luma_side in zip(plane.shape, self.planes[0].shape, strict=False)
        )
        if not is_valid or not all(plane.size for plane in self.planes):
            actual = ", ".join(f"{'x'.join(map(str, plane.shape))} {plane.dtype}" for plane in self.planes[:4])
            raise FrameError(f"{_EXPECTED_LAYOUTS}; got {actual or 'no planes'}.")

    def copy_planes(self) -> None:
        """Replace the planes with copies, because a camera reuses its buffers."""
        self.planes = tuple(plane.copy() for plane in self.planes)

    def downsample_gray(self, width: int, height: int) -> np.ndarray:
        """Return the estimator's input: float32 gray in [0, 255]. A portrait image is transposed."""
        if self.is_portrait:
            return cv2.transpose(downsample_frame(self.planes[0], height, width, self._level_scale))
        return downsample_frame(self.planes[0], width, height, self._level_scale)

    def orient_mesh(self, mesh: np.ndarray) -> np.ndarray:
        """Convert `mesh` from the graphs' landscape orientation to this image's."""
        return transpose_mesh(mesh) if self.is_portrait else mesh

    def warp_planes(self, mesh: np.ndarray, interpolation: Interpolation = "linear") -> Planes:
        """Return new planes, sampled at `mesh`: [rows, columns, 2] source positions in [0, 1]."""
        # OpenCV copies an array whose pixels are not contiguous; do that once, not for each cell.
        planes = (
            plane if plane[0].flags.c_contiguous and plane.strides[0] > 0 else plane.copy() for plane in self.planes
        )
        warped_planes = tuple(
            warp_plane(plane, mesh, interpolation, output_size=size)
            for plane, size in zip_longest(planes, self.output_sizes or ())
        )
        return self.clip_overshoot(warped_planes, interpolation)

    def clip_overshoot(self, warped_planes: Planes, interpolation: Interpolation) -> Planes:
        """Return `warped_planes`, clipped in place to this image's bit depth, which cubic interpolation exceeds."""
        if interpolation == "cubic" and self._level_scale > 1:
            for plane in warped_planes:
                np.minimum(plane, self.max_level, out=plane)
        return warped_planes


def _is_subsampled_side(chroma_side: int, luma_side: int) -> bool:
    """Return whether `chroma_side` is `luma_side` divided by 1, 2 or 4, rounded either way."""
    factor = min((1, 2, 4), key=lambda factor: abs(luma_side / factor - chroma_side))
    return chroma_side in (luma_side // factor, math.ceil(luma_side / factor))
