"""A time range selects exact frames, and cuts the other tracks to match."""

from fractions import Fraction

import av
import numpy as np
import pytest

from nndvs import ArgumentError, VideoError
from nndvs.video import read_frames
from nndvs.video.encoders import EncoderSettings
from nndvs.video.read import Reader
from nndvs.video.rewrite import RewriteOptions, open_rewriter
from nndvs.video.time_range import TimeRange, parse_time
from nndvs.video.timecode import advance_timecode
from tests.video.media import (
    CLICK_TIME_S,
    SYNC_TOLERANCE_S,
    copy_planes,
    decode_frames,
    find_click_time_s,
    make_video,
    read_audio_samples,
    read_cues,
    read_frame_numbers,
    read_timestamps_s,
)

SHORT_GOP = {"g": "5"}


def trim_video(source, start_s=0, end_s=None, suffix=".mp4"):
    output = source.with_name(f"out{suffix}")
    options = RewriteOptions(EncoderSettings(18, "ultrafast"), force=True, time_range=TimeRange(start_s, end_s))
    with open_rewriter(source, output, options) as rewriter:
        return output, rewriter.write(copy_planes)


def read_duration_s(path):
    with av.open(path) as file:
        return file.duration / av.time_base


@pytest.fixture
def decoded_packets(monkeypatch):
    packets = []
    decode_packet = Reader._decode_packet
    monkeypatch.setattr(
        Reader, "_decode_packet", lambda reader, packet: packets.append(packet) or decode_packet(reader, packet)
    )
    return packets


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("in.mp4", "libx264", {}),
        ("in.mp4", "libx264", {"x264-params": "open-gop=1:b-adapt=0"}),
        ("in.mkv", "libx265", {}),
        ("in.webm", "libvpx", {}),
        ("in.ts", "libx264", {}),
        ("in.flv", "libx264", {}),
        ("in.avi", "libx264", {}),
        ("in.mpg", "mpeg2video", {"bf": "2", "qmax": "2", "sc_threshold": "1000000000"}),
    ],
)
def test_selects_exact_frames_and_decodes_few_others(tmp_path, decoded_packets, name, codec, options):
    source = make_video(tmp_path / name, count=32, codec=codec, options=SHORT_GOP | options)
    for start_s, end_s, expected in [
        (0.88, 1, [22, 23, 24]),
        (0.77, 0.81, [20]),
        (1.2, None, [30, 31]),
        (0, 0.05, [0, 1]),
    ]:
        decoded_packets.clear()
        output, result = trim_video(source, start_s, end_s)
        assert (read_frame_numbers(output), result.missing) == (expected, None)
        assert len(decoded_packets) < 20
        if start_s:
            assert read_timestamps_s(output) == pytest.approx(np.arange(len(expected)) / 25)


@pytest.mark.parametrize(("name", "options"), [("in.h264", {}), ("in.mp4", {"intra-refresh": "1", "bf": "0"})])
def test_streams_with_no_seek_point(tmp_path, name, options):
    source = make_video(tmp_path / name, count=20, options=SHORT_GOP | options)
    output, result = trim_video(source, 0.4, 0.48)
    assert (read_frame_numbers(output), result.missing) == ([10, 11], None)


def test_adjacent_ranges_partition_frames(tmp_path):
    rng = np.random.default_rng(0)
    ticks = np.cumsum(rng.integers(10, 90, 30)).tolist()
    source = make_video(tmp_path / "in.mkv", ticks=ticks, time_base=Fraction(1, 1000), options=SHORT_GOP)
    numbers = []
    for start_s, end_s in [(0, 0.3141), (0.3141, (ticks[20] - ticks[0]) / 1000), ((ticks[20] - ticks[0]) / 1000, None)]:
        part = read_frame_numbers(trim_video(source, start_s, end_s)[0])
        numbers += part
    assert (numbers, part[0]) == (list(range(30)), 20)


def test_long_frames_are_split(tmp_path):
    source = make_video(tmp_path / "in.mkv", ticks=[0, 1, 100, 101, 200])
    output, _ = trim_video(source, 1, 6)
    assert read_frame_numbers(output) == [1, 2, 3]
    assert read_timestamps_s(output) == pytest.approx([0, 3, 3.04])
    assert read_duration_s(output) == pytest.approx(5)


@pytest.mark.parametrize(
    ("name", "audio", "suffix"),
    [
        ("in.mp4", "aac", ".mp4"),
        ("in.mkv", "libopus", ".mp4"),
        ("in.mov", "pcm_s16le", ".mov"),
        ("in.mov", "pcm_s16le", ".mp4"),
        ("in.mp4", "aac", ".mkv"),
        ("in.mkv", "libopus", ".webm"),
        ("in.mp4", "aac", ".webm"),
        ("in.mkv", "ac3", ".avi"),
        ("in.mp4", "aac", ".ts"),
    ],
)
def test_audio_is_cut_in_sync(tmp_path, name, audio, suffix):
    source = make_video(tmp_path / name, count=25, audio=[audio], options=SHORT_GOP)
    output, result = trim_video(source, 0.15, 0.6, suffix)  # The first frame is at 0.16 s.
    video_start_s = 0 if suffix == ".avi" else read_timestamps_s(output)[0]
    assert round(abs(find_click_time_s(output) - video_start_s - (CLICK_TIME_S - 0.16)), 9) <= SYNC_TOLERANCE_S
    assert len(read_audio_samples(output)) / 48000 - video_start_s == pytest.approx(0.44, abs=0.045)
    assert (result.frames, result.missing) == (11, None)
    if suffix != ".ts":
        assert video_start_s == 0
    if suffix == ".mp4":
        assert read_duration_s(output) == pytest.approx(0.44, abs=0.002)


@pytest.mark.parametrize("suffix", [".mkv", ".webm"])
def test_audio_with_one_tick_per_packet_is_cut_in_sync(tmp_path, suffix):
    source = make_video(tmp_path / "in.avi", count=25, audio=["mp2"], options={"bf": "0"})
    expected_s = find_click_time_s(source) - next(read_frames(source)).timestamp_s - 0.16
    assert find_click_time_s(trim_video(source, 0.16, 0.6, suffix)[0]) == pytest.approx(
        expected_s, abs=SYNC_TOLERANCE_S
    )


@pytest.mark.parametrize(("name", "codec"), [("in.mp4", "mov_text"), ("in.mkv", "ass")])
@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_subtitles_and_chapters_are_cut(tmp_path, name, codec, suffix):
    source = make_video(tmp_path / name, count=15, subtitles=codec, chapters=["a", "b", "c"], options={"g": "1"})
    output, _ = trim_video(source, 0.08, 0.36, suffix)
    assert read_cues(output) == [(0, 0.08, "Bonjour"), (0.2, 0.08, "déjà vu")]
    output, result = trim_video(source, 0.32, 0.48, suffix)
    assert read_cues(output) == [(0, 0.12, "déjà vu")]
    with av.open(output) as file:
        chapters = [(float(item["start"] * item["time_base"]), item["metadata"]["title"]) for item in file.chapters()]
    assert chapters == [(0, "b"), (0.08, "c")]
    assert not any("chapters" in note for note in result.notes)


def test_keeps_hdr_metadata_of_keyframe_before_range(tmp_path):
    mastering = "mastering-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50):cll=900,300"
    source = make_video(tmp_path / "in.mp4", options=SHORT_GOP | {"x264-params": mastering})
    expected = decode_frames(source)[0].side_data
    actual = decode_frames(trim_video(source, 0.28)[0])[0].side_data
    for kind in ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"):
        assert bytes(actual[kind]) == bytes(expected[kind])


def test_track_that_ends_before_range_is_not_reported_as_dropped_tags(tmp_path):
    source = make_video(tmp_path / "in.mkv", count=35, audio=["aac"], video_tags={"language": "fra"})
    output, result = trim_video(source, 1.3)
    assert (read_frame_numbers(output), result.notes) == ([1, 2], [])


def test_timecode_advances(tmp_path):
    source = make_video(tmp_path / "in.mov", video_tags={"timecode": "01:00:59:20"})
    with av.open(trim_video(source, 0.28)[0]) as file:
        assert file.streams.video[0].metadata["timecode"] == "01:01:00:02"


@pytest.mark.parametrize(
    ("timecode", "frame_count", "expected"),
    [
        ("00:00:59;29", 1, "00:01:00;02"),
        ("00:09:59;29", 1, "00:10:00;00"),
        ("00:00:00;00", 107_892, "01:00:00;00"),
        ("00:01:00;02", 0, "00:01:00;02"),
        ("23:59:59:29", 2, "00:00:00:01"),
    ],
)
def test_timecode_arithmetic(timecode, frame_count, expected):
    assert advance_timecode(timecode, Fraction(30000, 1001), frame_count) == expected


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv"])
def test_only_damage_in_range_is_reported(tmp_path, name):
    muxer_options = {"movflags": "faststart"} if name == "in.mp4" else None
    source = make_video(tmp_path / name, count=50, options=SHORT_GOP, muxer_options=muxer_options)
    with av.open(source) as file:
        source_size = [packet.pos for packet in file.demux()][40]
    source.write_bytes(source.read_bytes()[:source_size])
    assert trim_video(source, 0.2, 0.4)[1].missing is None
    output, result = trim_video(source, 1.2)
    assert f"The output has the {len(decode_frames(output))} readable frames" in result.missing
    assert len(list(read_frames(source))) == 30 + result.frames


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv", "in.ts"])
def test_rejects_start_after_video(tmp_path, name):
    source = make_video(tmp_path / name, options=SHORT_GOP)
    for start_s in (0.48, 10**7):
        with pytest.raises(VideoError, match=r"no frame from .* its video ends at 0\.48 s"):
            trim_video(source, start_s)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(("text", "expected"), [("90.5", 90.5), ("1:30.5", 90.5), ("1:01:30", 3690), ("75:00", 4500)])
def test_parses_time(text, expected):
    assert parse_time("--start", text) == expected


@pytest.mark.parametrize("value", ["", "-1", "1:60", "1:60:00", "1,5", "nan", "00:00:01:12", -1, np.nan, np.inf])
def test_rejects_invalid_time(value):
    with pytest.raises(ArgumentError, match="--start must be"):
        parse_time("--start", value)
