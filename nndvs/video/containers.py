"""The codecs and features that each output container supports."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from nndvs.errors import VideoError


@dataclass(frozen=True)
class ContainerFormat:
    """An output container: its FFmpeg muxer, supported codecs and muxer options."""

    muxer: str
    video_codecs: tuple[str, ...]
    # Name prefixes of the codecs that are stream-copied. FFmpeg can mux more codecs than players support.
    copied_codecs: tuple[str, ...]
    audio_encoder: str
    subtitle_encoder: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    supports_rotation: bool = True
    # The codecs that store an alpha channel in this container. The first is the default.
    alpha_codecs: tuple[str, ...] = ()

    @property
    def is_quicktime(self) -> bool:
        return self.muxer in ("mp4", "mov", "3gp", "3g2")

    @property
    def has_keyed_tags(self) -> bool:
        return self.muxer in ("mp4", "mov")

    @property
    def has_timestamps(self) -> bool:
        """If False, frames are stored in presentation order at a constant rate, and audio starts at zero."""
        return self.muxer != "avi"

    @property
    def is_matroska(self) -> bool:
        return self.muxer in ("matroska", "webm")


_MP4 = ContainerFormat(
    muxer="mp4",
    video_codecs=("h264", "hevc", "vp9", "av1"),
    copied_codecs=("aac", "ac3", "alac", "dts", "eac3", "flac", "mp3", "opus", "mov_text", "dvd_subtitle"),
    audio_encoder="aac",
    subtitle_encoder="mov_text",
    # The default timescale would round a track's start time to a millisecond.
    options={"movflags": "+faststart", "movie_timescale": "90000"},
)
_MOV = replace(
    _MP4,
    muxer="mov",
    video_codecs=("h264", "hevc"),
    copied_codecs=("aac", "ac3", "alac", "amr", "dts", "eac3", "mp3", "pcm", "mov_text", "eia_608"),
    alpha_codecs=("prores",),
)
_3GP = replace(_MP4, muxer="3gp", video_codecs=("h264",), copied_codecs=("aac", "amr", "mov_text"))
_MATROSKA = ContainerFormat(
    "matroska", ("h264", "hevc", "vp9", "av1"), ("",), "flac", "ass", alpha_codecs=("ffv1", "vp9")
)
_WEBM = ContainerFormat(
    "webm", ("vp9", "av1"), ("opus", "vorbis", "webvtt"), "libopus", "webvtt", alpha_codecs=("vp9",)
)
_TS = ContainerFormat(
    "mpegts", ("h264", "hevc"), ("aac", "ac3", "eac3", "mp2", "mp3", "dvb"), "aac", supports_rotation=False
)
_AVI = ContainerFormat(
    "avi",
    ("h264",),
    ("ac3", "mp2", "mp3", "pcm_s16le", "pcm_u8"),
    "pcm_s16le",
    supports_rotation=False,
    alpha_codecs=("ffv1",),
)

_CONTAINERS_BY_SUFFIX = {
    ".mp4": _MP4,
    ".m4v": _MP4,
    ".mov": _MOV,
    ".mkv": _MATROSKA,
    ".webm": _WEBM,
    ".3gp": _3GP,
    ".3g2": replace(_3GP, muxer="3g2"),
    ".ts": _TS,
    ".mts": _TS,
    ".m2ts": _TS,
    ".avi": _AVI,
}


def can_write(path: Path, codec: str | None) -> bool:
    """Return whether the suffix of `path` names an output container that supports `codec` (None for any)."""
    container_format = _CONTAINERS_BY_SUFFIX.get(path.suffix.lower())
    return container_format is not None and codec in (None, *container_format.video_codecs)


def get_container_format(path: Path) -> ContainerFormat:
    """Return the container for the suffix of `path`. Raises VideoError if the suffix is unsupported."""
    if path.suffix.lower() not in _CONTAINERS_BY_SUFFIX:
        raise VideoError(f"Cannot write {path.name}: unsupported suffix. Use one of: {' '.join(_CONTAINERS_BY_SUFFIX)}")
    return _CONTAINERS_BY_SUFFIX[path.suffix.lower()]
