"""From patch flows to a mesh: a weighted homography, plus its residuals averaged around each vertex."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.models.estimator.tracker import evaluate_tent, solve_2x2
from nndvs.models.grid import (
    MESH_COLUMNS,
    MESH_ROWS,
    PATCH_COUNT,
    PATCH_PX,
    VERTEX_COUNT,
    build_lattice_px,
    get_frame_size_px,
    get_vertex_positions,
    register_constants,
)

TERM_COUNT = 8
# In patches of full weight. Shift is nearly free, then rotation and zoom, then shear, then perspective.
RIDGE = (0.004, 0.004, 0.02, 0.02, 0.15, 0.15, 0.3, 0.3)
LOCAL_SIGMA_PX = 22.0
LOCAL_RIDGE = 0.15
# Phones flush fp16 values below 6.1e-5 to zero. These factors keep calm motion and small weights above that, and
# large motion below 65504. They are powers of two, so they change no float32 result.
RHS_SCALE = 2  # the right-hand side is at most PATCH_COUNT times the largest residual
SOLUTION_SCALE = 64  # the solution is at most about six times the largest residual
LOCAL_SCALE = 16  # the weights around a vertex sum to at most 12, and two such sums are multiplied


def build_homography_terms(points_px: Tensor) -> Tensor:
    """Return [2, points, TERM_COUNT]: the flows that a small homography can make at `points_px` [2, points]."""
    x, y = points_px.double() / 100
    one = torch.ones_like(x)
    zero = torch.zeros_like(x)
    horizontal = torch.stack([one, zero, -y, x, x, y, x * x, x * y], 1)
    vertical = torch.stack([zero, one, x, y, -y, x, x * y, y * y], 1)
    return torch.stack([horizontal, vertical])


def apply_structure_tensor(structure_tensor: Tensor, residual: Tensor) -> Tensor:
    """Multiply `residual` [N, k, 2, patches] by the structure tensor, since an edge fixes no motion along itself."""
    return structure_tensor[:, :, :2] * residual[:, :, :1] + structure_tensor[:, :, 1:] * residual[:, :, 1:]


def compute_squared_residual(structure_tensor: Tensor, residual: Tensor) -> Tensor:
    """Return [N, k, 1, patches]: the squared length of `residual` in the structure tensor's metric."""
    y = residual[:, :, 1:]
    products = torch.cat([residual * residual[:, :, :1], y * y], 2)
    multiplicities = structure_tensor.new_tensor([1, 2, 1]).view(1, 1, 3, 1)
    return (products * (structure_tensor * multiplicities)).sum(2, keepdim=True).relu()


def pad_terms(terms: Tensor) -> Tensor:
    """Append a zero term, so that the solver's system needs no padding and its solution no slicing."""
    return F.pad(terms, (0, 1))


def plan_solver(iteration_count: int, min_eigenvalue: float) -> tuple[float, list[float]]:
    """Return a scale for A, and the c of each iteration A = A (c - A), that bring A's eigenvalues from (0, 1] to 1.

    With `min_eigenvalue` 1 every c is 2, and an iteration doubles a small eigenvalue. With less, the iterations are
    Chebyshev's for the interval from `min_eigenvalue` to 1, and the first ones nearly quadruple it.
    """
    ratios = [min_eigenvalue]
    for _ in range(iteration_count - 1):
        ratios.append(4 * ratios[-1] / (1 + ratios[-1]) ** 2)
    max_eigenvalue = 1.0
    shifts: list[float] = []
    for ratio in reversed(ratios):
        shifts.insert(0, 2 * max_eigenvalue**0.5)
        max_eigenvalue = shifts[0] / (1 + ratio)
    return max_eigenvalue, shifts


class MeshFit(nn.Module):
    """Weighted least squares. Coefficients are [N, 1, 1, TERM_COUNT + 1], and flows are in pixels."""

    to_normal: Tensor
    to_divisors: Tensor
    to_patches: Tensor
    to_rhs: Tensor
    to_vertices: Tensor
    ridge_rhs: Tensor
    ridge_matrix: Tensor
    solver_shifts: Tensor
    local_kernel: Tensor
    mesh_to_patches: Tensor

    def __init__(self, iteration_count: int, min_eigenvalue: float = 1.0, full_weight: int = 1) -> None:
        """`full_weight` is the trace of a fully weighted structure tensor. It changes only the fp16 rounding."""
        super().__init__()
        self.iteration_count = iteration_count
        system_scale, shifts = plan_solver(iteration_count, min_eigenvalue)
        ridge = torch.tensor(RIDGE) * full_weight
        rhs_scale = RHS_SCALE / full_weight**0.5
        patches = build_lattice_px(PATCH_PX)
        vertices = get_vertex_positions() * get_frame_size_px()
        # Orthonormal terms keep the normal equations well conditioned, which fp16 needs.
        terms = build_homography_terms(patches)
        whitening = torch.linalg.inv(torch.linalg.qr(terms.flatten(0, 1))[1]) * PATCH_COUNT**0.5
        u, v = terms @ whitening
        uu, uv, vv = (a[:, :, None] * b[:, None, :] for a, b in ((u, u), (u, v), (v, v)))
        distances = (patches[:, :, None] - vertices[:, None, :]).square().sum(0)
        kernel = torch.exp(-distances / (2 * LOCAL_SIGMA_PX**2))
        trace_factors = torch.ones(TERM_COUNT + 1, TERM_COUNT + 1)
        trace_factors[TERM_COUNT] = rhs_scale / SOLUTION_SCALE
        dx, dy = (patches / get_frame_size_px())[:, :, None] - get_vertex_positions()[:, None]
        register_constants(
            self,
            to_normal=pad_terms(torch.cat([uu, uv + uv.transpose(1, 2), vv])).flatten(1).T,
            to_divisors=trace_factors.view(-1, 1) / system_scale * pad_terms(torch.eye(TERM_COUNT)).view(1, -1),
            to_patches=pad_terms(torch.cat([u, v])),
            to_rhs=pad_terms(torch.cat([u, v, 0 * u, 0 * u, u, v]) * rhs_scale).T,
            to_vertices=pad_terms((build_homography_terms(vertices) @ whitening).flatten(0, 1)),
            ridge_rhs=pad_terms(ridge).view(1, 1, 1, -1) * rhs_scale,
            ridge_matrix=pad_terms(ridge.diag()).view(1, 1, 1, -1),
            solver_shifts=torch.tensor(shifts).view(-1, 1, 1, 1) * torch.eye(TERM_COUNT + 1),
            local_kernel=(kernel * (kernel > 1e-3)).T * LOCAL_SCALE / full_weight,
            mesh_to_patches=evaluate_tent(dx * (MESH_COLUMNS - 1)) * evaluate_tent(dy * (MESH_ROWS - 1)),
        )

    def evaluate_at_patches(self, coefficients: Tensor) -> Tensor:
        """Return the homography's flow, [N, 1, 2, PATCH_COUNT]."""
        return F.linear(coefficients, self.to_patches).reshape(-1, 1, 2, PATCH_COUNT)

    def interpolate_mesh(self, mesh: Tensor) -> Tensor:
        """Return the flow of `mesh` [N, 1, 2, VERTEX_COUNT] at the patches."""
        return F.linear(mesh, self.mesh_to_patches)

    def forward(self, coefficients: Tensor | None, residual: Tensor, weighted_tensor: Tensor) -> Tensor:
        """Improve `coefficients` (None is no motion), given each patch's `residual` and weighted structure tensor."""
        normal = F.linear(weighted_tensor.reshape(-1, 1, 1, 3 * PATCH_COUNT), self.to_normal) + self.ridge_matrix
        products = weighted_tensor * residual.reshape(-1, 2, 1, PATCH_COUNT)
        rhs = F.linear(products.reshape(-1, 1, 1, 6 * PATCH_COUNT), self.to_rhs)
        if coefficients is not None:
            rhs = rhs - coefficients * self.ridge_rhs
        # No format has a linear solve. In these iterations [[A, 0], [b, 0]] tends to [[I, 0], [x, 0]].
        # Unlike powers of I - A, this keeps A's small eigenvalues in fp16.
        divisors = F.linear(normal, self.to_divisors)
        system = (torch.cat([normal, rhs], 3) / divisors).reshape(-1, 1, TERM_COUNT + 1, TERM_COUNT + 1)
        for index in range(self.iteration_count):
            system = system @ (self.solver_shifts[index : index + 1] - system)
        step = system[:, :, TERM_COUNT:] * (1 / SOLUTION_SCALE)
        return step if coefficients is None else coefficients + step

    def compute_mesh(self, coefficients: Tensor, residual: Tensor, weighted_tensor: Tensor) -> Tensor:
        """Return [N, 1, 2, VERTEX_COUNT]: the homography plus the weighted residuals near each vertex."""
        return self.evaluate_at_vertices(coefficients) + self.average_residuals(residual, weighted_tensor)

    def evaluate_at_vertices(self, coefficients: Tensor) -> Tensor:
        """Return the homography's flow, [N, 1, 2, VERTEX_COUNT]."""
        return F.linear(coefficients, self.to_vertices).reshape(-1, 1, 2, VERTEX_COUNT)

    def average_residuals(self, residual: Tensor, weighted_tensor: Tensor) -> Tensor:
        """Return [N, k, 2, VERTEX_COUNT]: the weighted mean of each of k residuals near each vertex."""
        equations = torch.cat([weighted_tensor, apply_structure_tensor(weighted_tensor, residual)], 2)
        sums = F.linear(equations, self.local_kernel)
        xx, xy, yy, x, y = (sums[:, :, row : row + 1] for row in range(5))
        ridge = LOCAL_RIDGE * LOCAL_SCALE
        return solve_2x2(xx + ridge, xy, yy + ridge, x, y)
