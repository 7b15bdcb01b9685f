"""The network that weights the patches, and the support features that it reads."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.models.estimator.tracker import square
from nndvs.models.grid import (
    PATCH_COLUMNS,
    PATCH_COUNT,
    PATCH_PX,
    PATCH_ROWS,
    build_lattice_px,
    get_frame_size_px,
    register_constants,
)

SUPPORT_CHANNELS = 5


class Mask(nn.Module):
    """Updates a hidden map over the patches with new features, and gives logits for each patch."""

    stored_attribute_names: ClassVar = {
        "input_projection": "read",
        "local_conv": "near",
        "global_projection": "whole",
        "dilated_conv": "far",
        "head": "score",
    }

    def __init__(self, input_channels: int, width: int, local_width: int, logit_count: int) -> None:
        super().__init__()
        self.input_projection = nn.Conv2d(input_channels, width, 1)
        self.local_conv = nn.Conv2d(width, local_width, 3, padding=1)
        self.global_projection = nn.Conv2d(local_width, width, 1)
        self.dilated_conv = nn.Conv2d(local_width, width, 3, padding=2, dilation=2)
        self.head = nn.Conv2d(width, logit_count, 1)

    def forward(self, hidden: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next `hidden` [N, width, PATCH_COLUMNS, PATCH_ROWS], and logits in the layout of `features`."""
        features = features.reshape(-1, features.shape[2], PATCH_COLUMNS, PATCH_ROWS)
        projected = self.input_projection(torch.cat([hidden, features], 1)).relu()
        local = self.local_conv(projected).relu()
        hidden = projected + self.dilated_conv(local)
        hidden = (hidden + self.global_projection(local.mean((2, 3), keepdim=True))).relu()
        return hidden, self.head(hidden).reshape(-1, 1, self.head.out_channels, PATCH_COUNT)


class Support(nn.Module):
    """How many patches move like each one, and how widely they lie. The background is large and reaches the edges."""

    monomials: Tensor

    def __init__(self) -> None:
        super().__init__()
        x, y = build_lattice_px(PATCH_PX) / get_frame_size_px() * 2
        register_constants(self, monomials=torch.stack([torch.ones_like(x), x, y, x * x, y * y]) * 4 / PATCH_COUNT)

    def forward(self, flow_px: Tensor, scale_px: float) -> Tensor:
        """Return [N, 1, SUPPORT_CHANNELS, PATCH_COUNT]: 4 times the similarity's means with 1, x, y, xx and yy.

        Flows that are `2 * scale_px` apart have no similarity. For fp16, flows must be under `60 * scale_px`.
        """
        flow = (flow_px * (0.5 / scale_px)).reshape(-1, 2, 1, PATCH_COUNT)
        similarity = torch.relu(1 - square(flow - flow.transpose(2, 3)).sum(1, keepdim=True))
        return F.linear(similarity, self.monomials).transpose(2, 3)
