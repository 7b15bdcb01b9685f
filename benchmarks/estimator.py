"""The estimator's error on known warps of images that it has not trained on.

    python benchmarks/estimator.py [CLIPS...] [--weights FILE]

The baseline is the pairwise network's matcher, tracker and robust fit, with raw patches as descriptors. In place of
the mask, it favors the patches that move like the most others.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.models.estimator.base import Estimator
from nndvs.models.estimator.matcher import CoarseMatcher
from nndvs.models.estimator.pairwise import MASK_WIDTH, PairwiseEstimator
from nndvs.models.grid import FRAME_WIDTH
from nndvs.models.weights import load_estimator
from nndvs.training.estimator import stack_sequences
from nndvs.training.estimator_loss import compute_distance
from nndvs.training.sequences import render_shot
from nndvs.training.textures import generate_textures, read_textures
from nndvs.video import find_videos

PAIR_COUNT = 400
SEED = 2027


class RawPatchDescriptors(nn.Module):
    def forward(self, frame: Tensor) -> Tensor:
        downsampled = F.avg_pool2d(frame, 2)
        patches = F.unfold(downsampled, 8, stride=4).unflatten(2, (downsampled.shape[2] // 4 - 1, -1))
        patches = patches - patches.mean(1, keepdim=True)
        # The factor sharpens the match. It and the powers below were the best of those tried.
        return 1.3 * patches * (patches.square().mean(1, keepdim=True) + 1e-3).rsqrt()


class MajorityMask(nn.Module):
    """Weights each patch by the count of patches with similar flow, which is `channel` of the features."""

    def __init__(self, channel: int, power: float) -> None:
        super().__init__()
        self.channel = channel
        self.power = power

    def forward(self, hidden: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        count = features[:, :, self.channel : self.channel + 1]
        weight = (count / count.amax(3, keepdim=True)) ** self.power
        return hidden[:, :MASK_WIDTH], weight.logit(1e-6).repeat(1, 1, 2, 1)


def build_baseline() -> Estimator:
    model = PairwiseEstimator()
    model.descriptors = RawPatchDescriptors()
    model.matcher = CoarseMatcher(channels=64)
    model.masks = nn.ModuleList([MajorityMask(2, 12), MajorityMask(6, 2), MajorityMask(6, 2)])
    return model


@torch.inference_mode()
def compute_errors_px(model: Estimator, batch: dict[str, Tensor]) -> Tensor:
    """Return every vertex's error at 640x360."""
    meshes = [model.estimate_sequences(frames)[0].mesh_px for frames in batch["frames"].split(20)]
    return compute_distance(torch.cat(meshes) - batch["mesh_px"][:, 1:]).flatten() * 640 / FRAME_WIDTH


def main(
    clips: Annotated[list[Path] | None, typer.Argument(help="Videos, or directories of them.")] = None,
    weights: Annotated[Path | None, typer.Option(help="An estimator's weights. Default: the shipped ones.")] = None,
) -> None:
    rng = np.random.default_rng(SEED)
    textures = read_textures(find_videos(clips)) if clips else generate_textures(rng, 100)
    models = load_estimator(weights), build_baseline()
    print("| Moving foreground | Trained: median, p90 | Baseline: median, p90 |\n|---|---|---|")
    for fraction in (0, 0.2, 0.4):
        batch = stack_sequences([render_shot(rng, textures, 2, fraction) for _ in range(PAIR_COUNT)])
        cells = (
            "{:.3f} px, {:.2f} px".format(*np.percentile(compute_errors_px(model, batch), [50, 90])) for model in models
        )
        print(f"| {fraction:.0%} | {' | '.join(cells)} |")


if __name__ == "__main__":
    typer.run(main)
