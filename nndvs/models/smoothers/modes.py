"""Mesh algebra for the smoothers. A mesh is [N, k, 2, vertices], in percent of the frame's width and height."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.geometry import (
    ASPECT_POWERS,
    MODE_MATRIX,
    MODES,
    build_gradient_matrices,
    build_term_meshes,
    get_vertex_positions,
)
from nndvs.models.grid import MESH_COLUMNS, MESH_ROWS, register_constants

# A term sums a small product for each vertex. This power of two keeps those products above fp16's subnormal range.
TERM_SCALE = 64


def clamp_with_excess(values: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return `values` clamped to [low, high], and the signed excess, which is exactly 0 in range on any engine."""
    return torch.maximum(torch.minimum(values, high), low), (values - high).relu() - (low - values).relu()


class MeshAlgebra(nn.Module):
    """Decomposes meshes into a homography's eight modes and a local residual, composes them, and bounds them."""

    mesh_to_terms: Tensor
    shift_to_terms: Tensor
    terms_to_mesh: Tensor
    terms_to_modes: Tensor
    modes_to_terms: Tensor
    aspect_powers: Tensor
    gradient_x: Tensor
    gradient_y: Tensor
    vertices: Tensor
    edge_mask: Tensor

    def __init__(self, grid: tuple[int, int] = (MESH_ROWS, MESH_COLUMNS)) -> None:
        super().__init__()
        self.grid = grid
        self.vertex_count = grid[0] * grid[1]
        vertices = torch.tensor(get_vertex_positions(*grid), dtype=torch.float32)
        terms_to_modes = torch.tensor(MODE_MATRIX)
        terms_to_mesh = torch.tensor(build_term_meshes(*grid))
        gradient_x, gradient_y = torch.tensor(build_gradient_matrices(*grid))
        register_constants(
            self,
            mesh_to_terms=terms_to_mesh.pinverse() * TERM_SCALE,
            shift_to_terms=terms_to_mesh.pinverse().view(-1, 2, self.vertex_count).sum(2).round() * TERM_SCALE,
            terms_to_mesh=terms_to_mesh / TERM_SCALE,
            terms_to_modes=terms_to_modes / TERM_SCALE,
            modes_to_terms=terms_to_modes.inverse() * TERM_SCALE,
            aspect_powers=torch.tensor(ASPECT_POWERS).view(1, 1, 1, -1),
            gradient_x=gradient_x.T * 16,
            gradient_y=gradient_y.T * 16,
            vertices=vertices[None, None] * 100,
            # Added before a maximum, it excludes the vertices that are not on each edge.
            edge_mask=-200.0 * torch.cat([vertices < 0.5, vertices > -0.5])[None, None],
        )

    def compute_aspect_factors(self, aspect: Tensor) -> Tensor:
        """Return the factor on each term that converts it to square pixels."""
        return (aspect.log() * self.aspect_powers).exp()

    def project_to_modes(self, mesh: Tensor, aspect_factors: Tensor) -> Tensor:
        """Map [N, k, 2, vertices] to [N, 1, modes, k] by least squares."""
        # Projected with the rest, a fast shift would leak into the other terms through the weights' fp16 rounding.
        shift = mesh.mean(3, keepdim=True)
        terms = F.linear((mesh - shift).reshape(-1, 1, mesh.shape[1], 2 * self.vertex_count), self.mesh_to_terms)
        terms = terms + F.linear(shift.reshape(-1, 1, mesh.shape[1], 2), self.shift_to_terms)
        return F.linear(terms * aspect_factors, self.terms_to_modes).transpose(2, 3)

    def build_mesh(self, modes: Tensor, aspect_factors: Tensor) -> Tensor:
        """Map [N, 1, modes, 1] to [N, 1, 2, vertices]."""
        terms = F.linear(modes.reshape(-1, 1, 1, len(MODES)), self.modes_to_terms) / aspect_factors
        return F.linear(terms, self.terms_to_mesh).reshape(-1, 1, 2, self.vertex_count)

    def compute_local_residual(self, mesh: Tensor) -> Tensor:
        """Return the part of `mesh`, [N, 1, 2, vertices], that the modes do not explain."""
        terms = F.linear(mesh.reshape(-1, 1, 1, 2 * self.vertex_count), self.mesh_to_terms)
        return mesh - F.linear(terms, self.terms_to_mesh).reshape(-1, 1, 2, self.vertex_count)

    def resample_motion(self, motion: Tensor, warp: Tensor, crop: Tensor) -> Tensor:
        """Return `motion` at the source points that `warp` samples. Adding it to `warp` keeps the output still."""
        offsets = (warp + self.vertices * (crop - 1)) / 16
        motion_along_x = motion + F.linear(motion, self.gradient_x) * offsets[:, :, :1]
        return motion_along_x + F.linear(motion, self.gradient_y) * offsets[:, :, 1:]

    def compute_overhang(self, warp: Tensor) -> Tensor:
        """Return the largest outward offset of the right, bottom, left and top edges, as [N, 1, 4, 1]."""
        return (torch.cat([warp, -1 * warp], 2) + self.edge_mask).amax(3, keepdim=True)

    def compute_shift_limits(self, shape: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
        """Fit `shape`, a warp without its shift, into `margin`.

        Return the largest shift toward each edge, ordered as in `compute_overhang`, and the fraction by which `shape`
        must be reduced to allow it.
        """
        overhang = self.compute_overhang(shape)
        # A tenth of the two margins is reserved for shifts, which matter most.
        allowed = 1.8 * margin
        required = (overhang[:, :, :2] + overhang[:, :, 2:]).amax(2, keepdim=True)
        reduction = (required - allowed).relu() / torch.maximum(required, allowed)
        return margin - overhang * (1 - reduction), reduction
