"""The paper's two residual networks. Frames are [N, 15, H, W]: R, G and B of five frames, in [0, 1]."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.runtime.rgb.window import MIDDLE_INDEX, WINDOW_FRAME_COUNT

# Small enough that 64 blocks start near the identity, with no normalization.
INITIAL_BLOCK_GAIN = 0.1


def get_middle_frame(frames: Tensor) -> Tensor:
    """Return the third of the five frames, as [N, 3, H, W]."""
    return frames[:, 3 * MIDDLE_INDEX : 3 * MIDDLE_INDEX + 3]


def _create_convolution(in_channels: int, out_channels: int, gain: float = 1) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, 3, padding=1)
    for parameter in layer.parameters():
        parameter.data *= gain
    return layer


class ResNet(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, channels: int, block_count: int) -> None:
        super().__init__()
        self.head = _create_convolution(in_channels, channels)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                _create_convolution(channels, channels),
                nn.ReLU(),
                _create_convolution(channels, channels, INITIAL_BLOCK_GAIN),
            )
            for _ in range(block_count)
        )
        self.tail = _create_convolution(channels, out_channels, gain=0)

    def forward(self, images: Tensor) -> Tensor:
        features = self.head(images.contiguous(memory_format=torch.channels_last))  # the faster layout
        for block in self.blocks:
            features = features + block(features)
        residual: Tensor = self.tail(features)
        return residual


class PaperRegressor(nn.Module):
    """Section 4.1: predicts the stabilized middle frame at full resolution."""

    name = "paper"

    def __init__(self, channels: int = 64, blocks: int = 64) -> None:
        super().__init__()
        self.config = {"channels": channels, "blocks": blocks}
        self.reach_px = 2 * blocks + 2
        self.network = ResNet(3 * WINDOW_FRAME_COUNT, 3, channels, blocks)

    def forward(self, frames: Tensor) -> Tensor:
        stabilized: Tensor = get_middle_frame(frames) + self.network(frames - 0.5)
        return stabilized


class Refiner(nn.Module):
    """Figure 5: restores an interpolated middle frame from four sharp neighbors. H and W must be even."""

    def __init__(self) -> None:
        super().__init__()
        self.network = ResNet(4 * 3 * WINDOW_FRAME_COUNT, 4 * 3, channels=32, block_count=2)

    def forward(self, frames: Tensor) -> Tensor:
        # Pixel unshuffle, as in CAIN, divides the computation by four.
        residual = F.pixel_shuffle(self.network(F.pixel_unshuffle(frames - 0.5, 2) * 4), 2)
        return get_middle_frame(frames) + residual / 16
