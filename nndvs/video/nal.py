"""H.264 and HEVC samples that contain no picture: parameter sets, SEI, filler, or an end-of-sequence NAL unit."""

import re
from collections.abc import Iterator
from typing import Any

import av

_START_CODE = re.compile(rb"\x00\x00\x01")
_FILLER_PAYLOAD = re.compile(rb"\xff*\x80?\x00*")
_EMPTY_PAYLOAD = re.compile(rb"\x80?\x00*")
_ANY_PAYLOAD = re.compile(rb".+", re.DOTALL)
# The valid payloads of each non-VCL nal_unit_type, from table 7-1 of each standard. HEVC's 62 is a Dolby Vision RPU.
_NON_VCL_PAYLOADS = {
    "h264": dict.fromkeys((6, 7, 8, 9, 13, 15), _ANY_PAYLOAD)
    | {10: _EMPTY_PAYLOAD, 11: _EMPTY_PAYLOAD, 12: _FILLER_PAYLOAD},
    "hevc": dict.fromkeys((32, 33, 34, 35, 39, 40, 62), _ANY_PAYLOAD)
    | {36: _EMPTY_PAYLOAD, 37: _EMPTY_PAYLOAD, 38: _FILLER_PAYLOAD},
}
# The offset of lengthSizeMinusOne in the avcC and hvcC records.
_LENGTH_SIZE_OFFSETS = {"h264": 4, "hevc": 21}


class NalParser:
    """Classifies the packets of `decoder`'s stream, in length-prefixed or Annex B framing."""

    def __init__(self, decoder: av.VideoCodecContext) -> None:
        self._codec = decoder.codec.canonical_name
        extradata = decoder.extradata or b""
        offset = _LENGTH_SIZE_OFFSETS.get(self._codec, len(extradata))
        is_length_prefixed = len(extradata) > offset and not extradata.startswith((b"\0\0\1", b"\0\0\0\1"))
        self._length_size = (extradata[offset] & 3) + 1 if is_length_prefixed else None

    def is_non_picture(self, packet: av.Packet[Any]) -> bool:
        """Return whether `packet` has only well-formed non-VCL NAL units. A malformed packet counts as a picture."""
        return self._codec in _NON_VCL_PAYLOADS and all(map(self._is_non_vcl, self._split_units(memoryview(packet))))

    def _split_units(self, data: memoryview) -> Iterator[memoryview]:
        """Yield at least one NAL unit. An empty one represents invalid framing."""
        if self._length_size is None:
            yield from self._split_annex_b(data)
            return
        offset = 0
        while offset < len(data):
            start = offset + self._length_size
            offset = start + int.from_bytes(data[offset:start])
            yield data[start:offset] if offset <= len(data) else data[:0]

    def _split_annex_b(self, data: memoryview) -> Iterator[memoryview]:
        start_code = _START_CODE.search(data)
        if start_code is None or any(data[: start_code.start()]):
            yield data[:0]
        while start_code:
            start = start_code.end()
            # A slice decides the result, so its payload is not scanned.
            is_non_vcl = self._get_unit_type(data[start:]) in _NON_VCL_PAYLOADS[self._codec]
            start_code = _START_CODE.search(data, start) if is_non_vcl else None
            yield data[start : start_code.start() if start_code else len(data)]

    def _get_unit_type(self, unit: memoryview) -> int | None:
        """Return nal_unit_type, or None if `unit` is empty or has forbidden_zero_bit set."""
        if not unit or unit[0] & 0x80:
            return None
        return unit[0] & 0x1F if self._codec == "h264" else unit[0] >> 1

    def _is_non_vcl(self, unit: memoryview) -> bool:
        payload = _NON_VCL_PAYLOADS[self._codec].get(self._get_unit_type(unit) or 0)
        header_size = 1 if self._codec == "h264" else 2
        return bool(payload and payload.fullmatch(unit[header_size:]))


def merge_packets(packets: list[av.Packet[Any]]) -> av.Packet[Any]:
    """Return a packet with the data and side data of all `packets`, and the timestamps and flags of the last."""
    last = packets[-1]
    if len(packets) == 1:
        return last
    merged: av.Packet[Any] = av.Packet(sum(packet.size for packet in packets))
    merged.update(b"".join(map(bytes, packets)))
    merged.pts = last.pts
    merged.dts = last.dts
    merged.duration = last.duration
    merged.time_base = last.time_base
    merged.is_keyframe = last.is_keyframe
    for packet in packets:
        for side_data in packet.iter_sidedata():
            merged.set_sidedata(side_data)
    return merged
