"""The estimator's losses. Logarithms weigh a hundredth of a pixel in an easy scene like whole pixels in a hard one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from nndvs.models.estimator.base import Estimate
from nndvs.models.estimator.fit import MeshFit, compute_squared_residual
from nndvs.models.grid import get_vertex_positions

# For each stage: the distance from the camera's flow within which a patch is an inlier, and that loss's weight.
INLIER_THRESHOLDS_PX = (3.0, 0.6, 0.35)
INLIER_WEIGHTS = (0.5, 0.2, 0.1)
ACCELERATION_WEIGHT = 1.5
VISIBLE_ACCELERATION_WEIGHT = 0.8
DRIFT_WEIGHT = 1.0
CONSISTENCY_WEIGHT = 1.0
MIN_VISIBLE_MOTION_PX = 0.04
# Reporting motion on a tripod makes a still image drift, which is worse than missing the faintest shake.
FALSE_MOTION_WEIGHT = 8


def compute_distance(difference: Tensor) -> Tensor:
    """Return the lengths of the vectors in `difference` [N, frames, 2, points], with a finite gradient at zero."""
    return (difference.square().sum(2, keepdim=True) + 1e-7).sqrt()


def compute_supervised_loss(fit: MeshFit, estimates: Sequence[Estimate], batch: dict[str, Tensor]) -> Tensor:
    """Return the loss of each frame's `estimates` for the sequences in `batch`. They may have further sequences."""
    targets = {name: values[:, 1:] for name, values in batch.items()}
    is_continuous = targets["is_continuous"]

    def collect(select: Callable[[Estimate], Tensor]) -> Tensor:
        return torch.cat([select(estimate)[: len(is_continuous)] for estimate in estimates], 1)

    mesh = collect(lambda estimate: estimate.pair_mesh_px)
    error = mesh - targets["mesh_px"]
    distance = compute_distance(error)
    mean_distance = _average_vertices(distance)
    frame_loss = _average_vertices((distance + 0.04).log()) + 0.5 * (mean_distance + 0.3).log()
    loss = ((frame_loss + _compute_stage_losses(estimates, targets)) * is_continuous).mean()

    # Jitter is the change in the error, and drift is its sum.
    change = compute_distance(error.diff(dim=1))
    acceleration_loss = _average_vertices((change + 0.02).log()) + 0.7 * (_average_vertices(change) + 0.15).log()
    # A viewer also sees the jitter of a large subject, such as the face in a selfie, but not of a dashboard.
    visible = torch.where(targets["visible_px"].any(2, keepdim=True), targets["visible_px"], targets["camera_px"])
    visible_change = compute_distance((fit.interpolate_mesh(mesh) - visible).diff(dim=1))
    visible_loss = (visible_change + 0.05).log().mean(3, keepdim=True)
    acceleration_loss = ACCELERATION_WEIGHT * acceleration_loss + VISIBLE_ACCELERATION_WEIGHT * visible_loss
    loss = loss + (acceleration_loss * is_continuous[:, 1:] * is_continuous[:, :-1]).mean()
    drift = compute_distance((error * is_continuous).mean(1, keepdim=True))
    loss = loss + DRIFT_WEIGHT * _average_vertices((drift + 0.02).log()).mean()

    speed = compute_distance(targets["mesh_px"]).mean(3, keepdim=True)
    is_useful = is_continuous * (mean_distance < 0.6 * speed + 0.25)
    loss = loss + 2 * F.binary_cross_entropy_with_logits(collect(lambda estimate: estimate.confidence_logit), is_useful)
    motion_logit = collect(lambda estimate: estimate.motion_logit * estimate.confidence.detach())
    loss = loss + (F.softplus(1 - motion_logit) * is_useful * (speed > MIN_VISIBLE_MOTION_PX)).mean()
    loss = (
        loss + FALSE_MOTION_WEIGHT * (F.softplus(1 + motion_logit) * is_continuous * (1 - targets["is_moving"])).mean()
    )
    if cut_logits := [estimate.cut_logit for estimate in estimates if estimate.cut_logit is not None]:
        cut_logit = torch.cat(cut_logits, 1)[: len(is_continuous)]
        loss = loss + 3 * F.binary_cross_entropy_with_logits(cut_logit, targets["is_cut"])
    return loss


def _compute_stage_losses(estimates: Sequence[Estimate], targets: dict[str, Tensor]) -> Tensor:
    """Return each frame's loss on the coarse flow, and on each stage's inliers, fit and start for the next stage."""
    visible = targets["visible_px"]
    camera = targets["camera_px"]
    losses = []
    for index, (threshold_px, weight) in enumerate(zip(INLIER_THRESHOLDS_PX, INLIER_WEIGHTS, strict=True)):
        stages = [vars(estimate.stages[index]) for estimate in estimates]
        stage = {name: torch.cat([fields[name][: len(camera)] for fields in stages], 1) for name in stages[0]}
        squared_error = compute_squared_residual(stage["structure_tensor"], stage["flow_px"].detach() - camera)
        is_inlier = 1 / (1 + (squared_error * 2 / threshold_px**2) ** 2)
        losses.append(weight * F.binary_cross_entropy_with_logits(stage["inlier_logit"], is_inlier, reduction="none"))
        if index == 0:
            losses.append((compute_distance(stage["flow_px"] - visible) + 1).log())
        if index < len(INLIER_THRESHOLDS_PX) - 1:
            losses.append(0.3 * (compute_distance(stage["fitted_px"] - camera) + threshold_px / 3).log())
            losses.append(0.4 * (compute_distance(stage["next_start_px"] - visible) + threshold_px / 3).log())
    return torch.stack(losses).sum(0).mean(3, keepdim=True)


def compute_consistency_loss(estimates: Sequence[Estimate], count: int) -> Tensor:
    """Return the loss on the difference between the first and the last `count` sequences, which are perturbed copies.

    A smoother integrates the motion, so the difference's sum over the frames counts most.
    """
    motions = torch.cat([estimate.pair_mesh_px * estimate.confidence for estimate in estimates], 1)
    difference = motions[:count] - motions[-count:]
    frame_distance = _average_vertices(compute_distance(difference))
    sum_distance = _average_vertices(compute_distance(difference.sum(1, keepdim=True)))
    loss = 0.5 * (frame_distance + 0.004).log() + 0.5 * (sum_distance + 0.008).log() + (sum_distance + 0.1).log()
    return CONSISTENCY_WEIGHT * loss.mean()


def _average_vertices(values: Tensor) -> Tensor:
    # The outermost vertices are mostly cropped away. At full weight they teach the mask to ignore the center.
    weights = torch.where(get_vertex_positions().abs().amax(0) < 0.45, 1.0, 0.15).to(values)
    return (values * weights).sum(3, keepdim=True) / weights.sum()
