"""H.264 and HEVC samples with no picture are not lost frames."""

import re
from fractions import Fraction

import av
import pytest

from tests.video.media import make_video, read_frame_numbers

FRAME_COUNT = 9
SEI_PAYLOAD = b"\x05\x11" + b"U" * 17 + b"\x80"
NAL_UNITS = {
    "libx264": {
        "end_of_sequence": b"\x0a",
        "end_of_stream": b"\x0b",
        "filler": b"\x0c\xff\xff\x80",
        "sei": b"\x06" + SEI_PAYLOAD,
    },
    "libx265": {
        "end_of_sequence": b"\x48\x01",
        "end_of_stream": b"\x4a\x01",
        "filler": b"\x4c\x01\xff\xff\x80",
        "sei": b"\x4e\x01" + SEI_PAYLOAD,
    },
}
START_CODE = b"\0\0\0\1"


def prefix_length(unit):
    return len(unit).to_bytes(4) + unit


@pytest.fixture(scope="module", params=NAL_UNITS)
def encoded_video(request, tmp_path_factory):
    """Return the encoder's name, and an MP4 file with an IDR frame every 3 frames."""
    options = {"g": "3", "bf": "0", "x265-params": "log-level=none:open-gop=0:bframes=0"}
    path = tmp_path_factory.mktemp("encoded") / "in.mp4"
    return request.param, make_video(path, count=FRAME_COUNT, codec=request.param, options=options)


def insert_sample(source_path, output_path, sample, sample_index, *, replace=False, annex_b=False, first_pts=0):
    with av.open(source_path) as source, av.open(output_path, "w") as output:
        video = source.streams.video[0]
        packets = [packet for packet in source.demux(video) if packet.size]
        stream = output.add_stream_from_template(video)
        stream.time_base = Fraction(1, 25)
        if annex_b:
            converter = av.BitStreamFilterContext(f"{video.codec_context.name}_mp4toannexb", video, stream)
            stream.codec_context.codec_tag = video.codec_context.name.upper()
            packets = [converted for packet in packets for converted in converter.filter(packet)]
        packets[sample_index : sample_index + replace] = [av.Packet(sample)]
        for index, packet in enumerate(packets):
            packet.stream = stream
            packet.time_base = Fraction(1, 25)
            packet.pts = packet.dts = first_pts + index
            packet.duration = 1
            output.mux(packet)
    return output_path


def read_parameter_sets(path):
    with av.open(path) as file:
        video = file.streams.video[0]
        converter = av.BitStreamFilterContext(f"{video.codec_context.name}_mp4toannexb", video)
        units = re.split(b"\0?\0\0\1", bytes(converter.filter(next(file.demux(video)))[0]))[1:]
        headers = (0x67, 0x68) if video.codec_context.name == "h264" else (0x40, 0x42, 0x44)
    return [unit for unit in units if unit[0] in headers]


@pytest.mark.parametrize(
    ("suffix", "sample_index"),
    [(".mp4", 0), (".mp4", 3), (".mp4", FRAME_COUNT), (".mkv", 3), (".ts", FRAME_COUNT), (".nut", 3)],
)
@pytest.mark.parametrize("unit_name", [*NAL_UNITS["libx264"], "parameter_sets"])
def test_non_picture_sample_is_not_damage(tmp_path, rewrite, encoded_video, unit_name, sample_index, suffix):
    encoder, path = encoded_video
    units = read_parameter_sets(path) if unit_name == "parameter_sets" else [NAL_UNITS[encoder][unit_name]]
    annex_b = suffix in (".ts", ".nut")
    sample = b"".join(START_CODE + unit if annex_b else prefix_length(unit) for unit in units)
    source = insert_sample(path, tmp_path / f"in{suffix}", sample, sample_index, annex_b=annex_b)
    output, result = rewrite(source, codec="h264")
    assert result.missing is None
    assert read_frame_numbers(output) == list(range(FRAME_COUNT))


@pytest.mark.parametrize("defect", ["zeroed", "length_overflow", "trailing_data", "payload_after_end"])
def test_malformed_sample_is_damage(tmp_path, rewrite, encoded_video, defect):
    encoder, path = encoded_video
    unit = NAL_UNITS[encoder]["end_of_sequence"]
    sample = {
        "zeroed": bytes(40),
        "length_overflow": (99).to_bytes(4) + unit,
        "trailing_data": prefix_length(unit) + b"\x12" * 20,
        "payload_after_end": prefix_length(unit + b"\x12" * 20),
    }[defect]
    source = insert_sample(path, tmp_path / "in.mp4", sample, FRAME_COUNT - 1, replace=True)
    assert f"about 1 of {FRAME_COUNT} frames" in rewrite(source, codec="h264")[1].missing


def test_edit_list_hides_frame_after_non_picture_sample(tmp_path, rewrite, encoded_video):
    encoder, path = encoded_video
    source = insert_sample(path, tmp_path / "in.mp4", prefix_length(NAL_UNITS[encoder]["sei"]), 1, first_pts=-3)
    output, result = rewrite(source, codec="h264")
    assert result.missing is None
    assert read_frame_numbers(output) == list(range(2, FRAME_COUNT))


def test_lost_frame_count_excludes_non_picture_samples(tmp_path, rewrite, encoded_video):
    encoder, path = encoded_video
    damaged = insert_sample(path, tmp_path / "damaged.mp4", bytes(40), FRAME_COUNT - 1, replace=True)
    source = insert_sample(damaged, tmp_path / "in.mp4", prefix_length(NAL_UNITS[encoder]["filler"]), 3)
    assert f"about 1 of {FRAME_COUNT} frames" in rewrite(source, codec="h264")[1].missing
