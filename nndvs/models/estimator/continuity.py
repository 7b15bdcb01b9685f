"""What the previous frame adds to the pairwise estimator's result. It has no parameters.

Parallax and moving objects leave each patch off the mesh by a residual that changes slowly. A fit of one pair of
frames follows now one depth and now another, and that becomes jitter. A fit of the change in the residuals does not.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nndvs.models.estimator.fit import MeshFit, compute_squared_residual
from nndvs.models.estimator.tracker import Template

# The fraction of the correction that lasts to the next frame. The rest decays, so that errors cannot accumulate.
CORRECTION_DECAY = 0.75
CHANGE_SCALE_PX = 0.17
# The squared gradient below which compression noise dominates a patch: one gray level a pixel.
MIN_SQUARED_GRADIENT = 1e-3
# A patch's squared gradient is from 2e-6 to 1200. Multiplied by this, it is a normal fp16 value.
GRADIENT_SCALE = 32
TRACKING_NOISE_PX = 0.05
# Tripod shots have a log ratio under 0.3 unless the frame has no texture, and hand-held ones about 3.
MIN_MOVING_LOG_RATIO = 0.85


@dataclass
class Tracks:
    """The patches after the last stage, each [N, 1, k, PATCH_COUNT]."""

    flow_px: Tensor
    fitted_px: Tensor
    structure_tensor: Tensor
    quality: Tensor


def compute_tracking_quality(template: Template, mismatch: Tensor) -> Tensor:
    """Return a weight from 0 to 1 that is low for patches with faint texture or a large `mismatch`."""
    squared_gradient = template.variance * GRADIENT_SCALE * template.sharpness
    return squared_gradient / (squared_gradient + MIN_SQUARED_GRADIENT * GRADIENT_SCALE) / (1 + 10 * mismatch)


def update_correction(
    fit: MeshFit, mesh_px: Tensor, tracks: Tracks, confidence: Tensor, previous_patches: Tensor, correction_px: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each patch's residual and weight for the next frame, and the new correction to `mesh_px`."""
    residual = (tracks.flow_px - fit.interpolate_mesh(mesh_px)).clamp(-16, 16)
    quality = tracks.quality * confidence
    change = residual - previous_patches[:, :, :2]
    weight = torch.minimum(quality, previous_patches[:, :, 2:])
    tensor = tracks.structure_tensor
    coefficients = fit(None, change, tensor * (weight * _compute_robust_weight(tensor, change)))
    change = change - fit.evaluate_at_patches(coefficients)
    step_px = fit.compute_mesh(coefficients, change, tensor * (weight * _compute_robust_weight(tensor, change) / 2))
    return torch.cat([residual, quality], 2), (correction_px * CORRECTION_DECAY + step_px) * confidence


def _compute_robust_weight(structure_tensor: Tensor, residual: Tensor) -> Tensor:
    return CHANGE_SCALE_PX**2 / (CHANGE_SCALE_PX**2 + compute_squared_residual(structure_tensor, residual))


def compute_motion_logit(tracks: Tracks, confidence: Tensor) -> Tensor:
    """Return a value that is positive if the fitted motion explains the patches clearly better than no motion."""
    tensor = tracks.structure_tensor
    weight = (tensor[:, :, :1] + tensor[:, :, 2:]) * tracks.quality
    static_error, fitted_error = (
        (compute_squared_residual(tensor, residual.clamp(-16, 16)) + TRACKING_NOISE_PX**2).log()
        for residual in (tracks.flow_px, tracks.flow_px - tracks.fitted_px)
    )
    log_ratio = (weight * (static_error - fitted_error)).sum(3, keepdim=True) / (weight.sum(3, keepdim=True) + 1)
    return 3 * (log_ratio * confidence - MIN_MOVING_LOG_RATIO)
