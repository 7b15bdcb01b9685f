"""Training samples, with the augmentations of section 5.1 of the RGB regressor paper."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from nndvs.runtime.rgb.window import WINDOW_FRAME_COUNT
from nndvs.synthetic.images import sample_log_uniform
from nndvs.training.rgb.dataset import open_pair


class FrameSampler:
    """Samples augmented crops of `size`, a width and a height, from the dataset files `input_paths`.

    With `use_full_frames`, a crop covers most of the frame. Otherwise it is a patch at about the stored scale.
    """

    def __init__(self, input_paths: Sequence[Path], size: tuple[int, int], use_full_frames: bool) -> None:
        self._input_paths = input_paths
        self._size = size
        self._use_full_frames = use_full_frames
        frame_counts = np.array([len(open_pair(path).targets) for path in input_paths])
        self._probabilities = frame_counts / frame_counts.sum()

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Return five input frames followed by their target, as [6, H, W, 3] uint8."""
        frames = self._sample_crops(rng)
        if rng.random() < 0.5:
            frames[:WINDOW_FRAME_COUNT] = frames[:WINDOW_FRAME_COUNT][::-1]
        for axis in (0, 1):
            if rng.random() < 0.5:
                frames = [cv2.flip(frame, axis) for frame in frames]
        return _augment_colors(rng, np.array(frames))

    def _sample_crops(self, rng: np.random.Generator) -> list[np.ndarray]:
        pair = open_pair(self._input_paths[rng.choice(len(self._input_paths), p=self._probabilities)])
        start = rng.integers(len(pair.targets))
        frame_size = np.array(pair.targets.shape[2:0:-1])
        if self._use_full_frames:
            crop_size = frame_size * rng.uniform(0.7, 1, 2)
        else:
            crop_size = np.array(self._size) * sample_log_uniform(rng, 0.7, 1.4)
        width, height = np.clip(crop_size.round().astype(int), 1, frame_size)
        left, top = rng.integers(frame_size - (width, height) + 1)
        return [
            cv2.resize(frame[top : top + height, left : left + width], self._size, interpolation=cv2.INTER_LINEAR)
            for frame in (*pair.inputs[start : start + WINDOW_FRAME_COUNT], pair.targets[start])
        ]


def _augment_colors(rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
    """Apply one random hue, gamma, contrast and brightness change to all `frames`."""
    hue_rotation = cv2.Rodrigues(np.full(3, rng.normal(0, 0.5) / 3**0.5))[0]  # about the gray axis
    levels = np.linspace(0, 1, 256) ** sample_log_uniform(rng, 0.7, 1.4)
    levels = ((levels - 0.5) * sample_log_uniform(rng, 0.6, 1.3) + 0.5) * sample_log_uniform(rng, 0.6, 1.2)
    lookup_table = (levels.clip(0, 1) * 255).round().astype(np.uint8)
    rotated = cv2.transform(frames.reshape(-1, *frames.shape[2:]), hue_rotation)
    return cv2.LUT(rotated, lookup_table).reshape(frames.shape)
