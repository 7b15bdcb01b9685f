"""Detection of corrupt or truncated input, with an estimate of the data lost."""

from collections import deque
from fractions import Fraction
from typing import Any

import av

from nndvs.video.framing import find_framing_error
from nndvs.video.source import Source, ticks_to_seconds
from nndvs.video.time_range import Span, Trimmer

# Headers round the duration, and the last frame may have a long duration.
_DURATION_TOLERANCE_S = 1
# Browsers misorder timestamps by milliseconds. A larger backward jump is a timestamp discontinuity.
_MAX_BACKWARD_JUMP_S = 0.5
# The frame count that a muxer with non-seekable output writes in the header.
_AVI_UNKNOWN_FRAME_COUNT = 1 << 30
# In other codecs, a valid packet can decode to no frame.
_ONE_FRAME_PER_PACKET_CODECS = ("av1", "h264", "hevc", "prores", "vp9")
# Exceeds the number of packets that a decoder buffers for frame threading and reordering.
_MAX_PENDING_PACKETS = 32


class DamageLog:
    """Collects packet, frame and error counts during one pass over a source. Only the range of `trimmer` counts."""

    def __init__(self, source: Source, fps: Fraction, trimmer: Trimmer) -> None:
        self._trimmer = trimmer
        self._source = source
        self._fps = fps
        self._video_packet_count = 0
        self._max_video_position = 0
        self._displayed_packet_count = 0
        self._non_picture_packet_count = 0
        self._frame_count = 0
        self._corrupt_frame_count = 0
        self._delayed_frame_count = 0
        self._has_discontinuity = False
        self._error_count = 0
        self._pending_pts: deque[int] = deque(maxlen=_MAX_PENDING_PACKETS)
        self._first_pts = 0
        self._is_interlaced = False
        self._end_s = Fraction(0)
        self._video_start_s = Fraction(0)
        self._video_end_s = Fraction(0)

    def record_packet(self, packet: av.Packet[Any], *, is_non_picture: bool) -> None:
        stream = self._source.container.streams[packet.stream_index]
        end = max(packet.pts or 0, packet.dts or 0) + (packet.duration or 0)
        self._end_s = max(self._end_s, ticks_to_seconds(end, stream))
        self._error_count += packet.is_corrupt
        if stream is self._source.video:
            self._video_packet_count += 1
            self._max_video_position = max(self._max_video_position, packet.pos or 0)
            if packet.is_discard:
                return
            if is_non_picture:
                self._non_picture_packet_count += 1
                return
            self._displayed_packet_count += 1
            if packet.pts is not None:
                self._pending_pts.append(packet.pts)

    def record_frame(self, av_frame: av.VideoFrame, packet_pts: int | None) -> None:
        if packet_pts is not None and packet_pts in self._pending_pts:
            self._pending_pts.remove(packet_pts)
        self._is_interlaced |= av_frame.interlaced_frame
        start_s = (av_frame.pts or 0) * av_frame.time_base
        if av_frame.key_frame and self._trimmer.is_at_or_before_start(start_s):  # Earlier damage has no effect.
            self._error_count = 0
            self._corrupt_frame_count = 0
            self._frame_count = 0
        if not self._frame_count:
            self._video_start_s = start_s
            self._first_pts = packet_pts or 0
        self._frame_count += 1
        self._corrupt_frame_count += av_frame.is_corrupt or bool(av_frame.decode_error_flags)
        self._video_end_s = start_s + av_frame.duration * av_frame.time_base

    def record_delay(self, delay_s: Fraction) -> None:
        """Record that a frame's timestamp was increased by `delay_s` to keep timestamps monotonic."""
        self._delayed_frame_count += delay_s > 0
        self._has_discontinuity |= delay_s > _MAX_BACKWARD_JUMP_S

    def record_error(self) -> None:
        self._error_count += 1

    def describe(self) -> str | None:
        """Return a message on the lost data, or None if the file is intact. Call it after the last frame."""
        source = self._source
        declared_s = self._get_declared_duration_s()
        is_damaged = self._error_count or self._corrupt_frame_count or self._has_discontinuity or source.is_damaged
        framing_error = None
        if not self._trimmer.has_stopped:
            framing_error = find_framing_error(source.path, source.container.format.name)
            is_damaged = is_damaged or self._has_lost_final_frames() or self._is_incomplete(declared_s)
        if not (is_damaged or framing_error):
            return None
        # Only MOV and MXF also index the lost frames, and measure their duration from the first frame.
        indexes_lost_frames = source.is_format("mov") or source.is_format("mxf")
        end_s = (declared_s or 0) + (self._video_start_s if indexes_lost_frames else 0)
        unread_s = end_s - self._video_end_s
        count_from_rate = round((max(end_s, self._video_end_s) - self._video_start_s) * self._fps)
        sample_count = (get_declared_frame_count(source) or 0) if indexes_lost_frames else count_from_rate
        expected_count = max(self._displayed_packet_count, sample_count - self._non_picture_packet_count)
        losses = []
        if expected_count > self._frame_count and self._trimmer.span == Span():
            losses.append(f"about {expected_count - self._frame_count} of {expected_count} frames could not be read")
        if declared_s and unread_s > 1 / self._fps and not self._trimmer.has_stopped:
            losses.append(f"the last {float(unread_s):.2f} s of {float(declared_s):.2f} s are missing")
        elif framing_error:
            losses.append(framing_error)
        if self._has_discontinuity:
            losses.append(
                f"{self._delayed_frame_count} frames have decreasing timestamps, and are shown with almost no duration"
            )
        if self._corrupt_frame_count:
            losses.append(f"{self._corrupt_frame_count} frames were decoded with errors")
        return (
            f"{source.path} is damaged or truncated: {', '.join(losses) or 'the amount of lost data is unknown'}. "
            f"The output has the {self._trimmer.frame_count} readable frames, up to {float(self._video_end_s):.2f} s. "
            "Copy the file again from its origin if you can."
        )

    def _has_lost_final_frames(self) -> bool:
        """PyAV suppresses errors while the decoder is flushed. Packets before the first frame are a partial GOP."""
        codec = self._source.video.codec_context.codec.canonical_name
        is_countable = codec in _ONE_FRAME_PER_PACKET_CODECS and not self._is_interlaced
        return is_countable and any(pts > self._first_pts for pts in self._pending_pts)

    def _is_incomplete(self, declared_s: Fraction | None) -> bool:
        source = self._source
        if source.is_format("mov") and self._trimmer.span.start_s is not None:  # A seek skipped some packets.
            return any(entry.size > 0 and entry.pos > self._max_video_position for entry in source.video.index_entries)
        is_indexed = source.is_format("mov") or source.is_format("avi")
        if is_indexed and self._video_packet_count < sum(entry.size > 0 for entry in source.video.index_entries):
            return True
        if source.is_format("mxf"):
            return self._video_packet_count < (get_declared_frame_count(source) or 0)
        if source.is_format("yuv4mpegpipe"):
            return source.unread_bytes > 0
        if any(map(source.is_format, ("asf", "gif", "matroska", "mov", "ogg"))):
            return False  # Their framing reveals truncation, whatever the last frame's duration.
        return declared_s is not None and self._end_s < declared_s - _DURATION_TOLERANCE_S - 1 / self._fps

    def _get_declared_duration_s(self) -> Fraction | None:
        container = self._source.container
        video = self._source.video
        if self._source.is_format("avi"):
            # FFmpeg scales a truncated AVI's duration by its file size, but keeps the frame count.
            return ticks_to_seconds(video.frames, video) if video.frames < _AVI_UNKNOWN_FRAME_COUNT else None
        if self._source.is_format("mov") and video.duration:
            return ticks_to_seconds(video.duration, video)
        if container.duration and container.duration_estimation_method == "stream":
            return Fraction(container.duration, av.time_base)
        return None


def get_declared_frame_count(source: Source) -> int | None:
    """Return the number of displayed frames according to the header, or None if it is unknown."""
    if source.is_format("mov"):
        return sum(not entry.is_discard for entry in source.video.index_entries) or None
    if source.is_format("mxf"):
        return source.video.duration  # The time base is one frame.
    if source.is_format("avi") and len(source.video.index_entries) != source.video.frames:
        return None  # The header counts repeated frames, which the index and the decoder omit.
    return source.video.frames or None
