import cv2
import numpy as np
import pytest
import torch

from nndvs.bundle.signals import is_cut
from nndvs.models.estimator.fit import MeshFit
from nndvs.models.grid import PATCH_COUNT
from nndvs.models.weights import load_estimator
from nndvs.runtime.downsample import downsample_frame
from nndvs.training.estimator import stack_sequences
from nndvs.training.estimator_loss import compute_distance
from nndvs.training.sequences import render_shot
from nndvs.training.textures import generate_textures
from tests.scenes import HEIGHT, WIDTH, generate_landscape, render_frames

SHAKE_PX = np.random.default_rng(0).normal(0, 2, (30, 2))
YS, XS = np.mgrid[:HEIGHT, :WIDTH]
CENTER_VERTEX = 31


@pytest.fixture(scope="module")
def estimator():
    return load_estimator()


def run_estimator(estimator, frames, forget=False):
    """Run the exported step, and return each frame's motion and confidence. `forget` zeroes the recurrent state."""
    initial_state = estimator.make_example_inputs()[1:]
    state = initial_state
    results = []
    for frame in frames:
        gray = torch.from_numpy(downsample_frame(frame, 256, 144))[None, None]
        motion, confidence, *state = estimator(gray, *state)
        if forget:
            state[2:-1] = initial_state[2:-1]
        results.append((motion[0, 0].numpy(), confidence.item()))
    return results


def estimate_motions_px(estimator, frames, forget=False):
    """Return [frames - 1, 2, vertices] in pixels of `frames`."""
    motions = [motion for motion, _ in run_estimator(estimator, frames, forget)[1:]]
    return np.array(motions) * [[WIDTH / 100], [HEIGHT / 100]]


def compute_errors_px(estimator, frames, forget=False):
    """Return the error of `estimate_motions_px` for `frames` of a camera that follows SHAKE_PX."""
    return estimate_motions_px(estimator, frames, forget) + np.diff(SHAKE_PX, axis=0)[:, :, None]


def overlay_frames(layers, mask, frames):
    return [np.where(mask[..., None], layer, frame) for layer, frame in zip(layers, frames, strict=True)]


@pytest.mark.parametrize("shift", [(0.7, -0.4), (9.3, 4.1), (-64, 0), (0, 64), (45, -45)])
def test_measures_shifts_up_to_tenth_of_width(estimator, shift):
    motion = estimate_motions_px(estimator, render_frames([shift, (0, 0)]))[0]
    assert np.median(np.linalg.norm(motion - np.array(shift)[:, None], axis=0)) < 0.15


@pytest.mark.parametrize(("foreground_fraction", "tolerance_px"), [(0, 0.15), (0.4, 1.0)])
def test_error_on_known_warps_of_unseen_images(estimator, foreground_fraction, tolerance_px):
    rng = np.random.default_rng(99)
    textures = generate_textures(rng, 12)
    batch = stack_sequences([render_shot(rng, textures, 2, foreground_fraction) for _ in range(48)])
    (estimate,) = estimator.estimate_sequences(batch["frames"])
    assert compute_distance(estimate.mesh_px - batch["mesh_px"][:, 1:]).median() * WIDTH / 256 < tolerance_px


def test_state_reduces_acceleration_error_under_parallax(estimator):
    near, far = (render_frames(SHAKE_PX + np.outer(range(30), (speed, 0))) for speed in (2.5, 0.5))
    frames = overlay_frames(near, YS // 60 % 2 == 1, far)

    def compute_acceleration_error(forget):
        return np.median(np.linalg.norm(np.diff(compute_errors_px(estimator, frames, forget), axis=0), axis=1))

    # One mesh cannot follow both depths, so an error remains: 0.24 px, against 0.42 px without the state.
    error_px = compute_acceleration_error(forget=False)
    assert error_px < 0.3
    assert error_px < 0.65 * compute_acceleration_error(forget=True)


@pytest.mark.parametrize(
    ("mask", "is_textured", "tolerance_px"),
    [(np.hypot(XS - 320, YS - 180) > 165, False, 0.25), (abs(XS - 320) > 100, False, 0.5), (YS > 235, True, 0.25)],
    ids=["round-mask", "pillarbox", "dashboard"],
)
def test_ignores_region_fixed_to_camera(estimator, mask, is_textured, tolerance_px):
    """Between the bars only three columns of patches see the scene alone."""
    layer = generate_landscape(1)[:HEIGHT, :WIDTH] * is_textured
    errors_px = compute_errors_px(estimator, overlay_frames([layer] * 30, mask, render_frames(SHAKE_PX)))
    assert np.linalg.norm(errors_px[:, :, CENTER_VERTEX], axis=1).mean() < tolerance_px


@pytest.mark.parametrize(("sky_level", "radius_px"), [(10, 50), (200, 30)])
def test_tracks_small_subject_on_bare_sky(estimator, sky_level, radius_px):
    image = np.full_like(generate_landscape(), sky_level)
    mask = cv2.circle(np.zeros(image.shape[:2], np.uint8), (800, 600), radius_px, 1, -1)
    frames = render_frames(SHAKE_PX, cv2.copyTo(generate_landscape(), mask, image))
    assert np.linalg.norm(compute_errors_px(estimator, frames)[:, :, CENTER_VERTEX], axis=1).mean() < 0.25


def test_bank_does_not_drift_with_river(estimator):
    river = render_frames(SHAKE_PX + np.outer(range(30), (2, 0)), generate_landscape(1))
    errors_px = compute_errors_px(estimator, overlay_frames(river, YS > 240, render_frames(SHAKE_PX)))
    bank_drift_px = np.linalg.norm(errors_px.sum(0), axis=0).reshape(7, 9)[1:4]
    assert bank_drift_px.mean() < 2  # the river moves by 58


def test_signals_cut_once(estimator):
    frames = render_frames(SHAKE_PX[:5]) + render_frames([(0, 0)] * 5, generate_landscape(1))
    results = run_estimator(estimator, frames)
    assert [is_cut(*result) for result in results] == [index == 5 for index in range(10)]
    assert not np.any([motion for motion, _ in results[6:]])  # the second shot is from a tripod


@pytest.mark.parametrize("level", [0, 12, 255])
def test_blank_frames_give_no_motion_and_no_cut(estimator, level):
    frames = render_frames(SHAKE_PX[:8])
    frames[3:5] = [np.full_like(frames[0], level)] * 2
    assert not any(confidence or motion.any() for motion, confidence in run_estimator(estimator, frames)[3:6])


def test_weights_are_exact_in_fp16_and_int8(estimator):
    for layer in (module for module in estimator.modules() if isinstance(module, torch.nn.Conv2d)):
        filters = layer.weight.flatten(1)
        levels = filters / (filters.abs().amax(1, keepdim=True) / 127)
        torch.testing.assert_close(levels, levels.round(), rtol=0, atol=1e-4)
        assert torch.equal(filters, filters.half().float())
    assert not estimator.descriptors.stem.weight.sum((1, 2, 3)).any()


def test_chebyshev_solver_matches_converged_solver():
    generator = torch.Generator().manual_seed(0)
    flows = torch.randn(50, 1, 2, PATCH_COUNT, generator=generator) + 3
    tensors = torch.rand(50, 1, 1, PATCH_COUNT, generator=generator) * torch.tensor([[0.6], [0.1], [0.4]])
    expected = MeshFit(iteration_count=16)(None, flows, tensors)
    torch.testing.assert_close(MeshFit(5, min_eigenvalue=1 / 16)(None, flows, tensors), expected, rtol=0, atol=2e-3)
    assert not torch.allclose(MeshFit(5)(None, flows, tensors), expected, rtol=0, atol=2e-3)
