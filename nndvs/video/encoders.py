"""Video encoder selection and configuration."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction

import av
from av.container import OutputContainer
from av.sidedata.sidedata import Type as SideData

from nndvs.errors import ArgumentError, VideoError
from nndvs.threads import LARGE_FRAME_PX, get_codec_thread_count, get_core_count
from nndvs.video.alpha import format_has_alpha
from nndvs.video.containers import ContainerFormat
from nndvs.video.frame import Sampling, SideDataByType

_ENCODERS = {"h264": "libx264", "hevc": "libx265", "vp9": "libvpx-vp9", "av1": "libsvtav1"}
CODECS = tuple(_ENCODERS)
_ENCODERS |= {"prores": "prores_ks", "ffv1": "ffv1"}  # Only for transparent video.
# FFV1 supports every pixel format. libvpx lists more alpha formats, but they are experimental.
_ALPHA_SAMPLINGS = {"prores": Sampling("444", 10, has_alpha=True), "vp9": Sampling("420", 8, has_alpha=True)}
_ALPHA_ENCODER_OPTIONS = {"prores": {"profile": "4444"}, "ffv1": {}}
PRESETS = ("ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow", "slower", "veryslow")
_MAX_CRF = 51
_LARGE_FRAME_X265_THREADS = 8
_MAX_SVT_PARALLELISM = 6


@dataclass(frozen=True)
class EncoderSettings:
    """The user's encoder settings."""

    crf: int
    preset: str
    codec: str | None = None

    def check(self, container_format: ContainerFormat) -> None:
        """Raise ArgumentError if a setting is invalid, or if `container_format` does not support the codec."""
        if not 0 <= self.crf <= _MAX_CRF:
            raise ArgumentError(f"crf must be from 0 (best quality) to {_MAX_CRF} (smallest file), got {self.crf}.")
        if self.preset not in PRESETS:
            raise ArgumentError(f"Unknown preset '{self.preset}'. Choose one of: {', '.join(PRESETS)}.")
        if self.codec is not None and self.codec not in container_format.video_codecs:
            raise ArgumentError(
                f"Cannot write the codec '{self.codec}' into {container_format.muxer}. "
                f"Choose one of: {', '.join(container_format.video_codecs)}; or another container."
            )


@dataclass(frozen=True)
class VideoTrack:
    """The output video stream. `sample` has the pixel format and color tags, and `side_data` HDR metadata."""

    sample: av.VideoFrame
    width: int
    height: int
    codec: str
    fps: Fraction
    time_base: Fraction
    pixel_aspect: Fraction = Fraction(1)
    display_matrix: tuple[int, ...] | None = None
    side_data: SideDataByType = field(default_factory=dict)
    color_matrix: int | None = None  # an H.273 code that replaces that of `sample`


def select_codec(source_codec: str, sampling: Sampling, container_format: ContainerFormat) -> str:
    """Return HEVC for HEVC or high-bit-depth input, else H.264, or else the container's first codec."""
    preferred = "hevc" if source_codec == "hevc" or sampling.bit_depth > 8 else "h264"
    high_depth_codecs = ["av1"] if sampling.bit_depth > 8 else []  # PyAV's VP9 encoder has only 8 bits.
    return next(
        codec
        for codec in [preferred, *high_depth_codecs, *container_format.video_codecs]
        if codec in container_format.video_codecs
    )


def select_alpha_codec(source_codec: str, container_format: ContainerFormat, requested_codec: str | None) -> str | None:
    """Return a codec that stores alpha in `container_format` and matches `requested_codec`, or None."""
    if requested_codec:
        return requested_codec if requested_codec in container_format.alpha_codecs else None
    if source_codec in ("vp8", "vp9") and "vp9" in container_format.alpha_codecs:
        return "vp9"
    return next(iter(container_format.alpha_codecs), None)


def get_encoded_sampling(codec: str, sampling: Sampling) -> Sampling:
    """Return the nearest format that the encoder supports. Bit depth has priority over chroma resolution."""
    if sampling.has_alpha:
        return _ALPHA_SAMPLINGS.get(codec, sampling)
    supported = {pixel_format.name for pixel_format in av.Codec(_ENCODERS[codec], "w").video_formats or []}
    depths = [depth for depth in (12, 10, 8) if depth <= sampling.bit_depth]
    candidates = (Sampling(chroma, depth) for depth in depths for chroma in (sampling.chroma, "420"))
    return next(candidate for candidate in candidates if candidate.pixel_format in supported)


def get_encodable_size(codec: str, sampling: Sampling, width: int, height: int) -> tuple[int, int]:
    """Return (width, height), rounded down to whole chroma samples if `codec` requires that."""
    rows, columns = sampling.chroma_block if codec in ("h264", "hevc") else (1, 1)
    return width - width % columns, height - height % rows


def add_video_stream(
    output: OutputContainer, container_format: ContainerFormat, track: VideoTrack, encoder_settings: EncoderSettings
) -> av.VideoStream:
    """Add a video stream to `output` and open its encoder. Raises VideoError if the encoder rejects `track`."""
    sample = track.sample
    rate = track.fps.limit_denominator(100_000)
    stream = output.add_stream(
        _ENCODERS[track.codec], rate, _build_encoder_options(track, encoder_settings), time_base=track.time_base
    )
    assert isinstance(stream, av.VideoStream)
    stream.set_display_matrix(track.display_matrix)
    encoder = stream.codec_context
    encoder.width = track.width
    encoder.height = track.height
    sampling = Sampling.from_format(sample.format, has_alpha=format_has_alpha(sample.format))
    encoder.pix_fmt = get_encoded_sampling(track.codec, sampling).pixel_format
    encoder.sample_aspect_ratio = track.pixel_aspect
    encoder.color_range = sample.color_range
    encoder.colorspace = track.color_matrix or sample.colorspace
    encoder.color_primaries = sample.color_primaries
    encoder.color_trc = sample.color_trc
    encoder.chroma_sample_location = sample.chroma_location
    encoder.thread_type = "AUTO"
    encoder.thread_count = get_codec_thread_count(track.width * track.height)
    if not container_format.has_timestamps:
        encoder.max_b_frames = 0
    if track.codec == "hevc" and container_format.is_quicktime:
        encoder.codec_tag = "hvc1"  # Apple's players reject the default, hev1.
    try:
        # As root, SVT-AV1 gives real-time priority to the thread that opens it, and child threads inherit it.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(encoder.open).result()
    except av.FFmpegError as error:
        raise VideoError(
            f"The {track.codec} encoder does not support {track.width}x{track.height} {encoder.pix_fmt} frames at "
            f"{float(track.fps):.4g} fps. Choose another codec with --codec."
        ) from error
    return stream


def _build_encoder_options(track: VideoTrack, encoder_settings: EncoderSettings) -> dict[str, str]:
    if track.codec in _ALPHA_ENCODER_OPTIONS:
        return dict(_ALPHA_ENCODER_OPTIONS[track.codec])
    preset_index = PRESETS.index(encoder_settings.preset)
    is_large = track.width * track.height > LARGE_FRAME_PX
    options = {"crf": str(encoder_settings.crf), "preset": encoder_settings.preset}
    if track.codec == "vp9":
        speed_options = {"deadline": "realtime" if preset_index < 3 else "good", "cpu-used": str(8 - preset_index)}
        return {
            "crf": str(encoder_settings.crf),
            "row-mt": "1",
            "lag-in-frames": "0" if is_large else "16",
            **speed_options,
        }
    if track.codec == "av1":
        os.environ.setdefault("SVT_LOG", "1")  # The only way to suppress SVT-AV1's banner.
        parameters = _format_hdr_parameters(track, "mastering-display", "content-light", as_integers=False)
        parameters += [f"lp={min(get_core_count(), 2 if is_large else _MAX_SVT_PARALLELISM)}"]
        parameters += ["pred-struct=1"] if is_large else []
        return {
            "crf": str(max(encoder_settings.crf, 1)),
            "preset": str(12 - preset_index),
            "svtav1-params": ":".join(parameters),
        }
    if track.codec == "hevc":
        parameters = _format_hdr_parameters(track, "master-display", "max-cll", as_integers=True)
        # FFmpeg passes its thread count as frame-threads, which should be low for x265.
        parameters += ["log-level=none", f"frame-threads={1 if is_large else 0}"]
        if is_large:
            is_high_depth = Sampling.from_format(track.sample.format).bit_depth > 8
            parameters += ["bframes=0", "rc-lookahead=1"] if is_high_depth else ["bframes=1", "rc-lookahead=2"]
            parameters += ["ref=1"]
        parameters += [f"pools={min(get_core_count(), _LARGE_FRAME_X265_THREADS) if is_large else get_core_count()}"]
        return options | {"x265-params": ":".join(parameters)}
    parameters = _format_hdr_parameters(track, "mastering-display", "cll", as_integers=True)
    parameters += ["rc-lookahead=10", "sync-lookahead=0", "bframes=2", "ref=1"] if is_large and preset_index else []
    return options | {"x264-params": ":".join(parameters)}


def _format_hdr_parameters(track: VideoTrack, display_key: str, light_key: str, *, as_integers: bool) -> list[str]:
    """Format the mastering display and content light level as encoder parameters. PyAV has no API for them."""
    parameters = []
    if (display := track.side_data.get(SideData.MASTERING_DISPLAY_METADATA)) is not None:
        # AVMasteringDisplayMetadata: rationals for R, G, B and white (x, y), then minimum and maximum luminance.
        terms = struct.unpack_from("20i", display)
        values = [
            numerator / (denominator or 1) for numerator, denominator in zip(terms[::2], terms[1::2], strict=True)
        ]
        units = [50_000] * 8 + [10_000] * 2
        text = [
            str(round(value * unit)) if as_integers else f"{value:.6f}"
            for value, unit in zip(values, units, strict=True)
        ]
        parameters.append("{0}=G({3},{4})B({5},{6})R({1},{2})WP({7},{8})L({10},{9})".format(display_key, *text))
    if (light := track.side_data.get(SideData.CONTENT_LIGHT_LEVEL)) is not None:
        parameters.append("{}={},{}".format(light_key, *struct.unpack_from("2I", light)))
    return parameters
