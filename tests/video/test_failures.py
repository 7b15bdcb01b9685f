"""Invalid paths, invalid input, limits and interruptions lose no data."""

import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import av
import numpy as np
import psutil
import pytest

from nndvs import threads
from nndvs.errors import NndvsError
from nndvs.video import find_videos, probe, read_frames, rewrite_video, write_video
from tests.video.media import copy_planes, make_numbered_frame, make_video, read_frame_numbers

ROOT = Path(__file__).parents[2]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture
def source(tmp_path):
    return make_video(tmp_path / "in.mp4", count=30, audio=["aac"])


@pytest.fixture
def assert_files_unchanged(tmp_path, source):
    """Create an existing output. The returned function asserts that the directory's files are unchanged."""
    (tmp_path / "out.mp4").write_bytes(b"earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def check(*, hidden_files_allowed=False):
        files = [path for path in tmp_path.iterdir() if not (hidden_files_allowed and path.name.startswith("."))]
        assert {path: path.is_file() and path.read_bytes() for path in files} == before
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("nndvs")]

    return check


@pytest.mark.parametrize("name", ["a b.mp4", "été.MP4", "12:30.mp4", "-y.mp4", "pipe:1.mp4", "%03d #?.mp4"])
def test_unusual_names(tmp_path, source, monkeypatch, name):
    (tmp_path / "outputs").mkdir()
    monkeypatch.chdir(tmp_path / "outputs")
    rewrite_video(source, Path(name), copy_planes, preset="ultrafast")
    assert len(list(read_frames(Path(name)))) == 30
    assert [path.name for path in Path().iterdir()] == [name]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile part.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\npart.ts\n#EXT-X-ENDLIST\n"),
        ("empty.mp4", ""),
        ("notes.txt", "Not a video. " * 500),
    ],
)
def test_rejects_playlists_and_non_video_files(tmp_path, name, text):
    make_video(tmp_path / "part.ts")
    (tmp_path / name).write_text(text)
    with pytest.raises(NndvsError, match="not a video"):
        probe(tmp_path / name)


def test_path_is_never_protocol_url(tmp_path, source):
    with pytest.raises(NndvsError, match="does not exist"):
        probe(Path(f"concat:{source}"))
    with pytest.raises(NndvsError, match="is not a file"):
        probe(tmp_path)


def test_rejects_audio_only_file(tmp_path):
    with av.open(tmp_path / "in.mp4", "w") as file:
        stream = file.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        file.mux(stream.encode(silence) + stream.encode(None))
    with pytest.raises(NndvsError, match="no video track"):
        probe(tmp_path / "in.mp4")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.mp4", {}, "already exists.*--force"),
        ("in.mp4", {"force": True}, "also an input"),
        ("new.gif", {}, r"Use one of: \.mp4"),
        ("new.webm", {"codec": "h264"}, "Choose one of: vp9, av1"),
        ("new.mp4", {"preset": "quick"}, "Unknown preset 'quick'.*veryfast"),
        ("new.mp4", {"crf": 52}, "crf must be from 0 .* got 52"),
        ("out.mp4/new.mp4", {}, "Cannot write.*Choose a writable directory"),
    ],
)
def test_rejects_invalid_output_or_setting(source, rewrite, assert_files_unchanged, name, options, message):
    with pytest.raises(NndvsError, match=message):
        rewrite(source, name, **options)
    assert_files_unchanged()


def test_rejects_hard_link_to_input(tmp_path, source, rewrite):
    os.link(source, tmp_path / "link.mp4")
    with pytest.raises(NndvsError, match="also an input"):
        rewrite(source, "link.mp4", force=True)


def test_concurrently_created_output_is_not_replaced(tmp_path, source, rewrite):
    def create_output(frames):
        (tmp_path / "out.mp4").write_text("another job's")
        return copy_planes(frames)

    with pytest.raises(NndvsError, match="already exists"):
        rewrite(source, transform=create_output)
    assert (tmp_path / "out.mp4").read_text() == "another job's"


@pytest.mark.parametrize("error", [KeyboardInterrupt, FileNotFoundError])
def test_transform_exception_propagates(source, rewrite, assert_files_unchanged, error):
    def raise_error(frames):
        for index, planes in enumerate(copy_planes(frames)):
            if index == 20:
                raise error
            yield planes

    with pytest.raises(error):
        rewrite(source, transform=raise_error, force=True)
    assert_files_unchanged()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda frames: iter(list(copy_planes(frames))[:-1]), "fewer frames"),
        (lambda frames: iter(list(copy_planes(frames)) * 2), "more frames"),
        (lambda frames: (tuple(plane[1:] for plane in frame.planes) for frame in frames), r"\(48, 64\), .*'uint8'"),
    ],
)
def test_rejects_invalid_transform_output(source, rewrite, assert_files_unchanged, transform, message):
    with pytest.raises(ValueError, match=message):
        rewrite(source, transform=transform, force=True)
    assert_files_unchanged()


def run_rewrite(source: Path, *, setup: str = "", frame_statement: str = "pass") -> subprocess.CompletedProcess:
    script = f"""
import os, resource, signal, sys
from pathlib import Path
from nndvs.video import rewrite_video
signal.signal(signal.SIGINT, signal.default_int_handler)
{setup}
def transform(frames):
    for index, frame in enumerate(frames):
        {frame_statement}
        yield tuple(plane.copy() for plane in frame.planes)
source = Path(sys.argv[1])
rewrite_video(source, source.with_name("out.mp4"), transform, force=True, preset="ultrafast")
"""
    return subprocess.run([sys.executable, "-c", script, source], cwd=ROOT, capture_output=True, text=True)


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_signal_preserves_existing_output(source, assert_files_unchanged, name):
    run = run_rewrite(source, frame_statement=f"index == 20 and os.kill(os.getpid(), signal.{name})")
    assert run.returncode == -getattr(signal, name)
    assert_files_unchanged(hidden_files_allowed=name == "SIGKILL")
    assert find_videos([source.parent]) == [source, source.with_name("out.mp4")]


@posix_only
@pytest.mark.parametrize("fraction", [0, 0.5, 0.999])
def test_full_disk_preserves_existing_output(source, rewrite, assert_files_unchanged, fraction):
    complete_output, _ = rewrite(source, "complete.mp4")
    max_bytes = int(complete_output.stat().st_size * fraction)
    complete_output.unlink()
    run = run_rewrite(source, setup=f"resource.setrlimit(resource.RLIMIT_FSIZE, ({max_bytes}, {max_bytes}))")
    assert re.search(r"OutputError: Cannot write .*out.mp4: .*Free some space", run.stderr)
    assert_files_unchanged()


@pytest.mark.skipif(sys.platform != "linux", reason="reads ru_maxrss in Linux's unit")
def test_memory_is_constant(tmp_path):
    black = av.VideoFrame.from_ndarray(np.zeros((96, 128, 3), np.uint8), "rgb24").reformat(format="yuv420p")
    source = make_video(tmp_path / "in.mp4", frames=[black] * 6000, audio=["aac"])
    report = "index in (1000, 5999) and print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    early_kb, late_kb = map(int, run_rewrite(source, frame_statement=report).stdout.split())
    assert late_kb - early_kb < 5000  # Keeping the frames would add 90,000.


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("in.mp4", {"muxer_options": {"movflags": "faststart"}}),
        ("in.mov", {"muxer_options": {"movflags": "faststart"}, "codec": "libx265"}),
        ("in.mkv", {}),
        ("in.avi", {"codec": "mpeg4"}),
    ],
)
def test_truncated_input_yields_readable_frames_and_reports_loss(tmp_path, rewrite, name, options):
    source = make_video(tmp_path / name, count=30, **options)
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 2 // 3])
    output, result = rewrite(source)
    assert 5 < result.frames < 25
    assert read_frame_numbers(output)[:5] == list(range(5))
    assert len(read_frame_numbers(output)) == len(list(read_frames(source))) == result.frames
    assert f"{30 - result.frames} of 30 frames" in result.missing
    assert "s of 1.20 s are missing" in result.missing


def test_reports_mp4_truncated_at_frame_boundary(tmp_path, rewrite):
    source = make_video(tmp_path / "in.mp4", max_b_frames=0, muxer_options={"movflags": "faststart"})
    with av.open(source) as file:
        last_frame_offset = file.streams.video[0].index_entries[-1].pos
    source.write_bytes(source.read_bytes()[:last_frame_offset])
    assert "1 of 12 frames" in rewrite(source)[1].missing


@pytest.mark.parametrize(("name", "codec"), [("in.webm", "libvpx"), ("in.ts", "libx265")])
def test_reports_truncation_without_declared_duration(tmp_path, rewrite, name, codec):
    source = make_video(tmp_path / name, codec=codec, muxer_options={"live": "1"} if name == "in.webm" else None)
    source.write_bytes(source.read_bytes()[:-200])
    _, result = rewrite(source)
    assert result.frames >= 11
    assert "truncated" in result.missing


def test_drops_and_reports_corrupt_audio_packet(tmp_path, rewrite):
    source = make_video(tmp_path / "in.mkv", audio=["mp2"])
    with av.open(source) as file:
        audio_packet = bytes(list(file.demux(audio=0))[10])
    source.write_bytes(source.read_bytes().replace(audio_packet, b"\x01" * len(audio_packet)))
    _, result = rewrite(source, "out.webm")
    assert result.frames == 12
    assert "1 packets of track 0" in result.missing


def test_rejects_mp4_without_index(source, rewrite):
    source.write_bytes(source.read_bytes()[:20000])
    with pytest.raises(NndvsError, match="truncated"):
        rewrite(source)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("name", ["in.mp4", "in.mkv", "in.ts"])
def test_reports_mid_file_damage_and_continues(tmp_path, rewrite, name, codec):
    source = make_video(tmp_path / name, count=30, codec=codec, gop_size=5)
    data = bytearray(source.read_bytes())
    data[len(data) // 3 : len(data) // 3 + 8000] = bytes(8000)
    source.write_bytes(data)
    output, result = rewrite(source)
    assert re.search(r"damaged.*\d+ (of \d+ )?frames", result.missing)
    assert read_frame_numbers(output)[-1] == 29


def test_accepts_max_width(tmp_path, rewrite):
    output, _ = rewrite(make_video(tmp_path / "in.mp4", frames=[np.zeros((32, 8192, 3), np.uint8)]))
    assert probe(output).width == 8192


@pytest.mark.parametrize("size", ["W8194 H32", "W16000 H16000"])
def test_rejects_oversized_frame_from_header(tmp_path, size):
    (tmp_path / "in.y4m").write_text(f"YUV4MPEG2 {size} F25:1 C420\nFRAME\n")
    with pytest.raises(NndvsError, match="8192 pixels a side"):
        probe(tmp_path / "in.y4m")


def test_rejects_frame_too_small_for_encoder(tmp_path, rewrite):
    source = make_video(tmp_path / "in.mp4", frames=[np.zeros((8, 8, 3), np.uint8)])
    with pytest.raises(NndvsError, match=r"does not support 8x8.*--codec"):
        rewrite(source, codec="hevc")


def test_write_video_rejects_empty_input(tmp_path):
    with pytest.raises(NndvsError, match="no frames"):
        write_video(tmp_path / "out.mp4", [], 30)


def test_find_videos(tmp_path):
    for name in ["b.MP4", "deep/a.mov", "._b.MP4", "notes.txt", "empty/notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_videos([tmp_path, tmp_path / "b.MP4"]) == [tmp_path / "b.MP4", tmp_path / "deep/a.mov"]
    with pytest.raises(NndvsError, match="Found no video"):
        find_videos([tmp_path / "empty"])
    with pytest.raises(NndvsError, match="does not exist"):
        find_videos([tmp_path / "absent"])


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("from_end", [1, 2, 3])
def test_reports_damage_in_final_frames(tmp_path, rewrite, monkeypatch, codec, from_end):
    monkeypatch.setattr(threads, "_core_limit", 16)  # More decoder threads buffer more frames.
    source = make_video(tmp_path / "in.mp4", codec=codec)
    with av.open(source) as file:
        start = file.streams.video[0].index_entries[-from_end].pos
    data = source.read_bytes()
    source.write_bytes(data[:start] + b"\x7f" * 4 + data[start + 4 :])
    assert "of 12 frames could not be read" in rewrite(source)[1].missing


@pytest.mark.skipif(not hasattr(os, "sched_getscheduler"), reason="needs Linux")
def test_av1_encoder_preserves_caller_priority(tmp_path, rewrite):
    rewrite(make_video(tmp_path / "in.mp4"), codec="av1")
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


def test_core_limit_reduces_codec_threads(tmp_path, monkeypatch):
    source = make_video(tmp_path / "in.mp4", frames=[make_numbered_frame(0, 64, 512)] * 2)

    def count_started_threads(core_count):
        def count_threads(frames):
            yield from copy_planes(frames)
            counts.append(psutil.Process().num_threads())

        monkeypatch.setattr(threads, "_core_limit", core_count)
        counts = [psutil.Process().num_threads()]
        rewrite_video(source, tmp_path / "out.mp4", count_threads, force=True)
        return counts[1] - counts[0]

    assert count_started_threads(1) <= 2  # One prefetch thread and one writer thread.
    assert count_started_threads(8) > 8


def test_lookahead_does_not_retain_decoded_frames(tmp_path, rewrite):
    black = av.VideoFrame.from_ndarray(np.zeros((720, 1280, 3), np.uint8), "rgb24").reformat(format="yuv420p")
    source = make_video(tmp_path / "in.mp4", frames=[black] * 60)
    rss_bytes = []

    def read_all_frames_first(frames):
        planes = next(copy_planes(frames))
        rss_bytes.extend(psutil.Process().memory_info().rss for _ in frames)
        return [planes] * 60

    rewrite(source, transform=read_all_frames_first)
    assert rss_bytes[-1] - rss_bytes[10] < 20e6  # Retaining the frames would add 66 MB.
