"""The training loop that all trainers share: seeded steps, a progress bar, and resumable checkpoints."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Muon, Optimizer

from nndvs.bundle.reader import hash_file
from nndvs.files import check_output
from nndvs.models.storage import ModelHeader
from nndvs.models.weights import get_torch_device, save_weights
from nndvs.permissions import read_permissions
from nndvs.progress import create_progress_bar
from nndvs.training.checkpoint import load_checkpoint, save_checkpoint

CHECKPOINT_INTERVAL_S = 60
MAX_GRADIENT_NORM = 1.0
# The learning rate rises linearly over the first fraction of the steps, and falls to zero over the last.
WARMUP_FRACTION = 0.02
DECAY_FRACTION = 0.7


@dataclass(frozen=True)
class TrainingRun:
    """The options of one training run. Construction raises NndvsError for an unusable `output` or `device`.

    Attributes:
        output: The weights file to write.
        input_paths: The videos or dataset files to train on.
        settings: The trainer's hyperparameters. Checkpoints store their keys and JSON values.
    """

    output: Path
    steps: int
    input_paths: Sequence[Path] = ()
    seed: int = 0
    device: str = "cpu"
    force: bool = False
    initial_weights: Path | None = None
    settings: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_output(self.output, force=self.force, inputs=self.list_input_files())
        get_torch_device(self.device)

    @property
    def checkpoint_path(self) -> Path:
        return self.output.with_name(self.output.name + ".checkpoint")

    def list_input_files(self) -> list[Path]:
        """Return `input_paths`, and `initial_weights` if it is set."""
        return [*self.input_paths, *filter(None, [self.initial_weights])]

    def describe(self) -> dict[str, object]:
        """Return the values that determine the result. A checkpoint resumes only if they are unchanged."""
        listing = json.dumps([(path.name, path.stat().st_size) for path in self.input_paths])
        description: dict[str, object] = {
            "steps": self.steps,
            "seed": self.seed,
            "videos": len(self.input_paths),
            "data": hashlib.sha256(listing.encode()).hexdigest()[:16],
            **self.settings,
        }
        if self.initial_weights:
            description["initial_weights"] = hash_file(self.initial_weights)[:16]
        return description


def create_adam_optimizers(model: nn.Module, learning_rate: float) -> list[Optimizer]:
    """Use Adam for all parameters, as both papers do."""
    return [Adam(model.parameters(), learning_rate, fused=True)]


def create_muon_optimizers(model: nn.Module, learning_rate: float) -> list[Optimizer]:
    """Use Muon for the weights of linear layers, where it converges in fewer steps, and AdamW for the rest."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    others = [parameter for parameter in model.parameters() if parameter.ndim != 2]
    return _create_adamw_and_muon(others, matrices, learning_rate)


def create_convolution_muon_optimizers(model: nn.Module, learning_rate: float) -> list[Optimizer]:
    """Use Muon for the convolutions with at least 8 filters, each as one matrix, and AdamW for the rest."""
    kernels = [layer.weight for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.out_channels >= 8]
    others = [parameter for parameter in model.parameters() if all(parameter is not kernel for kernel in kernels)]
    matrices = [kernel.detach().flatten(1) for kernel in kernels]  # views, since Muon takes only matrices

    def share_gradients(*_: object) -> None:
        for matrix, kernel in zip(matrices, kernels, strict=True):
            matrix.grad = None if kernel.grad is None else kernel.grad.flatten(1)

    adam, muon = _create_adamw_and_muon(others, matrices, learning_rate)
    muon.register_step_pre_hook(share_gradients)
    return [adam, muon]


def _create_adamw_and_muon(
    others: Sequence[Tensor], matrices: Sequence[Tensor], learning_rate: float
) -> list[Optimizer]:
    adam = AdamW(others, learning_rate, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    if not matrices:
        return [adam]
    return [adam, Muon(matrices, 2 * learning_rate, weight_decay=0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw")]


def train_model(
    model: nn.Module,
    compute_loss: Callable[[np.random.Generator, int], Tensor],
    run: TrainingRun,
    learning_rate: float,
    create_optimizers: Callable[[nn.Module, float], list[Optimizer]] = create_muon_optimizers,
    output_model: nn.Module | None = None,
) -> list[float]:
    """Train `model`, write its weights to `run.output`, and return the loss of each step that this call took.

    Args:
        compute_loss: Returns one batch's loss, given a generator and the step's index. It must sample from that
            generator alone, so that a resumed run sees the same batches as an uninterrupted one.
        learning_rate: The peak of the schedule.
        output_model: The submodule to write, if `model` also has parts that only training needs.

    Raises:
        NndvsError: `run.checkpoint_path` holds a checkpoint of another run.
    """
    output_model = model if output_model is None else output_model
    optimizers = create_optimizers(model, learning_rate)
    peak_rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
    header = ModelHeader.from_model(output_model, run.describe())
    # Read now, because an input may be moved or deleted during a long run.
    input_permissions = set(map(read_permissions, run.list_input_files()))
    checkpoint_path = run.checkpoint_path
    first_step = load_checkpoint(checkpoint_path, header, model, optimizers) if checkpoint_path.exists() else 0
    losses: list[float] = []
    last_save_time = time.monotonic()
    with create_progress_bar() as progress, _flush_subnormals():
        task = progress.add_task("Training", total=run.steps, completed=first_step)
        for step in range(first_step, run.steps):
            loss = compute_loss(np.random.default_rng([run.seed, step]), step)
            model.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            if math.isfinite(nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)):
                for optimizer, peak_rate in zip(optimizers, peak_rates, strict=True):
                    optimizer.param_groups[0]["lr"] = peak_rate * _compute_rate_factor(step, run.steps)
                    optimizer.step()
            losses.append(loss.item())
            progress.update(task, advance=1, description=f"Training, loss {np.mean(losses[-100:]):.3f}")
            if time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_S:
                save_checkpoint(checkpoint_path, header, model, optimizers, step + 1, input_permissions)
                last_save_time = time.monotonic()
    save_weights(output_model, run.output, header.training, input_permissions)
    checkpoint_path.unlink(missing_ok=True)
    return losses


def _compute_rate_factor(step: int, step_count: int) -> float:
    fraction = (step + 0.5) / step_count
    return min(fraction / WARMUP_FRACTION, 1, (1 - fraction) / DECAY_FRACTION)


@contextmanager
def _flush_subnormals() -> Iterator[None]:
    """Flush subnormal floats to zero. Softmax tails reach them, and they are slow on many CPUs."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
