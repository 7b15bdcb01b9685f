"""The NNDVS paper's motion field: 80x45 cells that span a 640x360 frame, corner to corner."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.geometry import build_interpolation_matrix
from nndvs.models.grid import MESH_COLUMNS, MESH_ROWS, VERTEX_COUNT, register_constants

FIELD_COLUMNS = 80
FIELD_ROWS = 45
CELL_PX = 8
PX_PER_PERCENT = (FIELD_COLUMNS * CELL_PX / 100, FIELD_ROWS * CELL_PX / 100)


def reshape_to_grid(mesh: Tensor) -> Tensor:
    """Reshape [N, k, 2, vertices] to [N, 2k, MESH_ROWS, MESH_COLUMNS]."""
    return mesh.reshape(-1, 2 * mesh.shape[1], MESH_ROWS, MESH_COLUMNS)


def upsample_field(grid: Tensor, size: Sequence[int] = (FIELD_ROWS, FIELD_COLUMNS)) -> Tensor:
    """Interpolate [N, channels, rows, columns] bilinearly to `size`, with the corners aligned."""
    field: Tensor = F.interpolate(grid, tuple(size), mode="bilinear", align_corners=True)
    return field


class FieldFit(nn.Module):
    """Fits a mesh to a field by least squares. Each vertex averages the errors of about a hundred cells."""

    fit_x: Tensor
    fit_y: Tensor

    def __init__(self) -> None:
        super().__init__()
        register_constants(
            self, fit_x=_build_fit_matrix(FIELD_COLUMNS, MESH_COLUMNS), fit_y=_build_fit_matrix(FIELD_ROWS, MESH_ROWS)
        )

    def forward(self, field: Tensor) -> Tensor:
        """Map [N, 2, FIELD_ROWS, FIELD_COLUMNS] to [N, 1, 2, vertices]."""
        columns = F.linear(F.linear(field, self.fit_x).transpose(2, 3), self.fit_y)
        return columns.transpose(2, 3).reshape(-1, 1, 2, VERTEX_COUNT)


def _build_fit_matrix(cell_count: int, vertex_count: int) -> Tensor:
    return torch.tensor(build_interpolation_matrix(vertex_count, cell_count)).pinverse()
