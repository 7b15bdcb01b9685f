"""The window around every patch, with twice the patch's side: [N, PATCH_COUNT, size, size] from [N, 1, H, W]."""

import torch
from torch import Tensor, nn

from nndvs.models.estimator.tracker import evaluate_tent
from nndvs.models.grid import PATCH_COLUMNS, PATCH_COUNT, PATCH_ROWS, register_constants


class SearchWindows(nn.Module):
    """Extracts windows by matrix products and slices, because phones' accelerators have no gather.

    A patch has `patch_size` of the frame's pixels on a side.
    """

    column_indices: Tensor
    row_indices: Tensor

    def __init__(self, patch_size: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.window_size = 2 * patch_size
        self.width = (PATCH_COLUMNS + 1) * patch_size
        self.height = (PATCH_ROWS + 1) * patch_size
        register_constants(
            self,
            column_indices=torch.arange(self.width).view(1, 1, -1, 1),
            row_indices=torch.arange(self.height).view(1, 1, -1, 1),
        )

    def forward(self, frame: Tensor, shift: Tensor | None = None) -> Tensor:
        """Return the windows of `frame`, after a `shift` [N, 1, 2, 1] by whole pixels if one is given."""
        if shift is None:
            transposed = frame.transpose(2, 3)
        else:
            transposed = self._shift_rows(frame, self.row_indices, shift[:, :, 1:]).transpose(2, 3)
            transposed = self._shift_rows(transposed, self.column_indices, shift[:, :, :1])
        windows = self._extract_windows(transposed)
        # Filtered with its brightness in it, a window of sky would lose its faint detail to fp16 rounding.
        return (windows - windows.mean(3, keepdim=True)).reshape(-1, PATCH_COUNT, self.window_size, self.window_size)

    def _shift_rows(self, frame: Tensor, indices: Tensor, shift: Tensor) -> Tensor:
        return self._select_rows(frame, indices, (indices + shift).clamp(0, indices.shape[2] - 1))

    def _select_rows(self, frame: Tensor, indices: Tensor, selected_indices: Tensor) -> Tensor:
        return evaluate_tent(selected_indices - indices.transpose(2, 3)) @ frame

    def _extract_windows(self, transposed: Tensor) -> Tensor:
        strips = transposed.reshape(-1, PATCH_COLUMNS + 1, self.patch_size, self.height)
        strips = torch.cat([strips[:, :-1], strips[:, 1:]], 2).transpose(2, 3)
        halves = strips.reshape(-1, PATCH_COLUMNS, PATCH_ROWS + 1, self.patch_size * self.window_size)
        return torch.cat([halves[:, :, :-1], halves[:, :, 1:]], 3).reshape(-1, 1, PATCH_COUNT, self.window_size**2)


class GatheredWindows(SearchWindows):
    """The same windows of one frame, for ONNX Runtime, which gathers far faster than it slices and concatenates."""

    run_indices: Tensor

    def __init__(self, patch_size: int) -> None:
        super().__init__(patch_size)
        pixels = torch.arange(self.height * self.width).view(self.height, self.width)
        # Each row of a window is two of the frame's runs of `patch_size` pixels.
        run_indices = super()._extract_windows(pixels.T).flatten()[::patch_size] // patch_size
        self.register_buffer("run_indices", run_indices.int(), persistent=False)

    def _select_rows(self, frame: Tensor, indices: Tensor, selected_indices: Tensor) -> Tensor:
        return frame.index_select(2, selected_indices.flatten().int())

    def _extract_windows(self, transposed: Tensor) -> Tensor:
        runs = transposed.transpose(2, 3).reshape(-1, self.patch_size)
        return runs.index_select(0, self.run_indices).reshape(1, 1, PATCH_COUNT, self.window_size**2)
