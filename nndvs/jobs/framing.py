"""Where the stabilized view lies in the source and in the output, given any bars and any output size."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nndvs.errors import ArgumentError
from nndvs.jobs.active_area import ActiveArea, Bounds
from nndvs.runtime.image import Image
from nndvs.runtime.resize import FULL_WINDOW, OutputSize, Viewport
from nndvs.video import Frame, Planes, Transform
from nndvs.video.layout import OutputLayout
from nndvs.video.orientation import Orientation
from nndvs.video.source import MAX_SIDE_PX


def select_viewport(size: OutputSize, first_frame: Frame, layout: OutputLayout, crop: float) -> Viewport | None:
    """Return the stored output for the displayed `size`, or None if it is the source's. `crop` is only for "crop"."""
    image = Image.from_frame(first_frame)
    viewport = Viewport.from_size(size if isinstance(size, str) else layout.orientation.orient_size(size), image, crop)
    if max(viewport.size) > MAX_SIDE_PX:
        width, height = layout.orientation.orient_size(viewport.size)
        raise ArgumentError(f"--size gives {width}x{height}, and the limit is {MAX_SIDE_PX}. Choose a smaller size.")
    if viewport.size == first_frame.planes[0].shape[::-1] and (size == "crop" or first_frame.pixel_aspect == 1):
        return None
    fitted_size = layout.fit_size(viewport.size)
    return Viewport(fitted_size) if size == "crop" else Viewport.from_size(fitted_size, image, crop)


def scale_frame(viewport: Viewport, frame: Frame) -> Planes:
    """Return the planes of `frame`, not stabilized, as `viewport` shows them."""
    return viewport.scale_image(Image.from_frame(frame))


class Framing:
    """Applies a transform inside `active_area` of frames like `first_frame`, which the output shows in `viewport`."""

    def __init__(self, first_frame: Frame, active_area: ActiveArea | None, viewport: Viewport | None) -> None:
        height, width = first_frame.planes[0].shape
        self._active_area = active_area
        self._frame_viewport = viewport
        self._output_area = active_area
        #: The stored pixels that the transform reads.
        self.source_bounds = active_area.get_bounds(first_frame) if active_area else (0, 0, width, height)
        self._output_bounds = (0, 0, *viewport.size) if viewport else self.source_bounds
        #: What the transform must render, if that is not its input's size.
        self.viewport = viewport
        if active_area and viewport:
            window_px = np.reshape(viewport.window, (2, 2)) * (width, height)
            scales = viewport.size / (window_px[1] - window_px[0])
            self._output_area = active_area.scale(window_px[0], scales, viewport.size)
            self._output_bounds = self._output_area.get_bounds(first_frame)
            output_corners = np.reshape(self._output_bounds, (2, 2))
            source_corners = np.reshape(self.source_bounds, (2, 2))
            window = (window_px[0] + output_corners / scales - source_corners[0]) / np.diff(source_corners, axis=0)
            # The output's bounds are whole chroma samples, so they can exceed the source's by a pixel or two.
            left, top, right, bottom = window.clip(0, 1).ravel().tolist()
            if min(self._output_area.size) < 1 or left >= right or top >= bottom:
                raise ArgumentError("With this --size, the output would show only bars. Choose another aspect ratio.")
            area_width, area_height = (output_corners[1] - output_corners[0]).tolist()
            self.viewport = Viewport((area_width, area_height), (left, top, right, bottom))

    @property
    def view_bounds(self) -> tuple[float, ...]:
        """The stored output pixels that a mesh's grid spans. They exceed the output if it cuts the view."""
        window = np.reshape(self.viewport.window if self.viewport else FULL_WINDOW, (2, 2))
        corners = np.reshape(self._output_bounds, (2, 2))
        size = (corners[1] - corners[0]) / (window[1] - window[0])
        origin = corners[0] - window[0] * size
        return (*origin.tolist(), *(origin + size).tolist())

    def apply_transform(self, transform: Transform, frames: Iterator[Frame]) -> Iterator[Planes]:
        """Yield the output's planes: those of `transform`, inside the bars of each frame."""
        if self._active_area is None or self._output_area is None:
            return transform(frames)
        return self._active_area.apply_transform(transform, frames, self._paste_area)

    def _paste_area(self, area_planes: Planes, frame: Frame) -> Planes:
        assert self._output_area
        if self._frame_viewport:
            planes = scale_frame(self._frame_viewport, frame)
            frame = replace(frame, planes=planes[:3], alpha=planes[3] if planes[3:] else None)
        return self._output_area.paste_planes(area_planes, frame)


def orient_rectangle(
    bounds: Bounds | tuple[float, ...], size: tuple[int, int], orientation: Orientation
) -> tuple[float, float, float, float]:
    """Return the displayed x, y, width and height of `bounds` in a stored frame of `size`."""
    corners = orientation.orient_points(np.reshape(bounds, (2, 2)), size)
    x, y = corners.min(0).round(6).tolist()
    width, height = np.ptp(corners, 0).round(6).tolist()
    return x, y, width, height
