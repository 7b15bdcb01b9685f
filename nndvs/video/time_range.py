"""A range of a video's timeline, and the selection of its packets and frames."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from typing import Any

import av

from nndvs.errors import ArgumentError, VideoError
from nndvs.video.frame import SideDataByType, copy_side_data
from nndvs.video.source import Source, ticks_to_seconds

MAX_TIME_S = 10**7
_TIME_PATTERN = re.compile(r"(?:(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,6}):(?=[0-5]?\d(?!\d)))?(\d+\.?\d*|\.\d+)", re.ASCII)
# Matroska rounds timestamps to milliseconds, as users do.
_TOLERANCE_S = Fraction(6, 10_000)
# A boundary moves to the next frame if that starts within this time. Otherwise it splits the frame on display.
_MAX_SNAP_S = Fraction(1, 10)
_MAX_BUFFERED_BYTES = 64 << 20


def parse_time(name: str, value: float | str) -> float:
    """Return `value`, which is seconds or [HH:]MM:SS, in seconds. Raises ArgumentError if it is neither."""
    seconds = math.nan if isinstance(value, str) else value
    if isinstance(value, str) and (match := _TIME_PATTERN.fullmatch(value)):
        seconds = round(3600 * int(match[1] or 0) + 60 * int(match[2] or 0) + float(match[3]), 9)
    if not 0 <= seconds <= MAX_TIME_S:
        raise ArgumentError(
            f"{name} must be from 0 to {MAX_TIME_S} seconds, such as 90.5 or 1:30.5 or 0:01:30.5, got {value!r}."
        )
    return float(seconds)


@dataclass(frozen=True)
class TimeRange:
    """[start_s, end_s) in seconds from the start of the file's earliest track. An `end_s` of None is the file's end."""

    start_s: float = 0.0
    end_s: float | None = None

    def __post_init__(self) -> None:
        if self.end_s is not None and not self.start_s < self.end_s:
            raise ArgumentError(f"--end must be later than --start, got {self.end_s:g} s and {self.start_s:g} s.")

    def __str__(self) -> str:
        return f"{self.start_s:g} s to " + ("the end" if self.end_s is None else f"{self.end_s:g} s")

    def contains(self, start_s: float, end_s: float | None) -> bool:
        return self.start_s <= start_s < (end_s or MAX_TIME_S) <= (self.end_s or MAX_TIME_S)


FULL_RANGE = TimeRange()


@dataclass(frozen=True)
class Span:
    """A range in a source's own timestamps. With a `start_s`, that time becomes zero in the output."""

    start_s: Fraction | None = None
    end_s: Fraction | None = None

    @property
    def offset_s(self) -> Fraction:
        """The source's timestamp minus the output's."""
        return self.start_s or Fraction(0)

    def clip(self, start_s: Fraction, end_s: Fraction) -> tuple[Fraction, Fraction]:
        """Return the part of an interval that is in this span, in the output's time. It may be empty or reversed."""
        start_s = start_s if self.start_s is None else max(start_s, self.start_s)
        end_s = end_s if self.end_s is None else min(end_s, self.end_s)
        return start_s - self.offset_s, end_s - self.offset_s


class MissedStartError(Exception):
    """Decoding began at a keyframe before the range, and its first frame is missing or too late."""


class Trimmer:
    """Selects the frames of `source` in `time_range`. With `can_skip`, decoding starts at the keyframe before it."""

    def __init__(self, source: Source, time_range: TimeRange, *, can_skip: bool) -> None:
        self._source = source
        self._time_range = time_range
        self._can_skip = can_skip
        self._has_skipped = False
        start_s, end_s = (
            source.start_s + Fraction(str(time_s)) if time_s else None
            for time_s in (time_range.start_s, time_range.end_s)
        )
        #: From the first selected frame on, its start is that of the output.
        self.span = Span(start_s, end_s)
        #: The side data of the last keyframe before the range. H.264 has HDR data and rotation only on keyframes.
        self.keyframe_side_data: SideDataByType = {}
        self.frame_count = 0
        #: Whether the selection ended before the video did.
        self.has_stopped = False

    def is_at_or_before_start(self, time_s: Fraction) -> bool:
        return self.span.start_s is not None and time_s <= self.span.start_s + _TOLERANCE_S

    def seek_start(self) -> None:
        """Seek to a keyframe before the range, if the container has an index."""
        if self._can_skip and self.span.start_s is not None and any(map(self._source.is_format, ("mov", "matroska"))):
            self._has_skipped = True
            self._source.seek(self.span.start_s)

    def skip_packets(self, packets: Iterator[av.Packet[Any]]) -> Iterator[av.Packet[Any]]:
        """Return the video's `packets` from the last keyframe before the range."""
        buffered: list[av.Packet[Any]] = []
        buffered_bytes = 0
        for packet in packets if self._can_skip and self.span.start_s is not None else ():
            times_s = [
                ticks_to_seconds(ticks, self._source.video) for ticks in (packet.pts, packet.dts) if ticks is not None
            ]
            if packet.is_keyframe and buffered and times_s and self.is_at_or_before_start(max(times_s)):
                self._has_skipped = True
                buffered.clear()
                buffered_bytes = 0
            buffered.append(packet)
            buffered_bytes += packet.size
            if buffered_bytes > _MAX_BUFFERED_BYTES or (times_s and not self.is_at_or_before_start(min(times_s))):
                break
        return chain(buffered, packets)

    def select_frames(self, av_frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        """Yield the frames in the range, with their timestamps unchanged."""
        if self.span.start_s is not None:
            av_frames = chain(self._find_first_frames(av_frames, self.span.start_s), av_frames)
        if self.span.end_s is not None:
            av_frames = self._stop_at_end(av_frames, self.span.end_s)
        for av_frame in av_frames:
            self.frame_count += 1
            yield av_frame

    def _find_first_frames(self, av_frames: Iterator[av.VideoFrame], start_s: Fraction) -> list[av.VideoFrame]:
        """Consume `av_frames` up to the first from `start_s` on. Return it, after the frame on display if needed."""
        previous = None
        current = next(av_frames, None)
        if self._has_skipped and (current is None or not self.is_at_or_before_start(_get_time_s(current))):
            raise MissedStartError
        while current is not None and _get_time_s(current) < start_s - _TOLERANCE_S:
            if current.key_frame:
                self.keyframe_side_data = copy_side_data(current)
            previous = current
            current = next(av_frames, None)
        if current is not None:
            if _get_time_s(current) - start_s <= _MAX_SNAP_S and not self._is_past_end(current):
                self.span = Span(_get_time_s(current), self.span.end_s)
                return [current]
            if previous is None:
                return [current]
            _set_end(previous, _get_time_s(current))
            return [previous, current]
        if previous is None:
            return []
        video_end_s = _get_time_s(previous) + previous.duration * previous.time_base
        if video_end_s <= start_s + _TOLERANCE_S:
            raise self._create_empty_error(f"ends at {float(video_end_s - self._source.start_s):g} s")
        return [previous]

    def _stop_at_end(self, av_frames: Iterator[av.VideoFrame], end_s: Fraction) -> Iterator[av.VideoFrame]:
        previous = None
        for current in av_frames:
            if self._is_past_end(current):
                next_s = _get_time_s(current)
                if previous is None:
                    raise self._create_empty_error(f"starts at {float(next_s - self._source.start_s):g} s")
                _set_end(previous, next_s if next_s - end_s <= _MAX_SNAP_S else end_s)
                self.has_stopped = True
                break
            if previous is not None:
                yield previous
            previous = current
        if previous is not None:
            if _get_time_s(previous) + previous.duration * previous.time_base > end_s + _MAX_SNAP_S:
                _set_end(previous, end_s)
            yield previous

    def _is_past_end(self, av_frame: av.VideoFrame) -> bool:
        return self.span.end_s is not None and _get_time_s(av_frame) >= self.span.end_s - _TOLERANCE_S

    def _create_empty_error(self, reason: str) -> VideoError:
        return VideoError(
            f"{self._source.path} has no frame from {self._time_range}: its video {reason}. "
            "Choose another --start or --end."
        )


def _get_time_s(av_frame: av.VideoFrame) -> Fraction:
    return (av_frame.pts or 0) * av_frame.time_base


def _set_end(av_frame: av.VideoFrame, end_s: Fraction) -> None:
    av_frame.duration = max(1, round((end_s - _get_time_s(av_frame)) / av_frame.time_base))
