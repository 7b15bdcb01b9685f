"""Training the estimator on short sequences with known motion."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from nndvs.models.estimator.recurrent import RecurrentEstimator
from nndvs.models.weights import ESTIMATOR_CLASSES
from nndvs.training.checkpoint import find_checkpoint_class
from nndvs.training.estimator_loss import compute_consistency_loss, compute_supervised_loss
from nndvs.training.loop import (
    TrainingRun,
    create_convolution_muon_optimizers,
    create_muon_optimizers,
    train_model,
)
from nndvs.training.sequences import FrameSequence, flip_sequence, render_ambiguous_shot, render_sequence
from nndvs.training.textures import RUN_FRAME_COUNT, generate_textures, read_textures

BATCH_SIZE = 7
# The first sequences of a batch also run with their frames rounded to whole gray levels.
ROUNDED_COUNT = 3
# To save rendering time, each step adds this many sequences, and draws its batch from the latest POOL_SIZE.
NEW_SEQUENCE_COUNT = 2
POOL_SIZE = 1500
# After this fraction of the steps, every third sequence is an ambiguous shot.
CURRICULUM_FRACTION = 0.55
LEARNING_RATE = 4e-3
MAX_GENERATED_TEXTURES = 400


def train_estimator(run: TrainingRun) -> list[float]:
    """Train on `run`'s videos and on generated images, write the weights, and return the loss of each step."""
    texture_count = min(MAX_GENERATED_TEXTURES, 4 + run.steps)
    textures = read_textures(run.input_paths) + generate_textures(np.random.default_rng(run.seed), texture_count)
    torch.manual_seed(run.seed)
    model_class = find_checkpoint_class(run.checkpoint_path, ESTIMATOR_CLASSES) or RecurrentEstimator
    model = model_class().to(run.device)  # type: ignore[call-arg]

    @lru_cache(2 * POOL_SIZE)
    def get_sequence(index: int) -> FrameSequence:
        is_late = index >= CURRICULUM_FRACTION * NEW_SEQUENCE_COUNT * run.steps
        render = render_ambiguous_shot if is_late and index % 3 == 0 else render_sequence
        sequence = render(np.random.default_rng([run.seed, index, 1]), textures, RUN_FRAME_COUNT)
        sequence.frames = sequence.frames.astype(np.float16)
        return sequence

    def compute_batch_loss(rng: np.random.Generator, step: int) -> Tensor:
        stop = BATCH_SIZE + NEW_SEQUENCE_COUNT * step
        indices = rng.integers(max(stop - POOL_SIZE, 0), stop, BATCH_SIZE).tolist()
        batch = stack_sequences([flip_sequence(rng, get_sequence(index)) for index in indices], run.device)
        frames = batch["frames"]
        estimates = model.estimate_sequences(torch.cat([frames, frames[:ROUNDED_COUNT].round()]))
        return compute_supervised_loss(model.fit, estimates, batch) + compute_consistency_loss(estimates, ROUNDED_COUNT)

    # A checkpoint of the pairwise network holds AdamW's state for every parameter.
    create_optimizers = (
        create_convolution_muon_optimizers if model_class is RecurrentEstimator else create_muon_optimizers
    )
    return train_model(model, compute_batch_loss, run, LEARNING_RATE, create_optimizers)


def stack_sequences(sequences: Sequence[FrameSequence], device: str = "cpu") -> dict[str, Tensor]:
    """Return each field of `sequences` as a float32 tensor of [N, frames, ...] on `device`."""
    fields = {name: np.stack([vars(sequence)[name] for sequence in sequences]) for name in vars(sequences[0])}
    return {name: torch.from_numpy(values).to(device).float() for name, values in fields.items()}
