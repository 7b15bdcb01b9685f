"""A parser for keyed QuickTime metadata that keeps data types. FFmpeg converts items to text, or skips them."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

MOVIE_METADATA = ((b"moov", b"meta"), (b"moov", b"udta", b"meta"))
TRACK_METADATA = ((b"moov", b"trak", b"meta"),)
_MAX_BOX_BYTES = 16 << 20
# JPEG, PNG and BMP, which FFmpeg exposes as cover art tracks.
_IMAGE_TYPES = (13, 14, 27)


def read_keyed_items(path: Path, box_paths: tuple[tuple[bytes, ...], ...]) -> dict[str, bytes]:
    """Return each key's raw `data` boxes from the `meta` boxes at `box_paths`. Malformed boxes are skipped."""
    items: dict[str, bytes] = {}
    with path.open("rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        for box_path in box_paths:
            for start, end in _find_boxes(file, 0, file_size, box_path):
                if end - start <= _MAX_BOX_BYTES:
                    items |= _read_items(file, start, end)
    return items


def _read_items(file: BinaryIO, start: int, end: int) -> dict[str, bytes]:
    if _read_range(file, start, start + 4) == bytes(4):
        start += 4  # ISO's meta box has a version and flags. QuickTime's has none.
    keys = [
        _read_range(file, key_start, key_end).decode(errors="surrogateescape")
        for keys_start, keys_end in _find_boxes(file, start, end, (b"keys",))
        for _, key_start, key_end in _iterate_boxes(file, keys_start + 8, keys_end)
    ]
    items = {}
    for list_start, list_end in _find_boxes(file, start, end, (b"ilst",)):
        for name, item_start, item_end in _iterate_boxes(file, list_start, list_end):
            key_index = int.from_bytes(name) - 1
            values = [_read_range(file, *span) for span in _find_boxes(file, item_start, item_end, (b"data",))]
            values = [value for value in values if len(value) >= 8 and int.from_bytes(value[:4]) not in _IMAGE_TYPES]
            if 0 <= key_index < len(keys) and values:
                items[keys[key_index]] = b"".join(build_box(b"data", value) for value in values)
    return items


def _find_boxes(file: BinaryIO, start: int, end: int, box_path: tuple[bytes, ...]) -> Iterator[tuple[int, int]]:
    if not box_path:
        yield start, end
        return
    for name, content_start, content_end in _iterate_boxes(file, start, end):
        if name == box_path[0]:
            yield from _find_boxes(file, content_start, content_end, box_path[1:])


def _iterate_boxes(file: BinaryIO, start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type of each box from `start` to `end`, and the start and end offsets of its content."""
    while start + 8 <= end:
        size, name, large_size = struct.unpack(">I4sQ", _read_range(file, start, start + 16).ljust(16, b"\0"))
        header_size = 16 if size == 1 else 8
        size = large_size if size == 1 else size or end - start
        if not header_size <= size <= end - start:
            return
        yield name, start + header_size, start + size
        start += size


def _read_range(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def build_box(name: bytes, *parts: bytes) -> bytes:
    """Return a box with a 32-bit size, its four-byte type, and the concatenated content."""
    return b"".join([(8 + sum(map(len, parts))).to_bytes(4), name, *parts])
