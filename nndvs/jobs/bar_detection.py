"""Detection of letterbox and pillarbox bars.

A bar is a uniform margin that ends in a straight edge, at the same position throughout the video. Darkness alone does
not qualify: a night sky or a subject on a black background has no such edge, or the edge moves with the camera.
Levels are 8-bit luma differences, and a "line" is a row or column parallel to the side under test.
"""

from collections import Counter, deque
from collections.abc import Iterable

import numpy as np

from nndvs.jobs.active_area import ActiveArea, Span
from nndvs.video import Frame

_SAMPLES_PER_LINE = 128
_MIN_FRAME_SIDE_PX = 64
# Thinner margins are encoding artifacts, and the crop removes them.
_MIN_BAR_PX = 4
_MIN_BAR_FRACTION = 0.01
_MIN_IMAGE_FRACTION = 0.2
_MAX_DARK_LEVEL = 48

# The outermost line of a bar is uniform, apart from noise and a logo.
_NOISE_LEVELS = 6
_MIN_UNIFORM_FRACTION = 0.85
# The threshold between bar and content scales with the image's contrast, as codec ringing does.
_CONTENT_THRESHOLD_RATIO = 0.2
_CONTENT_THRESHOLD_RANGE = (4, 16)
# The fraction of a line that is content: below the first the line is empty, and above the second it is not text.
_MAX_EMPTY_FRACTION = 0.02
_MAX_OVERLAY_FRACTION = 0.75

# An edge covers this fraction of the image's extent, and has this many lines of content behind it.
_MIN_EDGE_FRACTION = 0.6
_EDGE_DEPTH_PX = 4
_MAX_SOFT_EDGE_PX = 8
# A boundary line is blended with the bar if its mean contrast is below this fraction of the next line's.
_SOFT_LINE_RATIO = 0.93
# The fraction of frames with the edge within 1 px of its modal position: of those with an edge, and with any content.
_MIN_EDGE_AGREEMENT = 2 / 3
_MIN_EDGE_VISIBILITY = 0.2

# Subtitles and logos are static. Content that changes by this much in this many consecutive frames is image.
_MOTION_LEVELS = 12
_MOTION_FRAME_COUNT = 5
# Ringing changes a bar's pixels up to one transform block from the edge.
_RINGING_PX = 8


def may_have_bars(frame: Frame) -> bool:
    """Return False if `frame` alone proves that its video has no bars, as almost every ordinary frame does."""
    return _update_detectors(_create_detectors(frame), frame)


def detect_active_area(frames: Iterable[Frame]) -> ActiveArea | None:
    """Return the area inside the bars that all of `frames` have, or None if there are no such bars.

    Iteration stops as soon as every side is ruled out.
    """
    detectors: list[_SideDetector] = []
    for frame in frames:
        detectors = detectors or _create_detectors(frame)
        if not _update_detectors(detectors, frame):
            return None
    if not detectors:
        return None
    top, bottom, left, right = detectors
    area = ActiveArea(_build_span(top, bottom), _build_span(left, right))
    return None if area.size == (left.frame_size, top.frame_size) else area


class _SideDetector:
    """Accumulates the evidence for a bar on one side of the frame."""

    def __init__(self, frame_size: int) -> None:
        self.frame_size = frame_size
        self._min_bar_px = max(_MIN_BAR_PX, round(_MIN_BAR_FRACTION * frame_size))
        # The thickest bar that covers no part of the image in any frame so far.
        self._max_bar_px = frame_size if frame_size >= _MIN_FRAME_SIDE_PX else 0
        self._edge_counts: Counter[int] = Counter()
        self._content_frame_count = 0
        self._edge_profile = np.zeros(_MAX_SOFT_EDGE_PX + 1)
        self._previous_contrast: np.ndarray | None = None
        self._first_image_line: np.ndarray | None = None
        self._motion_depths: deque[int] = deque([frame_size], _MOTION_FRAME_COUNT)
        self.is_dark = True
        self.has_image_motion = False

    @property
    def is_possible(self) -> bool:
        return self._max_bar_px >= self._min_bar_px

    def update(self, luma: np.ndarray, bit_depth: int) -> None:
        """Add one frame. `luma` is oriented so that this side is its top."""
        samples = luma[:, :: max(1, luma.shape[1] // _SAMPLES_PER_LINE)]
        outer_line = samples[0] >> (bit_depth - 8)
        bar_level = int(np.median(outer_line))
        if np.mean(np.abs(outer_line.astype(int) - bar_level) <= _NOISE_LEVELS) < _MIN_UNIFORM_FRACTION:
            self._max_bar_px = 0
            return
        contrast = np.abs((samples >> (bit_depth - 8)).astype(np.int16) - bar_level)
        is_content = _find_content(contrast)
        content_fractions = is_content.mean(1)
        edge = _find_edge(is_content)
        # A lower threshold finds an edge along the shadows of a high-contrast image, but also includes ringing.
        faint_edge = _find_edge(contrast > _NOISE_LEVELS)
        if edge is None or (faint_edge is not None and faint_edge < edge - _RINGING_PX):
            edge = faint_edge
        if content_fractions.max() >= _MIN_IMAGE_FRACTION:
            self._content_frame_count += 1
            if bar_level > _MAX_DARK_LEVEL:
                self.is_dark = False
                if edge is None:  # A bright margin with no edge is a sky or a wall.
                    self._max_bar_px = 0
        if edge is not None:
            self._record_edge(edge, contrast)
        image_depth = min(_find_first(content_fractions > _MAX_OVERLAY_FRACTION), edge or self.frame_size)
        # The detected edge varies by up to 2 px with the contrast of a blended boundary.
        self._max_bar_px = min(self._max_bar_px, image_depth + 2 if image_depth else 0)
        self._record_motion(edge, contrast)

    def get_bar_px(self) -> int:
        """Return the thickness of the bar, or 0 if there is none."""
        edge = self._get_modal_edge()
        agreeing_count = sum(self._edge_counts[edge + offset] for offset in (-1, 0, 1))
        is_static = agreeing_count >= _MIN_EDGE_AGREEMENT * self._edge_counts.total()
        is_visible = agreeing_count >= _MIN_EDGE_VISIBILITY * self._content_frame_count
        return edge if is_static and is_visible and self._min_bar_px <= edge <= self._max_bar_px else 0

    def get_boundary_px(self) -> int:
        """Return the number of image lines that the bar affects: the blended ones, and one for ringing."""
        return _find_first(self._edge_profile[:-1] >= _SOFT_LINE_RATIO * self._edge_profile[1:]) + 1

    def _get_modal_edge(self) -> int:
        return max(self._edge_counts, key=self._edge_counts.__getitem__, default=0)

    def _record_edge(self, edge: int, contrast: np.ndarray) -> None:
        self._edge_counts[edge] += 1
        if edge == self._get_modal_edge():
            self._edge_profile += contrast[edge : edge + len(self._edge_profile)].mean(1)
        image_line = contrast[edge + _EDGE_DEPTH_PX]
        if self._first_image_line is None:
            self._first_image_line = image_line
        self.has_image_motion |= bool(np.abs(image_line - self._first_image_line).mean() > _NOISE_LEVELS)

    def _record_motion(self, edge: int | None, contrast: np.ndarray) -> None:
        """Limit the bar by content that keeps changing, such as a full-frame night scene."""
        depth = self.frame_size
        if self._previous_contrast is not None:
            is_changing = (np.abs(contrast - self._previous_contrast) > _MOTION_LEVELS).any(1)
            if edge is not None and abs(edge - self._get_modal_edge()) <= 1:
                # The bar is visible, so only changes that adjoin the image count. A timecode in the bar does not.
                depth = edge - _find_first(~is_changing[:edge][::-1])
            else:
                depth = _find_first(is_changing)
        self._previous_contrast = contrast
        self._motion_depths.append(depth)
        motion_depth = max(self._motion_depths)
        self._max_bar_px = min(self._max_bar_px, motion_depth + _RINGING_PX if motion_depth else 0)


def _create_detectors(frame: Frame) -> list[_SideDetector]:
    """Return detectors for the top, bottom, left and right side."""
    height, width = frame.planes[0].shape
    return [_SideDetector(size) for size in (height, height, width, width)]


def _update_detectors(detectors: list[_SideDetector], frame: Frame) -> bool:
    """Add `frame` to each detector, and return whether any side may still have a bar."""
    luma = frame.planes[0]
    for detector, oriented_luma in zip(detectors, (luma, luma[::-1], luma.T, luma.T[::-1]), strict=True):
        if detector.is_possible:
            detector.update(oriented_luma, frame.bit_depth)
    return any(detector.is_possible for detector in detectors)


def _build_span(start_side: _SideDetector, end_side: _SideDetector) -> Span:
    size = start_side.frame_size
    bars_px = [start_side.get_bar_px(), end_side.get_bar_px()]
    if not all(bars_px):
        # A margin on one side only could be the sky over a level horizon, seen from a tripod.
        side = start_side if bars_px[0] else end_side
        if not (side.is_dark and side.has_image_motion):
            bars_px = [0, 0]
    start_bar_px, end_bar_px = bars_px
    clean_start = start_bar_px + start_side.get_boundary_px() if start_bar_px else 0
    clean_stop = size - end_bar_px - end_side.get_boundary_px() if end_bar_px else size
    if clean_stop - clean_start < _MIN_IMAGE_FRACTION * size:
        return Span(0, size, 0, size, size)
    return Span(start_bar_px, size - end_bar_px, clean_start, clean_stop, size)


def _find_content(contrast: np.ndarray) -> np.ndarray:
    """Return a mask of the samples that are not at the bar's level."""
    min_threshold, max_threshold = _CONTENT_THRESHOLD_RANGE
    mean_contrast = contrast.sum() / max(1, np.count_nonzero(contrast > min_threshold))
    return np.asarray(contrast > np.clip(_CONTENT_THRESHOLD_RATIO * mean_contrast, min_threshold, max_threshold))


def _find_edge(is_content: np.ndarray) -> int | None:
    """Return the first line at which an image starts with a straight edge, or None."""
    content_fractions = is_content.mean(1)
    image_extent = content_fractions.max()
    if image_extent < _MIN_IMAGE_FRACTION:
        return None
    min_image_px = round(_MIN_IMAGE_FRACTION * len(is_content))
    stop = len(is_content) - min_image_px
    # Index 0 is line 2. The line just before an edge may be blended, so the bar is tested two lines before it.
    is_step = ~is_content[: stop - 2]
    for depth in range(_EDGE_DEPTH_PX):
        is_step &= is_content[2 + depth : stop + depth]
    for edge in 2 + np.flatnonzero(is_step.mean(1) >= _MIN_EDGE_FRACTION * image_extent):
        # Empty lines follow a subtitle's box, but not the edge of the image.
        if content_fractions[edge : edge + min_image_px].min() > _MAX_EMPTY_FRACTION:
            return int(edge)
    return None


def _find_first(mask: np.ndarray) -> int:
    """Return the index of the first True, or the length of `mask` if there is none."""
    return int(mask.argmax()) if mask.any() else len(mask)
