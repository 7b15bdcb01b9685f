"""`fill` in `Stabilizer`, `nndvs stabilize` and `nndvs batch`."""

import tracemalloc

import numpy as np
import pytest

from nndvs import ArgumentError, Stabilizer
from nndvs.geometry import get_vertex_positions
from nndvs.jobs.batch.records import describe_settings
from nndvs.jobs.settings import Settings
from nndvs.runtime.mesh import OVERSCAN, compute_safe_mesh, get_identity_mesh
from nndvs.runtime.offline.coverage import MIN_OVERSCAN_PERCENT, allow_overscan
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.runtime.offline.path import solve_warps
from nndvs.video import read_frames, write_video
from tests.cli.commands import run_cli, run_cli_checked
from tests.scenes import compute_jitter, generate_tremor, render_frames, run_stabilizer, track_shifts


@pytest.fixture(scope="module")
def frames():
    return render_frames(generate_tremor(20), size=(320, 180))


@pytest.fixture(scope="module")
def video(frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "input.mp4"
    write_video(path, frames, 30)
    return path


def assert_stabilized(output, frames):
    lumas = [frame.planes[0].copy() for frame in read_frames(output)]
    assert np.shape(lumas) == (20, 180, 320)
    assert compute_jitter(track_shifts(lumas)) < 0.4 * compute_jitter(track_shifts(frames))


@pytest.mark.parametrize("mode", ["live", "buffered", "offline"])
def test_command_stabilizes_without_crop(frames, video, tmp_path, mode):
    output = tmp_path / "output.mp4"
    run_cli_checked("stabilize", video, "-o", output, "--mode", mode, "--fill", "--crop", 1)
    assert_stabilized(output, frames)


def test_rgb_mode_rejects_fill(video, tmp_path):
    result = run_cli("stabilize", video, "-o", tmp_path / "output.mp4", "--mode", "rgb", "--fill")
    assert result.returncode == 1
    assert "Omit --fill" in result.stderr


def test_batch_fills_and_records_setting(frames, video, tmp_path):
    run_cli_checked("batch", video.parent, "-o", tmp_path, "--mode", "live", "--fill", "--crop", 1)
    assert_stabilized(tmp_path / video.name, frames)
    assert describe_settings(Settings(fill=True)) != describe_settings(Settings())


@pytest.mark.parametrize("mode", ["live", "buffered"])
def test_reused_buffer_and_earlier_stream_do_not_change_output(frames, mode):
    expected = run_stabilizer(frames[:10], mode, crop=1, fill=True)
    stabilizer = Stabilizer(crop=1, mode=mode, fill=True)
    for frame in frames[-3:]:
        stabilizer.process(255 - frame)
    stabilizer.reset()
    buffer = np.empty_like(frames[0])
    outputs = []
    for index, frame in enumerate(frames[:10]):
        buffer[:] = frame
        outputs.append(stabilizer.process(buffer, index / 30))
        buffer[:] = 0
    assert np.array_equal([output for output in outputs if output is not None] + stabilizer.flush(), expected)


def test_frame_size_may_change_and_memory_is_flat(frames):
    stabilizer = Stabilizer(crop=1, mode="buffered", fill=True)
    stabilizer.process(frames[0][:, :100])
    tracemalloc.start()
    sizes = []
    for _ in range(2):
        for frame in frames[:10]:
            stabilizer.process(frame)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < 1.1 * sizes[0]


def test_fill_must_be_boolean():
    with pytest.raises(ArgumentError, match="fill"):
        Stabilizer(fill="no")


def test_offline_path_stays_on_seen_content():
    # After 10 frames at rest the camera pans right, so a smooth path starts left of anything that it saw.
    motions = np.zeros((40, 2, 63))
    motions[10:, 0] = -1
    sequence = MotionSequence(motions, np.arange(40).clip(0, 1.0), np.full(40, 1 / 30), 16 / 9, (7, 9))
    left_edge = np.s_[0, ::9]
    assert next(solve_warps(sequence, 0.9))[left_edge].min() < -1.5
    assert next(solve_warps(allow_overscan(sequence, 32), 1))[left_edge].min() > -MIN_OVERSCAN_PERCENT - 0.01


def test_offline_path_is_feasible_when_no_overscan_is_seen():
    # Only the middles of the top and bottom edges vibrate, so the local warps alone exceed the corners' margins.
    motions = np.zeros((40, 2, 7, 9))
    motions[1::2, 1, :, 4] = 0.6
    motions[2::2, 1, :, 4] = -0.6
    sequence = MotionSequence(
        motions.reshape(40, 2, 63), np.arange(40).clip(0, 1.0), np.full(40, 1 / 30), 16 / 9, (7, 9)
    )
    warps = np.array(list(solve_warps(allow_overscan(sequence, 32), 1)))
    assert 0.1 < np.abs(warps).max() < 0.6


def test_offline_path_uses_overscan_and_needs_no_limiting():
    # The shake exceeds the overscan. A warp that the safe mesh scales down would add jitter.
    phases = np.arange(60)[:, None, None] * 0.3
    motions = 2 * np.sin(phases) + 2 * np.cos(phases) * get_vertex_positions(7, 9)[::-1] * [[1], [-3]]
    sequence = MotionSequence(motions, np.arange(60).clip(0, 1.0), np.full(60, 1 / 30), 16 / 9, (7, 9))
    warps = np.array(list(solve_warps(allow_overscan(sequence, 32), 1)))
    offsets = np.array([compute_safe_mesh(warp, 7, 9, 1, OVERSCAN) for warp in warps]) - get_identity_mesh(7, 9, 1)
    assert np.abs(offsets).max() > 0.99 * OVERSCAN
    assert 100 * offsets.reshape(60, 63, 2).swapaxes(1, 2) == pytest.approx(warps, abs=0.02)
