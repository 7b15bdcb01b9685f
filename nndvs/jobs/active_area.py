"""The active image area of a letterboxed or pillarboxed video, and processing of that area alone."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from nndvs.video import Frame, Planes, Transform

# The left, top, right and bottom of a rectangle, in luma pixels.
Bounds = tuple[int, int, int, int]


@dataclass(frozen=True)
class Span:
    """The active area along one axis, in luma pixels.

    The image is [start, stop). [clean_start, clean_stop) excludes the boundary lines that are blended with a bar.
    """

    start: int
    stop: int
    clean_start: int
    clean_stop: int
    frame_size: int

    def get_slice(self, subsampling: int) -> slice:
        """Return the samples of a plane that overlap the image."""
        return slice(self.start // subsampling, math.ceil(self.stop / subsampling))

    def get_clean_slice(self, subsampling: int) -> slice:
        """Return the samples of a plane that no bar contributes to."""
        has_end_bar = self.clean_stop < self.frame_size
        stop = self.clean_stop // subsampling if has_end_bar else math.ceil(self.frame_size / subsampling)
        return slice(math.ceil(self.clean_start / subsampling), stop)

    def scale(self, origin: float, factor: float, frame_size: int) -> "Span":
        """Return the lines that overlap the image in a frame of `frame_size`, which is scaled from `origin` on."""
        start = min(max(math.floor(round((self.start - origin) * factor, 6)), 0), frame_size)
        stop = min(max(math.ceil(round((self.stop - origin) * factor, 6)), start), frame_size)
        return Span(start, stop, start, stop, frame_size)


@dataclass(frozen=True)
class ActiveArea:
    """The rectangle inside the bars, in stored (unrotated) pixels."""

    rows: Span
    columns: Span

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) of the image."""
        return self.columns.stop - self.columns.start, self.rows.stop - self.rows.start

    def get_bounds(self, frame: Frame) -> Bounds:
        """Return this area, expanded to whole samples of the chroma subsampling of `frame`."""
        bounds = []
        for axis, span in enumerate((self.rows, self.columns)):
            subsampling = _get_subsampling(frame, frame.planes[1], axis)
            chroma = span.get_slice(subsampling)
            bounds.append((chroma.start * subsampling, min(chroma.stop * subsampling, span.frame_size)))
        (top, bottom), (left, right) = bounds
        return left, top, right, bottom

    def scale(self, origin: np.ndarray, factors: np.ndarray, size: tuple[int, int]) -> "ActiveArea":
        """Return this area in a frame of `size` that starts at `origin` and is scaled by `factors`. All are x, y."""
        return ActiveArea(
            self.rows.scale(origin[1], factors[1], size[1]), self.columns.scale(origin[0], factors[0], size[0])
        )

    def apply_transform(
        self, transform: Transform, frames: Iterator[Frame], paste: Callable[[Planes, Frame], Planes] | None = None
    ) -> Iterator[Planes]:
        """Run `transform` on the active area of `frames`, and yield the results of `paste` or `paste_planes`."""
        pending_frames: deque[Frame] = deque()

        def crop_frames() -> Iterator[Frame]:
            for frame in frames:
                pending_frames.append(frame)
                yield self.crop_frame(frame)

        for planes in transform(crop_frames()):
            yield (paste or self.paste_planes)(planes, pending_frames.popleft())

    def crop_frame(self, frame: Frame) -> Frame:
        """Return the active area of `frame`, expanded to whole chroma samples.

        The boundary lines are replaced with the nearest clean line, so that a warp cannot move them into the image.
        """
        planes = []
        for plane in frame.all_planes:
            clean_region = []
            padding = []
            for axis, span in enumerate((self.rows, self.columns)):
                subsampling = _get_subsampling(frame, plane, axis)
                clean = span.get_clean_slice(subsampling)
                start, stop = _get_aligned_bounds(span, frame, plane, axis)
                clean_region.append(clean)
                padding.append((clean.start - start, stop - clean.stop))
            planes.append(np.pad(plane[tuple(clean_region)], padding, "edge"))
        return replace(frame, planes=tuple(planes[:3]), alpha=None if frame.alpha is None else planes[3])

    def paste_planes(self, area_planes: Planes, frame: Frame) -> Planes:
        """Return a copy of the planes of `frame`, with `area_planes` in the active area."""
        planes = tuple(plane.copy() for plane in frame.all_planes)
        for plane, area_plane in zip(planes, area_planes, strict=True):
            target_region = []
            area_region = []
            for axis, span in enumerate((self.rows, self.columns)):
                target = span.get_slice(_get_subsampling(frame, plane, axis))
                offset, _ = _get_aligned_bounds(span, frame, plane, axis)
                target_region.append(target)
                area_region.append(slice(target.start - offset, target.stop - offset))
            plane[tuple(target_region)] = area_plane[tuple(area_region)]
            _blend_shared_lines(plane, self.rows, _get_subsampling(frame, plane, 0))
            _blend_shared_lines(plane.T, self.columns, _get_subsampling(frame, plane, 1))
        return planes


def _get_subsampling(frame: Frame, plane: np.ndarray, axis: int) -> int:
    return 2 if plane.shape[axis] < frame.planes[0].shape[axis] else 1


def _get_aligned_bounds(span: Span, frame: Frame, plane: np.ndarray, axis: int) -> tuple[int, int]:
    """Return the start and stop in `plane` of `span`, expanded to whole chroma samples."""
    chroma_subsampling = _get_subsampling(frame, frame.planes[1], axis)
    chroma = span.get_slice(chroma_subsampling)
    scale = chroma_subsampling // _get_subsampling(frame, plane, axis)
    return chroma.start * scale, min(chroma.stop * scale, plane.shape[axis])


def _blend_shared_lines(plane: np.ndarray, span: Span, subsampling: int) -> None:
    """Average each chroma row that covers both a bar's row and an image row with the bar's chroma, in place."""
    rows = span.get_slice(subsampling)
    for boundary, shared_row, bar_row in (
        (span.start, rows.start, rows.start - 1),
        (span.stop, rows.stop - 1, rows.stop),
    ):
        if boundary % subsampling and 0 <= bar_row < len(plane):
            plane[shared_row] = (plane[shared_row].astype(np.uint32) + plane[bar_row] + 1) // 2
