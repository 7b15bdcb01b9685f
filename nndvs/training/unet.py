"""Train the UNet smoother as the NNDVS paper does: with the hybrid loss, on two adjacent frames of a motion pair."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor

from nndvs.errors import ArgumentError, NndvsError
from nndvs.models.grid import MESH_COLUMNS, MESH_ROWS
from nndvs.models.smoothers.field import PX_PER_PERCENT, reshape_to_grid, upsample_field
from nndvs.models.smoothers.unet import DEFAULT_WINDOW, UNetSmoother
from nndvs.models.weights import get_smoother_class, load_smoother
from nndvs.training.hybrid_loss import HybridLoss
from nndvs.training.loop import TrainingRun, create_adam_optimizers, train_model
from nndvs.training.motions import mirror_randomly
from nndvs.training.motionstab import MotionPair

ASPECT = 16 / 9
# Equation 5 uses a velocity as a position, so its shake has higher frequencies than a hand's. A leaky integrator
# restores the low frequencies, and needs some frames to settle.
MAX_RETENTION = 0.8
SETTLING_FRAME_COUNT = 12
# Augmentation applies a gain and a soft limit on the RMS, in percent. Without the limit, a few high-motion samples
# would dominate the loss.
SHAKE_GAIN = 2.0
SHAKE_RMS_LIMIT = 2.5
STABLE_GAIN = 6.0
STABLE_RMS_LIMIT = 1.2
LOG_GAIN_SIGMA = 0.5


@dataclass(frozen=True)
class UNetConfig:
    """Hyperparameters, with the paper's values as defaults where it has one. Checkpoints store the field names."""

    preset: str = "unet"
    window: int = DEFAULT_WINDOW
    attention: bool = True
    shape_weight: float = HybridLoss.shape_weight
    scale_weight: float = HybridLoss.scale_weight
    learning_rate: float = 1e-4
    batch: int = 8
    augment: bool = True
    bfloat16: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.learning_rate <= 1:
            raise ArgumentError(f"--learning-rate must be above 0 and at most 1, got {self.learning_rate}.")
        for option, weight in (("--shape-weight", self.shape_weight), ("--scale-weight", self.scale_weight)):
            if not math.isfinite(weight):
                raise ArgumentError(f"{option} must be finite, got {weight}. Pass a number such as 0.01.")


def train_unet(
    run: TrainingRun, pairs: Sequence[MotionPair], config: UNetConfig, network: type[UNetSmoother] | None = None
) -> list[float]:
    """Train on `pairs` and return each step's loss. `network` overrides the class registered for `config.preset`."""
    sampler = WindowSampler(pairs, config.window, config.augment)
    model = _create_model(run, config, network)
    hybrid_loss = HybridLoss(config.shape_weight, config.scale_weight)
    px_per_percent = torch.tensor(PX_PER_PERCENT, device=run.device).view(2, 1, 1)
    # Only the convolutions tolerate bfloat16, and they run fastest in the channels-last layout.
    model.unet.register_forward_pre_hook(lambda _, args: args[0].contiguous(memory_format=torch.channels_last))
    model.unet.forward = torch.autocast(run.device, torch.bfloat16, config.bfloat16)(model.unet.forward)  # type: ignore[method-assign]

    def convert_to_frame_pairs_px(fields: Tensor) -> Tensor:
        return (fields * px_per_percent).view(-1, 2, *fields.shape[1:])

    def compute_loss(rng: np.random.Generator, _step: int) -> Tensor:
        samples = [sampler.sample(rng) for _ in range(config.batch)]
        windows, true_warps = (
            torch.tensor(np.array(arrays), dtype=torch.float32, device=run.device)
            for arrays in zip(*samples, strict=True)
        )
        crops = np.where(rng.random(config.batch) < 0.6, 0.9, rng.uniform(0.7, 0.98, config.batch))
        crop = torch.tensor(crops.repeat(2)).to(windows).view(-1, 1, 1, 1)
        warps, field = model.predict_warp(windows.flatten(0, 1), crop, torch.full_like(crop, ASPECT))
        # The loss covers every cell: the constrained warp, plus the part of the UNet's field that the mesh omits.
        predicted = field + upsample_field(reshape_to_grid(warps - model.fit(field)))
        target = upsample_field(reshape_to_grid(true_warps.flatten(0, 1)[:, None]))
        return hybrid_loss(convert_to_frame_pairs_px(predicted), convert_to_frame_pairs_px(target))

    run = replace(run, settings=asdict(config))
    return train_model(model, compute_loss, run, config.learning_rate, create_adam_optimizers)


def _create_model(run: TrainingRun, config: UNetConfig, network: type[UNetSmoother] | None) -> UNetSmoother:
    model_class = network or get_smoother_class(config.preset)
    assert issubclass(model_class, UNetSmoother)
    torch.manual_seed(run.seed)
    model = model_class(config.preset, config.window, config.attention).to(run.device)
    if run.initial_weights:
        initial = load_smoother(run.initial_weights, name=config.preset)
        if initial.config != model.config:
            raise ArgumentError(f"{run.initial_weights} has {initial.config}. Pass the same --window and --attention.")
        model.load_state_dict(initial.state_dict())
    return model


class WindowSampler:
    """Samples adjacent frames from motion pairs. Construction raises NndvsError if all `pairs` are too short."""

    def __init__(self, pairs: Sequence[MotionPair], window: int, augment: bool) -> None:
        self._window = window
        self._augment = augment
        self._frame_count = window + 2 + SETTLING_FRAME_COUNT
        self._pairs = [pair for pair in pairs if len(pair.motions) >= self._frame_count]
        if not self._pairs:
            raise NndvsError(f"No pair has {self._frame_count} frames. Train on longer ones, or lower --window.")
        start_counts = np.array([len(pair.motions) - self._frame_count + 1 for pair in self._pairs])
        self._probabilities = start_counts / start_counts.sum()

    def sample(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return two adjacent frames' windows, [2, window, 2, vertices], and true warps, [2, 2, vertices]."""
        stable, shake = self._sample_segment(rng)
        if self._augment:
            retention = MAX_RETENTION * rng.random() ** 0.5
            stable = _augment_motions(rng, stable, STABLE_GAIN, STABLE_RMS_LIMIT)
            _, shake = self._sample_segment(rng)
            shake = _augment_motions(rng, lfilter([1], [1, -retention], shake, axis=0), SHAKE_GAIN, SHAKE_RMS_LIMIT)
        motions = (stable + shake)[-self._window - 1 :]
        # Equation 10 compares only differences, so the first warp can be zero.
        return np.stack([motions[:-1], motions[1:]]), np.stack([0 * shake[-1], shake[-1]])

    def _sample_segment(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the two terms of equation 7: the stable motion, and the difference of the true warps."""
        pair = self._pairs[rng.choice(len(self._pairs), p=self._probabilities)]
        start = rng.integers(len(pair.motions) - self._frame_count + 1)
        end = start + self._frame_count
        shake = np.diff(pair.warps[start:end], axis=0)
        return pair.motions[start + 1 : end] - shake, shake


def _augment_motions(rng: np.random.Generator, motions: np.ndarray, gain: float, rms_limit: float) -> np.ndarray:
    """Scale `motions` by a random factor around `gain`, and randomly negate and mirror them."""
    grid = motions.reshape(-1, 2, MESH_ROWS, MESH_COLUMNS) * gain * np.exp(rng.normal(0, LOG_GAIN_SIGMA))
    grid *= rng.choice([-1, 1]) / (1 + np.sqrt(np.mean(grid**2)) / rms_limit)
    return mirror_randomly(rng, grid).reshape(motions.shape)
