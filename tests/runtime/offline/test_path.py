from dataclasses import replace

import numpy as np
import pytest

from nndvs.geometry import build_term_meshes
from nndvs.runtime.mesh import compute_safe_mesh, get_identity_mesh
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.runtime.offline.path import FOLLOW, SPAN_S, TRIPOD, find_required_crop, solve_warps
from tests.scenes import generate_tremor


def make_sequence(path, fps=30, cuts=(), local_offsets=0.0):
    """`path` is [frames, 2]: the image's shift in percent."""
    motions = np.diff(path[:, :, None] + np.zeros(63) + local_offsets, axis=0, prepend=np.nan)
    confidences = np.ones(len(path))
    motions[[0, *cuts]] = 0
    confidences[[0, *cuts]] = 0
    return MotionSequence(motions, confidences, np.full(len(path), 1 / fps), 16 / 9, (7, 9))


def solve_all_warps(*arguments):
    return np.array(list(solve_warps(*arguments)))


def compute_acceleration(path):
    return np.abs(np.diff(path, 2, axis=0))


@pytest.mark.parametrize("frame_count", [1, 2, 3, 4])
def test_short_clips_get_one_warp_per_frame(frame_count):
    assert solve_all_warps(make_sequence(generate_tremor(frame_count)), 0.9).shape == (frame_count, 2, 63)


def test_removes_shake_and_keeps_pan_across_spans():
    frame_count = int(2.5 * SPAN_S * 12)
    path = generate_tremor(frame_count, 12, 1) + np.outer(np.arange(frame_count), (0.7, 0))
    warps = solve_all_warps(make_sequence(path, 12), 0.9)
    output_path = path - warps.mean(2)
    assert compute_acceleration(output_path).max() < 0.01 * compute_acceleration(path).mean()
    assert np.diff(output_path[:, 0]).mean() == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize("velocity", [(0.1, 0), (-0.3, 0.2)])
def test_travel_cost_does_not_shorten_steady_pan(velocity):
    sequence = make_sequence(np.outer(np.arange(60), velocity))
    expected = solve_all_warps(sequence, 0.9, replace(FOLLOW, travel_weight=0))
    assert solve_all_warps(sequence, 0.9) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_path_respects_margin_and_crop(seed):
    rng = np.random.default_rng(seed)
    crop = rng.uniform(0.75, 0.99)
    path = rng.normal(0, 2, (80, 2)).cumsum(0)
    warps = solve_all_warps(make_sequence(path, local_offsets=rng.normal(0, 0.3, (80, 2, 63))), crop)
    meshes = get_identity_mesh(7, 9, crop) + warps.transpose(0, 2, 1).reshape(-1, 7, 9, 2) / 100
    assert np.abs(meshes - [compute_safe_mesh(warp, 7, 9, crop) for warp in warps]).max() < 1e-3
    assert (meshes[:, :, -1, 0] - meshes[:, :, 0, 0]).mean() == pytest.approx(crop, abs=0.004)
    # Straight lines stay straight.
    terms = build_term_meshes(7, 9)
    flat = warps.reshape(80, -1)
    assert np.abs(flat - flat @ np.linalg.pinv(terms).T @ terms.T).max() < 1


# The crop moves the output's vertices off the grid on which `wobble` is defined, so the residual on that grid grows
# with 1 - crop: it is 0.09 at crop 0.97 and 0.22 at crop 0.9.
@pytest.mark.parametrize(("crop", "max_residual"), [(0.97, 0.15), (0.9, 0.25)])
def test_removes_local_wobble(crop, max_residual):
    bulge = np.zeros((2, 7, 9))
    bulge[1, 2:5, 3:6] = 0.15
    wobble = np.sin(np.arange(60))[:, None, None] * bulge.reshape(2, 63)
    warps = solve_all_warps(make_sequence(np.zeros((60, 2)), local_offsets=wobble), crop)
    assert compute_acceleration(wobble - warps).mean() < max_residual * compute_acceleration(wobble).mean()


def test_shots_are_independent():
    still = generate_tremor(40, size_px=0.5)
    pan = np.outer(np.arange(40), (3, 0)) + generate_tremor(40)
    warps = solve_all_warps(make_sequence(np.vstack([still, pan]), cuts=[40]), 0.9)
    assert np.abs(warps[:40].mean(2) - solve_all_warps(make_sequence(still), 0.9).mean(2)).max() < 0.01


def test_tripod_locks_drifting_view():
    path = generate_tremor(150, size_px=0.5) + np.outer(np.linspace(0, 4, 150), (1, -0.5))
    sequence = make_sequence(path)
    locked, followed = (
        np.ptp(path - solve_all_warps(sequence, 0.9, config).mean(2), axis=0) for config in (TRIPOD, FOLLOW)
    )
    assert locked.max() < 0.05
    assert followed[0] > 1


@pytest.mark.parametrize("amplitude", [0, 1, 4])
def test_required_crop_matches_amplitude(amplitude):
    path = np.outer(np.sin(np.arange(120) / 2), (amplitude, 0))
    assert find_required_crop(make_sequence(path)) == pytest.approx(1 - amplitude / 50, abs=0.021)
