"""Train and apply the refinement network (figure 5 of the RGB regressor paper)."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nndvs.models.rgb.frames import convert_to_tensor, read_rgb
from nndvs.models.rgb.resnet import Refiner, get_middle_frame
from nndvs.progress import create_progress_bar
from nndvs.runtime.rgb.window import MIDDLE_INDEX, WINDOW_FRAME_COUNT
from nndvs.synthetic.images import generate_image, sample_log_uniform
from nndvs.training.loop import TrainingRun, train_model
from nndvs.training.rgb.interpolation import FlowInterpolator, Interpolator, RefineFunction, interpolate_round
from nndvs.video import count_frames

PATCH_PX = 96
BATCH_SIZE = 8
MAX_SAMPLE_COUNT = 3000
MAX_SPEED_PX = 8
MAX_DOWNSAMPLING = 3
MAX_IMAGE_WIDTH = 1024
VIDEO_IMAGE_COUNT = 120
GENERATED_IMAGE_COUNT = 30


def train_refiner(run: TrainingRun) -> list[float]:
    """Train on frames of the videos in `run.input_paths` and on generated images, and return each step's loss."""
    rng = np.random.default_rng(run.seed)
    images = sample_video_frames(run.input_paths, VIDEO_IMAGE_COUNT)
    images += [generate_image(rng, 640, 640) for _ in range(min(GENERATED_IMAGE_COUNT, run.steps))]
    interpolate = FlowInterpolator()
    with create_progress_bar() as progress:
        indices = progress.track(range(min(MAX_SAMPLE_COUNT, BATCH_SIZE * run.steps)), description="Interpolating")
        samples = np.array([_generate_sample(rng, images[index % len(images)], interpolate) for index in indices])
    torch.manual_seed(run.seed)
    model = Refiner().to(run.device)

    def compute_loss(rng: np.random.Generator, _step: int) -> Tensor:
        selected = samples[rng.integers(len(samples), size=BATCH_SIZE)]
        batch = convert_to_tensor(selected[..., rng.permutation(3)], run.device)
        return 255 * F.l1_loss(model(batch[:, :-3]), batch[:, -3:])

    return train_model(model, compute_loss, run, learning_rate=1e-3)


def sample_video_frames(videos: Sequence[Path], count: int) -> list[np.ndarray]:
    """Return up to `count` RGB frames, evenly spaced over `videos`."""
    videos = videos[:: 1 + len(videos) // count]
    frames: list[np.ndarray] = []
    for video in videos:
        count_per_video = max(1, count // len(videos))
        stride = max(1, (count_frames(video) or 10 * count_per_video) // count_per_video)
        frames += islice(read_rgb(video, MAX_IMAGE_WIDTH, stride=stride), count_per_video)
    return frames


def _generate_sample(rng: np.random.Generator, image: np.ndarray, interpolate: Interpolator) -> np.ndarray:
    """Return five frames whose middle one is interpolated, followed by the true middle frame.

    A crop that moves at constant velocity is already stable, so any change by interpolation is an artifact.
    """
    # Downsampling whole-pixel crops gives sub-pixel motion without blur.
    downsampling = int(rng.integers(1, MAX_DOWNSAMPLING + 1))
    min_side = (PATCH_PX + (WINDOW_FRAME_COUNT - 1) * MAX_SPEED_PX) * downsampling + 1
    image = np.pad(image, [(0, max(0, min_side - side)) for side in image.shape[:2]] + [(0, 0)], "wrap")
    velocity = np.rint(rng.uniform(-1, 1, 2) * sample_log_uniform(rng, 1, MAX_SPEED_PX) * downsampling).astype(int)
    size = PATCH_PX * downsampling
    margin = MIDDLE_INDEX * np.abs(velocity)
    middle_origin = rng.integers(margin, np.array(image.shape[:2]) - size - margin)
    frames = [
        cv2.resize(image[top : top + size, left : left + size], (PATCH_PX, PATCH_PX), interpolation=cv2.INTER_AREA)
        for top, left in (middle_origin + velocity * (index - MIDDLE_INDEX) for index in range(WINDOW_FRAME_COUNT))
    ]
    interpolated = next(interpolate_round(frames, interpolate))
    return np.array([*_replace_middle_frame(frames, interpolated), frames[MIDDLE_INDEX]])


def _replace_middle_frame(frames: Sequence[np.ndarray], middle: np.ndarray) -> list[np.ndarray]:
    return [*frames[:MIDDLE_INDEX], middle, *frames[MIDDLE_INDEX + 1 :]]


def make_refine_function(model: Refiner) -> RefineFunction:
    """Wrap the frozen `model` as a function of uint8 frames. It runs on the model's device."""
    device = next(model.parameters()).device

    def refine_frame(frame: np.ndarray, window: Sequence[np.ndarray]) -> np.ndarray:
        restored = model(convert_to_tensor(np.array([_replace_middle_frame(window, frame)]), device))
        return np.asarray((restored[0] * 255).round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().cpu())

    return refine_frame


def measure_psnr_gain(model: Refiner, images: Sequence[np.ndarray], sample_count: int) -> tuple[float, float]:
    """Return the PSNR in dB of interpolated frames before and after `model`, from the MSE over all samples."""
    rng = np.random.default_rng(0)
    interpolate = FlowInterpolator()
    samples = [_generate_sample(rng, images[index % len(images)], interpolate) for index in range(sample_count)]
    batch = convert_to_tensor(np.array(samples), next(model.parameters()).device)
    frames = batch[:, :-3]

    def compute_psnr(predicted: Tensor) -> float:
        return -10 * F.mse_loss(predicted, batch[:, -3:]).log10().item()

    return compute_psnr(get_middle_frame(frames)), compute_psnr(model(frames))
