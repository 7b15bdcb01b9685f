import os
import signal
import subprocess
import sys
from functools import cache

import av
import cv2
import numpy as np
import pytest

from nndvs.errors import NndvsError
from nndvs.jobs.stabilize import stabilize_file
from nndvs.runtime.loading import SHIPPED_BUNDLES
from nndvs.video import read_frames, write_video
from tests.cli.commands import COMMAND, run_cli, run_cli_checked, start_cli, wait_until
from tests.scenes import compute_jitter, generate_tremor, render_frames, track_shifts
from tests.video.media import make_video


def read_lumas(path):
    return [frame.planes[0].copy() for frame in read_frames(path)]


@pytest.fixture(scope="module")
def sample_video(tmp_path_factory):
    path = tmp_path_factory.mktemp("sample") / "sample.mp4"
    run_cli_checked("sample", "-o", path, "--seconds", 2)
    return path


@pytest.fixture(scope="module")
def stabilize_sample(sample_video):
    """Return a function from a mode to the stabilized sample's luma planes. Each mode runs once."""

    @cache
    def stabilize(mode):
        output = sample_video.with_name(f"{mode}.mp4")
        run_cli_checked("stabilize", sample_video, "-o", output, "--mode", mode)
        return read_lumas(output)

    return stabilize


@pytest.mark.parametrize(("mode", "max_jitter_ratio"), [("live", 0.5), ("buffered", 0.3), ("offline", 0.2)])
def test_reduces_jitter_and_preserves_frame_count(sample_video, stabilize_sample, mode, max_jitter_ratio):
    before = read_lumas(sample_video)
    after = stabilize_sample(mode)
    assert np.shape(after) == np.shape(before) == (60, 360, 640)
    assert compute_jitter(track_shifts(after)) < max_jitter_ratio * compute_jitter(track_shifts(before))


@pytest.mark.parametrize(
    ("options", "mode"), [([], "offline"), (["--bundle", SHIPPED_BUNDLES / "buffered-tflite"], "buffered")]
)
def test_default_mode_is_offline_or_from_bundle(sample_video, stabilize_sample, tmp_path, options, mode):
    run_cli_checked("stabilize", sample_video, "-o", tmp_path / "default.mp4", *options)
    assert np.array_equal(read_lumas(tmp_path / "default.mp4"), stabilize_sample(mode))


@pytest.mark.parametrize("mode", ["live", "buffered", "offline"])
@pytest.mark.parametrize("ticks", [[0], [0, 1], [0, 1, 3, 4, 9, 10, 11, 13, 20, 21]])
def test_preserves_timestamps_and_audio(tmp_path, mode, ticks):
    source = make_video(tmp_path / "-é: a.mov", ticks=ticks, audio=["aac"])
    run_cli_checked("stabilize", "-o", "out.mp4", "--mode", mode, "--", source.name, cwd=tmp_path)
    assert [frame.timestamp_s for frame in read_frames(tmp_path / "out.mp4")] == pytest.approx(np.divide(ticks, 25))
    with av.open(tmp_path / "out.mp4") as container:
        assert len(container.streams.audio) == 1


def test_static_color_chart_keeps_levels(tmp_path):
    chart = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8).repeat(80, 0).repeat(80, 1)
    write_video(tmp_path / "chart.mp4", [chart] * 10, 30)
    run_cli_checked("stabilize", tmp_path / "chart.mp4", "-o", tmp_path / "out.mp4")
    before, after = (list(read_frames(tmp_path / name))[-1].planes for name in ("chart.mp4", "out.mp4"))
    for source, output in zip(before, after, strict=True):
        step = source.shape[0] // 3
        centers = np.s_[step // 2 :: step, step // 2 :: step]
        assert cv2.absdiff(source[centers], output[centers]).max() <= 1


def test_compare_writes_input_left_of_output(sample_video, tmp_path):
    run_cli_checked("stabilize", sample_video, "-o", tmp_path / "out.mp4", "--compare")
    left, right = np.split(np.array(read_lumas(tmp_path / "out.mp4")), 2, axis=2)
    assert cv2.PSNR(left[30], read_lumas(sample_video)[30]) > 35
    assert compute_jitter(track_shifts(right)) < 0.2 * compute_jitter(track_shifts(left))


def test_tripod_with_auto_crop_locks_view_and_reports_crop(tmp_path):
    write_video(tmp_path / "in.mp4", render_frames(generate_tremor(40) + np.outer(range(40), (0.4, 0))), 30)
    result = run_cli_checked("stabilize", tmp_path / "in.mp4", "-o", tmp_path / "out.mp4", "--tripod", "--crop", "auto")
    assert "Chose a crop of 0.9" in result.stderr
    assert np.abs(track_shifts(read_lumas(tmp_path / "out.mp4")[::13])).max() < 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.mp4", "-o", "new.mp4"], "missing.mp4"),
        (["old.mp4", "-o", "new.mp4"], "old.mp4"),
        (["in.mp4", "-o", "old.mp4"], "--force"),
        (["in.mp4", "-o", "in.mp4", "--force"], "also an input"),
        (["in.mp4", "-o", "new.xyz"], ".mp4"),
        (["in.mp4", "-o", "new.mp4", "--crop", "90%"], "such as 0.9"),
        (["in.mp4", "-o", "new.mp4", "--crop", "90"], "must be in [0.5, 1.0]"),
        (["in.mp4", "-o", "new.mp4", "--mode", "live", "--tripod"], "--mode offline"),
        (["in.mp4", "-o", "new.mp4", "--bundle", "."], "not a bundle"),
    ],
)
def test_invalid_input_prints_one_error_and_changes_no_file(tmp_path, arguments, message):
    make_video(tmp_path / "in.mp4")
    (tmp_path / "old.mp4").write_text("not a video")
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run_cli("stabilize", *arguments, cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert message in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize("mode", ["live", "offline"])
def test_truncated_file_writes_readable_frames_and_fails(sample_video, tmp_path, mode):
    (tmp_path / "truncated.mp4").write_bytes(sample_video.read_bytes()[: sample_video.stat().st_size * 2 // 3])
    result = run_cli("stabilize", tmp_path / "truncated.mp4", "-o", tmp_path / "out.mp4", "--mode", mode)
    assert result.returncode == 1
    assert "of 60 frames could not be read" in result.stderr
    assert 10 < len(read_lumas(tmp_path / "out.mp4")) < 60


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_interruption_preserves_existing_output(sample_video, tmp_path, stop_signal):
    output = tmp_path / "out.mp4"
    output.write_text("earlier")
    job = start_cli("stabilize", sample_video, "-o", output, "--force", "--preset", "veryslow")
    wait_until(lambda: list(tmp_path.glob(".nndvs-*/new/*")))
    job.send_signal(stop_signal)
    assert job.wait() != 0
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.mp4", "earlier")]


def test_help_imports_no_engine():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    modules = {line.split("|")[-1].strip() for line in imports.stderr.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "onnxruntime", "cv2", "av", "numpy"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such a name")
def test_prints_non_utf8_file_name(tmp_path):
    command = [*COMMAND, "stabilize", make_video(tmp_path / "in.mp4", count=1), "-o", b"\xe9.mp4", "--mode", "live"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "utf-8"})
    assert (result.returncode, result.stdout) == (0, b"Wrote ?.mp4 (1 frames).\n")


def test_rejects_input_changed_between_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("nndvs.video.passes.MAX_CACHE_BYTES", 0)
    source = make_video(tmp_path / "in.mp4", count=4)
    longer = make_video(tmp_path / "longer.mp4", count=6)

    def swap_before_measuring(progress):
        if progress[:2] == ("Measuring", 0):
            longer.replace(source)

    with pytest.raises(NndvsError, match="changed while it was read"):
        stabilize_file(source, tmp_path / "out.mp4", progress=swap_before_measuring)
    assert list(tmp_path.iterdir()) == [source]
