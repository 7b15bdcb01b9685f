"""Differentiable metrics of a smoother's stabilized output, over a batch of episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nndvs.geometry import build_interpolation_matrix
from nndvs.models.grid import MESH_COLUMNS, MESH_ROWS
from nndvs.models.smoothers.base import Smoother
from nndvs.models.smoothers.rollout import roll_out
from nndvs.training.motions import Episode

SWAY_SIGMA_S = 0.25
SLOW_SWAY_SIGMA_S = 0.7
# Imperceptible amounts, in percent of the frame's width. They keep a tripod's noise from dominating a ratio.
JITTER_FLOOR = 0.006
SWAY_FLOOR = 0.02
# The fraction of a clip's jitter that no warp removes: blur, parallax and foreground objects.
IRREDUCIBLE_JITTER = 0.1
# Shake is measured at the inner vertices of a grid of this size, since viewers and trackers attend to those.
_PROBE_GRID = (5, 6)


@dataclass
class RolloutMetrics:
    """Each metric is [episodes]. The first five are relative to the input, and the next four are in percent."""

    jitter: Tensor  # mean acceleration
    sway: Tensor  # RMS distance of the path from its low-pass
    slow_sway: Tensor  # the same, with a lower cutoff frequency
    lag: Tensor  # RMS distance from the input's path, over the input's sway
    peak_jitter: Tensor  # the largest acceleration of any frame
    backswing: Tensor  # see `compute_backswing`
    anisotropy: Tensor
    zoom: Tensor
    local_distortion: Tensor
    untracked_motion: Tensor  # the warp's motion while the true motion is unknown, relative to the input's jitter
    final_offset: Tensor  # the mean square of the shift over the margin, in the last quarter of the frames
    warps: Tensor  # [episodes, frames, 2, vertices]


def evaluate_rollout(model: Smoother, episodes: Sequence[Episode], fps: float) -> RolloutMetrics:
    """Run `model` over `episodes` of equal length, on the model's device and mesh, and return the metrics."""
    algebra = model.algebra
    device = algebra.vertices.device
    batch = _stack_episodes(episodes, algebra.grid, device)
    input_motions = batch["true_motions"]
    warps = roll_out(model, batch)
    previous_warps = F.pad(warps, (0, 0, 0, 0, 1, -1))
    residual_motions = algebra.resample_motion(input_motions, previous_warps, batch["crop"]) + previous_warps - warps

    is_acceleration_known = batch["is_known"][:, 1:] * batch["is_known"][:, :-1]
    to_widths = torch.cat([torch.ones_like(batch["aspect"]), 1 / batch["aspect"]], 2)
    to_probes = torch.tensor(_build_resampling_matrix(algebra.grid, _PROBE_GRID, slice(1, -1)), device=device)
    input_shifts, output_shifts, offsets = (
        meshes @ to_probes * to_widths for meshes in (input_motions, residual_motions, warps)
    )
    input_acceleration, output_acceleration = (
        (shifts / (batch["intervals"] * fps)).diff(dim=1) * is_acceleration_known
        for shifts in (input_shifts, output_shifts)
    )
    jitter_floor = JITTER_FLOOR * min(1, 30 / fps)
    input_jitters = compute_norm(input_acceleration)
    noise = IRREDUCIBLE_JITTER * input_jitters.mean((1, 2), keepdim=True) + jitter_floor
    input_jitter = compute_norm(input_acceleration, noise).mean((1, 2))

    def measure_sway(acceleration: Tensor, sigma_s: float) -> Tensor:
        distances = _build_sway_filter(acceleration.shape[1], sigma_s * fps).to(device) @ acceleration.flatten(2)
        return distances.square().mean((1, 2)).mul(2).add(SWAY_FLOOR**2).sqrt()

    input_sway, input_slow_sway = (measure_sway(input_acceleration, s) for s in (SWAY_SIGMA_S, SLOW_SWAY_SIGMA_S))
    input_peak, output_peak = (
        jitters.mean(2).amax(1) + 5 * jitter_floor for jitters in (input_jitters, compute_norm(output_acceleration))
    )
    mean_shifts = (shifts.mean(3) * batch["is_known"][..., 0] for shifts in (output_shifts, input_shifts))
    modes = algebra.project_to_modes(warps, algebra.compute_aspect_factors(batch["aspect"]))[:, 0]
    local = algebra.compute_local_residual(warps.flatten(0, 1)[:, None]).reshape(len(episodes), -1)
    warp_speeds = compute_norm(offsets - F.pad(offsets, (0, 0, 0, 0, 1, -1))).mean(2)
    untracked_speeds = warp_speeds * (1 - batch["is_known"].flatten(1))
    final_shifts = warps[:, -max(1, warps.shape[1] // 4) :].mean(3, keepdim=True) / (50 * (1 - batch["crop"]))
    return RolloutMetrics(
        jitter=compute_norm(output_acceleration, noise).mean((1, 2)) / input_jitter,
        sway=measure_sway(output_acceleration, SWAY_SIGMA_S) / input_sway,
        slow_sway=measure_sway(output_acceleration, SLOW_SWAY_SIGMA_S) / input_slow_sway,
        lag=offsets.square().mean((1, 2, 3)).mul(2).add(1e-8).sqrt() / input_sway,
        peak_jitter=output_peak / input_peak,
        backswing=compute_backswing(next(mean_shifts), next(mean_shifts), fps),
        anisotropy=4 * (modes[:, 4:6].square().sum(1).pow(3).mean(1) + 1e-12).pow(1 / 6),
        zoom=2 * modes[:, 3].mean(1),
        local_distortion=(local.square().mean(1) + modes[:, 6:].square().mean((1, 2)) / 16 + 1e-8).sqrt(),
        untracked_motion=untracked_speeds.mean(1) / (input_jitter * max(1, fps / 30)),
        final_offset=final_shifts.square().sum((2, 3)).mean(1),
        warps=warps,
    )


def _stack_episodes(episodes: Sequence[Episode], grid: tuple[int, int], device: torch.device) -> dict[str, Tensor]:
    """Return each field of `episodes` as a float32 tensor of rank 4, with the meshes resampled to `grid`."""
    to_grid = _build_resampling_matrix((MESH_ROWS, MESH_COLUMNS), grid)
    batch = {}
    for name in vars(episodes[0]):
        array = np.array([getattr(episode, name) for episode in episodes], np.float32)
        values = torch.from_numpy(array).to(device)
        if name.endswith("motions"):
            values = values @ torch.tensor(to_grid, device=device)
        batch[name] = values.reshape(*values.shape, *[1] * (4 - values.ndim))
    return batch


def _build_resampling_matrix(source: tuple[int, int], target: tuple[int, int], kept: slice = slice(None)) -> np.ndarray:
    """Return the bilinear map from the vertices of grid `source` to the `kept` rows and columns of grid `target`."""
    rows, columns = (build_interpolation_matrix(*counts)[kept] for counts in zip(source, target, strict=True))
    return np.kron(rows, columns).T.astype(np.float32)


def compute_backswing(output_shifts: Tensor, input_shifts: Tensor, fps: float) -> Tensor:
    """Return how far the output moves against a fast pan of the last seconds, in excess of the input's reverse motion.

    Both arguments are per-frame shifts, [episodes, frames, 2], in percent of the frame's width.
    """
    times_s = torch.arange(input_shifts.shape[1], device=input_shifts.device) / fps
    lags_s = times_s[:, None] - times_s
    recent_pan = ((lags_s >= 0) * (-lags_s.abs()).exp()) @ input_shifts
    smoothed_shifts = (-0.5 * (lags_s / SWAY_SIGMA_S) ** 2).softmax(1) @ input_shifts
    reverse = -recent_pan.sign()
    # A smooth path may start a turn before the input does, and end it later.
    allowed = F.max_pool1d((smoothed_shifts * reverse).relu().mT, 2 * round(fps) + 1, 1, round(fps)).mT
    return ((output_shifts * reverse - allowed).relu() * (recent_pan.abs() / 12 - 1).clamp(0, 1)).sum((1, 2))


def compute_norm(vectors: Tensor, floor: Tensor | float = 1e-4) -> Tensor:
    """Return the lengths of [episodes, frames, 2, points] `vectors`, with `floor` added in quadrature."""
    return (vectors.square().sum(2) + floor**2).sqrt()


@lru_cache(maxsize=32)
def _build_sway_filter(frame_count: int, sigma_frames: float) -> Tensor:
    """Return the matrix from accelerations to the path's distance from its Gaussian low-pass."""
    radius = min(int(3 * sigma_frames), frame_count // 4)
    indices = torch.arange(frame_count, dtype=torch.float64)
    lags = indices[radius:-radius, None] - indices
    kernel = torch.exp(-0.5 * (lags / sigma_frames) ** 2) * (lags.abs() <= radius)
    double_integral = (indices[:, None] - indices + 1).relu()
    return (double_integral[radius:-radius] - kernel / kernel.sum(1, keepdim=True) @ double_integral).float()
