"""The canvas: a copy of the frame with a border, into which layers are blended where the mesh samples it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, zip_longest
from typing import NamedTuple

import cv2
import numpy as np

from nndvs.runtime.fill.fields import Region
from nndvs.runtime.fill.frame import SourceFrame, split_channels
from nndvs.runtime.image import Planes
from nndvs.runtime.mesh import OVERSCAN
from nndvs.runtime.warp import Interpolation, warp_plane

# The difference between the frame and the fill at the frame's edge is added to the fill, and decays over this distance.
SEAM_DECAY = 0.008
# Layers are sampled by cubic interpolation in frames of up to this size, where a second bilinear resampling shows.
MAX_CUBIC_PX = 600_000
_KERNEL_RADIUS_PX = 3


@dataclass(frozen=True)
class Layer:
    """An image that fills a part of the border. The fields are fine, and around the current frame."""

    planes: Planes
    coordinates: np.ndarray  # a field of x and y in `planes`, from 0 to 1
    opacity: np.ndarray  # one channel, from 0 to 1
    gain: float  # the current frame's exposure over that of `planes`


class Strip(NamedTuple):
    """A part of the border along one side. Its innermost line is the frame's outermost line."""

    region: Region
    axis: int  # the array axis that crosses the side
    is_at_start: bool  # true for the top and the left


# The strips of the planes of each height and width.
type Strips = dict[tuple[int, ...], list[Strip]]


class Canvas:
    """Holds frames with the layout of `frame`."""

    def __init__(self, frame: SourceFrame) -> None:
        self._frame = frame
        self._paddings = [(_get_padding(len(plane)), _get_padding(plane.shape[1])) for plane in frame.image.planes]
        self._planes = tuple(
            np.zeros((plane.shape[0] + 2 * rows, plane.shape[1] + 2 * columns, *plane.shape[2:]), plane.dtype)
            for plane, (rows, columns) in zip(frame.image.planes, self._paddings, strict=True)
        )
        #: Views of the frame without the border.
        self.frame_planes = tuple(
            plane[rows:-rows, columns:-columns]
            for plane, (rows, columns) in zip(self._planes, self._paddings, strict=True)
        )

    def copy_frame(self, frame: SourceFrame) -> None:
        """Replace the frame."""
        self._frame = frame
        frame.copy_planes(self.frame_planes)

    def find_strips(self, mesh: np.ndarray) -> Strips:
        """Return the strips of the border that `mesh` samples."""
        shapes = {plane.shape[:2] for plane in self.frame_planes}
        if np.abs(mesh - 0.5).max() < 0.5 - _KERNEL_RADIUS_PX / min(map(min, shapes)):
            return {}
        corners = np.array([mesh[:-1, :-1], mesh[:-1, 1:], mesh[1:, :-1], mesh[1:, 1:]]).reshape(4, -1, 2)[..., ::-1]
        bounds = (corners.min(0), corners.max(0))
        return {shape: strips for shape in shapes if (strips := list(_find_plane_strips(shape, *bounds)))}

    def fill_strips(self, strips: Strips, layers: Sequence[Layer], extension: np.ndarray) -> None:
        """Fill `strips` with `layers`, and with the field of colors `extension` for the opacity that they leave."""
        base = extension * (1 - sum(layer.opacity for layer in layers))
        transforms = [self._frame.compute_level_transforms(layer.gain) for layer in layers]
        for layer, transform in zip(layers, transforms, strict=True):
            for channel, (_, offset) in zip(base, chain.from_iterable(transform), strict=True):
                if offset:
                    cv2.scaleAdd(layer.opacity, offset, channel, channel)
        channel_counts = [math.prod(plane.shape[2:]) for plane in self._planes]
        plane_bases = np.split(base, list(accumulate(channel_counts[:-1])))
        is_small = math.prod(self.frame_planes[0].shape[:2]) <= MAX_CUBIC_PX
        for shape, shape_strips in strips.items():
            indices = [index for index, plane in enumerate(self.frame_planes) if plane.shape[:2] == shape]
            for strip in shape_strips:
                fills = {index: list(map(strip.region.upsample_channel, plane_bases[index])) for index in indices}
                for layer, transform in zip(layers, transforms, strict=True):
                    _add_layer(fills, strip.region, layer, transform, cv2.INTER_CUBIC if is_small else cv2.INTER_LINEAR)
                for index, channels in fills.items():
                    _write_strip(channels, self._planes[index], strip, self._frame.image.max_level)

    def warp_planes(self, mesh: np.ndarray, interpolation: Interpolation) -> Planes:
        """Return new planes of the frame's output size, sampled at `mesh`."""
        planes = tuple(
            warp_plane(plane, mesh, interpolation, padding, size)
            for plane, padding, size in zip_longest(self._planes, self._paddings, self._frame.image.output_sizes or ())
        )
        return self._frame.image.clip_overshoot(planes, interpolation)


def _get_padding(side: int) -> int:
    return math.ceil(side * OVERSCAN) + _KERNEL_RADIUS_PX


def _find_plane_strips(shape: tuple[int, ...], lows: np.ndarray, highs: np.ndarray) -> Iterator[Strip]:
    """`lows` and `highs` are [cells, 2]: the bounds of each cell of the mesh, as y and x."""
    paddings = list(map(_get_padding, shape))
    frame_stops = [padding + side for padding, side in zip(paddings, shape, strict=True)]
    starts = (np.floor(lows * shape).astype(int) + paddings - (_KERNEL_RADIUS_PX - 1)).tolist()
    stops = (np.ceil(highs * shape).astype(int) + paddings + (_KERNEL_RADIUS_PX - 1)).tolist()
    origin = (-paddings[1] / shape[1], -paddings[0] / shape[0])
    # The left and right come first, because the corners of the top and bottom continue them.
    for axis, is_at_start in ((1, True), (1, False), (0, True), (0, False)):
        crossing_cells = [
            (*start, *stop)
            for start, stop in zip(starts, stops, strict=True)
            if (start[axis] < paddings[axis] if is_at_start else stop[axis] > frame_stops[axis])
        ]
        if not crossing_cells:
            continue
        tops, lefts, bottoms, rights = zip(*crossing_cells, strict=True)
        start = [min(tops), min(lefts)]
        stop = [max(bottoms), max(rights)]
        if is_at_start:
            stop[axis] = paddings[axis] + 1
        else:
            start[axis] = frame_stops[axis] - 1
        if axis == 1:
            start[0] = min(max(start[0], paddings[0]), frame_stops[0] - 1)
            stop[0] = min(max(stop[0], paddings[0] + 1), frame_stops[0])
        rows, columns = map(slice, start, stop)
        yield Strip(Region(rows, columns, origin, (1 / shape[1], 1 / shape[0])), axis, is_at_start)


def _add_layer(
    fills: dict[int, list[np.ndarray]],
    region: Region,
    layer: Layer,
    transforms: list[list[tuple[float, float]]],
    flags: int,
) -> None:
    """Add `layer`, times its opacity and scales, to `fills`: the channels of `region` for planes of one size."""
    part = region.crop_to_nonzero(layer.opacity)
    if part is None:
        return
    top = part.rows.start - region.rows.start
    left = part.columns.start - region.columns.start
    index = np.s_[top : top + part.shape[0], left : left + part.shape[1]]
    height, width = layer.planes[next(iter(fills))].shape[:2]
    x = part.upsample_channel(layer.coordinates[0] * width - 0.5)
    y = part.upsample_channel(layer.coordinates[1] * height - 0.5)
    # OpenCV samples outside an image three times as slowly.
    x.clip(0, max(width - 1.001, 0), x)
    y.clip(0, max(height - 1.001, 0), y)
    opacity = part.upsample_channel(layer.opacity * layer.gain)
    for plane_index, channels in fills.items():
        pixels = cv2.remap(layer.planes[plane_index], x, y, flags, borderMode=cv2.BORDER_REPLICATE)
        for fill, samples, (scale, _) in zip(channels, split_channels(pixels), transforms[plane_index], strict=True):
            fill[index] += samples * (opacity if scale == layer.gain else opacity * (scale / layer.gain))


def _write_strip(fills: Sequence[np.ndarray], plane: np.ndarray, strip: Strip, max_level: int) -> None:
    """Write the channels `fills` into `plane`, continuous with the frame, whose edge is the strip's innermost line."""
    distances = np.arange(strip.region.shape[strip.axis], dtype=np.float32) * strip.region.pixel_size[1 - strip.axis]
    decay = np.exp(distances * (-1 / SEAM_DECAY))
    edge = slice(1)
    if strip.is_at_start:
        decay = decay[::-1]
        edge = slice(-1, None)
    edge_index = np.s_[:, edge] if strip.axis else np.s_[edge, :]
    for fill, target in zip(fills, split_channels(plane[strip.region.index]), strict=True):
        fill += (target[edge_index] - fill[edge_index]) * (decay if strip.axis else decay[:, None])
        fill += 0.5
        target[:] = fill.clip(0, max_level, fill)
