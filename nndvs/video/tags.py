"""Copying of tags, including the keyed QuickTime tags that phones write: make, model, location and capture rate.

FFmpeg's MP4 muxer writes keyed tags only instead of the standard ones, in a different box than phones use, and with a
duplicated creation time. A placeholder tag therefore reserves space for them, and the muxed file is patched.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

from av.stream import Stream

from nndvs.video.quicktime import MOVIE_METADATA, build_box, read_keyed_items
from nndvs.video.source import Source

# Tags that describe the source's encoding, and do not apply to the output.
_ENCODING_TAGS = ("encoder", "major_brand", "minor_version", "compatible_brands", "vendor_id", "alpha_mode")
_STATISTICS_TAGS = ("duration", "bps", "number_of_", "_statistics_")
# Tags that have a dedicated box in both MP4 and MOV.
_STANDARD_TAGS = {"album", "artist", "comment", "copyright", "creation_time", "date", "description", "genre"}
_STANDARD_TAGS |= {"location", "location-eng", "timecode", "title"}
_ITUNES_TAGS = {"album_artist", "compilation", "composer", "disc", "episode_id", "episode_sort", "gapless_playback"}
_ITUNES_TAGS |= {
    "grouping",
    "hd_video",
    "lyrics",
    "media_type",
    "network",
    "season_number",
    "show",
    "synopsis",
    "track",
}
_BOXED_TAGS = {"mp4": _STANDARD_TAGS | _ITUNES_TAGS, "mov": _STANDARD_TAGS | {"make", "model"}}
# The MOV muxer drops a language code that its table spells differently.
_MOV_LANGUAGES = {"deu": "ger", "ell": "gre", "fre": "fra", "isl": "ice", "nld": "dut", "swe": "sve", "zho": "chi"}
# The numeric tags of a source whose container stores only text.
_FLOAT_TAGS = {"com.android.capture.fps"}
_INTEGER_TAGS = {"com.apple.quicktime.full-frame-rate-playback-intent"}
_TEXT_TYPE = 1
_INTEGER_TYPE = 21
_FLOAT_TYPE = 23
# The placeholder's ancestor boxes, with the number of bytes before their first child.
_PARENT_HEADER_SIZES = {b"udta": 0, b"meta": 4, b"ilst": 0}


def _is_preserved(key: str) -> bool:
    return not key.lower().startswith(_ENCODING_TAGS + _STATISTICS_TAGS)


def read_typed_items(source: Source) -> dict[str, bytes]:
    """Return the `data` boxes of the file-level keyed tags of an MP4 or MOV `source`, by key."""
    items = read_keyed_items(source.path, MOVIE_METADATA) if source.is_format("mov") else {}
    return {key: data for key, data in items.items() if _is_preserved(key)}


def filter_preserved_tags(tags: dict[str, str]) -> dict[str, str]:
    """Return the tags that remain valid after re-encoding."""
    preserved = {key: value for key, value in tags.items() if _is_preserved(key)}
    if "creation_time" in preserved:
        # FFmpeg joins a repeated tag with semicolons, and then cannot parse it.
        preserved["creation_time"] = preserved["creation_time"].split(";")[0]
    return preserved


def copy_tags(source: Stream, target: Stream, muxer: str) -> None:
    """Copy the disposition and preserved tags of `source` to `target`, in the spelling that `muxer` expects."""
    tags = filter_preserved_tags(source.metadata)
    # FFmpeg reads an MP4 track's title as "name", but writes it from "title".
    if "name" in tags:
        tags.setdefault("title", tags.pop("name"))
    if muxer == "mov" and tags.get("language") in _MOV_LANGUAGES:
        tags["language"] = _MOV_LANGUAGES[tags["language"]]
    target.metadata.update(tags)
    target.disposition = source.disposition


def reserve_keyed_tags(tags: dict[str, str], typed_items: dict[str, bytes], muxer: str) -> dict[str, str]:
    """Return the tags to pass to an MP4 or MOV muxer, with a placeholder that `insert_keyed_tags` replaces."""
    # A tag that has both a dedicated box and a key is read back twice.
    boxed = {key: value for key, value in tags.items() if key.lower() in _BOXED_TAGS[muxer]}
    box = _build_keyed_tags_box(tags, typed_items, muxer)
    return boxed | {"keywords": "-" * len(box)} if box else boxed


def insert_keyed_tags(path: Path, tags: dict[str, str], typed_items: dict[str, bytes], muxer: str) -> None:
    """Replace the placeholder with a `moov/meta` box. Media data does not move, so chunk offsets stay valid."""
    if not (keyed := _build_keyed_tags_box(tags, typed_items, muxer)):
        return
    with path.open("r+b") as file:
        # With faststart, `moov` follows `ftyp`.
        file.seek(int.from_bytes(file.read(4)))
        size = int.from_bytes(file.read(8)[:4]) - 8
        start = file.tell()
        moov_content = b"".join(_remove_placeholder(file.read(size))) + keyed
        file.seek(start)
        file.write(moov_content + build_box(b"free", bytes(size - len(moov_content) - 8)))


def _remove_placeholder(boxes: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(boxes):
        size, name = struct.unpack_from(">I4s", boxes, start)
        content = boxes[start + 8 : start + size]
        if name in _PARENT_HEADER_SIZES:
            yield build_box(
                name, content[: _PARENT_HEADER_SIZES[name]], *_remove_placeholder(content[_PARENT_HEADER_SIZES[name] :])
            )
        elif name not in (b"keyw", b"\xa9key"):
            yield build_box(name, content)
        start += size


def _build_keyed_tags_box(tags: dict[str, str], typed_items: dict[str, bytes], muxer: str) -> bytes:
    items = {key: _build_data_box(key, value) for key, value in tags.items()} | typed_items
    keyed = {key: data for key, data in items.items() if key.lower() not in _BOXED_TAGS[muxer]}
    if not keyed:
        return b""
    keys = [build_box(b"mdta", key.encode(errors="surrogateescape")) for key in keyed]
    values = [build_box(index.to_bytes(4), data) for index, data in enumerate(keyed.values(), 1)]
    handler = build_box(b"hdlr", bytes(8), b"mdta", bytes(14))
    return build_box(b"meta", handler, build_box(b"keys", len(keys).to_bytes(8), *keys), build_box(b"ilst", *values))


def _build_data_box(key: str, value: str) -> bytes:
    if key.lower() in _INTEGER_TAGS and value in ("0", "1"):
        return build_box(b"data", struct.pack(">IIb", _INTEGER_TYPE, 0, int(value)))
    if key.lower() in _FLOAT_TAGS and value.replace(".", "", 1).isdecimal():
        return build_box(b"data", struct.pack(">IIf", _FLOAT_TYPE, 0, float(value)))
    return build_box(b"data", struct.pack(">II", _TEXT_TYPE, 0), value.encode(errors="surrogateescape"))
