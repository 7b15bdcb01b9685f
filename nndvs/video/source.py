"""Demuxing of a local video file, with all packets on one continuous timeline."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition, Stream

from nndvs.errors import VideoError
from nndvs.video.paths import create_path_error, reject_image_sequence

MAX_SIDE_PX = 8192
# Decoders reject a larger frame before allocating it. Their pixel count includes row padding.
DECODER_LIMITS = {"max_pixels": str((MAX_SIDE_PX + 128) ** 2)}

# Self-contained formats only. Playlists (HLS, DASH, concat) and image sequences open other files.
_FORMATS = "apng,asf,avi,dv,flv,gif,h264,hevc,ivf,m4v,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,mxf,nut,obu,ogg,rm"
_FORMATS += ",yuv4mpegpipe"
# MPEG streams declare an audio track only at its first packet. Probing buffers what it reads, so this is not the
# default.
_LONG_PROBE_OPTIONS = {"probesize": str(64 << 20), "analyzeduration": str(600 * av.time_base)}
_MAX_PAUSE_S = 10
_MAX_OVERLAP_S = 0.1
_BLOCK_HEADER_BYTES = 64
# Prefixes of the error logs that indicate lost data, by demuxer. Intact files produce other errors.
_DAMAGE_LOG_PREFIXES = {
    "asf": ("ff asf bad", "invalid", "packet", "Invalid ReplicData", "unexpected packet"),
    "flv": ("Packet mismatch",),
    "matroska,webm": ("",),
    "nut": ("Last frame must have been damaged",),
    "ogg": ("CRC mismatch",),
}

# Demuxers skip damage and only log it, so logs must reach Python, but not the terminal.
av.logging.set_level(max(av.logging.get_level() or 0, av.logging.ERROR))
av.logging.set_skip_repeated(False)
logging.getLogger("libav").addHandler(logging.NullHandler())


def check_frame_size(path: Path, width: int, height: int) -> None:
    """Raise VideoError if `width` or `height` exceeds MAX_SIDE_PX."""
    if max(width, height) > MAX_SIDE_PX:
        raise VideoError(
            f"{path} has {width}x{height} frames, and the limit is {MAX_SIDE_PX} pixels a side. Scale it down first."
        )


def ticks_to_seconds(ticks: int, stream: Stream) -> Fraction:
    """Convert `ticks` in the time base of `stream` to seconds."""
    return ticks * stream.time_base


class Source:
    """An open video file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._has_demux_error = False
        self._ends_inside_block = False
        self._read_bytes = 0
        with av.logging.Capture() as logs:
            self.container = _open_container(path)
            if any(
                stream.codec_context and not stream.codec_context.channels for stream in self.container.streams.audio
            ):
                self.container.close()
                self.container = _open_container(path, **_LONG_PROBE_OPTIONS)
        self._check_logs(logs)
        self.video = _select_video_stream(path, self.container)
        # Broadcast formats start at an arbitrary timestamp, and reset it where recordings were concatenated.
        self._allows_discontinuities = bool(self.container.format.flags & Flags.ts_discont.value)
        start_times_s = [
            ticks_to_seconds(stream.start_time, stream)
            for stream in self.container.streams
            if stream.start_time is not None
        ]
        self._offset_s = -min(start_times_s, default=Fraction(0)) if self._allows_discontinuities else Fraction(0)
        track_starts_s = [
            self.get_stream_start_s(stream)
            for stream in (self.video, *self.container.streams.audio)
            if stream.start_time is not None
        ]
        #: The timestamp at which a player starts.
        self.start_s = (
            Fraction(0) if self._allows_discontinuities else max(Fraction(0), min(track_starts_s, default=Fraction(0)))
        )
        self._last_packet_spans_s: dict[int, tuple[Fraction, Fraction]] = {}
        self._max_presentation_s = Fraction(0)

    @property
    def is_damaged(self) -> bool:
        """Whether the demuxer reported damage. Valid after the last packet."""
        # A browser's recording may end inside the next block's header, with no data lost.
        return self._has_demux_error or (self._ends_inside_block and self.unread_bytes > _BLOCK_HEADER_BYTES)

    @property
    def unread_bytes(self) -> int:
        """The number of bytes after the last packet read."""
        return (self.container.size or 0) - self._read_bytes

    def is_format(self, name: str) -> bool:
        return name in self.container.format.name.split(",")

    def get_stream_start_s(self, stream: Stream) -> Fraction:
        """Return the first timestamp of `stream`, according to the header. Call it before a discontinuity is read."""
        return ticks_to_seconds(stream.start_time or 0, stream) + self._offset_s

    def seek(self, time_s: Fraction) -> None:
        """Seek to the video's last keyframe at or before `time_s`, if possible. Call it before `read_packets`."""
        with av.logging.Capture(), suppress(av.FFmpegError):
            self.container.seek(int(time_s / self.video.time_base), stream=self.video)

    def read_packets(self) -> Iterator[av.Packet[Any]]:
        """Yield all streams' packets in file order, up to the end of the file or an unrecoverable error."""
        demuxed = self.container.demux()
        while True:
            with av.logging.Capture() as logs:
                try:
                    packet = next(demuxed, None)
                except av.FFmpegError:
                    packet = None
                    self._has_demux_error = True
            self._check_logs(logs)
            if packet is None:
                return
            if packet.size:
                side_data_bytes = sum(side_data.data_size for side_data in packet.iter_sidedata())
                self._read_bytes = max(self._read_bytes, (packet.pos or 0) + packet.size + side_data_bytes)
                if self._allows_discontinuities:
                    self._offset_timestamps(packet)
                yield packet

    def _check_logs(self, logs: list[tuple[int, str, str]]) -> None:
        for level, name, message in logs:
            if level <= av.logging.ERROR and message.startswith(_DAMAGE_LOG_PREFIXES.get(name, ())):
                if self.container.duration is None and message.startswith("File ended prematurely"):
                    self._ends_inside_block = True
                else:
                    self._has_demux_error = True

    def _offset_timestamps(self, packet: av.Packet[Any]) -> None:
        stream = self.container.streams[packet.stream_index]
        if packet.dts is not None and stream.type in ("video", "audio"):
            dts_s = ticks_to_seconds(packet.dts, stream)
            if stream.index in self._last_packet_spans_s:
                start_s, end_s = self._last_packet_spans_s[stream.index]
                if not start_s - _MAX_OVERLAP_S <= dts_s + self._offset_s <= self._max_presentation_s + _MAX_PAUSE_S:
                    self._offset_s = end_s - dts_s
            start_s = dts_s + self._offset_s
            self._last_packet_spans_s[stream.index] = start_s, start_s + ticks_to_seconds(packet.duration or 0, stream)
            # A long gap is a real pause if the audio continues through it, or if a reordered frame's PTS is already
            # past it.
            presentation_s = ticks_to_seconds(max(packet.dts, packet.pts or 0), stream) + self._offset_s
            self._max_presentation_s = max(self._max_presentation_s, presentation_s)
        shift = round(self._offset_s / stream.time_base)
        packet.pts = None if packet.pts is None else packet.pts + shift
        packet.dts = None if packet.dts is None else packet.dts + shift


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    """Open `path`. Raises VideoError if it is not a readable video file within the size limit."""
    source = Source(path)
    with source.container:
        yield source


def _open_container(path: Path, **options: str) -> InputContainer:
    try:
        if not path.is_file():
            raise create_path_error(path)
        whitelists = {"protocol_whitelist": "file", "format_whitelist": _FORMATS}
        return av.open(f"file:{path}", options=DECODER_LIMITS, container_options=whitelists | options)
    except PermissionError as error:
        raise VideoError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (av.FFmpegError, OSError) as error:
        reject_image_sequence(path)
        raise VideoError(
            f"Cannot read {path}: it is damaged, truncated or not a video (playlists are not followed). "
            "Check that it plays, and copy it again from its origin if it does not."
        ) from error


def _select_video_stream(path: Path, container: InputContainer) -> av.VideoStream:
    candidates = [stream for stream in container.streams.video if Disposition.attached_pic not in stream.disposition]
    if not candidates:
        raise VideoError(f"{path} has no video track. Pass a video file.")
    video = max(candidates, key=lambda stream: (Disposition.default in stream.disposition, stream.frames))
    if not video.codec_context:
        raise VideoError(f"There is no decoder for the video in {path}. Convert it to H.264 or HEVC first.")
    check_frame_size(path, video.codec_context.width, video.codec_context.height)
    return video
