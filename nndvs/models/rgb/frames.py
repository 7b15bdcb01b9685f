"""Read RGB frames from a video, and convert them to the RGB networks' input."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from nndvs.runtime.image import Image
from nndvs.video import read_frames, to_rgb


def read_rgb(video: Path, max_width: int, start: int = 0, stride: int = 1) -> Iterator[np.ndarray]:
    """Yield every `stride`-th frame from index `start` as landscape HxWx3 uint8, with even sides and square pixels."""
    for frame in islice(read_frames(video), start, None, stride):
        image = Image.from_frame(frame)
        rgb = cv2.transpose(to_rgb(frame)) if image.is_portrait else to_rgb(frame)
        width = min(max_width, rgb.shape[1])
        size = [max(2, 2 * round(side / 2)) for side in (width, width / image.aspect)]
        yield cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)


def convert_to_tensor(frames: np.ndarray, device: str | torch.device) -> Tensor:
    """Convert [N, frames, H, W, 3] uint8 to [N, 3 * frames, H, W] in [0, 1]."""
    return torch.tensor(frames, device=device).permute(0, 1, 4, 2, 3).flatten(1, 2) / 255
