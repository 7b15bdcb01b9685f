"""The cut signal, on constructed motions, in every mesh mode."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from nndvs.bundle.signals import CUT_MOTION, is_cut
from nndvs.jobs.measure import measure_motion
from nndvs.models.contract import torch_graphs
from nndvs.models.weights import load_estimator, load_smoother
from nndvs.runtime.loading import load_graphs
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.runtime.offline.path import solve_warps
from nndvs.runtime.stream import Motion, MotionSmoother
from nndvs.video import Frame

CUT = Motion(np.full((2, 63), CUT_MOTION, np.float32), 0.0, 1 / 30)
LOST = replace(CUT, mesh=0 * CUT.mesh)
STILL = replace(LOST, confidence=1.0)


@cache
def load_float_graphs(name, lookahead):
    return torch_graphs(load_estimator(), load_smoother(None, lookahead, name))


def generate_motions(seed, count):
    rng = np.random.default_rng(seed)
    meshes = rng.normal(0.5, 0.7, (count, 2, 1)) + rng.normal(0, 0.05, (count, 2, 63))
    return [Motion(mesh.astype(np.float32), 1.0, 1 / 30) for mesh in meshes]


def compute_warps(graphs, motions):
    smooth_motion = MotionSmoother(graphs)
    warps = [smooth_motion(motion, 0.9, 16 / 9) for motion in [*motions, *[None] * graphs.contract.lookahead]]
    return np.array([warp for warp in warps if warp is not None])


def test_only_signal_with_zero_confidence_is_cut():
    assert is_cut(CUT.mesh, 0)
    assert not is_cut(LOST.mesh, 0)
    assert not is_cut(CUT.mesh, 0.05)


@pytest.mark.parametrize(("name", "lookahead"), [("mobile", 0), ("mobile", 7), ("unet", 0)])
def test_shots_equal_separate_streams(name, lookahead):
    graphs = load_float_graphs(name, lookahead)
    first, second, third = generate_motions(0, 12), generate_motions(1, 2), generate_motions(2, 10)
    start = replace(LOST, interval_s=0) if name == "unet" else LOST  # The UNet masks the interval of a cut too.
    actual = compute_warps(graphs, [start, *first, CUT, *second, CUT, *third])
    expected = np.vstack([compute_warps(graphs, [start, *shot]) for shot in (first, second, third)])
    assert np.abs(expected).max() > 1
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["live", "buffered"])
def test_still_shot_does_not_drift_after_cut_and_lost_motion_does_not_jump(mode):
    graphs = load_graphs(None, mode)
    shake = [LOST, *generate_motions(0, 30)]
    assert not compute_warps(graphs, [*shake, CUT, *[STILL] * 30])[31:].any()
    before, after = compute_warps(graphs, [*shake, LOST, LOST, *shake[1:]])[30:32]
    assert np.abs(after - before).mean() < 0.5 * np.abs(before).mean()


def test_offline_mode_splits_at_signal_beside_lost_motion():
    motions = iter([LOST, *generate_motions(0, 19), LOST, CUT, *[STILL] * 10])
    graphs = load_graphs(None)

    def run_estimator(inputs):
        motion = next(motions)
        return graphs.estimator(inputs) | {"motion": motion.mesh[None, None], "confidence": np.array(motion.confidence)}

    frames = [Frame((np.zeros((36, 64), np.uint8),), 8, index / 30, 1.0) for index in range(32)]
    sequence = measure_motion(frames, replace(graphs, estimator=run_estimator), refine=True)
    assert sequence.find_cuts() == [21]
    assert sequence[5:].find_cuts() == [16]
    assert not sequence.motions[21].any()
    warps = np.array(list(solve_warps(sequence, 0.9)))
    assert np.abs(warps[21:]).max() < 0.01 < 0.5 < np.abs(warps[:21]).max()


@pytest.mark.parametrize(("lost", "expected"), [([9], [9]), ([9, 10], []), ([9, 11], []), ([9, 49], [9, 49])])
@pytest.mark.parametrize("is_signaled", [False, True])
def test_offline_mode_takes_nearby_losses_for_flash(lost, expected, is_signaled):
    confidences = np.ones(60)
    confidences[[0, *lost]] = 0
    signaled_cuts = tuple(lost) if is_signaled else ()
    sequence = MotionSequence(np.zeros((60, 2, 63)), confidences, np.full(60, 1 / 30), 16 / 9, (7, 9), signaled_cuts)
    assert sequence.find_cuts() == expected
