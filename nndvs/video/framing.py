"""Framing checks for the formats in which FFmpeg does not report truncation or missing data."""

import os
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

_TRUNCATED_MESSAGE = "its end is missing, and it does not declare its length"
_ASF_PACKET_START = b"\x82"
_OGG_END_OF_STREAM = 4
_PROGRAM_PACKET = re.compile(rb"\x00\x00\x01[\xbd-\xef](?=(..))", re.DOTALL)
_PROGRAM_END = b"\x00\x00\x01\xb9"


def find_framing_error(path: Path, demuxer: str) -> str | None:
    """Return a clause that describes a framing error in `path`, or None if there is none."""
    if demuxer not in _CHECKS:
        return None
    with path.open("rb") as file:
        return _CHECKS[demuxer](file, os.fstat(file.fileno()).st_size)


def _describe_truncation(size: int, declared_size: int) -> str | None:
    return f"it lacks {declared_size - size:,} of its {declared_size:,} bytes" if size < declared_size else None


def _describe_corruption(offset: int, size: int) -> str:
    return f"it is corrupt at byte {offset:,} of {size:,}"


def _read_tail(file: BinaryIO, size: int, byte_count: int) -> bytes:
    file.seek(max(0, size - byte_count))
    return file.read()


def _check_asf(file: BinaryIO, size: int) -> str | None:
    file.seek(16)
    header_bytes = int.from_bytes(file.read(8), "little")
    file.seek(min(header_bytes, size) + 16)
    data_bytes, packet_count = struct.unpack("<Q16xQ2x", file.read(34).ljust(34, b"\0"))
    start = file.tell()
    end = header_bytes + data_bytes
    if not 0 < packet_count < end - start:
        return None  # A broadcast stream declares neither.
    packet_bytes, remainder = divmod(end - start, packet_count)
    if size < end or remainder or file.read(1) != _ASF_PACKET_START:
        return _describe_truncation(size, end)
    for offset in range(start, end, packet_bytes):
        file.seek(offset)
        if file.read(1) != _ASF_PACKET_START:
            return _describe_corruption(offset, size)
    return None


def _check_avi(file: BinaryIO, size: int) -> str | None:
    declared_size = int.from_bytes(file.read(8)[4:], "little")
    # A muxer with non-seekable output writes 0xFFFFFFFF, and some muxers include the 8 header bytes in the size.
    return _describe_truncation(size, declared_size + 8) if size < declared_size < 0xFFFFFFFF else None


def _check_gif(file: BinaryIO, size: int) -> str | None:
    def skip_palette(flags: bytes) -> None:
        if flags and flags[0] & 0x80:
            file.seek(3 << ((flags[0] & 7) + 1), os.SEEK_CUR)

    skip_palette(file.read(13)[10:])
    while (label := file.read(1)) in (b"!", b","):
        if label == b",":
            skip_palette(file.read(9)[8:])
        file.read(1)  # An extension's label, or an image's LZW code size.
        while length := int.from_bytes(file.read(1)):
            file.seek(length, os.SEEK_CUR)
    if label == b";":
        return None
    return _describe_corruption(file.tell(), size) if label else _TRUNCATED_MESSAGE


def _check_ogg(file: BinaryIO, size: int) -> str | None:
    next_pages: dict[int, int] = {}
    start = 0
    has_ended = False
    while len(header := file.read(27)) == 27:
        magic, _, flags, _, stream, page, _, segment_count = struct.unpack("<4sBBqIIIB", header)
        if magic != b"OggS" and not next_pages:
            return None  # Taggers put ID3 data before or after the streams.
        if magic != b"OggS" or page != next_pages.pop(stream, page):
            return _describe_corruption(start, size)
        has_ended = bool(flags & _OGG_END_OF_STREAM)
        if not has_ended:
            next_pages[stream] = page + 1
        start = file.seek(start + 27 + segment_count + sum(file.read(segment_count)))
    return None if has_ended and start <= size else _TRUNCATED_MESSAGE


def _check_program_stream(file: BinaryIO, size: int) -> str | None:
    tail = _read_tail(file, size, 1 << 17).removesuffix(_PROGRAM_END)
    ends = [packet.end() + 2 + int.from_bytes(packet[1]) for packet in _PROGRAM_PACKET.finditer(tail)]
    # Audio data can contain a start code by chance, so a packet that ends exactly at the end of the file has priority
    # over one that overruns it.
    return _TRUNCATED_MESSAGE if ends and ends[-1] > len(tail) and len(tail) not in ends else None


def _create_size_check(*packet_sizes: int) -> Callable[[BinaryIO, int], str | None]:
    return lambda _, size: _TRUNCATED_MESSAGE if all(size % packet_size for packet_size in packet_sizes) else None


_CHECKS: dict[str, Callable[[BinaryIO, int], str | None]] = {
    "apng": lambda file, size: None if b"IEND" in _read_tail(file, size, 1 << 16) else _TRUNCATED_MESSAGE,
    "asf": _check_asf,
    "avi": _check_avi,
    "dv": _create_size_check(120_000, 144_000),
    "gif": _check_gif,
    "mpeg": _check_program_stream,
    "mpegts": _create_size_check(188, 192, 204),
    "ogg": _check_ogg,
}
