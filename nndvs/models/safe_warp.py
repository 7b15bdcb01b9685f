"""The rules of `nndvs.runtime.mesh.compute_safe_mesh`, as ops that mobile accelerators support."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.models.grid import MESH_COLUMNS, MESH_ROWS, VERTEX_COUNT, get_vertex_positions, register_constants
from nndvs.runtime.mesh import MARGIN_TOLERANCE, MAX_EDGE_CHANGE


class SafeWarp(nn.Module):
    """Limits a warp, in percent of the frame, so that its mesh is inside the source and has no fold."""

    vertices: Tensor
    low_distances: Tensor
    high_distances: Tensor
    edge_matrix: Tensor
    bend_scales: Tensor

    def __init__(self) -> None:
        super().__init__()
        vertices = 100 * get_vertex_positions()[None, None]
        impulses = torch.eye(VERTEX_COUNT).view(MESH_ROWS, MESH_COLUMNS, VERTEX_COUNT)
        register_constants(
            self,
            vertices=vertices,
            low_distances=50 + vertices,
            high_distances=50 - vertices,
            edge_matrix=torch.cat([impulses.diff(dim=axis).flatten(0, 1) for axis in (0, 1)]),
            bend_scales=torch.tensor([MESH_COLUMNS - 1, MESH_ROWS - 1]).view(1, 1, 2, 1) / (100 * MAX_EDGE_CHANGE),
        )

    def forward(self, warp: Tensor, crop: Tensor) -> Tensor:
        """Map [1, 1, 2, vertices] to the same shape."""
        # Computed from the small inset, the margins at the frame's edges keep their precision in fp16.
        insets = self.vertices * (1 - crop)
        low_margins = self.low_distances - insets
        high_margins = self.high_distances + insets
        tolerance = 100 * MARGIN_TOLERANCE
        margin_ratios = torch.maximum(warp / (high_margins + tolerance), -1 * warp / (low_margins + tolerance))
        bend_ratios = F.linear(warp, self.edge_matrix).abs().amax(3, keepdim=True) * self.bend_scales / crop
        ratios = torch.maximum(margin_ratios.amax(3, keepdim=True), bend_ratios)
        divisor = ratios.amax(2, keepdim=True).clamp(min=1)
        return torch.maximum(torch.minimum(warp / divisor, high_margins), -1 * low_margins)
