"""Detection of an alpha channel, and of transparent pixels in it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av

from nndvs.video.frame import view_planes
from nndvs.video.source import DECODER_LIMITS, Source

# Matroska stores VP8 and VP9 alpha in block additions, which FFmpeg's native decoders ignore.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# These codecs quantize alpha, so an opaque plane can decode to less than 255.
_LOSSY_ALPHA_CODECS = ("hevc", "vp8", "vp9")
_MIN_LOSSY_OPAQUE_LEVEL = 250
# The BlockAddID of alpha, which precedes the payload in the side data.
_ALPHA_BLOCK_ID = (1).to_bytes(8)


def format_has_alpha(pixel_format: av.VideoFormat) -> bool:
    """Return whether `pixel_format` can store transparency. A palette can."""
    return pixel_format.has_palette or any(component.is_alpha for component in pixel_format.components)


def stream_has_alpha(video: av.VideoStream) -> bool:
    """Return whether the header declares an alpha channel, which may still be fully opaque."""
    pixel_format = video.codec_context.format
    return has_alpha_block_additions(video) or (pixel_format is not None and format_has_alpha(pixel_format))


def has_alpha_block_additions(video: av.VideoStream) -> bool:
    """Return whether `video` is VP8 or VP9 with its alpha channel in Matroska block additions."""
    has_tag = any(key.lower() == "alpha_mode" and value == "1" for key, value in video.metadata.items())
    return has_tag and video.codec_context.codec.canonical_name in _ALPHA_DECODERS


def create_alpha_decoder(video: av.VideoStream) -> av.VideoCodecContext:
    """Return a decoder whose frames include the alpha channel of `video`."""
    native_decoder = video.codec_context
    if not has_alpha_block_additions(video):
        return native_decoder
    decoder = av.CodecContext.create(_ALPHA_DECODERS[native_decoder.codec.canonical_name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    for name in ("width", "height", "color_range", "colorspace", "color_primaries", "color_trc"):
        setattr(decoder, name, getattr(native_decoder, name))
    return decoder


def has_transparent_block_addition(source: Source) -> bool:
    """Decode only the VP8 or VP9 alpha stream. Browsers record an opaque one, which is quick to decode."""
    decoder = av.CodecContext.create(source.video.codec_context.codec.canonical_name, "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.options.update(DECODER_LIMITS)
    decoder.thread_count = 1  # With no frame threads, the decoder buffers no frame.
    for packet in _read_alpha_packets(source):
        with suppress(av.FFmpegError):
            if any(view_planes(av_frame)[0].min() < _MIN_LOSSY_OPAQUE_LEVEL for av_frame in decoder.decode(packet)):
                return True
    return False


def _read_alpha_packets(source: Source) -> Iterator[av.Packet[Any]]:
    for packet in source.read_packets():
        if packet.stream is source.video and packet.has_sidedata("matroska_block_additional"):
            data = bytes(packet.get_sidedata("matroska_block_additional"))
            if data.startswith(_ALPHA_BLOCK_ID) and (payload := data.removeprefix(_ALPHA_BLOCK_ID)):
                alpha_packet: av.Packet[Any] = av.Packet(len(payload))
                alpha_packet.update(payload)
                yield alpha_packet


def is_transparent(av_frame: av.VideoFrame, codec: str) -> bool:
    """Return whether any pixel of `av_frame` is not opaque, at 8-bit precision."""
    if not format_has_alpha(av_frame.format):
        return False
    if av_frame.format.name.startswith("yuva") and not av_frame.format.is_big_endian:
        min_level = int(view_planes(av_frame)[3].min()) >> (av_frame.format.components[3].bits - 8)
    else:
        min_level = int(av_frame.to_ndarray(format="rgba")[..., 3].min())
    return min_level < (_MIN_LOSSY_OPAQUE_LEVEL if codec in _LOSSY_ALPHA_CODECS else 255)
