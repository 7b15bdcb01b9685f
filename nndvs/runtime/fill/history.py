"""The history: one image, larger than a frame, of what earlier frames showed. docs/porting-fill.md specifies it.

The motion moves a displacement field, not the pixels, so they do not blur. They move only when that field grows too
large: by whole pixels, and by cubic resampling only in the areas that it has also deformed.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import cv2
import numpy as np

from nndvs.runtime.fill.fields import (
    COARSE_SIZE,
    EXTENT,
    FINE_SIZE,
    MARGIN,
    Region,
    apply_displacement,
    compute_edge_distance,
    get_texel_positions,
    invert_displacement,
    resize_field,
    sample_field,
    sample_thumbnail,
)
from nndvs.runtime.fill.frame import SourceFrame
from nndvs.runtime.fill.guide import OPACITY_RANGE, apply_gain
from nndvs.runtime.image import Planes

# The history is recentered beyond any of these limits. Strain is the displacement's derivative.
MAX_DISPLACEMENT = 0.07
MAX_STRAIN = 0.5
MAX_GAIN = 1.06
# Recentering leaves a deformation of up to this size in the displacement, so that it resamples nothing there.
RIGID_TOLERANCE = 0.005
# A guide texel is seen if it is this far inside the frame.
GUIDE_INSET = 0.0025
# Content keeps the loss that was last measured on it. Measurements fade out over this distance beyond the edge.
LOSS_REACH = 0.02
LOSS_RATE = 0.5
_COARSE_TEXEL = EXTENT / COARSE_SIZE
_FINE_TEXEL = EXTENT / FINE_SIZE

_SEGMENT_COUNT = 4  # of each side, for painting
_SEGMENT_POINT_COUNT = 9
_KERNEL_RADIUS_PX = 1.5
_BOX_TOLERANCE = 0.001
_GAIN_TOLERANCE = 0.001  # a quarter of an 8-bit level

# Left, top, right and bottom, as fractions of the history's size.
type Box = Sequence[float]


class History:
    """The state of the live algorithm for one shot, which starts with `frame`."""

    def __init__(self, frame: SourceFrame) -> None:
        self.frame = frame
        #: The pixels of the frames before `frame`, except well inside it. There are none at the first frame.
        self.planes: Planes = ()
        #: The exposure of `frame` over that of `planes`.
        self.gain = 1.0
        #: A coarse field, from each position in the history to the same content in `frame`.
        self.displacement = np.zeros((2, COARSE_SIZE, COARSE_SIZE), np.float32)
        #: The displacement that undoes it.
        self.inverse = self.displacement
        #: A fine field: where `displacement` moves each texel.
        self.positions = get_texel_positions(FINE_SIZE)
        #: A fine field of the weight of `planes`, from 0 to 1.
        self.weight = np.zeros((1, FINE_SIZE, FINE_SIZE), np.float32)
        #: The guide of all frames, with `frame`, at its exposure.
        self.guide = np.zeros((len(frame.thumbnail) + 1, FINE_SIZE, FINE_SIZE), np.float32)
        self._loss = np.zeros((1, COARSE_SIZE, COARSE_SIZE), np.float32)
        self._write_guide()

    def advance(self, frame: SourceFrame, previous_planes: Planes) -> None:
        """Move on to `frame`, which continues the shot. `previous_planes` are a disposable copy of the last frame."""
        motion = frame.refine_motion(self.frame)
        positions = get_texel_positions(COARSE_SIZE) + self.displacement
        displacement = motion.move_forward(positions) - get_texel_positions(COARSE_SIZE)
        inverse = invert_displacement(displacement)
        if self.planes:
            self._paint_departing_area(previous_planes, inverse)
        else:
            self.planes = tuple(map(_paint_first_plane, previous_planes))
        rate = np.clip(1 - compute_edge_distance(positions) / LOSS_REACH, 0, 1) * LOSS_RATE
        self._loss += (motion.sample_loss(positions) - self._loss) * rate
        self.frame = frame
        self.displacement = displacement
        self.inverse = inverse
        self.gain *= motion.gain
        if self._needs_recentering():
            self._recenter()
        self.weight = self.guide[-1:].copy()
        apply_gain(self.guide, frame, motion.gain)
        self.guide *= resize_field(np.exp(-self._loss), FINE_SIZE)
        self._write_guide()

    def _paint_departing_area(self, planes: Planes, next_inverse: np.ndarray) -> None:
        """Paint the part of the current frame that the next one does not cover.

        A GPU paints every whole frame instead. The result is the same, since the next frame overwrites the rest.
        """
        reach = _KERNEL_RADIUS_PX / min(min(plane.shape[:2]) for plane in planes)
        boxes, depths = _find_departing_boxes(self.inverse, next_inverse, reach)
        maps: dict[tuple[int, ...], list[tuple[Region, np.ndarray, np.ndarray]]] = {}
        transforms = self.frame.compute_level_transforms(1 / self.gain)
        for plane, target, transform in zip(planes, self.planes, transforms, strict=True):
            if abs(self.gain - 1) > _GAIN_TOLERANCE:
                for band in _get_edge_bands(plane, depths):
                    _transform_levels(band, band, transform)
            if plane.shape not in maps:
                x_field = self.positions[0] * plane.shape[1] - 0.5
                y_field = self.positions[1] * plane.shape[0] - 0.5
                regions = (_get_region(target, box) for box in boxes)
                maps[plane.shape] = [
                    (region, region.upsample_channel(x_field), region.upsample_channel(y_field)) for region in regions
                ]
            for region, x, y in maps[plane.shape]:
                cv2.remap(plane, x, y, cv2.INTER_LINEAR, target[region.index], cv2.BORDER_TRANSPARENT)

    def _needs_recentering(self) -> bool:
        strain = max(np.abs(np.diff(self.displacement, axis=axis)).max() for axis in (1, 2)) / _COARSE_TEXEL
        is_displaced = np.abs(self.displacement).max() > MAX_DISPLACEMENT or strain > MAX_STRAIN
        return bool(is_displaced or not 1 / MAX_GAIN < self.gain < MAX_GAIN)

    def _recenter(self) -> None:
        """Move the content by most of the displacement, and give it the frame's exposure."""
        translation = np.sort(self.displacement.reshape(2, -1))[:, COARSE_SIZE**2 // 2, None, None]
        shift = np.floor(translation / _COARSE_TEXEL + 0.5) * _COARSE_TEXEL
        deformation = self.displacement - translation
        removed_fraction = np.clip(np.abs(deformation).max(0) / RIGID_TOLERANCE - 1, 0, 1)
        inverse = invert_displacement(shift + deformation * removed_fraction)
        coarse_sources = get_texel_positions(COARSE_SIZE) + inverse
        self.displacement = sample_field(self.displacement, coarse_sources) + inverse
        self.inverse = invert_displacement(self.displacement)
        self._loss = sample_field(self._loss, coarse_sources)
        sources = apply_displacement(inverse)
        self.guide = sample_field(self.guide, sources) * (compute_edge_distance(sources) < MARGIN)
        is_visible = cv2.dilate(self.guide[-1], np.ones((3, 3), np.uint8)) > OPACITY_RANGE[0]
        boxes = list(_find_border_boxes(is_visible, apply_displacement(self.displacement)))
        for plane, transform in zip(self.planes, self.frame.compute_level_transforms(self.gain), strict=True):
            regions = [_get_region(plane, box) for box in boxes]
            blocks = [_resample_region(plane, region, inverse) for region in regions]
            for region, block in zip(regions, blocks, strict=True):
                _transform_levels(block, plane[region.index], transform)
        self.gain = 1.0

    def _write_guide(self) -> None:
        self.positions = apply_displacement(self.displacement)
        is_seen = (compute_edge_distance(self.positions) < -GUIDE_INSET).view(np.uint8)
        for channel, colors in zip(self.guide, sample_thumbnail(self.frame.thumbnail, self.positions), strict=False):
            cv2.copyTo(colors, is_seen, channel)
        np.maximum(self.guide[-1], is_seen, out=self.guide[-1])


def _paint_first_plane(plane: np.ndarray) -> np.ndarray:
    """Return a history plane with `plane` at its center, and that plane's edge repeated around it."""
    size = np.array(plane.shape[1::-1])
    # A side is a multiple of COARSE_SIZE, so that a shift by coarse texels is one by whole pixels.
    history_size = COARSE_SIZE * np.ceil(size * EXTENT / COARSE_SIZE).astype(int)
    scales = size * EXTENT / history_size
    matrix = np.column_stack([np.diag(scales), scales / 2 - MARGIN * size - 0.5])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(plane, matrix, history_size.tolist(), None, flags, cv2.BORDER_REPLICATE)


def _resample_region(plane: np.ndarray, region: Region, displacement: np.ndarray) -> np.ndarray:
    """Return the pixels of the history plane `plane` to which the coarse field `displacement` leads from `region`."""
    offsets_px = displacement / np.array(region.pixel_size, np.float32)[:, None, None]
    used_offsets_px = offsets_px[:, *region.get_texel_index(COARSE_SIZE)]
    # A shift by whole pixels gives the same result with either filter.
    is_shift = np.abs(used_offsets_px - used_offsets_px[:, :1, :1].round()).max() < 0.01
    x, y = (region.upsample_channel(channel) for channel in offsets_px)
    x += np.arange(region.columns.start, region.columns.stop, dtype=np.float32)
    y += np.arange(region.rows.start, region.rows.stop, dtype=np.float32)[:, None]
    return cv2.remap(plane, x, y, cv2.INTER_NEAREST if is_shift else cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


@cache
def _get_edge_points() -> tuple[np.ndarray, np.ndarray]:
    """Return [2, segments, points]: positions on the frame's edge, and [2, segments, 1]: their outward normals."""
    along = (np.arange(_SEGMENT_COUNT)[:, None] + np.linspace(0, 1, _SEGMENT_POINT_COUNT)) / _SEGMENT_COUNT
    zeros = np.zeros_like(along)
    sides = [(along, zeros), (along, zeros + 1), (zeros, along), (zeros + 1, along)]
    normals = np.repeat([[0, 0, -1, 1], [-1, 1, 0, 0]], _SEGMENT_COUNT, 1)[..., None]
    return np.concatenate(sides, 1).astype(np.float32), normals


def _find_departing_boxes(inverse: np.ndarray, next_inverse: np.ndarray, reach: float) -> tuple[list[Box], list[float]]:
    """Return a box around what each segment of the edge uncovers, or comes within `reach` of, in the next frame.

    Also return how deep that area is along the top, the bottom, the left and the right.
    """
    points, normals = _get_edge_points()
    edge = points + sample_field(inverse, points)
    next_edge = points + sample_field(next_inverse, points) - normals * reach
    depths = ((edge - next_edge) * normals).sum(0).max(1)
    both_edges = np.concatenate([edge, next_edge], 2)[:, depths > 0]
    bounds = np.concatenate([both_edges.min(2) - _BOX_TOLERANCE, both_edges.max(2) + _BOX_TOLERANCE])
    boxes = np.clip((bounds.T + MARGIN) / EXTENT, 0, 1).tolist()
    # The history may be compressed relative to the frame.
    side_depths = (1 + MAX_STRAIN) * np.maximum(depths.reshape(4, -1).max(1) + _BOX_TOLERANCE, 0)
    return [box for box in boxes if box[0] < box[2] and box[1] < box[3]], side_depths.tolist()


def _find_border_boxes(mask: np.ndarray, positions: np.ndarray) -> Iterator[Box]:
    """Yield a box for each side of the frame, around the texels of `mask` whose `positions` are near or beyond it."""
    x, y = positions
    for is_beyond in (y < _FINE_TEXEL, y > 1 - _FINE_TEXEL, x < _FINE_TEXEL, x > 1 - _FINE_TEXEL):
        left, top, width, height = cv2.boundingRect((mask & is_beyond).view(np.uint8))
        mask = mask & ~is_beyond
        if width:
            yield [bound / FINE_SIZE for bound in (left, top, left + width, top + height)]


def _get_region(plane: np.ndarray, box: Box) -> Region:
    height, width = plane.shape[:2]
    left, top, right, bottom = box
    rows = slice(int(top * height), math.ceil(bottom * height))
    columns = slice(int(left * width), math.ceil(right * width))
    return Region(rows, columns, (-MARGIN, -MARGIN), (EXTENT / width, EXTENT / height))


def _get_edge_bands(plane: np.ndarray, depths: Sequence[float]) -> list[np.ndarray]:
    """Return disjoint views that cover the pixels within `depths` of the top, bottom, left and right of `plane`."""
    height, width = plane.shape[:2]
    sides = (height, height, width, width)
    top, bottom, left, right = (math.ceil(side * depth) for side, depth in zip(sides, depths, strict=True))
    if top + bottom >= height or left + right >= width:
        return [plane]
    middle = plane[top : height - bottom]
    bands = (plane[:top], plane[height - bottom :], middle[:, :left], middle[:, width - right :])
    return [band for band in bands if band.size]


def _transform_levels(source: np.ndarray, target: np.ndarray, transform: Sequence[tuple[float, float]]) -> None:
    """Write `source` to `target`, with the scale and offset of `transform` for each channel."""
    scale, offset = transform[0]
    if transform[-1] == transform[0]:
        cv2.addWeighted(source, scale, source, 0, offset, target)
    else:  # RGBA, which has no offsets
        cv2.multiply(source, np.array([[scale for scale, _ in transform]]), target)
