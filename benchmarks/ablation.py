"""Reproduce Table 2 of the NNDVS paper with the narrow UNet, and print it as Markdown.

    python benchmarks/ablation.py MOTION_DIRECTORY CLIP CLIP CLIP

As in the paper, the warps of the four variants are not constrained by a margin or by mode limits. The metrics are
computed from each clip's estimated motion and its warps, with no rendering. The shipped `unet` smoother, at crop 0.9,
is measured in the same way.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, override

import numpy as np
import torch
import typer
from torch import Tensor

from nndvs.cli.main import run
from nndvs.evaluation.metrics import compute_stability
from nndvs.geometry import get_vertex_positions
from nndvs.models.smoothers.rollout import roll_out
from nndvs.models.smoothers.unet import UNetSmoother
from nndvs.models.storage import load_stored_state, load_tensors
from nndvs.models.weights import load_smoother
from nndvs.reporting.table import Table, format_markdown, format_number
from nndvs.runtime.loading import load_graphs
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.training.loop import TrainingRun
from nndvs.training.motions import measure_videos
from nndvs.training.motionstab import find_pairs, read_pairs
from nndvs.training.unet import UNetConfig, train_unet
from nndvs.validation.closed_loop import CROP
from nndvs.video import find_videos

# The paper's labels: motion consistency, shape consistency, scale preservation and channel attention.
VARIANT_OVERRIDES = {
    "MC": {"shape_weight": 0, "scale_weight": 0, "attention": False},
    "MC, SC": {"scale_weight": 0, "attention": False},
    "MC, SC, SP": {"attention": False},
    "MC, SC, SP, CA": {},
}


class UnconstrainedSmoother(UNetSmoother):
    @override
    def constrain_warp(self, modes: Tensor, local: Tensor, aspect_factors: Tensor, margin: Tensor) -> Tensor:
        return self.algebra.build_mesh(modes, aspect_factors) + local


def predict_warps(smoother: UNetSmoother, sequence: MotionSequence) -> Tensor:
    """Return the warps [frames, 2, vertices] for `sequence`, in percent of the frame's size."""
    episode = {
        "motions": sequence.motions,
        "confidences": sequence.confidences[:, None, None],
        "intervals": sequence.intervals_s[:, None, None],
        "crop": [[[CROP]]],
        "aspect": [[[sequence.aspect]]],
    }
    with torch.no_grad():
        return roll_out(smoother, {name: torch.tensor(values).float()[None] for name, values in episode.items()})[0]


def compute_metrics(smoother: UNetSmoother, sequence: MotionSequence) -> list[float]:
    """Return the cropping, distortion, stability and jitter of `smoother` on `sequence`."""
    warps = predict_warps(smoother, sequence)
    # Cropping is the area fraction of the largest rectangle, of the frame's aspect, that the warped frame covers.
    overhang_percent = smoother.algebra.compute_overhang(warps[:, None]).relu().view(-1, 2, 2).sum(1).amax(1)
    cropping = (1 - overhang_percent / 100).square().mean().item()

    # From here on, lengths are in frame heights. Multiplying by `affine_fit` is a least-squares affine fit.
    axis_scales = np.array([[sequence.aspect], [1]])
    vertices = get_vertex_positions(*sequence.grid) * axis_scales
    affine_fit = np.linalg.pinv(np.vstack([vertices, np.ones(warps.shape[-1])]))
    offsets = warps.numpy() * axis_scales / 100
    singular_values = np.linalg.svd(np.eye(2) + (offsets @ affine_fit)[..., :2], compute_uv=False)
    distortion = (singular_values[:, 1] / singular_values[:, 0]).min()

    input_motions = sequence.motions[1:] * axis_scales / 100
    output_motions = input_motions - np.diff(offsets, axis=0)
    affine_motions = output_motions @ affine_fit
    translations = affine_motions[..., 2]
    rotations = (affine_motions[:, 1, 0] - affine_motions[:, 0, 1]) / 2
    stability = compute_stability(np.cumsum(np.column_stack([translations, rotations]) * 360, axis=0))
    jitter = compute_mean_acceleration(output_motions) / compute_mean_acceleration(input_motions)
    return [cropping, distortion, stability, jitter]


def compute_mean_acceleration(motions: np.ndarray) -> float:
    return np.linalg.norm(np.diff(motions, axis=0), axis=1).mean()


def main(
    motion_directory: Annotated[Path, typer.Argument(help="A training set in the MotionStab layout.")],
    clips: Annotated[list[Path], typer.Argument(help="Unstabilized videos that are not in the training set.")],
    steps: Annotated[int, typer.Option(min=1, help="Optimizer steps for each variant.")] = 1000,
    learning_rate: float = UNetConfig.learning_rate,
    bfloat16: bool = False,
    seed: int = 0,
) -> None:
    pairs = read_pairs(find_pairs([motion_directory]))
    sequences = measure_videos(find_videos(clips), load_graphs(None))
    base_config = UNetConfig(learning_rate=learning_rate, bfloat16=bfloat16)
    smoothers = {}
    for name, overrides in VARIANT_OVERRIDES.items():
        config = replace(base_config, **overrides)
        with tempfile.TemporaryDirectory() as directory:
            weights_path = Path(directory, "weights")
            train_unet(TrainingRun(weights_path, steps, seed=seed), pairs, config, UnconstrainedSmoother)
            smoothers[name] = UnconstrainedSmoother(attention=config.attention)
            load_stored_state(smoothers[name], load_tensors(weights_path)[0])
    smoothers["Shipped"] = load_smoother(name="unet")
    rows = []
    for name, smoother in smoothers.items():
        mean_metrics = np.mean([compute_metrics(smoother, sequence) for sequence in sequences], axis=0)
        rows.append([name, *(format_number(value, 4) for value in mean_metrics)])
    columns = ["Variant", "Cropping", "Distortion", "Stability", "Jitter"]
    print(format_markdown(Table("", columns, rows, text_columns=1)))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(help=__doc__)(main)
    run(app)
