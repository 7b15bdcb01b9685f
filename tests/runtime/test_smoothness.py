"""The smoothness setting."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

from nndvs import Stabilizer
from nndvs.errors import ArgumentError
from nndvs.jobs.settings import Settings, check_settings
from nndvs.runtime.loading import load_graphs
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.runtime.offline.path import build_follow_config, solve_warps
from nndvs.runtime.stream import Motion, MotionSmoother
from nndvs.synthetic.shake import generate_band_noise, generate_shake
from tests.scenes import generate_tremor, render_frames

PATH = generate_shake(np.random.default_rng(0), 240, 30, 0.6, walking=True)[:, :2]  # in percent
PATH += generate_band_noise(np.random.default_rng(1), 240, 30, 0.3, 2) * 2.5  # slow corrections of the aim


def compute_shifts(mode, settings):
    """Return [frames, 2]: the mean warp for `PATH`. `settings` has the smoothness of each frame."""
    meshes = np.diff(PATH, axis=0, prepend=PATH[:1])[:, :, None] + np.zeros(63)
    confidences = np.arange(len(PATH)).clip(max=1)
    if mode == "offline":
        sequence = MotionSequence(meshes, confidences, np.full(len(PATH), 1 / 30), 16 / 9, (7, 9))
        return np.mean(list(solve_warps(sequence, 0.9, build_follow_config(settings[0]))), 2)
    smooth_motion = MotionSmoother(load_graphs(None, mode))
    motions = map(Motion, meshes, confidences, [1 / 30] * len(PATH))
    warps = [smooth_motion(motion, 0.9, 16 / 9, setting) for motion, setting in zip(motions, settings, strict=True)]
    return np.mean([warp for warp in warps if warp is not None], 2)


@pytest.mark.parametrize("mode", ["live", "buffered", "offline"])
def test_higher_smoothness_has_less_sway_and_more_lag(mode):
    shifts = np.array([compute_shifts(mode, [setting] * len(PATH)) for setting in (0, 0.25, 0.5, 1)])
    paths = PATH[: shifts.shape[1]] - shifts
    sways = (paths - gaussian_filter1d(paths, 15, axis=1))[:, 30:-30].std((1, 2))
    lags = np.abs(shifts).mean((1, 2))
    # Above the default, the margin limits the gain, and only offline mode reduces the sway of every path.
    assert (np.diff(sways if mode == "offline" else sways[:3]) < 0).all()
    assert sways[0] > 2 * sways[2:].max()
    assert (np.diff(lags) > 0).all()


@pytest.mark.parametrize("mode", ["live", "buffered"])
def test_change_between_frames_causes_no_jump(mode):
    shifts = compute_shifts(mode, np.arange(len(PATH)) // 40 % 2)
    input_path = PATH[: len(shifts)]
    output_peak, input_peak = np.abs(np.diff([input_path - shifts, input_path], 2, axis=1))[:, 30:].max((1, 2))
    assert output_peak < input_peak


def test_host_that_treats_smoothness_as_state_gets_default():
    graphs = load_graphs(None)
    assert "smoothness" in graphs.contract.smoother.state.values()
    state = {"smoothness": np.zeros((1, 1, 1, 1), np.float32)}

    def run_smoother(inputs):
        outputs = graphs.smoother(inputs | state)
        state["smoothness"] = outputs["next_smoothness"]
        return outputs

    unaware, default, assigned = (
        Stabilizer(replace(graphs, smoother=run_smoother)),
        Stabilizer(graphs),
        Stabilizer(graphs),
    )
    for index, frame in enumerate(render_frames(generate_tremor(8))):
        for stabilizer in (unaware, default, assigned):
            stabilizer.process(frame)
        assert np.array_equal(unaware.mesh, default.mesh)
        assert np.array_equal(assigned.mesh, default.mesh) == (index <= 4)
        if index == 4:
            assigned.smoothness = 0


@pytest.mark.parametrize("value", [-0.1, 1.1, float("nan"), "high"])
def test_rejects_invalid_value(value):
    with pytest.raises(ArgumentError, match="smoothness"):
        Stabilizer(smoothness=value)


@pytest.mark.parametrize("options", [{"tripod": True}, {"mode": "rgb"}, {"smoother": "unet"}])
def test_rejects_setting_that_would_have_no_effect(options):
    with pytest.raises(ArgumentError, match="smoothness"):
        check_settings(Settings(smoothness=0.8, **options))
