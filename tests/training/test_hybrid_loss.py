"""Each loss term, on warps whose value is known in closed form. Cells are 8 px apart."""

import math

import pytest
import torch

from nndvs.training.hybrid_loss import (
    HybridLoss,
    compute_inter_grid_loss,
    compute_intra_grid_loss,
    compute_motion_loss,
    compute_scale_loss,
)

Y, X = torch.meshgrid(torch.arange(45.0).double() * 8, torch.arange(80.0).double() * 8, indexing="ij")
COS = math.cos(0.1)
SIN = math.sin(0.1)


def make_field(x, y):
    return torch.stack([x + 0 * X, y + 0 * Y])


@pytest.mark.parametrize(
    ("warp", "intra", "inter", "scale"),
    [
        pytest.param(make_field(5, -3), 0, 0, 0, id="shift"),
        pytest.param(make_field(COS * X - SIN * Y - X, SIN * X + COS * Y - Y), 0, 0, 0, id="rotation"),
        pytest.param(make_field(0.1 * X, 0.1 * Y), 0, 0, 0.1, id="zoom"),
        pytest.param(make_field(0, -0.2 * Y), 0, 0, 0.1, id="stretch along one of two axes"),
        # The edges are (8, 0) and (6, 8).
        pytest.param(make_field(0.75 * Y, 0), 48, 0, (10 / 8 - 1) / 2, id="shear"),
        # Edges along a row alternate between 7 and 9 px.
        pytest.param(make_field(X / 8 % 2, 0), 0, 2 / 2, 1 / 8 / 2, id="ripple"),
    ],
)
def test_shape_and_scale_terms(warp, intra, inter, scale):
    actual = [term(warp).item() for term in (compute_intra_grid_loss, compute_inter_grid_loss, compute_scale_loss)]
    assert actual == pytest.approx([intra, inter, scale], abs=1e-9)


def test_motion_loss_compares_differences_only():
    target = torch.stack([make_field(1, 2), make_field(4, 0)])[None]
    assert compute_motion_loss(target + 7, target) == 0
    assert compute_motion_loss(0 * target, target) == 3 + 2
    assert compute_motion_loss(-target, target) == 6 + 4


def test_total_uses_paper_weights():
    sheared = torch.stack([make_field(0.75 * Y, 0), make_field(0.75 * Y + 2, 0)])[None]
    assert HybridLoss()(sheared, 0 * sheared).item() == pytest.approx(2 + 0.01 * 48 + 0.01 * 0.125)
    assert HybridLoss(0, 8)(sheared, 0 * sheared).item() == pytest.approx(2 + 1)
