"""Train a smoother in closed loop, on the residual motion in its stabilized output."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nndvs.errors import ArgumentError
from nndvs.models.contract import torch_graphs
from nndvs.models.smoothers.base import Smoother
from nndvs.models.smoothers.modes import MeshAlgebra
from nndvs.models.weights import get_smoother_class, load_estimator, load_smoother
from nndvs.training.cameras import read_gyro_recordings
from nndvs.training.checkpoint import read_checkpoint_config
from nndvs.training.loop import TrainingRun, train_model
from nndvs.training.motions import Episode, measure_videos, sample_episode
from nndvs.training.rollout_metrics import RolloutMetrics, compute_norm, evaluate_rollout

BATCH_SIZE = 48
# Some episodes run twice, the second time with noise of this size in percent of the frame. Their warps must stay
# close, or fp16 and int8 rounding errors would grow to whole pixels.
PERTURBED_EPISODE_COUNT = 6
PERTURBATION_SIGMA = 0.004
# This many episodes are a fast move with no shake. Otherwise those are too rare for the network to learn to follow
# them without a jerk at the margin.
FAST_MOVE_EPISODE_COUNT = 9
# At 30 fps, an episode lasts for this many frames plus an exponentially distributed number with the same mean. With a
# fixed length, the network learns to count the time, and keeps its behavior for an episode's end in a longer stream.
MIN_EPISODE_FRAMES = 75
MAX_EPISODE_FRAMES = 480
LEARNING_RATE = 4e-3
FINE_TUNING_LEARNING_RATE = 1.2e-3
MIN_STEPS_TO_COMPILE = 100
FPS_PROBABILITIES = {12: 0.015, 15: 0.015, 24: 0.12, 30: 0.42, 50: 0.18, 60: 0.18, 120: 0.04, 240: 0.03}
# The fraction of a clip's sway that no warp removes.
IRREDUCIBLE_SWAY = 0.08
# Anisotropy has a low weight up to this value in percent, and a high one above it.
ANISOTROPY_THRESHOLD = 1.4
JITTER_WEIGHT = 1.6
DISTORTION_WEIGHT = 0.02
EXCESS_ANISOTROPY_WEIGHT = 0.2
ZOOM_WEIGHT = 0.3
PEAK_JITTER_WEIGHT = 1.3
# An offset at the end of an episode causes shake after it. Without this terminal cost, the camera would not recenter.
FINAL_OFFSET_WEIGHT = 0.15
# The weights at the lowest and at the highest smoothness. Both are zero at the default.
LAG_WEIGHT = 1.5
SLOW_SWAY_WEIGHT = 2.0


class LossWeights(NamedTuple):
    """The loss parameters that depend on the lookahead. Peak jitter is penalized above `peak_jitter_threshold`."""

    sway: float
    backswing: float
    divergence: float
    peak_jitter_threshold: float


# A live smoother cannot anticipate a pan, so the buffered weights would increase its jitter on every clip.
LIVE_LOSS_WEIGHTS = LossWeights(sway=1.15, backswing=0.35, divergence=0.4, peak_jitter_threshold=1.15)
BUFFERED_LOSS_WEIGHTS = LossWeights(sway=1, backswing=0.6, divergence=0.3, peak_jitter_threshold=0.95)


def train_smoother(
    run: TrainingRun,
    name: str,
    lookahead: int | None = None,
    estimator_weights: Path | None = None,
    gyro_path: Path | None = None,
) -> list[float]:
    """Train the registered smoother `name` on generated motion and that of `run.input_paths`, and return the losses.

    `lookahead` is in frames, by default that of `run.initial_weights` or 0. `estimator_weights` measure the videos.
    `gyro_path` is a file for `read_gyro_recordings`.
    """
    videos = run.input_paths
    recordings = []
    if gyro_path:
        recordings = read_gyro_recordings(gyro_path)
        run = replace(run, input_paths=[*videos, gyro_path])
    torch.manual_seed(run.seed)
    model, learning_rate = _create_model(run, name, lookahead)
    sequences = []
    if videos:
        sequences = measure_videos(videos, torch_graphs(load_estimator(estimator_weights), model, run.device))
    model.algebra = MeshAlgebra(model.training_grid)
    model.to(run.device).requires_grad_()
    if run.steps >= MIN_STEPS_TO_COMPILE:
        # A rollout is thousands of tiny operations, which fuse well. Without a C++ compiler, they run unfused.
        torch._dynamo.config.suppress_errors = True
        # Otherwise each ReLU also stores a boolean mask, which takes longer than its layer's matrix product.
        torch._functorch.config.recompute_views = True
        model.compile(dynamic=False, options={"cpp_wrapper": run.device == "cpu", "cpp.use_decompose_tanh": True})

    def compute_loss(rng: np.random.Generator, _step: int) -> Tensor:
        fps = float(rng.choice(list(FPS_PROBABILITIES), p=list(FPS_PROBABILITIES.values())))
        frame_count = min(int(MIN_EPISODE_FRAMES * (1 + rng.exponential()) * (fps / 30) ** 0.6), MAX_EPISODE_FRAMES)
        episode_count = BATCH_SIZE - PERTURBED_EPISODE_COUNT - FAST_MOVE_EPISODE_COUNT
        episodes = [sample_episode(rng, sequences, frame_count, fps, recordings) for _ in range(episode_count)]
        episodes += [
            sample_episode(rng, [], frame_count, fps, is_fast_move=True) for _ in range(FAST_MOVE_EPISODE_COUNT)
        ]
        episodes += [_perturb_episode(rng, episode, fps) for episode in episodes[:PERTURBED_EPISODE_COUNT]]
        return _compute_rollout_loss(evaluate_rollout(model, episodes, fps), episodes, model.lookahead, fps)

    return train_model(model, compute_loss, run, learning_rate)


def _create_model(run: TrainingRun, name: str, lookahead: int | None) -> tuple[Smoother, float]:
    """Return the network to train and its peak learning rate."""
    smoother_class = get_smoother_class(name)
    config = dict(smoother_class.training_config)
    if run.checkpoint_path.exists():  # It may hold an earlier revision of the network.
        config = {key: value for key, value in read_checkpoint_config(run.checkpoint_path).items() if key in config}
    if not run.initial_weights:
        return smoother_class(lookahead=lookahead or 0, **config), LEARNING_RATE  # type: ignore[call-arg]
    initial_model = load_smoother(run.initial_weights, name=name)
    config["lookahead"] = initial_model.lookahead if lookahead is None else lookahead
    model = initial_model.upgrade(config)
    if model.lookahead != config["lookahead"]:
        raise ArgumentError(f"The {name} smoother cannot change the lookahead of its weights. Omit --lookahead.")
    return model, FINE_TUNING_LEARNING_RATE if model.lookahead == initial_model.lookahead else LEARNING_RATE


def _perturb_episode(rng: np.random.Generator, episode: Episode, fps: float) -> Episode:
    noise = rng.normal(0, PERTURBATION_SIGMA * (30 / fps) ** 0.5, (len(episode.motions), 2, 1))
    return replace(episode, motions=episode.motions + noise * episode.confidences[:, None, None])


def _compute_rollout_loss(metrics: RolloutMetrics, episodes: Sequence[Episode], lookahead: int, fps: float) -> Tensor:
    """The last `PERTURBED_EPISODE_COUNT` of `episodes` must be perturbed copies of the first."""
    weights = BUFFERED_LOSS_WEIGHTS if lookahead else LIVE_LOSS_WEIGHTS
    smoothness = 2 * metrics.jitter.new_tensor([episode.smoothness for episode in episodes])
    below_default = (-smoothness).relu()
    loss = JITTER_WEIGHT * (1 + smoothness.relu() / 2) * metrics.jitter.log()
    loss = loss + weights.sway * (1 - below_default) * (metrics.sway + IRREDUCIBLE_SWAY).log()
    loss = loss + LAG_WEIGHT * below_default**2 * 4 * (metrics.lag / 4).log1p()
    loss = loss + SLOW_SWAY_WEIGHT * smoothness.relu() * (metrics.slow_sway + IRREDUCIBLE_SWAY).log()
    loss = loss + 3 * (metrics.jitter - 0.9).relu().log1p() + 0.5 * metrics.untracked_motion.log1p()
    loss = loss + DISTORTION_WEIGHT * (metrics.anisotropy + 2 * metrics.local_distortion)
    loss = loss + EXCESS_ANISOTROPY_WEIGHT * (metrics.anisotropy - ANISOTROPY_THRESHOLD).relu()
    loss = loss + ZOOM_WEIGHT * (1 + smoothness.relu()) * metrics.zoom.abs()
    loss = loss + FINAL_OFFSET_WEIGHT * (1 - smoothness.relu()) * metrics.final_offset
    if fps > 60:  # Noise dominates the terms below, and their gradient would mask that of the sway.
        return loss.mean()
    loss = loss + PEAK_JITTER_WEIGHT * (metrics.peak_jitter / weights.peak_jitter_threshold).log().relu()
    loss = loss + weights.backswing * metrics.backswing.log1p()
    differences = metrics.warps[:PERTURBED_EPISODE_COUNT] - metrics.warps[-PERTURBED_EPISODE_COUNT:]
    divergence = compute_norm(differences).square().mean((1, 2)) / PERTURBATION_SIGMA**2
    return loss.mean() + weights.divergence * (divergence / 16).log1p().mean()
