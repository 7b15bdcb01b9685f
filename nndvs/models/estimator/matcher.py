"""Coarse matching: learned descriptors, and each patch's expected match among them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.models.estimator.tracker import square
from nndvs.models.grid import (
    FRAME_HEIGHT,
    FRAME_WIDTH,
    PATCH_COLUMNS,
    PATCH_COUNT,
    PATCH_PX,
    PATCH_ROWS,
    build_lattice_px,
    register_constants,
)

KEY_STEP_PX = 8
KEY_COLUMNS = FRAME_WIDTH // KEY_STEP_PX - 1
KEY_ROWS = FRAME_HEIGHT // KEY_STEP_PX - 1
KEY_COUNT = KEY_COLUMNS * KEY_ROWS
SEARCH_RADIUS_PX = 44


class Descriptors(nn.Module):
    """A vector of unit RMS for every 8th pixel. Zero-mean filters and no biases make it invariant to exposure."""

    def __init__(self, stem_channels: int, hidden_channels: int, size: int, stem_stride: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, stem_channels, 2 * stem_stride, stride=stem_stride, bias=False)
        self.reduce = nn.Conv2d(stem_channels, hidden_channels, 3, stride=2, bias=False)
        self.describe = nn.Conv2d(hidden_channels, size, 3, padding=1, bias=False)

    def forward(self, frame: Tensor) -> Tensor:
        """Map frames [N, 1, H, W] to [N, size, rows, columns], with a stride of twice `stem_stride`."""
        filters = self.stem.weight - self.stem.weight.mean((2, 3), keepdim=True)
        edges = F.conv2d(frame, filters, stride=self.stem.stride).relu()
        features: Tensor = self.describe(self.reduce(edges).relu()).clamp(-40, 40)
        return features * (square(features).mean(1, keepdim=True) + 1e-3).rsqrt()


class CoarseMatcher(nn.Module):
    """Attention from the previous frame's patches to the current frame's keys. It has no parameters.

    Keys are [N, channels, KEY_COLUMNS, KEY_ROWS], and queries are [N, channels, PATCH_COLUMNS, PATCH_ROWS].
    """

    line_offsets_px: Tensor
    line_selection: Tensor
    line_axes: Tensor
    key_selection: Tensor
    distance_penalty: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        keys_px = build_lattice_px(KEY_STEP_PX)
        patches_px = build_lattice_px(PATCH_PX)
        distances_px = (keys_px[:, None, :] - patches_px[:, :, None]).abs().amax(0)
        # A line is a column or a row of patches.
        lines_px = torch.cat([patches_px[0, ::PATCH_ROWS], patches_px[1, :PATCH_ROWS]])
        axes = torch.tensor([0] * PATCH_COLUMNS + [1] * PATCH_ROWS)
        register_constants(
            self,
            line_offsets_px=keys_px[axes] - lines_px[:, None],
            line_selection=(lines_px == patches_px[axes].T)[None, None],
            line_axes=F.one_hot(axes).T,
            key_selection=F.pad(torch.eye(channels)[:, :, None, None], (1, 0, 1, 0)),
            distance_penalty=-30.0 * (distances_px > SEARCH_RADIUS_PX)[None, None],
        )

    def select_queries(self, keys: Tensor) -> Tensor:
        """Return the keys at the patches. This is a convolution because XNNPACK takes no slice with a stride."""
        return F.conv2d(keys, self.key_selection, stride=2)

    def forward(self, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Return each patch's flow in pixels, and its best score and probability, both [N, 1, 2, PATCH_COUNT]."""
        channels = keys.shape[1]
        queries = queries.permute(0, 2, 3, 1).reshape(-1, 1, PATCH_COUNT, channels) * (16 / channels)
        scores = queries @ keys.reshape(-1, 1, channels, KEY_COUNT)
        scores = scores + self.distance_penalty
        probabilities = scores.softmax(3)
        quality = torch.cat([scores.amax(3, keepdim=True) / 8, probabilities.amax(3, keepdim=True)], 3).detach()
        # A mean of offsets, since fp16 would round a mean of positions to a sixteenth of a pixel.
        offsets_px = F.linear(probabilities, self.line_offsets_px) * self.line_selection
        return F.linear(offsets_px, self.line_axes).transpose(2, 3), quality.transpose(2, 3)
