"""Decoding of a video's frames, each exactly once and with its presentation timestamp."""

import ctypes
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, compress, islice, pairwise
from pathlib import Path
from typing import Any, Literal

import av
from av.video.reformatter import ColorRange

from nndvs.arguments import validate_arguments
from nndvs.errors import VideoError
from nndvs.threads import get_codec_thread_count, get_core_count
from nndvs.video.alpha import (
    create_alpha_decoder,
    has_alpha_block_additions,
    has_transparent_block_addition,
    is_transparent,
)
from nndvs.video.damage import DamageLog, get_declared_frame_count
from nndvs.video.frame import Frame, view_planes
from nndvs.video.nal import NalParser, merge_packets
from nndvs.video.normalize import FrameNormalizer
from nndvs.video.source import DECODER_LIMITS, MAX_SIDE_PX, Source, open_source, ticks_to_seconds
from nndvs.video.time_range import FULL_RANGE, MissedStartError, TimeRange, Trimmer

# Browsers declare their 1 kHz time base as the frame rate.
_NOMINAL_FPS = 1000
_FALLBACK_FPS = 30
_FPS_SAMPLE_PACKETS = 60
_MIN_TIMESCALE_HZ = 90_000

# With "opaque", the alpha channel is discarded, and a transparent pixel is an error.
AlphaPolicy = Literal["keep", "drop", "opaque"]


@dataclass(frozen=True)
class VideoInfo:
    """`width` and `height` are in stored pixels, before rotation. `frame_count` is None if the header lacks it."""

    width: int
    height: int
    fps: float
    frame_count: int | None


@validate_arguments
def probe(path: Path) -> VideoInfo:
    """Return the size, frame rate and frame count of `path`. Decodes one frame, and raises VideoError on failure."""
    with open_source(path) as source:
        reader = Reader(source)
        av_frame = next(reader.decode_frames())
        return VideoInfo(av_frame.width, av_frame.height, float(reader.fps), get_declared_frame_count(source))


@validate_arguments
def count_frames(path: Path) -> int | None:
    """Return the frame count in the header of `path`, or None if it has none. Decodes no frame."""
    with open_source(path) as source:
        return get_declared_frame_count(source)


@validate_arguments
def read_frames(path: Path) -> Iterator[Frame]:
    """Yield the frames of `path`, as `rewrite_video` passes them to its transform.

    Undecodable frames of a damaged file are skipped. Raises VideoError if no frame can be decoded.
    """
    try:
        yield from _decode_file(path)  # A separate generator, whose decoder is freed when it ends or is closed.
    finally:
        release_freed_memory()


def release_freed_memory() -> None:
    """glibc retains memory freed by decoder threads (200 MB at 10-bit 4K), where a second pass cannot reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _decode_file(path: Path) -> Iterator[Frame]:
    with open_source(path) as source:
        reader = Reader(source)
        yield from map(reader.to_frame, reader.decode_frames())


@contextmanager
def open_reader(
    path: Path, alpha_policy: AlphaPolicy, time_range: TimeRange
) -> Iterator[tuple["Reader", av.VideoFrame, Iterator[av.VideoFrame]]]:
    """Yield a reader of `time_range`, its first frame, and an iterator over its other frames."""
    # A keyframe may lack the parameter sets, or start a gradual refresh. Decoding then restarts at the first packet.
    for can_skip in (True, False):
        with open_source(path) as source:
            reader = Reader(source, alpha_policy, time_range, can_skip=can_skip)
            av_frames = reader.decode_frames()
            try:
                first_frame = next(av_frames)
            except MissedStartError:
                continue
            yield reader, first_frame, av_frames
            return


def detect_transparency(path: Path, time_range: TimeRange) -> bool:
    """Return whether any pixel in `time_range` is transparent. A fully opaque range is decoded to its end."""
    if time_range != FULL_RANGE:
        with open_reader(path, "keep", time_range) as (reader, first_frame, av_frames):
            return any(is_transparent(av_frame, reader.codec) for av_frame in chain([first_frame], av_frames))
    with open_source(path) as source:
        if has_alpha_block_additions(source.video):
            return has_transparent_block_addition(source)
        return Reader(source, "keep").has_transparent_frame()


class Reader:
    """Decodes a source's main video track in one pass."""

    def __init__(
        self,
        source: Source,
        alpha_policy: AlphaPolicy = "drop",
        time_range: TimeRange = FULL_RANGE,
        *,
        can_skip: bool = False,
    ) -> None:
        self.source = source
        self.trimmer = Trimmer(source, time_range, can_skip=can_skip)
        self.keep_alpha = alpha_policy == "keep"
        self._alpha_policy = alpha_policy
        # The timestamps of merged packets that an edit list hides. PyAV cannot set a packet's discard flag.
        self._discarded_pts: set[int | None] = set()
        self._decoder = create_alpha_decoder(source.video) if self.keep_alpha else source.video.codec_context
        self.codec = source.video.codec_context.codec.canonical_name
        self.notes: list[str] = []
        self.fps = _estimate_frame_rate(source)
        self.damage = DamageLog(source, self.fps, self.trimmer)
        # Browsers give two frames the same millisecond timestamp. A finer time base separates them with negligible
        # shift.
        self._subticks = max(1, int(_MIN_TIMESCALE_HZ * source.video.time_base))
        self.time_base = source.video.time_base / self._subticks
        self.pixel_aspect = Fraction(1) * (source.video.sample_aspect_ratio or 1)

    def estimate_frame_count(self) -> int | None:
        """Return the number of frames in the time range according to the header, or None if it is unknown."""
        frame_count = get_declared_frame_count(self.source)
        span = self.trimmer.span
        if frame_count is None or (span.start_s is None and span.end_s is None):
            return frame_count
        if span.end_s is not None:
            frame_count = min(frame_count, math.ceil((span.end_s - self.source.start_s) * self.fps))
        return max(1, frame_count - max(0, round((span.offset_s - self.source.start_s) * self.fps)))

    def decode_frames(self) -> Iterator[av.VideoFrame]:
        """Yield at least one planar frame. All have one size and format, increasing timestamps and a duration."""
        decoded_frames = self.trimmer.select_frames(self._assign_timestamps(self._decode()))
        if self._alpha_policy == "opaque":
            decoded_frames = map(self._check_opaque, decoded_frames)
        first_frame = next(decoded_frames, None)
        if first_frame is None:
            raise VideoError(
                f"No frame of {self.source.path} can be decoded: it is damaged, or its frames are larger than "
                f"{MAX_SIDE_PX} pixels a side. Check that it plays, and its size."
            )
        try:
            normalizer = FrameNormalizer(self.source, first_frame, self.notes, keep_alpha=self.keep_alpha)
            yield from normalizer.normalize(chain([first_frame], decoded_frames))
        except av.FFmpegError as error:
            raise VideoError(
                f"Cannot convert the frames of {self.source.path} to planar YUV: {error.strerror}. "
                "Check that it plays, and convert it to H.264 or HEVC first."
            ) from error

    def has_transparent_frame(self) -> bool:
        return any(is_transparent(av_frame, self.codec) for av_frame in self._decode())

    def _check_opaque(self, av_frame: av.VideoFrame) -> av.VideoFrame:
        if is_transparent(av_frame, self.codec):
            raise VideoError(
                f"{self.source.path} gains an alpha channel at {av_frame.time:.2f} s, which its header does not "
                "declare. Convert it to one pixel format first, or pass --drop-alpha to discard the transparency."
            )
        return av_frame

    def to_frame(self, av_frame: av.VideoFrame) -> Frame:
        planes = view_planes(av_frame)
        return Frame(
            planes=planes[:3],
            alpha=planes[3] if self.keep_alpha else None,
            bit_depth=av_frame.format.components[0].bits,
            timestamp_s=av_frame.time or 0.0,
            pixel_aspect=float(self.pixel_aspect),
            matrix=av_frame.colorspace,
            full_range=av_frame.color_range == ColorRange.JPEG,
        )

    def _decode(self) -> Iterator[av.VideoFrame]:
        decoder = self._decoder
        decoder.options.update(DECODER_LIMITS)
        decoder.thread_type = "AUTO"
        # Decoding is faster than encoding, and a decoder thread uses as much memory as an encoder thread.
        decoder.thread_count = min(
            get_core_count(), max(2, get_codec_thread_count(decoder.width * decoder.height) // 2)
        )
        self.trimmer.seek_start()
        for packet in self.trimmer.skip_packets(self._read_pictures()):
            yield from self._decode_packet(packet)
        yield from self._decode_packet(None)

    def _read_pictures(self) -> Iterator[av.Packet[Any]]:
        parser = NalParser(self.source.video.codec_context)
        # FFmpeg's H.264 decoder rejects a packet with no slice, so such packets are prepended to the next picture's.
        pending_packets = []
        for packet in self.source.read_packets():
            is_video = packet.stream is self.source.video
            is_non_picture = is_video and parser.is_non_picture(packet)
            self.damage.record_packet(packet, is_non_picture=is_non_picture)
            if is_video:
                pending_packets.append(packet)
            if is_video and not is_non_picture:
                if packet.is_discard and len(pending_packets) > 1:
                    self._discarded_pts.add(packet.pts)
                yield merge_packets(pending_packets)
                pending_packets.clear()

    def _decode_packet(self, packet: av.Packet[Any] | None) -> list[av.VideoFrame]:
        try:
            av_frames = self._decoder.decode(packet)
        except av.FFmpegError:
            self.damage.record_error()
            return []
        is_visible = [av_frame.pts not in self._discarded_pts for av_frame in av_frames]
        self._discarded_pts -= {av_frame.pts for av_frame in av_frames}  # A later edit may reuse the timestamp.
        return list(compress(av_frames, is_visible))

    def _assign_timestamps(self, av_frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        video = self.source.video
        interval = max(1, round(1 / (self.fps * video.time_base)))
        # AVI stores only decoding timestamps, which are offset from presentation by the decoder's reorder delay.
        delay = video.codec_context.reorder_depth * interval if self.source.is_format("avi") else None
        previous_pts = None
        for av_frame in av_frames:
            packet_pts = av_frame.pts
            ticks = av_frame.best_effort_timestamp
            if delay is not None:
                ticks = None if av_frame.dts is None else max(0, av_frame.dts - delay)
            if ticks is None:
                pts = 0 if previous_pts is None else previous_pts + round(1 / (self.fps * self.time_base))
            else:
                pts = ticks * self._subticks if previous_pts is None else max(ticks * self._subticks, previous_pts + 1)
                self.damage.record_delay((pts - ticks * self._subticks) * self.time_base)
            av_frame.time_base = self.time_base
            av_frame.pts = pts
            previous_pts = pts
            # A duration of one tick comes from a nominal frame rate, unless the time base is one frame.
            av_frame.duration = (av_frame.duration if av_frame.duration > 1 else interval) * self._subticks
            self.damage.record_frame(av_frame, packet_pts)
            yield av_frame


def _estimate_frame_rate(source: Source) -> Fraction:
    declared_fps = Fraction(1) * (source.video.average_rate or 0)
    # An AVI's declared rate is also its time base, and may be a multiple of the frame rate.
    if 0 < declared_fps < _NOMINAL_FPS and not source.is_format("avi"):
        return declared_fps
    with open_source(source.path) as reopened:
        packets = islice(
            (packet for packet in reopened.read_packets() if packet.stream is reopened.video), _FPS_SAMPLE_PACKETS
        )
        timestamps = {packet.pts if packet.dts is None else packet.dts for packet in packets}
    intervals = sorted(
        later - earlier
        for earlier, later in pairwise(sorted(timestamp for timestamp in timestamps if timestamp is not None))
    )
    interquartile_intervals = intervals[len(intervals) // 4 : len(intervals) - len(intervals) // 4]
    if not interquartile_intervals:
        return declared_fps if 0 < declared_fps < _NOMINAL_FPS else Fraction(_FALLBACK_FPS)
    return len(interquartile_intervals) / ticks_to_seconds(sum(interquartile_intervals), source.video)
