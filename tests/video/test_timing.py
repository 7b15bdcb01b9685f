"""Every displayed frame is written once, with its timestamp and in sync with the audio."""

from fractions import Fraction

import av
import pytest

from nndvs.errors import NndvsError
from nndvs.video import probe, read_frames
from tests.video.media import (
    CLICK_TIME_S,
    SYNC_TOLERANCE_S,
    copy_planes,
    find_click_time_s,
    make_numbered_frame,
    make_video,
    read_frame_numbers,
    read_timestamps_s,
)

MILLISECONDS = Fraction(1, 1000)
VARIABLE_TIMESTAMPS_MS = [0, 33, 41, 150, 151, 190, 600, 633, 1900, 1933]


@pytest.mark.parametrize("name", ["out.mp4", "out.mov", "out.mkv", "out.webm"])
@pytest.mark.parametrize("start_ms", [0, 407])
def test_variable_rate_and_late_start(tmp_path, rewrite, name, start_ms):
    ticks = [start_ms + tick for tick in VARIABLE_TIMESTAMPS_MS]
    source = make_video(tmp_path / "in.mp4", ticks=ticks, time_base=MILLISECONDS, audio=["aac"])
    output, result = rewrite(source, name, preset="veryfast")
    assert result.missing is None
    assert read_timestamps_s(output) == pytest.approx([tick / 1000 for tick in ticks], abs=1e-6)
    assert read_frame_numbers(output) == list(range(len(ticks)))
    assert find_click_time_s(output) == pytest.approx(CLICK_TIME_S, abs=SYNC_TOLERANCE_S)


def test_ntsc_rate_and_duration_are_exact(tmp_path, rewrite):
    rate = Fraction(60000, 1001)
    source = make_video(tmp_path / "in.mp4", rate=rate, time_base=1 / rate)
    output, _ = rewrite(source, preset="veryfast")
    with av.open(output) as file:
        video = file.streams.video[0]
        assert video.average_rate == rate
        assert video.duration * video.time_base == 12 / rate


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv", "out.webm"])
def test_edit_list_hides_same_frames_and_audio(tmp_path, rewrite, name):
    source = make_video(tmp_path / "in.mp4", ticks=range(-5, 7), audio=["aac"], audio_start_s=-0.2)
    output, result = rewrite(source, name)
    assert result.missing is None
    assert probe(source).frame_count == result.frames == 7
    assert read_frame_numbers(output) == list(range(5, 12))
    assert read_timestamps_s(output) == pytest.approx([index / 25 for index in range(7)])
    assert find_click_time_s(output) == pytest.approx(CLICK_TIME_S, abs=SYNC_TOLERANCE_S)


def test_browser_recording_without_duration_or_frame_rate(tmp_path, rewrite):
    ticks = [round(index * 1000 / 30) for index in range(30)]
    source = make_video(
        tmp_path / "in.webm",
        codec="libvpx",
        ticks=ticks,
        time_base=MILLISECONDS,
        rate=1000,
        muxer_options={"live": "1"},
    )
    # Chrome stops after the first byte of the next block.
    source.write_bytes(source.read_bytes() + b"\xa3")
    output, result = rewrite(source)
    assert result.missing is None
    assert probe(source).fps == pytest.approx(30, abs=0.5)
    assert read_timestamps_s(output) == pytest.approx([tick / 1000 for tick in ticks])


def test_preserves_frames_with_equal_timestamps(tmp_path, rewrite):
    # Timestamps half a millisecond apart are equal in Matroska's time base.
    source = make_video(tmp_path / "in.mkv", codec="ffv1", ticks=[0, 79, 80, 160], time_base=Fraction(1, 2000))
    output, _ = rewrite(source)
    assert read_timestamps_s(output) == pytest.approx([0, 0.04, 0.04, 0.08], abs=2e-5)


@pytest.mark.parametrize("name", ["in.avi", "in.h264", "in.ts"])
def test_reordered_frames_start_at_zero_without_presentation_times(tmp_path, rewrite, name):
    output, result = rewrite(make_video(tmp_path / name, options={"x264-params": "b-adapt=0:scenecut=0"}))
    assert result.missing is None
    assert read_timestamps_s(output) == pytest.approx([index / 25 for index in range(12)])
    assert read_frame_numbers(output) == list(range(12))


def test_concatenated_transport_streams_are_sequential(tmp_path, rewrite):
    part = make_video(tmp_path / "part.ts", ticks=range(9000, 9025), audio=["mp2"], audio_start_s=360).read_bytes()
    (tmp_path / "in.ts").write_bytes(part + part)
    output, _ = rewrite(tmp_path / "in.ts")
    assert read_timestamps_s(output) == pytest.approx([index / 25 for index in range(50)], abs=0.1)
    with av.open(output) as file:
        assert file.duration / av.time_base == pytest.approx(2, abs=0.15)


def test_preserves_long_pause_in_transport_stream(tmp_path, rewrite):
    ticks = [*range(8), *range(400, 408)]
    output, result = rewrite(make_video(tmp_path / "in.ts", ticks=ticks))
    assert result.missing is None
    assert read_timestamps_s(output) == pytest.approx([tick / 25 for tick in ticks])


@pytest.mark.parametrize("name", ["in.ts", "in.mpg"])
def test_copies_late_audio_in_mpeg_stream(tmp_path, rewrite, name):
    frames = [make_numbered_frame(0, 32, 32)] * 400
    source = make_video(tmp_path / name, frames=frames, audio=["mp2"], audio_start_s=14)
    output, result = rewrite(source, "out.mkv")
    assert result.notes == []
    with av.open(output) as file:
        # The encoder adds 481 priming samples.
        assert next(file.decode(audio=0)).time == pytest.approx(14 - 481 / 48000, abs=SYNC_TOLERANCE_S)


@pytest.mark.parametrize("name", ["out.avi", "out.ts", "out.3gp"])
@pytest.mark.parametrize(("encoder", "audio_start_s"), [("aac", 0), ("pcm_s16le", 0.01)])
def test_legacy_containers_keep_audio_in_sync(tmp_path, rewrite, name, encoder, audio_start_s):
    source = make_video(tmp_path / "in.mov", audio=[encoder], audio_start_s=audio_start_s)
    output, _ = rewrite(source, name, preset="veryfast")
    assert read_frame_numbers(output) == list(range(12))
    start_s = 0 if name == "out.avi" else read_timestamps_s(output)[0]
    assert find_click_time_s(output) - start_s == pytest.approx(CLICK_TIME_S, abs=SYNC_TOLERANCE_S)


def test_avi_rejects_variable_frame_rate(tmp_path, rewrite):
    source = make_video(tmp_path / "in.mp4", ticks=VARIABLE_TIMESTAMPS_MS, time_base=MILLISECONDS)
    with pytest.raises(NndvsError, match=r"timestamps.*\.mp4"):
        rewrite(source, "out.avi")


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9", "av1"])
@pytest.mark.parametrize("count", [1, 2])
def test_one_and_two_frame_clips(tmp_path, rewrite, codec, count):
    output, _ = rewrite(make_video(tmp_path / "in.mp4", count=count), codec=codec)
    assert read_timestamps_s(output) == pytest.approx([0, 0.04][:count])
    with av.open(output) as file:
        assert file.duration / av.time_base == pytest.approx(0.04 * count)


def test_lookahead_transform_matches_read_frames(tmp_path, rewrite):
    source = make_video(tmp_path / "in.mp4", ticks=VARIABLE_TIMESTAMPS_MS, time_base=MILLISECONDS)
    input_frames = []

    def read_all_frames_first(frames):
        input_frames.extend(frames)
        yield from copy_planes(iter(input_frames))

    output, _ = rewrite(source, transform=read_all_frames_first)
    assert read_timestamps_s(output) == read_timestamps_s(source)
    assert read_frame_numbers(output) == list(range(10))
    for first, second in zip(input_frames, read_frames(source), strict=True):
        assert first.timestamp_s == second.timestamp_s
        assert all((a == b).all() for a, b in zip(first.planes, second.planes, strict=True))
