"""Rendering a mesh at an output size that differs from the source's.

The source is low-pass filtered to the output's Nyquist frequency, so that the warp samples it once without aliasing.
"""

import math
import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from numbers import Integral

import cv2
import numpy as np

from nndvs.errors import ArgumentError
from nndvs.geometry import build_extrapolation_matrix
from nndvs.runtime.fill.dark_lines import repair_dark_lines
from nndvs.runtime.fill.renderer import RenderTask
from nndvs.runtime.image import MAX_SIDE, Image, Planes
from nndvs.runtime.mesh import get_identity_mesh
from nndvs.runtime.warp import Interpolation

# A width and a height; the shorter side, with the source's aspect ratio; or the size of the crop in source pixels.
type OutputSize = tuple[int, int] | str
# The left, top, right and bottom of a rectangle, as fractions of a view.
type Window = tuple[float, float, float, float]

FULL_WINDOW = (0.0, 0.0, 1.0, 1.0)
_SIZE_PATTERN = re.compile(r"([0-9]{1,6})(?:x([0-9]{1,6})|p)")
_LANCZOS_RADIUS = 2
# In source pixels per output pixel. Below the first, the filter has no visible effect. From the second on, halving
# the source first keeps the filter short.
_MIN_FILTER_RATIO = 1.05
_MIN_HALVING_RATIO = 3.2


def check_output_size(name: str, size: OutputSize, min_side: int = 1, max_side: int = MAX_SIDE) -> OutputSize:
    """Return `size` as (width, height), "crop" or a string such as "1080p". Raises `ArgumentError` if it is invalid."""
    sides: tuple[object, ...] = ()
    if not isinstance(size, str):
        sides = size if len(size) == 2 else ()
    elif size == "crop":
        return size
    elif match := _SIZE_PATTERN.fullmatch(size.lower()):
        sides = tuple(int(side) for side in match.groups() if side)
    valid_sides = [int(side) for side in sides if isinstance(side, Integral) and min_side <= int(side) <= max_side]
    if not sides or len(valid_sides) < len(sides):
        raise ArgumentError(
            f"`{name}` must be a width and a height in [{min_side}, {max_side}] pixels such as 1920x1080, "
            f"a shorter side such as 1080p, or crop, got {size!r}."
        )
    return (valid_sides[0], valid_sides[1]) if len(sides) == 2 else f"{valid_sides[0]}p"


@dataclass(frozen=True)
class Viewport:
    """An output of `size` (width, height) pixels that shows `window` of a mesh's view."""

    size: tuple[int, int]
    window: Window = FULL_WINDOW

    @classmethod
    def from_size(cls, size: OutputSize, image: Image, crop: float) -> "Viewport":
        """Return the viewport of `image` for a result of `check_output_size`.

        Its pixels are square, except with "crop". With another aspect ratio than the image's, it shows the center.
        """
        if size == "crop":
            height, width = (_scale_side(side, crop) for side in image.planes[0].shape[:2])
            return cls((width, height))
        aspect = 1 / image.aspect if image.is_portrait else image.aspect
        if isinstance(size, str):
            short_side = int(size.removesuffix("p"))
            long_side = 2 * max(1, round(short_side * image.aspect / 2))
            size = (short_side, long_side) if image.is_portrait else (long_side, short_side)
        ratio = size[0] / size[1] / aspect
        left = (1 - min(ratio, 1)) / 2
        top = (1 - min(1 / ratio, 1)) / 2
        return cls(size, (left, top, 1 - left, 1 - top))

    def crop_mesh(self, mesh: np.ndarray) -> np.ndarray:
        """Return the mesh of this viewport's window of the view of `mesh`."""
        if self.window == FULL_WINDOW:
            return mesh
        column_matrix, row_matrix = (
            build_extrapolation_matrix(count, (count - 1) * np.linspace(start, stop, count))
            for count, start, stop in zip(mesh.shape[1::-1], self.window[:2], self.window[2:], strict=True)
        )
        return np.asarray(column_matrix @ np.tensordot(row_matrix, mesh, 1))

    def filter_image(self, image: Image, crop: float) -> Image:
        """Return a low-pass filtered copy of `image` that warps to this size. Chroma keeps its subsampling.

        The filter depends on the mean `crop` and not on a frame's mesh, so that the sharpness does not vary.
        """
        source_size = np.array(image.planes[0].shape[1::-1])
        ratios = source_size * crop * np.subtract(self.window[2:], self.window[:2]) / self.size
        filtered = copy(image)
        filtered.planes = tuple(_filter_plane(plane, ratios, image.max_level) for plane in image.planes)
        subsamplings = (np.rint(source_size / plane.shape[1::-1]) for plane in image.planes)
        filtered.output_sizes = tuple(
            (math.ceil(self.size[0] / columns), math.ceil(self.size[1] / rows)) for columns, rows in subsamplings
        )
        return filtered

    def render_image(self, image: Image, mesh: np.ndarray, crop: float, interpolation: Interpolation) -> Planes:
        """Like `image.warp_planes`, at this size. `crop` is the mean fraction of each side that `mesh` covers."""
        return self.filter_image(image, crop).warp_planes(self.crop_mesh(mesh), interpolation)

    def scale_image(self, image: Image) -> Planes:
        """Return the window of the whole `image`, at this size."""
        return self.render_image(image, get_identity_mesh(2, 2, 1), 1, "cubic")


def resize_task(task: RenderTask, get_viewport: Callable[[Image], Viewport], crop: float, fill: bool) -> RenderTask:
    """Return `task` for another output size. Tasks share their frames, so each frame's image is replaced once."""
    viewport = get_viewport(task.frame.image)
    for frame in (task.frame, *task.next_frames):
        if frame.image.output_sizes is None:
            if fill:  # The filter would spread dark lines into the image.
                frame.image.planes = repair_dark_lines(frame.image)
                frame.gray = None
            frame.image = get_viewport(frame.image).filter_image(frame.image, crop)
    return task._replace(mesh=viewport.crop_mesh(task.mesh))


def _scale_side(side: int, crop: float) -> int:
    """Return `crop` of `side`, rounded down to an even number for subsampled chroma."""
    return side if crop == 1 else min(side, 2 * max(1, math.floor(side * crop / 2 + 1e-6)))


def _filter_plane(plane: np.ndarray, ratios: np.ndarray, max_level: int) -> np.ndarray:
    """Return `plane` band-limited for sampling at intervals of `ratios` (x, y) pixels. It may be smaller."""
    if ratios.max() < _MIN_FILTER_RATIO:
        return plane
    plane = np.ascontiguousarray(plane)
    while (is_halved := (ratios >= _MIN_HALVING_RATIO) & (np.array(plane.shape[1::-1]) > 1)).any():
        # With the mean of each pair, this is the kernel [1, 3, 3, 1] / 8.
        plane = cv2.GaussianBlur(plane, np.where(is_halved, 3, 1).tolist(), 0, borderType=cv2.BORDER_REPLICATE)
        divisors = np.where(is_halved, 2, 1)
        plane = cv2.resize(plane, np.ceil(plane.shape[1::-1] / divisors).astype(int).tolist())
        ratios = ratios / divisors
    row_kernel, column_kernel = (_build_lanczos_kernel(min(max(ratio, 1), _MIN_HALVING_RATIO)) for ratio in ratios)
    # OpenCV filters int16 four times as fast as uint16.
    is_signed = plane.dtype == np.uint16 and max_level <= np.iinfo(np.int16).max
    source = plane.view(np.int16) if is_signed else plane
    filtered = cv2.sepFilter2D(source, -1, row_kernel, column_kernel, borderType=cv2.BORDER_REPLICATE)
    return np.clip(filtered, 0, max_level, out=filtered).view(np.uint16) if is_signed else filtered


def _build_lanczos_kernel(ratio: float) -> np.ndarray:
    radius = math.ceil(_LANCZOS_RADIUS * ratio) - 1
    positions = np.arange(-radius, radius + 1) / ratio
    kernel = np.sinc(positions) * np.sinc(positions / _LANCZOS_RADIUS)
    return np.asarray(kernel / kernel.sum(), np.float32)
