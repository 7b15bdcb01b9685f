"""Atomic encoding and muxing of a video file."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import av
from av.container import OutputContainer

from nndvs.errors import VideoError
from nndvs.files import atomic_write, translate_write_errors
from nndvs.video.containers import get_container_format
from nndvs.video.dropped_tags import find_dropped_tags
from nndvs.video.encoders import EncoderSettings, VideoTrack, add_video_stream
from nndvs.video.privacy import strip_tags
from nndvs.video.tags import copy_tags, filter_preserved_tags, insert_keyed_tags, read_typed_items, reserve_keyed_tags
from nndvs.video.time_range import Span
from nndvs.video.timecode import advance_timecode_tags
from nndvs.video.tracks import CarriedData, TrackCopier

_AVI_TIMESTAMP_TOLERANCE_S = 0.001


class Writer:
    """Encodes frames, and interleaves them with the source's other tracks."""

    def __init__(
        self,
        path: Path,
        output: OutputContainer,
        track: VideoTrack,
        encoder_settings: EncoderSettings,
        carried: CarriedData | None,
    ):
        self._path = path
        self._output = output
        self._container_format = get_container_format(path)
        self._durations: dict[int | None, int] = {}
        self.dropped_tags: list[str] = []
        self._span = Span(carried.span.start_s) if carried else Span()  # The reader ends the last frame.
        self.track_copier = TrackCopier(carried, output, self._container_format) if carried else None
        if carried and self.track_copier:
            output.set_chapters(carried.list_chapters())
            for stream in carried.source.container.streams:
                if stream is carried.source.video:
                    self._stream = add_video_stream(output, self._container_format, track, encoder_settings)
                    copy_tags(stream, self._stream, self._container_format.muxer)
                else:
                    self.track_copier.add(stream)
        else:
            self._stream = add_video_stream(output, self._container_format, track, encoder_settings)
        self._time_base = track.time_base
        output.start_encoding()

    def write(self, av_frame: av.VideoFrame) -> None:
        time_s = (av_frame.pts or 0) * av_frame.time_base
        time_s, end_s = self._span.clip(time_s, time_s + av_frame.duration * av_frame.time_base)
        av_frame.time_base = self._time_base
        av_frame.pts = round(time_s / self._time_base)
        if (
            not self._container_format.has_timestamps
            and abs(av_frame.pts * self._time_base - time_s) > _AVI_TIMESTAMP_TOLERANCE_S
        ):
            raise VideoError("AVI cannot store this video's timestamps. Write .mp4, .mov or .mkv instead.")
        self._durations[av_frame.pts] = max(1, round((end_s - time_s) / self._time_base))
        with _translate_errors(self._path):
            self._mux(self._stream.encode(av_frame))

    def finish(self) -> None:
        self._mux(self._stream.encode_lazy(None))
        if self.track_copier:
            self.track_copier.finish()

    def get_stream_indices(self) -> dict[int, int]:
        """Return the output index of each written stream, by its source index. Call it after `finish`."""
        return self.track_copier.get_stream_indices(self._stream.index) if self.track_copier else {}

    def _mux(self, packets: Iterable[av.Packet[Any]]) -> None:
        for packet in packets:
            # Encoders drop frame durations, and the last one determines the track's duration.
            packet.duration = self._durations.pop(packet.pts, 0)
            if self.track_copier:
                self.track_copier.copy_until((packet.pts or 0) * self._time_base)
            self._output.mux(packet)


@contextmanager
def open_writer(
    path: Path, track: VideoTrack, encoder_settings: EncoderSettings, carried: CarriedData | None = None
) -> Iterator[Writer]:
    """Yield a writer for `path`. An exception from the caller propagates unchanged, and leaves no file."""
    container_format = get_container_format(path)
    source = carried.source if carried else None
    keeps_tags = carried is not None and not carried.strip_metadata
    if carried and carried.strip_metadata:
        strip_tags(carried.source)
    elif carried and carried.span.start_s is not None:
        advance_timecode_tags(carried.source, track.fps, carried.span.start_s)
    tags = filter_preserved_tags(source.container.metadata) if source else {}
    typed_items = read_typed_items(source) if source and keeps_tags else {}
    # Packets arrive interleaved, so the muxer need not buffer ten seconds of them for a sparse subtitle track.
    options = {**container_format.options, "max_interleave_delta": str(2 * av.time_base)}
    with ExitStack() as cleanup:
        with _translate_errors(path):
            temporary_path = cleanup.enter_context(atomic_write(path, [source.path] if source else []))
            output = av.open(f"file:{temporary_path}", "w", container_format.muxer, container_options=options)
            cleanup.enter_context(_discard_on_error(output, temporary_path))
            output.metadata.update(
                reserve_keyed_tags(tags, typed_items, container_format.muxer)
                if container_format.has_keyed_tags
                else tags
            )
            writer = Writer(path, output, track, encoder_settings, carried)
        yield writer
        with _translate_errors(path), cleanup.pop_all():
            writer.finish()
            stream_indices = writer.get_stream_indices()
            output.close()
            if container_format.has_keyed_tags:
                insert_keyed_tags(temporary_path, tags, typed_items, container_format.muxer)
            if carried and keeps_tags:
                writer.dropped_tags = find_dropped_tags(carried, temporary_path, container_format.muxer, stream_indices)
            if not container_format.has_keyed_tags:  # FFmpeg does not expose an item whose type has no text form.
                writer.dropped_tags += [key for key in typed_items if key not in tags]


@contextmanager
def _discard_on_error(output: OutputContainer, temporary_path: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        # Unlink first, so that closing cannot spend minutes on an MP4's faststart pass.
        with suppress(OSError):
            temporary_path.unlink()
        with suppress(av.FFmpegError):
            output.close()
        raise


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        with translate_write_errors(path):
            yield
    except av.FFmpegError as error:
        cause = error.log[2].strip(" .\n") if error.log else error.strerror
        raise VideoError(f"Cannot write {path}: {cause}. Try another container, such as .mkv.") from error
