"""Restricting a smoother's window to the shot of the frame that it warps."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.bundle.signals import CUT_MOTION
from nndvs.models.grid import register_constants

# A motion is multiplied by its confidence, so it never exceeds this multiple of it, in percent of the frame.
MAX_MOTION_PER_CONFIDENCE = 128


class ShotMask(nn.Module):
    """Finds the cuts in a window of `window` motions, as `nndvs.bundle.signals.is_cut` does, with no comparison op."""

    separators: Tensor

    def __init__(self, window: int, current_index: int) -> None:
        super().__init__()
        columns = torch.arange(window)
        rows = columns[:, None]
        # Row i selects the indices at which a cut excludes motion i from the current shot.
        is_in_past = (rows <= columns) & (columns <= current_index)
        is_in_future = (current_index < columns) & (columns <= rows)
        register_constants(self, separators=is_in_past | is_in_future)

    def forward(self, motions: Tensor, confidences: Tensor) -> Tensor:
        """Return [N, window, 1, 1]: 1 for a motion inside the current frame's shot, and 0 for a cut or beyond one."""
        excess = motions[:, :, :1, :1] - confidences * MAX_MOTION_PER_CONFIDENCE
        cuts = (excess * (4 / CUT_MOTION) - 2).clamp(0, 1)
        window = len(self.separators)
        return torch.relu(1 - F.linear(cuts.reshape(-1, 1, 1, window), self.separators)).reshape(-1, window, 1, 1)
