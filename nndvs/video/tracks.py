"""Stream copy of audio and subtitle tracks, or transcoding if the output container requires it."""

import io
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import av
from av.container import OutputContainer
from av.stream import AttachmentStream, Disposition, Stream
from av.subtitles.stream import SubtitleStream

from nndvs.video.containers import ContainerFormat
from nndvs.video.normalize import pull_frames
from nndvs.video.privacy import find_revealing_streams, needs_transcoding, strip_ass_header
from nndvs.video.source import Source, open_source, ticks_to_seconds
from nndvs.video.tags import copy_tags
from nndvs.video.time_range import Span

if TYPE_CHECKING:
    from av.container.core import Chapter

_Packets = Iterator[av.Packet[Any]]
_BIT_RATE_PER_CHANNEL = 96_000
_CHANNEL_LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")
# The audio before the start of a range that a decoder needs to converge. Opus needs the most, 80 ms.
_PREROLL_S = Fraction(1, 10)
# Muxers store packets of the same time at most this far apart.
_MAX_INTERLEAVE_S = 15
_MAX_AMR_FRAME_BYTES = 32
_MAX_TICK_S = Fraction(1, 1000)
_FINE_TIME_BASE = av.AVRational(1, 48_000)


@dataclass(frozen=True)
class CarriedData:
    """The tracks, tags and chapters that an output takes from `source`: those in `span`."""

    source: Source
    span: Span
    strip_metadata: bool

    def list_chapters(self) -> list["Chapter"]:
        """Return the chapters that overlap the span, in the output's time."""
        chapters: list[Chapter] = []
        for chapter in self.source.container.chapters():
            time_base = Fraction(1) * chapter["time_base"]
            if self.span != Span():
                start_s, end_s = self.span.clip(chapter["start"] * time_base, chapter["end"] * time_base)
                if end_s < start_s or (end_s == start_s and chapter["start"] != chapter["end"]):
                    continue
                chapter.update({"start": round(start_s * 1000), "end": round(end_s * 1000)})
                chapter["time_base"] = Fraction(1, 1000)
            if self.strip_metadata:
                chapter["metadata"] = {"title": f"Chapter {len(chapters) + 1}"}
            chapters.append(chapter)
        return chapters


class _CopiedTrack:
    def __init__(self, source: Stream, target: Stream) -> None:
        self.source = source
        self.target = target
        self.error_count = 0
        self.is_in_span = False

    def convert(self, packet: av.Packet[Any] | None) -> _Packets:
        """Yield the output packets for `packet`. None flushes the track."""
        if packet is not None:
            yield packet


class _TranscodedAudioTrack(_CopiedTrack):
    source: av.AudioStream
    target: av.AudioStream

    def __init__(self, source: av.AudioStream, target: av.AudioStream, span: Span, *, starts_at_zero: bool) -> None:
        super().__init__(source, target)
        self._span = span
        self._starts_at_zero = starts_at_zero
        self._next_s = Fraction(0)
        self._graph: av.filter.Graph | None = None
        self._graph_format: tuple[str, str, int] | None = None

    def convert(self, packet: av.Packet[Any] | None) -> _Packets:
        try:
            audio_frames = self.source.decode(packet)
        except av.FFmpegError:
            self.error_count += 1
            audio_frames = []
        for audio_frame in audio_frames:
            self._fill_timestamp(audio_frame)
            audio_format = (audio_frame.format.name, audio_frame.layout.name, audio_frame.sample_rate)
            if audio_format != self._graph_format:
                yield from self._encode(None)
                self._graph = self._build_graph(audio_frame)
                self._graph_format = audio_format
            yield from self._encode(audio_frame)
        if packet is None:
            yield from self._encode(None)
            yield from self.target.encode(None)

    def _fill_timestamp(self, audio_frame: av.AudioFrame) -> None:
        """Only the first frame of a packet has a timestamp, and a cut may remove that frame."""
        if audio_frame.pts is not None:
            self._next_s = audio_frame.pts * audio_frame.time_base
        elif self._span != Span():
            audio_frame.pts = round(self._next_s / audio_frame.time_base)
        self._next_s += Fraction(audio_frame.samples, audio_frame.sample_rate)

    def _build_graph(self, audio_frame: av.AudioFrame) -> av.filter.Graph:
        encoder = self.target.codec_context
        assert encoder.format is not None
        graph = av.filter.Graph()
        # Gaps in the source are filled with silence, to keep later audio in sync.
        start = ":first_pts=0" if self._starts_at_zero and self._graph is None else ""
        resample = graph.add("aresample", f"{encoder.sample_rate}:async=1:min_hard_comp=0.02{start}")
        layout = graph.add("aformat", f"sample_fmts={encoder.format.name}:channel_layouts={encoder.layout.name}")
        limits = [] if self._span.start_s is None else ["start=0"]
        limits += [] if self._span.end_s is None else [f"end={float(self._span.end_s - self._span.offset_s):.6f}"]
        nodes = [graph.add_abuffer(audio_frame), *([graph.add("atrim", ":".join(limits))] if limits else [])]
        graph.link_nodes(*nodes, resample, layout, graph.add("abuffersink")).configure()
        return graph

    def _encode(self, audio_frame: av.AudioFrame | None) -> _Packets:
        if self._graph is None:
            return
        with suppress(EOFError):  # The graph closes at the end of the span.
            self._graph.push(audio_frame)
        for resampled in pull_frames(self._graph):
            assert isinstance(resampled, av.AudioFrame)
            yield from self.target.encode(resampled)


class _TranscodedSubtitleTrack(_CopiedTrack):
    source: SubtitleStream
    target: SubtitleStream

    def convert(self, packet: av.Packet[Any] | None) -> _Packets:
        if packet is None:
            return
        try:
            cue = self.source.codec_context.decode2(packet)
            if not cue:
                return
            encoded = self.target.codec_context.encode_subtitle(cue)
        except av.FFmpegError:
            self.error_count += 1
            return
        encoded.time_base = packet.time_base
        encoded.duration = packet.duration
        encoded.pts = packet.pts
        encoded.dts = packet.pts
        yield encoded


class TrackCopier:
    """Copies non-video tracks in a second demuxing pass that follows the video's timestamps, to bound memory."""

    def __init__(self, carried: CarriedData, output: OutputContainer, container_format: ContainerFormat) -> None:
        source = carried.source
        self._source = source
        self._span = carried.span
        self._strip_metadata = carried.strip_metadata
        self._revealing_indices = find_revealing_streams(source) if carried.strip_metadata else set()
        # Only this demuxer also seeks each subtitle track, to a cue that started earlier.
        if carried.span.start_s is not None and source.is_format("mov"):
            source.seek(max(Fraction(0), carried.span.start_s - 1))
        self._output = output
        self._container_format = container_format
        self._packets = source.read_packets()
        self._read_s: Fraction | None = None
        self._tracks: dict[int, _CopiedTrack] = {}
        self._last_dts: dict[int, int] = {}
        self._dropped: list[str] = []
        self._stripped: list[str] = []
        self._converted: list[str] = []

    def add(self, stream: Stream) -> None:
        """Add an output stream for `stream`, or record that it is dropped."""
        decoder = stream.codec_context
        codec = decoder.codec.canonical_name if decoder else stream.name
        label = f"{stream.index} ({_describe_stream(stream, codec)})"
        if stream.index in self._revealing_indices:
            self._stripped.append(label)
        elif isinstance(stream, AttachmentStream) and self._container_format.muxer == "matroska":
            self._output.add_stream_from_template(stream)
        elif track := self._copy(stream, codec) or self._transcode(stream):
            copy_tags(stream, track.target, self._container_format.muxer)
            self._tracks[stream.index] = track
            if type(track) is not _CopiedTrack:
                self._converted.append(f"{label} to {track.target.name}")
        elif not self._is_rebuilt(stream):
            self._dropped.append(label)

    def get_stream_indices(self, video_index: int) -> dict[int, int]:
        """Return the index in the finished file of each stream, by its source index. Call it after `finish`."""
        indices = {index: track.target.index for index, track in self._tracks.items()}
        indices[self._source.video.index] = video_index
        # These muxers omit a track that has no packet, as a time range can leave.
        is_quicktime = self._container_format.is_quicktime
        omitted = {indices[index] for index in self._tracks.keys() - self._last_dts.keys() if is_quicktime}
        return {
            source_index: output_index - sum(index < output_index for index in omitted)
            for source_index, output_index in indices.items()
            if output_index not in omitted
        }

    def list_notes(self) -> list[str]:
        tracks_by_heading = {
            f"Tracks converted for {self._container_format.muxer}": self._converted,
            "Tracks not carried": self._dropped,
            "Tracks stripped, since they may hold a location, device or time": self._stripped,
        }
        return [f"{heading}: {', '.join(tracks)}." for heading, tracks in tracks_by_heading.items() if tracks]

    def describe_damage(self) -> str | None:
        losses = [
            f"{track.error_count} packets of track {index}"
            for index, track in self._tracks.items()
            if track.error_count
        ]
        if not losses:
            return None
        return (
            f"{self._source.path} is damaged: {' and '.join(losses)} could not be read, and were dropped. "
            "Copy the file again from its origin if you can."
        )

    def copy_until(self, time_s: Fraction | float) -> None:
        """Copy the packets that the source stores before the video's packet at `time_s` of the output."""
        while self._tracks and (self._read_s is None or self._read_s < time_s):
            if (packet := next(self._packets, None)) is None:
                return
            if packet.stream is self._source.video and packet.dts is not None:
                self._read_s = ticks_to_seconds(packet.dts, self._source.video) - self._span.offset_s
            self._mux_packet(packet.stream_index, packet)

    def finish(self) -> None:
        end_s = self._span.end_s
        self.copy_until(math.inf if end_s is None else end_s - self._span.offset_s + _MAX_INTERLEAVE_S)
        for index in self._tracks:
            self._mux_packet(index, None)

    def _mux_packet(self, index: int, source_packet: av.Packet[Any] | None) -> None:
        if index not in self._tracks:
            return
        track = self._tracks[index]
        if source_packet is not None and not self._select_packet(track, source_packet):
            return
        for packet in track.convert(source_packet):
            packet.stream = track.target
            packet.rescale_ts(track.target.time_base)
            # Muxers reject a packet whose timestamp is missing or equal to the previous one.
            dts = packet.pts if packet.dts is None else packet.dts
            if index in self._last_dts:
                min_dts = self._last_dts[index] + (0 if self._container_format.is_matroska else 1)
                dts = min_dts if dts is None else max(dts, min_dts)
            self._last_dts[index] = dts or 0
            packet.pts = self._last_dts[index]
            packet.dts = self._last_dts[index]
            try:
                self._output.mux(packet)
            except (av.InvalidDataError, av.PatchWelcomeError):  # The muxer parses some audio headers.
                track.error_count += 1

    def _select_packet(self, track: _CopiedTrack, packet: av.Packet[Any]) -> bool:
        """Return whether `track` needs `packet`, and if so move it to the output's time."""
        is_copied = type(track) is _CopiedTrack
        # Discarded packets before zero prime the decoder. Later ones were removed by an edit list.
        if is_copied and packet.is_discard and (packet.pts or 0) >= 0:
            return False
        span = self._span
        if span == Span():
            return True
        if track.source.time_base > _MAX_TICK_S:  # A tick may be a whole packet, which is too coarse for the offset.
            packet.rescale_ts(_FINE_TIME_BASE)
        time_base = Fraction(1) * packet.time_base
        ticks = packet.dts if packet.pts is None else packet.pts
        if ticks is None:  # The packet continues the previous one.
            return track.is_in_span
        start_s = ticks * time_base
        end_s = start_s + (packet.duration or 0) * time_base
        track.is_in_span = False
        if span.end_s is not None and start_s >= span.end_s:
            return False
        clipped_start_s, clipped_end_s = span.clip(start_s, end_s)
        is_subtitle = track.source.type == "subtitle"
        if span.start_s is not None and start_s < span.start_s:
            if is_subtitle:
                is_needed = end_s > span.start_s
            else:  # A filter or an edit list hides the audio before the start. Other containers would play it.
                can_hide = not is_copied or self._container_format.is_quicktime
                is_needed = can_hide and end_s > span.start_s - _PREROLL_S
            if not is_needed:
                return False
        start_s = clipped_start_s if is_subtitle else start_s - span.offset_s
        packet.pts = round(start_s / time_base)
        packet.dts = packet.pts
        if packet.duration and (is_subtitle or (is_copied and self._container_format.is_quicktime)):
            packet.duration = max(1, round(clipped_end_s / time_base) - packet.pts)
        track.is_in_span = True
        return True

    def _copy(self, stream: Stream, codec: str | None) -> _CopiedTrack | None:
        if stream.type not in ("audio", "subtitle") or not stream.codec_context or not codec:
            return None
        if not codec.startswith(self._container_format.copied_codecs) or not _muxer_accepts(
            self._container_format, stream
        ):
            return None
        if codec == "aac" and self._source.is_format("flv") and not stream.codec_context.extradata:
            return None  # The demuxer created this track from corrupt data, and a muxer would fail on it.
        if codec == "amr_nb" and self._container_format.is_quicktime and self._has_long_packets(stream):
            return None  # The muxer rejects a packet of several frames, which old phones write.
        has_start = self._span.start_s is not None
        if not self._container_format.has_timestamps and (has_start or self._read_first_timestamp_s(stream)):
            return None
        if self._strip_metadata and needs_transcoding(stream, codec):
            return None
        target = self._output.add_stream_from_template(stream)
        if self._strip_metadata and codec == "ass" and target.codec_context:
            target.codec_context.extradata = strip_ass_header(stream.codec_context.extradata or b"")
        if isinstance(target, av.AudioStream) and self._container_format.is_matroska and not has_start:
            # Matroska has no negative timestamps: audio before zero would delay the video unless declared as padding.
            padding_samples = round(-self._read_first_timestamp_s(stream) * target.codec_context.sample_rate)
            target.codec_context.initial_padding = max(target.codec_context.initial_padding, padding_samples)
        return _CopiedTrack(stream, target)

    def _transcode(self, stream: Stream) -> _CopiedTrack | None:
        if isinstance(stream, av.AudioStream) and stream.codec_context and stream.codec_context.channels:
            encoder = _add_audio_encoder(self._output, self._container_format.audio_encoder, stream)
            starts_at_zero = not self._container_format.has_timestamps
            return _TranscodedAudioTrack(stream, encoder, self._span, starts_at_zero=starts_at_zero)
        if isinstance(stream, SubtitleStream) and stream.codec_context and self._container_format.subtitle_encoder:
            decoder = stream.codec_context
            if decoder.codec.text_sub:
                decoder.open()
                target = self._output.add_stream(
                    self._container_format.subtitle_encoder, subtitle_header=decoder.subtitle_header
                )
                assert isinstance(target, SubtitleStream)
                target.time_base = Fraction(1, 1000)
                return _TranscodedSubtitleTrack(stream, target)
        return None

    def _read_first_packet(self, stream: Stream) -> av.Packet[Any] | None:
        with open_source(self._source.path) as reopened:
            return next((packet for packet in reopened.read_packets() if packet.stream_index == stream.index), None)

    def _read_first_timestamp_s(self, stream: Stream) -> Fraction:
        first_packet = self._read_first_packet(stream)
        return ticks_to_seconds(first_packet.pts or 0, stream) if first_packet else Fraction(0)

    def _has_long_packets(self, stream: Stream) -> bool:
        first_packet = self._read_first_packet(stream)
        return first_packet is not None and first_packet.size > _MAX_AMR_FRAME_BYTES

    def _is_rebuilt(self, stream: Stream) -> bool:
        """Return whether the muxer regenerates this data track from the timecode tag or the chapters."""
        if stream.type != "data":
            return False
        is_chapters = stream.name == "bin_data" and bool(self._source.container.chapters())
        return is_chapters or ("timecode" in stream.metadata and "timecode" in self._source.video.metadata)


def _describe_stream(stream: Stream, codec: str | None) -> str:
    stream_type = "cover art" if Disposition.attached_pic in stream.disposition else stream.type
    return f"{stream_type}, {codec or stream.metadata.get('handler_name', '').strip() or 'unknown format'}"


def _muxer_accepts(container_format: ContainerFormat, stream: Stream) -> bool:
    # avformat_query_codec has false positives and false negatives, so test by writing a header.
    try:
        with av.open(io.BytesIO(), "w", container_format.muxer) as container:
            container.add_stream_from_template(stream)
            container.start_encoding()
    except (av.FFmpegError, ValueError):
        return False
    return True


def _add_audio_encoder(output: OutputContainer, name: str, source: av.AudioStream) -> av.AudioStream:
    decoder = source.codec_context
    rates = av.Codec(name, "w").audio_rates or [decoder.sample_rate]
    rate = min((rate for rate in rates if rate >= decoder.sample_rate), default=max(rates))
    # Every encoder supports the default layout for a channel count, but not its variants.
    layout = _CHANNEL_LAYOUTS[min(decoder.channels, len(_CHANNEL_LAYOUTS)) - 1]
    target = output.add_stream(name, rate, layout=layout, time_base=Fraction(1, rate))
    assert isinstance(target, av.AudioStream)
    if name == "flac" and decoder.format and decoder.format.bits > 16:
        target.codec_context.format = "s32"
    target.codec_context.bit_rate = min(_BIT_RATE_PER_CHANNEL, 4 * rate) * target.codec_context.channels
    return target
