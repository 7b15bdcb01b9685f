"""Removal of the metadata that can reveal where, when or with which device a video was recorded.

Any tag can hold such data, so only those that playback needs are kept.
"""

import re

from av.stream import Stream

from nndvs.video.source import Source, open_source

_LANGUAGE = re.compile(r"[a-z]{2,3}(-[A-Za-z0-9]{2,8}){0,2}")
_FONT_TYPE = re.compile(r"font/[a-z0-9]+|application/(x-truetype-font|x-font(-ttf|-otf)?|vnd\.ms-opentype)")
# Drones and dashboard cameras write telemetry as subtitles. This matches binary data, a coordinate, an NMEA sentence,
# a date, a clock time, or a labeled reading.
_TELEMETRY = re.compile(
    rb"[\x00-\x08\x0e-\x1f]|\d\.\d{4}|\d(\xc2\xb0|\xb0) ?\d|\$G[A-Z]{4},|\d{1,4}([-/.])\d\d?\2\d{2,4}|\d:\d\d:\d\d"
    rb"|\d\.\d{3} ?[NS]?[,;]? ?[-+EW]?\d{1,3}\.\d{3}|\b(gps|iso|lat|latitude|lon|longitude) ?[:=(]? ?[-+NSEW]?\d",
    re.IGNORECASE,
)
_ASS_OVERRIDE = re.compile(rb"\{\\[^}]*\}")
# The lines of an ASS header that affect rendering. The others hold titles, authors, paths and comments.
_ASS_RENDERING_LINE = re.compile(
    rb"\[(Script Info|V4\+? Styles|Events)\]"
    rb"|(ScriptType|(Play|Layout)Res[XY]|WrapStyle|ScaledBorderAndShadow|YCbCr Matrix|Kerning|Collisions|Format|Style):"
)
# The other subtitle codecs, such as WebVTT, store comments and cue identifiers outside the text that is checked.
_COPIED_SUBTITLE_CODECS = ("ass", "mov_text", "subrip")


def needs_transcoding(stream: Stream, codec: str) -> bool:
    """Return whether a stream copy of `stream` could carry metadata in its codec header or its packets' side data."""
    return codec == "vorbis" or (stream.type == "subtitle" and codec not in _COPIED_SUBTITLE_CODECS)


def strip_tags(source: Source) -> None:
    """Remove the tags of `source` in memory, except each track's language and an attachment's name and type."""
    source.container.metadata.clear()
    for stream in source.container.streams:
        kept_keys = ["filename", "mimetype"] if stream.type == "attachment" else []
        kept_keys += ["language"] if _LANGUAGE.fullmatch(stream.metadata.get("language", "")) else []
        for key in stream.metadata.keys() - kept_keys:
            del stream.metadata[key]


def strip_ass_header(header: bytes) -> bytes:
    """Return the lines of an ASS subtitle header that affect rendering."""
    return b"".join(filter(_ASS_RENDERING_LINE.match, header.removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True)))


def find_revealing_streams(source: Source) -> set[int]:
    """Return the indices of the attachments that are not fonts, and of the subtitles that may hold telemetry."""
    streams = source.container.streams
    indices = {stream.index for stream in streams.attachments if not _FONT_TYPE.fullmatch(stream.mimetype or "")}
    # Bitmaps and closed captions cannot be checked, and camcorders store the date and time in them.
    indices |= {stream.index for stream in streams.subtitles if not _is_text(stream)}
    if text_indices := {stream.index for stream in streams.subtitles} - indices:
        with open_source(source.path) as reopened:
            for packet in reopened.read_packets():
                if packet.stream_index in text_indices and _has_telemetry(streams[packet.stream_index], bytes(packet)):
                    indices.add(packet.stream_index)
    return indices


def _is_text(stream: Stream) -> bool:
    decoder = stream.codec_context
    return bool(decoder and decoder.codec.text_sub and decoder.codec.canonical_name != "eia_608")


def _has_telemetry(stream: Stream, cue: bytes) -> bool:
    if stream.name == "mov_text":  # The text has a length prefix, and boxes follow it.
        text_end = 2 + int.from_bytes(cue[:2])
        if cue[text_end + 4 : text_end + 8] not in (b"", b"styl", b"hlit", b"hclr", b"tbox", b"twrp", b"encd"):
            return True
        cue = cue[2:text_end]
    return bool(_TELEMETRY.search(_ASS_OVERRIDE.sub(b"", cue)))
