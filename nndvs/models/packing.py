"""Packing a network's state tensors into one."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from nndvs.models.grid import FRAME_WIDTH

# One long axis would exceed the size limits of a GPU's textures. With this width, a frame needs no reshape.
ROW_LENGTH = FRAME_WIDTH


class StateLayout:
    """Stores tensors of the given `shapes` in one of [1, 1, rows, ROW_LENGTH]. Each starts on a new row."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = dict(shapes)
        self._sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        self._row_counts = {name: math.ceil(size / ROW_LENGTH) for name, size in self._sizes.items()}
        self.shape = (1, 1, sum(self._row_counts.values()), ROW_LENGTH)

    def pack(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return the state that holds `tensors`, by name."""
        blocks = []
        for name, row_count in self._row_counts.items():
            block = tensors[name]
            if padding := row_count * ROW_LENGTH - self._sizes[name]:
                block = F.pad(block.reshape(1, 1, 1, -1), (0, padding))
            blocks.append(block.reshape(1, 1, row_count, ROW_LENGTH))
        return torch.cat(blocks, 2)

    def unpack(self, state: Tensor) -> dict[str, Tensor]:
        """Return the tensors in `state`, by name."""
        tensors = {}
        first_row = 0
        for name, row_count in self._row_counts.items():
            block = state[:, :, first_row : first_row + row_count]
            if self._sizes[name] % ROW_LENGTH:
                block = block.reshape(1, 1, 1, -1)[:, :, :, : self._sizes[name]]
            tensors[name] = block.reshape(self._shapes[name])
            first_row += row_count
        return tensors
