import shutil
import subprocess
import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from pytest import approx

from nndvs.errors import NndvsError
from nndvs.evaluation.frames import read_upright_frames
from nndvs.evaluation.metrics import compute_stability, compute_sway, integrate_camera_path
from nndvs.evaluation.pairs import find_pairs
from nndvs.evaluation.score import score_pair
from nndvs.evaluation.tracking import track_camera
from tests.evaluation.videos import FRAME_COUNT, PX_AT_1080P, SHAKE, SIZE, render_shake, save_video, scale_frame
from tests.scenes import generate_landscape, render_frames


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_video(tmp_path_factory.mktemp("pairs") / "source.mp4", render_shake())


@pytest.fixture(scope="module")
def track(source):
    return track_camera(source)


@pytest.fixture
def score_frames(source, track, tmp_path):
    return lambda frames, **options: score_pair(source, save_video(tmp_path / "out.mp4", frames, **options), track)


def test_identical_videos_have_unit_ratios_and_true_jitter(source, track):
    result = score_pair(source, source, track)
    metrics = result.metrics
    assert (metrics.jitter, metrics.jolt, metrics.sway) == approx((1, 1, 1), abs=1e-3)
    assert (metrics.cropping, metrics.distortion) == approx((1, 1), abs=1e-3)
    assert (metrics.border, metrics.unmeasured) == (0, 0)
    true_px = PX_AT_1080P * np.linalg.norm(np.diff(SHAKE, 2, axis=0), axis=1).mean()
    assert result.source_jitter_px == approx(true_px, rel=0.02)
    assert result.source_path[:, :2] == approx(PX_AT_1080P * (SHAKE - SHAKE[0]), abs=1)


@pytest.mark.parametrize(("shake", "crop"), [(0.5, 0.9), (0.25, 0.75), (1.0, 0.8)])
def test_jitter_ratio_is_independent_of_crop(score_frames, shake, crop):
    metrics = score_frames(render_shake(shake, zoom=1 / crop)).metrics
    assert (metrics.jitter, metrics.sway) == approx((shake, shake), abs=0.02)
    assert metrics.cropping == approx(crop, abs=0.002)
    assert metrics.distortion > 0.997
    assert (metrics.border, metrics.unmeasured) == (0, 0)


def test_distortion_reports_worst_frame_under_roll(score_frames):
    frames = render_shake(zoom=1.2)
    frames[23] = scale_frame(frames[23], 1 / 0.95, 1, roll=3)
    assert score_frames(frames).metrics.distortion == approx(0.95, abs=0.003)


def test_position_step_affects_jolt_more_than_jitter(score_frames):
    path = np.zeros((FRAME_COUNT, 2))
    path[20:, 0] = 5
    metrics = score_frames(render_frames([(x, y, 0, 1.2) for x, y in path], size=SIZE)).metrics
    accelerations = np.linalg.norm(np.diff(SHAKE, 2, axis=0), axis=1)
    assert metrics.jolt == approx(5 / np.percentile(accelerations, 99), rel=0.05)
    assert metrics.jitter == approx(2 * 5 / accelerations.sum(), abs=0.02)


def test_scale_oscillation_counts_as_jitter(score_frames):
    static = render_shake(0, zoom=1.2)[0]
    frames = [scale_frame(static, 1 + 0.003 * (-1) ** index, 1) for index in range(FRAME_COUNT)]
    assert score_frames(frames).output_jitter_px > 3


def test_ignores_moving_foreground_object(score_frames):
    frames = render_shake(0, zoom=1.2)
    rng = np.random.default_rng(0)
    for frame in frames:
        x, y = rng.integers(40, 52, 2)
        frame[y : y + 120, x : x + 140] = generate_landscape(1)[:120, :140]
    assert score_frames(frames).metrics.jitter < 0.05


def test_tracks_background_when_subject_has_most_corners(tmp_path):
    rng = np.random.default_rng(0)
    background = cv2.GaussianBlur(generate_landscape(), (0, 0), 2.5)
    frames = render_frames([(9 * index, 0) for index in range(FRAME_COUNT)], background, SIZE)
    subject = cv2.resize(rng.integers(0, 256, (44, 36, 3), np.uint8), (180, 220))
    for frame in frames:
        frame[25:245, 150:330] = subject
    motions = track_camera(save_video(tmp_path / "follow.mp4", frames)).motions[1:, 0]
    assert motions == approx(-9 * PX_AT_1080P, abs=2)


def test_black_borders_affect_border_and_not_cropping(score_frames):
    metrics = score_frames([scale_frame(frame, 0.9, 0.9) for frame in render_shake()]).metrics
    assert metrics.cropping == 1
    assert metrics.border == approx(1 - 0.9**2, abs=0.025)


def test_metrics_are_independent_of_resolution_and_grading(score_frames):
    frames = [cv2.resize(frame, (854, 480), interpolation=cv2.INTER_CUBIC) for frame in render_shake(0.5, zoom=1 / 0.9)]
    metrics = score_frames([cv2.convertScaleAbs(frame, alpha=0.7, beta=50) for frame in frames]).metrics
    assert (metrics.jitter, metrics.cropping, metrics.distortion) == approx((0.5, 0.9, 1), abs=0.015)


def test_non_square_pixels_are_not_distortion(score_frames):
    frames = [cv2.resize(frame, (360, 270), interpolation=cv2.INTER_AREA) for frame in render_shake(zoom=1 / 0.9)]
    metrics = score_frames(frames, sample_aspect_ratio=Fraction(4, 3)).metrics
    assert (metrics.cropping, metrics.distortion) == approx((0.9, 1), abs=0.005)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_applies_display_matrix(tmp_path, degrees, mirrored):
    frame = render_shake()[0]
    _, gray = next(read_upright_frames(save_video(tmp_path / "tagged.mp4", [frame], rotation=(degrees, mirrored))))
    displayed = np.rot90(frame, degrees // 90)[:, :: -1 if mirrored else 1]
    _, rotated = next(read_upright_frames(save_video(tmp_path / "rotated.mp4", [displayed])))
    assert gray.shape == rotated.shape
    assert cv2.PSNR(gray, rotated) > 35


def test_accepts_applied_or_dropped_rotation(tmp_path):
    tagged = save_video(tmp_path / "tagged.mp4", render_shake(), rotation=(90, False))
    stabilized = render_shake(0.5, zoom=1 / 0.9)
    for name, frames in (("rotated", map(np.rot90, stabilized)), ("lost", stabilized)):
        metrics = score_pair(tagged, save_video(tmp_path / f"{name}.mp4", frames)).metrics
        assert (metrics.jitter, metrics.cropping, metrics.distortion) == approx((0.5, 0.9, 1), abs=0.015)


def test_reads_10_bit_video(score_frames):
    frames = [av.VideoFrame.from_ndarray(frame, "rgb24").reformat(format="yuv420p10le") for frame in render_shake(0.5)]
    assert score_frames(frames, pix_fmt="yuv420p10le").metrics.jitter == approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("kept_frames", "expected_note"), [(slice(1, None), "from the end"), (slice(-3), "from the start")]
)
def test_pairs_frames_when_output_drops_some(tmp_path, kept_frames, expected_note):
    frames = render_shake()
    for index, frame in enumerate(frames):
        frame[100:180, 10 * index : 10 * index + 80] = generate_landscape(1)[:80, :80]
    result = score_pair(save_video(tmp_path / "in.mp4", frames), save_video(tmp_path / "out.mp4", frames[kept_frames]))
    assert expected_note in result.notes[0]
    assert (result.metrics.jitter, result.metrics.border) == approx((1, 0), abs=0.02)


def test_blank_frames_affect_only_unmeasured(score_frames):
    frames = render_shake(0.5, zoom=1 / 0.9)
    frames[10:14] = [np.zeros_like(frames[0])] * 4
    metrics = score_frames(frames).metrics
    assert 4 / FRAME_COUNT <= metrics.unmeasured <= 8 / FRAME_COUNT
    assert (metrics.jitter, metrics.cropping, metrics.distortion) == approx((0.5, 0.9, 1), abs=0.02)


def test_static_clip_has_finite_ratios(tmp_path):
    static = save_video(tmp_path / "static.mp4", render_shake(0))
    assert score_pair(static, static).metrics.jitter == approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (lambda: render_frames(SHAKE, generate_landscape(3), SIZE), "align with"),
        (lambda: render_shake()[:20], "trim both to the same range"),
        (lambda: render_shake()[:5], "only 5 frames"),
        (lambda: [np.full((270, 480, 3), 90, np.uint8)] * FRAME_COUNT, "can be tracked"),
        (lambda: [frame[:16] for frame in render_shake()], "too narrow"),
    ],
)
def test_rejects_unscorable_output(score_frames, frames, message):
    with pytest.raises(NndvsError, match=message):
        score_frames(frames())


def generate_sine(cycles, frames=200):
    return np.sin(2 * np.pi * cycles * np.arange(frames) / frames)


def test_stability_is_minimum_low_frequency_energy_fraction():
    slow = generate_sine(5)
    assert compute_stability(np.column_stack([slow, slow, slow]) + 100) == approx(1)
    assert compute_stability(np.column_stack([slow, slow, generate_sine(6)])) == approx(0, abs=1e-9)
    assert compute_stability(np.column_stack([3 * generate_sine(1), generate_sine(40), slow])) == approx(0.9)
    assert compute_stability(np.column_stack([slow, slow, generate_sine(2) + 2 * generate_sine(30)])) == approx(0.2)
    assert compute_stability(np.zeros((50, 3))) == 1


def test_video_stability_matches_true_path(tmp_path):
    path = np.column_stack(
        [
            8 * generate_sine(1, FRAME_COUNT) + 4 * generate_sine(9, FRAME_COUNT),
            0 * generate_sine(1, FRAME_COUNT),
            generate_sine(2, FRAME_COUNT),
        ]
    )
    video = save_video(tmp_path / "waves.mp4", render_frames(path, size=SIZE))
    assert score_pair(video, video).metrics.stability == approx(0.8, abs=0.02)


def test_constant_pan_has_no_sway_across_untracked_frames():
    motions = np.tile([3.0, -1, 0], (90, 1))
    motions[[0, 40, 41]] = np.nan
    assert compute_sway(integrate_camera_path(motions), 30) == approx(0, abs=1e-9)
    assert compute_sway(np.column_stack([generate_sine(100, 1000)] * 3), 30) == approx(1, rel=0.03)


def test_pairs_directories_by_name_and_aggregates(source, tmp_path, cli_json, cli):
    for name, shake in (("a", 0.8), ("deep/b", 0.2)):
        for directory in (tmp_path, tmp_path / "stabilized"):
            (directory / name).parent.mkdir(exist_ok=True)
        shutil.copy(source, tmp_path / f"{name}.mp4")
        save_video(tmp_path / f"stabilized/{name}.mkv", render_shake(shake, zoom=1.1))
    result = cli_json("evaluate", tmp_path, tmp_path / "stabilized")
    assert {name: round(clip["jitter"], 1) for name, clip in result["clips"].items()} == {
        "a.mp4": 0.8,
        "deep/b.mp4": 0.2,
    }
    assert result["overall"]["jitter"] == approx(0.4, abs=0.02)
    (tmp_path / "stabilized/a.mkv").unlink()
    assert "no videos named a" in str(cli("evaluate", tmp_path, tmp_path / "stabilized").exception)
    with pytest.raises(NndvsError, match="two files or two directories"):
        find_pairs(source, tmp_path)


def test_report_escapes_file_name(source, tmp_path, cli, open_report):
    video = shutil.copy(source, tmp_path / "<img src=x> $a_$ [bold].mp4")
    report = tmp_path / "report.html"
    video.chmod(0o600)
    assert video.name in cli("evaluate", video, source, "--report", report).stdout
    assert report.stat().st_mode & 0o777 == 0o600
    page = open_report(report)
    assert page.locator("td").first.inner_text() == video.name
    assert page.locator("img").count() == 1
    assert "already exists" in str(cli("evaluate", video, source, "--report", report).exception)
    assert "also an input" in str(cli("evaluate", video, source, "--report", video, "--force").exception)


def test_scoring_imports_no_model():
    code = "import sys, nndvs.evaluation.score; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not [name for name in modules if name.startswith(("torch", "onnxruntime", "nndvs.runtime", "nndvs.models"))]
