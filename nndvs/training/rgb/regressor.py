"""Train the RGB regressor, in the two stages of section 4.2 of its paper."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from nndvs.bundle.architectures import DEFAULT_REGRESSOR, REGRESSORS
from nndvs.bundle.reader import hash_file
from nndvs.errors import ArgumentError
from nndvs.models.rgb.alignment import HEIGHT, WIDTH
from nndvs.models.rgb.compact import CompactRegressor, composite_frames, warp_frames
from nndvs.models.rgb.frames import convert_to_tensor
from nndvs.models.weights import Regressor, get_regressor_class, load_regressor
from nndvs.runtime.rgb.window import MIDDLE_INDEX
from nndvs.training.loop import TrainingRun, create_adam_optimizers, train_model
from nndvs.training.rgb.losses import PerceptualLoss, create_discriminator
from nndvs.training.rgb.samples import FrameSampler

ADVERSARIAL_WEIGHT = 0.01
MISMATCH_WEIGHT = 3
# In 8-bit levels. Pixels that differ by much more show different objects.
MISMATCH_LEVELS = 5
# The paper's values. It gives no learning rate for the first stage; those are in the registry.
DEFAULT_PATCH_PX = 220
BATCH_SIZE_BY_STAGE = {1: 5, 2: 3}
SECOND_STAGE_LEARNING_RATE = 5e-5


@dataclass(frozen=True)
class RegressorConfig:
    """The options of `nndvs train rgb`. None selects the default."""

    arch: str | None = None
    stage: int = 1
    batch: int | None = None
    patch_px: int | None = None
    perceptual: str | None = None
    perceptual_weights: str | None = None


def train_regressor(run: TrainingRun, config: RegressorConfig) -> list[float]:
    """Train on the dataset files `run.input_paths`, and return each step's loss.

    Raise ArgumentError if an option does not apply to the stage or the architecture.
    """
    torch.manual_seed(run.seed)
    model = _create_model(run, config).to(run.device).train().requires_grad_(True)
    use_full_frames = isinstance(model, CompactRegressor)
    if use_full_frames and config.patch_px:
        raise ArgumentError(f"The {model.name} regressor trains on whole frames. Omit --patch-px.")
    patch_px = config.patch_px or DEFAULT_PATCH_PX
    size = (WIDTH, HEIGHT) if use_full_frames else (patch_px, patch_px)
    sampler = FrameSampler(run.input_paths, size, use_full_frames)
    batch_size = config.batch or BATCH_SIZE_BY_STAGE[config.stage]
    settings = {"stage": config.stage, "batch": batch_size, "size": size}

    def sample_batch(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        frames = convert_to_tensor(np.array([sampler.sample(rng) for _ in range(batch_size)]), run.device)
        return frames[:, :-3], frames[:, -3:]

    if config.stage == 1:
        return train_model(
            model,
            lambda rng, _step: compute_stability_loss(model, *sample_batch(rng)),
            replace(run, settings=settings),
            REGRESSORS[model.name].learning_rate,
            create_adam_optimizers,
        )

    perceptual_name = config.perceptual or "vgg19"
    perceptual_loss = PerceptualLoss(perceptual_name, config.perceptual_weights).to(run.device)
    discriminator = create_discriminator().to(run.device)
    settings |= {"perceptual": perceptual_name, "perceptual_weights": hash_file(perceptual_loss.weights_path)[:16]}

    def compute_loss(rng: np.random.Generator, _step: int) -> Tensor:
        frames, target = sample_batch(rng)
        return compute_quality_loss(model(frames), target, perceptual_loss, discriminator)

    return train_model(
        nn.ModuleList([model, discriminator]),
        compute_loss,
        replace(run, settings=settings),
        SECOND_STAGE_LEARNING_RATE,
        create_adam_optimizers,
        output_model=model,
    )


def compute_stability_loss(model: Regressor, frames: Tensor, target: Tensor) -> Tensor:
    """Equation 1, in squared 8-bit levels.

    Five frames do not determine the stabilized path, and for the compact regressor that irreducible error would mask
    the gradient of its alignment. So it takes each sample's logarithm, and also penalizes neighbors that do not match
    the middle frame.
    """
    if not isinstance(model, CompactRegressor):
        return _compute_squared_error(model(frames), target).mean()
    layers = warp_frames(frames, model.compute_meshes(frames))
    loss = _compute_squared_error(composite_frames(layers), target).mean((1, 2, 3)).log1p()
    middle, middle_coverage = layers.pop(MIDDLE_INDEX)
    for image, coverage in layers.values():
        error = _compute_squared_error(image, middle)
        overlap = coverage * middle_coverage
        mismatch = (error / (error + MISMATCH_LEVELS**2) * overlap).sum((1, 2, 3)) / (overlap.sum((1, 2, 3)) + 1)
        loss = loss + MISMATCH_WEIGHT / len(layers) * (100 * mismatch).log1p()
    return loss.mean()


def _compute_squared_error(predicted: Tensor, target: Tensor) -> Tensor:
    return (255 * (predicted - target)).square().mean(1, keepdim=True)


def compute_quality_loss(
    predicted: Tensor, target: Tensor, perceptual_loss: nn.Module, discriminator: nn.Module
) -> Tensor:
    """Equation 3. The discriminator's loss adds a gradient but no value, so one backward pass trains both networks."""
    frozen_parameters = {name: parameter.detach() for name, parameter in discriminator.named_parameters()}
    adversarial_loss = F.softplus(-functional_call(discriminator, frozen_parameters, predicted)).mean()
    fake_loss = F.softplus(discriminator(predicted.detach())).mean()
    discriminator_loss = fake_loss + F.softplus(-discriminator(target)).mean()
    generator_loss: Tensor = perceptual_loss(predicted, target) + ADVERSARIAL_WEIGHT * adversarial_loss
    return generator_loss + (discriminator_loss - discriminator_loss.detach())


def _create_model(run: TrainingRun, config: RegressorConfig) -> Regressor:
    if config.stage == 1 and (config.perceptual or config.perceptual_weights):
        raise ArgumentError(
            "--perceptual and --perceptual-weights apply only to stage 2. Pass --stage 2, or omit them."
        )
    if run.initial_weights:
        return load_regressor(run.initial_weights, config.arch)
    if config.stage == 2:
        raise ArgumentError("Stage 2 fine-tunes the result of stage 1. Pass that file as --initial-weights.")
    return get_regressor_class(config.arch or DEFAULT_REGRESSOR)()
