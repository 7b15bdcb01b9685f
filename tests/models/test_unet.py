"""The UNet smoother as the runtime calls it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nndvs.errors import NndvsError
from nndvs.models.contract import torch_graphs
from nndvs.models.smoothers.field import FieldFit, reshape_to_grid, upsample_field
from nndvs.models.smoothers.unet import UNetSmoother
from nndvs.models.weights import load_estimator, load_smoother
from nndvs.runtime.loading import load_graphs
from nndvs.runtime.mesh import get_identity_mesh
from nndvs.runtime.stream import Motion, MotionSmoother
from nndvs.synthetic.shake import generate_shake

UNIT_PAN = np.repeat([[1.0], [0.0]], 63, 1)


@pytest.fixture(scope="module")
def shipped_graphs():
    return load_graphs(None, smoother="unet")


@pytest.fixture(scope="module")
def extreme_smoother():
    """A smoother whose unconstrained warps far exceed any margin."""
    torch.manual_seed(0)
    smoother = UNetSmoother(window=5).requires_grad_(False)
    smoother.unet.head.weight *= 300
    return smoother


def compute_warps(graphs, motions):
    step = MotionSmoother(graphs)
    return np.array([step(motion, 0.9, 16 / 9) for motion in motions])


def test_field_fit_inverts_upsampling():
    mesh = torch.randn(3, 1, 2, 63, generator=torch.manual_seed(0))
    field = upsample_field(reshape_to_grid(mesh))
    assert field.shape == (3, 2, 45, 80) and torch.allclose(FieldFit()(field), mesh, atol=1e-4)


def test_zero_motion_gives_zero_warp_for_any_weights(shipped_graphs, extreme_smoother):
    extreme_graphs = torch_graphs(load_estimator(), extreme_smoother)
    assert (extreme_graphs.contract.smoother_name, extreme_graphs.contract.window, shipped_graphs.contract.window) == (
        "unet",
        5,
        15,
    )
    for graphs in (shipped_graphs, extreme_graphs):
        assert not compute_warps(graphs, [Motion(0 * UNIT_PAN, index % 3 / 2, 1 / 30) for index in range(17)]).any()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.floats(0.5, 0.995), st.floats(1, 4), st.floats(0.01, 25))
def test_graph_keeps_every_vertex_in_frame(extreme_smoother, seed, crop, aspect, amplitude):
    motions = amplitude * torch.randn(1, 5, 2, 63, generator=torch.manual_seed(seed)) + amplitude
    ones = torch.ones(1, 5, 1, 1)
    [warp] = extreme_smoother(motions, ones, ones / 30, crop * ones[:, :1], aspect * ones[:, :1])
    mesh = get_identity_mesh(7, 9, crop) + warp[0, 0].T.reshape(7, 9, 2).numpy() / 100
    assert mesh.min() > -1e-6 and mesh.max() < 1 + 1e-6


def test_shipped_weights_reduce_walking_jitter(shipped_graphs):
    path = generate_shake(np.random.default_rng(0), 91, 30, 0.6, walking=True)[:, :2]
    motions = np.diff(path, axis=0)[:, :, None].repeat(63, 2)
    warps = compute_warps(shipped_graphs, [Motion(mesh, 1, 1 / 30) for mesh in motions])
    residual = motions[1:] - np.diff(warps, axis=0)
    assert np.abs(np.diff(residual, axis=0)).mean() < 0.4 * np.abs(np.diff(motions, axis=0)).mean()


def test_cut_or_dropped_frame_in_pan_causes_no_jump(shipped_graphs):
    pan = Motion(0.4 * UNIT_PAN, 1, 1 / 30)
    for event in (Motion(0 * UNIT_PAN, 0, 1 / 30), replace(pan, mesh=0.8 * UNIT_PAN, interval_s=2 / 30)):
        warps = compute_warps(shipped_graphs, [pan] * 16 + [event] + [pan] * 16)[15:]
        assert np.abs(warps[0]).max() > 0.5 and np.abs(np.diff(warps, axis=0)).max() < 0.02


@pytest.mark.parametrize(
    ("name", "lookahead", "message"),
    [("paper", None, "No weights ship"), ("unet", 7, "no future frame"), ("../estimator", None, "Unknown smoother")],
)
def test_rejects_smoother_without_shipped_weights(name, lookahead, message):
    with pytest.raises(NndvsError, match=message):
        load_smoother(None, lookahead, name)
