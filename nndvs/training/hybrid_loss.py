"""The NNDVS paper's hybrid loss (section 3.4). Fields are [..., 2, rows, columns], in pixels at 640x360."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nndvs.models.smoothers.field import CELL_PX


@dataclass(frozen=True)
class HybridLoss:
    """Equation 15, with the paper's alpha and beta."""

    shape_weight: float = 0.01
    scale_weight: float = 0.01

    def __call__(self, warps: Tensor, true_warps: Tensor) -> Tensor:
        """Both are [samples, consecutive frames, 2, rows, columns]."""
        shape = compute_intra_grid_loss(warps) + compute_inter_grid_loss(warps)
        motion = compute_motion_loss(warps, true_warps)
        return motion + self.shape_weight * shape + self.scale_weight * compute_scale_loss(warps)


def compute_motion_loss(warps: Tensor, true_warps: Tensor) -> Tensor:
    """Equation 10, motion consistency: the warp should change from frame to frame as the true one does."""
    return (warps - true_warps).diff(dim=1).abs().sum(-3).mean()


def compute_intra_grid_loss(warps: Tensor) -> Tensor:
    """Equation 12: each cell's corner should stay a right angle."""
    right, down = _compute_edges(warps)
    return (right[..., :-1, :] * down[..., :-1]).sum(-3).abs().mean()


def compute_inter_grid_loss(warps: Tensor) -> Tensor:
    """Equation 13, along rows and along columns: adjacent edges should be equal."""
    return torch.stack([warps.diff(n=2, dim=axis).abs().sum(-3).mean() for axis in (-1, -2)]).mean()


def compute_scale_loss(warps: Tensor) -> Tensor:
    """Equation 14, scale preservation along rows and columns: each edge should keep its length."""
    errors = [(edges.square().sum(-3).sqrt() / CELL_PX - 1).abs().mean() for edges in _compute_edges(warps)]
    return torch.stack(errors).mean()


def _compute_edges(warps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the vectors from each warped vertex to its neighbors on the right and below."""
    right, down = CELL_PX * torch.eye(2).to(warps).view(2, 2, 1, 1)
    return warps.diff(dim=-1) + right, warps.diff(dim=-2) + down
