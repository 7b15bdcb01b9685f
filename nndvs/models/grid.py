"""The fixed geometry that both networks share: frame, patches and mesh."""

import torch
from torch import Tensor, nn

from nndvs import geometry

FRAME_WIDTH = 256
FRAME_HEIGHT = 144
MESH_COLUMNS = 9
MESH_ROWS = 7
VERTEX_COUNT = MESH_COLUMNS * MESH_ROWS

PATCH_PX = 16
# A border of half a patch along each edge gives every patch a complete search window.
PATCH_COLUMNS = FRAME_WIDTH // PATCH_PX - 1
PATCH_ROWS = FRAME_HEIGHT // PATCH_PX - 1
PATCH_COUNT = PATCH_COLUMNS * PATCH_ROWS


def build_lattice_px(step_px: int) -> Tensor:
    """Return [2, points]: x and y of the inner multiples of `step_px`, from the frame's center, column by column."""
    xs = torch.arange(step_px, FRAME_WIDTH, step_px) - FRAME_WIDTH / 2
    ys = torch.arange(step_px, FRAME_HEIGHT, step_px) - FRAME_HEIGHT / 2
    return torch.stack(torch.meshgrid(xs, ys, indexing="ij")).flatten(1)


def get_vertex_positions() -> Tensor:
    """Return [2, vertices]: x and y in frame widths and heights from the center, row by row."""
    return torch.tensor(geometry.get_vertex_positions(MESH_ROWS, MESH_COLUMNS), dtype=torch.float32)


def get_frame_size_px() -> Tensor:
    """Return [2, 1]: the width and height, which convert fractions of the frame to pixels."""
    return torch.tensor([[FRAME_WIDTH], [FRAME_HEIGHT]], dtype=torch.float32)


def register_constants(module: nn.Module, **constants: Tensor) -> None:
    """Register float32 buffers, which move with `module` to its device and are excluded from its weights file."""
    for name, value in constants.items():
        module.register_buffer(name, value.float().contiguous(), persistent=False)
