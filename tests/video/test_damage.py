"""Truncation and missing data that demuxers do not report, and intact files that resemble damaged ones."""

import re

import av
import pytest

from tests.video.media import make_video

FRAME_COUNT = 30
FORMATS = {
    "in.gif": {"codec": "gif", "pix_fmt": "rgb8"},
    "in.ogv": {"codec": "libvpx", "audio": ["libopus"], "muxer_options": {"page_duration": "40000"}},
    "in.wmv": {"codec": "wmv2", "audio": ["mp2"], "bit_rate": 2_000_000},
    "in.mxf": {"codec": "mpeg2video", "bit_rate": 2_000_000},
    "in.flv": {"audio": ["aac"]},
    "in.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "in.mpg": {"codec": "mpeg2video", "audio": ["mp2"], "bit_rate": 2_000_000},
    "in.y4m": {"codec": "wrapped_avframe"},
    "in.apng": {"codec": "apng", "pix_fmt": "rgb24"},
}


@pytest.fixture(scope="module")
def intact_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("intact")
    return {
        name: make_video(directory / name, count=FRAME_COUNT, **options).read_bytes()
        for name, options in FORMATS.items()
    }


@pytest.fixture
def rewrite_bytes(tmp_path, rewrite):
    def run(name, data):
        (tmp_path / name).write_bytes(data)
        return rewrite(tmp_path / name, "out.mkv")[1]

    return run


@pytest.mark.parametrize("name", FORMATS)
def test_intact_file_reports_no_damage(intact_files, rewrite_bytes, name):
    result = rewrite_bytes(name, intact_files[name])
    assert (result.frames, result.missing) == (FRAME_COUNT, None)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("fraction", [0.37, 0.61])
def test_reports_truncation(intact_files, rewrite_bytes, name, fraction):
    result = rewrite_bytes(name, intact_files[name][: int(fraction * len(intact_files[name]))])
    assert 0 < result.frames < FRAME_COUNT
    assert f"The output has the {result.frames} readable frames" in result.missing


@pytest.mark.parametrize("name", ["in.gif", "in.ogv", "in.wmv", "in.mxf", "in.flv", "in.avi"])
@pytest.mark.parametrize("is_zeroed", [True, False])
def test_reports_extent_of_missing_data(intact_files, rewrite_bytes, name, is_zeroed):
    data = intact_files[name]
    start = len(data) * 4 // 10
    end = len(data) * 55 // 100
    result = rewrite_bytes(name, data[:start] + bytes((end - start) * is_zeroed) + data[end:])
    assert 0 < result.frames < FRAME_COUNT
    if name == "in.gif":  # GIF has no index, so no frame after the gap can be found.
        assert int(re.search(r"corrupt at byte ([\d,]+)", result.missing)[1].replace(",", "")) >= start
    else:
        lost_count = int(re.search(r"about (\d+) of \d+ frames", result.missing)[1])
        assert lost_count == pytest.approx(FRAME_COUNT - result.frames, abs=1)


def test_truncated_wmv_reports_missing_bytes(intact_files, rewrite_bytes):
    data = intact_files["in.wmv"]
    missing_bytes, declared_bytes = re.search(
        r"lacks (\S+) of its (\S+) bytes", rewrite_bytes("in.wmv", data[:20000]).missing
    ).groups()
    assert (
        int(declared_bytes.replace(",", ""))
        == 20000 + int(missing_bytes.replace(",", ""))
        == pytest.approx(len(data), abs=200)
    )


def test_reports_ogg_truncated_at_page_boundary(intact_files, rewrite_bytes):
    data = intact_files["in.ogv"]
    assert "its end is missing" in rewrite_bytes("in.ogv", data[: data.index(b"OggS", len(data) // 2)]).missing


@pytest.mark.parametrize("name", ["in.gif", "in.ogv", "in.wmv", "in.avi", "in.mpg"])
def test_trailing_bytes_are_not_damage(intact_files, rewrite_bytes, name):
    assert rewrite_bytes(name, intact_files[name] + b"TAG" + bytes(125)).missing is None


@pytest.mark.parametrize(("name", "muxer"), [("in.avi", "avi"), ("in.wmv", "asf"), ("in.flv", "flv")])
def test_piped_output_is_not_damage(tmp_path, intact_files, rewrite_bytes, name, muxer):
    class Pipe(bytearray):
        def write(self, data):
            self.extend(data)

    (tmp_path / name).write_bytes(intact_files[name])
    with av.open(tmp_path / name) as source, av.open(pipe := Pipe(), "w", muxer) as piped:
        video = piped.add_stream_from_template(source.streams.video[0])
        video.time_base = source.streams.video[0].time_base
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = video
                piped.mux(packet)
    result = rewrite_bytes(name, pipe)
    assert (result.frames, result.missing) == (FRAME_COUNT, None)


def test_reports_timestamp_reset(intact_files, rewrite_bytes):
    header_bytes = 13
    result = rewrite_bytes("in.flv", intact_files["in.flv"] + intact_files["in.flv"][header_bytes:])
    assert f"{FRAME_COUNT} frames have decreasing timestamps" in result.missing
