"""The optimal warps for one span of frames.

The output's motion is linear in the warps, so the least squared acceleration inside the margin is a quadratic
program over a homography's eight modes. The local residual, which no homography explains, is filtered without
constraints.

Distance is in percent of the frame, and time in ticks of 1/30 s.
"""

from dataclasses import dataclass
from typing import Self

import clarabel
import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import splu

from nndvs.geometry import (
    ASPECT_POWERS,
    LOCAL_LIMIT,
    MODE_MATRIX,
    MODES,
    build_gradient_matrices,
    build_term_meshes,
    get_vertex_positions,
)
from nndvs.runtime.offline.motion_sequence import MotionSequence

ZOOM_INDEX = MODES.index("zoom")
# The maximum displacement of the frame's edge by each mode. Zoom would crop the image, and the later modes distort it.
MODE_LIMITS = np.array([50, 50, 25, 2.5, 0.38, 0.38, 1.3, 1.3])
SKEW_INDEX = MODES.index("skew")
# The solver's duality gap in each pass. The first pass only finds the warps to linearize about.
PASS_TOLERANCES = (1e-2, 1e-6)


@dataclass(frozen=True)
class PathConfig:
    """The weights of the cost function."""

    centering_ticks: tuple[float, ...]  # the time constant with which each mode returns to the center
    damping_ticks: float = 1000  # the time constant with which the output's velocity decays
    # The weight of the distance traveled near a fast pan. An overshoot counts twice, and the pan adds a constant.
    travel_weight: float = 0


_LOCAL_CONFIG = PathConfig(centering_ticks=(2.5,))


def get_outward_signs(grid: tuple[int, int]) -> np.ndarray:
    """Return [2, vertices]: the sign of a move out of the frame for a vertex on an edge, and 0 for the others."""
    return np.asarray(np.trunc(2 * get_vertex_positions(*grid)))


@dataclass(frozen=True)
class _AffineMap:
    """`matrix @ x + offset`."""

    matrix: sparse.csr_array
    offset: np.ndarray

    @classmethod
    def with_fixed_prefix(cls, matrix: sparse.csr_array, offset: np.ndarray | float, prefix: np.ndarray) -> Self:
        """Return the map of the rest of x, when x starts with `prefix`."""
        return cls(matrix[:, len(prefix) :], offset + matrix[:, : len(prefix)] @ prefix)


class SpanSolver:
    """Solves for the warps of `span`, which has no cut, inside the margin that `crop` leaves."""

    def __init__(self, span: MotionSequence, crop: float) -> None:
        confidences = span.confidences[1:]
        self.grid = span.grid
        self.crop = crop
        self.frame_count = len(confidences) + 1
        self.margin = max(50 - 50 * crop + span.overscan_percent, 0.01)
        self.margin_reductions = span.margin_reductions
        self.ticks = np.clip(span.intervals_s[1:] * 30, 1 / 16, 4)
        self.motion_weights = np.where(confidences > 0.1, confidences, 0)
        self.motions = span.motions[1:] / np.maximum(confidences, 0.1)[:, None, None]
        self.to_mesh = build_term_meshes(*self.grid) / span.aspect**ASPECT_POWERS @ np.linalg.inv(MODE_MATRIX)
        self.to_modes = np.linalg.pinv(self.to_mesh)
        # Each mode's RMS displacement of the interior vertices, in square pixels.
        is_interior = ~get_outward_signs(self.grid).any(0)
        axis_scales = np.array([1, span.aspect])[:, None, None]
        displacements = self.to_mesh.reshape(2, -1, len(MODES))[:, is_interior] / axis_scales
        self.mode_scales = np.sqrt(np.square(displacements).sum(0).mean(0))
        self.motion_gradients = np.stack([self.motions @ matrix for matrix in build_gradient_matrices(*self.grid)])

    def solve(self, config: PathConfig, fixed_warps: np.ndarray) -> np.ndarray:
        """Return [frames, 2, vertices] warps that start with `fixed_warps`, which may be empty."""
        fixed_warps = fixed_warps.reshape(len(fixed_warps), len(self.to_mesh)).astype(float)
        fixed_modes = fixed_warps @ self.to_modes.T
        fixed_local = fixed_warps - fixed_modes @ self.to_mesh.T
        crop_offsets = (self.crop - 1) * 100 * get_vertex_positions(*self.grid)
        coupling = self._build_coupling()
        mode_warps = np.zeros((self.frame_count, len(MODES)))
        warps = np.zeros((self.frame_count, *crop_offsets.shape))
        # A warp changes where the next motion is sampled. Each pass linearizes that about the previous pass's warps.
        for tolerance in PASS_TOLERANCES:
            motions = self.motions + self._compute_motion_change(crop_offsets + warps[:-1])
            motions = motions.reshape(self.frame_count - 1, -1)
            mode_motions = motions @ self.to_modes.T
            local_warps = self._solve_local(motions - mode_motions @ self.to_mesh.T, fixed_local)
            mode_motions -= np.matvec(coupling, mode_warps[:-1])
            mode_warps = self._solve_modes(mode_motions, coupling, config, fixed_modes, local_warps, tolerance)
            warps = (mode_warps @ self.to_mesh.T + local_warps).reshape(warps.shape)
        return warps

    def _build_coupling(self) -> np.ndarray:
        """Return [steps, modes, modes]: each motion's derivative by the warp. A roll moves a shifted image sideways."""
        mode_meshes = self.to_mesh.T.reshape(len(MODES), 2, -1)
        changes = (self._compute_motion_change(mesh).reshape(self.frame_count - 1, -1) for mesh in mode_meshes)
        coupling = np.stack([change @ self.to_modes.T for change in changes], 2)
        # The other terms would make the matrix dense, and the second pass accounts for them.
        coupling[:, 2:] = 0
        coupling[:, :, ZOOM_INDEX + 1 :] = 0
        return coupling

    def _compute_motion_change(self, offsets: np.ndarray) -> np.ndarray:
        """Return how the motion differs at points that are `offsets` [..., 2, vertices] away from the vertices."""
        return np.asarray(
            self.motion_gradients[0] * offsets[..., :1, :] + self.motion_gradients[1] * offsets[..., 1:, :]
        )

    def _build_output_motion(self, motions: np.ndarray, coupling: np.ndarray, fixed: np.ndarray) -> _AffineMap:
        """Return the output's motions as a map of the warps after `fixed`. `coupling` is [steps, width, width]."""
        step_count, width = coupling.shape[:2]
        blocks = sparse.csr_array(sparse.bsr_array((coupling, np.arange(step_count), np.arange(step_count + 1))))
        drop_last_frame = sparse.eye_array(step_count * width, self.frame_count * width)
        matrix = sparse.csr_array(blocks @ drop_last_frame - _build_difference_matrix(self.frame_count, width))
        return _AffineMap.with_fixed_prefix(matrix, motions, fixed)

    def _build_cost(
        self, output_motion: _AffineMap, scales: np.ndarray, config: PathConfig, fixed: np.ndarray
    ) -> tuple[sparse.csc_array, np.ndarray]:
        """Return P and q of x'Px / 2 + q'x, where x holds each frame's warp after `fixed`."""
        width = len(scales)
        ticks = self.ticks
        weights = self.motion_weights

        def build_diagonal(per_frame: np.ndarray, per_mode: np.ndarray = scales) -> sparse.dia_array:
            return sparse.diags_array(np.outer(per_frame, per_mode).ravel())

        acceleration = _build_difference_matrix(self.frame_count - 1, width) @ build_diagonal(1 / ticks, np.ones(width))
        motion_penalties = [
            build_diagonal(weights[1:] * weights[:-1] / np.sqrt(ticks[1:])) @ acceleration,
            build_diagonal(weights / np.sqrt(ticks) / config.damping_ticks),
        ]
        warp_penalties = [
            # Where the motion is unknown, the warp stays constant.
            build_diagonal((1 - weights) * 0.3 / np.sqrt(ticks)) @ _build_difference_matrix(self.frame_count, width),
            build_diagonal(np.sqrt(np.append(ticks[0], ticks)), scales / np.square(config.centering_ticks)),
        ]
        motion_penalty = sparse.vstack(motion_penalties)
        motion_residual = _AffineMap(motion_penalty @ output_motion.matrix, motion_penalty @ output_motion.offset)
        warp_residual = _AffineMap.with_fixed_prefix(sparse.vstack(warp_penalties, "csr"), 0, fixed)
        hessian = sparse.csc_array(
            motion_residual.matrix.T @ motion_residual.matrix + warp_residual.matrix.T @ warp_residual.matrix
        )
        hessian.eliminate_zeros()
        linear_term = motion_residual.matrix.T @ motion_residual.offset + warp_residual.matrix.T @ warp_residual.offset
        return hessian, linear_term

    def _solve_local(self, motions: np.ndarray, fixed: np.ndarray) -> np.ndarray:
        output_motion = self._build_output_motion(motions, np.zeros((len(motions), 1, 1)), fixed)
        hessian, linear_term = self._build_cost(output_motion, np.ones(1), _LOCAL_CONFIG, fixed)
        limit = min(LOCAL_LIMIT, self.margin / 4)
        warps = -splu(hessian).solve(linear_term)
        # One factor for each frame keeps its warp free of any homography, so the next span can separate the two.
        return np.vstack([fixed, warps / (1 + (np.abs(warps).max(1, keepdims=True) / limit) ** 4) ** 0.25])

    def _solve_modes(
        self,
        motions: np.ndarray,
        coupling: np.ndarray,
        config: PathConfig,
        fixed: np.ndarray,
        local_warps: np.ndarray,
        tolerance: float,
    ) -> np.ndarray:
        output_motion = self._build_output_motion(motions.ravel(), coupling, fixed.ravel())
        hessian, linear_term = self._build_cost(output_motion, self.mode_scales, config, fixed.ravel())
        constraints, limits = self._build_constraints(local_warps[len(fixed) :])
        # One slack variable bounds the magnitude of each shift, roll and zoom. Their sum is the distance traveled.
        is_similarity = np.arange(motions.size) % len(MODES) <= ZOOM_INDEX
        matrix = output_motion.matrix[is_similarity]
        offset = output_motion.offset[is_similarity]
        slack = sparse.eye_array(is_similarity.sum())
        travel_weights, end_gradient = self._weigh_travel(motions, config)
        linear_term += end_gradient[len(fixed) :].ravel()
        solution = _solve_quadratic_program(
            sparse.block_diag([hessian, 0 * slack]),
            np.append(linear_term, travel_weights.ravel()[is_similarity] + 1e-9),
            sparse.block_array([[constraints, None], [matrix, -slack], [-matrix, -slack]]),
            np.concatenate([limits, -offset, offset]),
            tolerance,
        )
        return np.vstack([fixed, solution[: len(linear_term)].reshape(-1, len(MODES))])

    def _weigh_travel(self, motions: np.ndarray, config: PathConfig) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights [steps, modes] of the distance traveled, and a linear cost [frames, modes] of the warps.

        The weights grow with the maximum low-pass filtered speed within three seconds. Offsets at the span's ends would
        shorten a pan and use up the margin, so the linear cost cancels that gain.
        """
        tick = float(np.median(self.ticks))
        scales = self.motion_weights[:, None] * self.mode_scales
        velocities = ndimage.gaussian_filter1d(motions * scales / tick, 15 / tick, axis=0)
        pan_speeds = ndimage.maximum_filter1d(np.abs(velocities), round(180 / tick), axis=0)
        weights = pan_speeds**3 * scales * config.travel_weight
        weights[:, ZOOM_INDEX + 1 :] = 0
        end_gradient = np.zeros((self.frame_count, len(MODES)))
        end_gradient[[0, -1]] = (weights * np.sign(velocities))[[0, -1]] * [[-1], [1]]
        return weights, end_gradient

    def _build_constraints(self, local_warps: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """Return A and b of Ax <= b."""
        frame_count = len(local_warps)
        outward_signs = get_outward_signs(self.grid)
        # A homography keeps edges straight, so it is enough to constrain each edge's two corners.
        is_corner = outward_signs.all(0)
        axes, corners = np.nonzero(outward_signs * is_corner)
        signs = outward_signs[axes, corners]
        corner_rows = signs[:, None] * self.to_mesh.reshape(2, -1, len(MODES))[axes, corners]
        outward_offsets = local_warps.reshape(frame_count, 2, -1) * outward_signs
        is_on_edge = outward_signs[axes] == signs[:, None]
        margins = self.margin - np.where(is_on_edge, outward_offsets[:, axes], -np.inf).max(2)
        if self.margin_reductions is not None:
            # A negative margin on opposite sides could leave the problem without a solution.
            margins = np.maximum(margins - self.margin_reductions[-frame_count:].reshape(frame_count, -1), 0)
        # Anisotropy is the norm of skew and stretch, so two diagonal rows make their bounds an octagon.
        skew, stretch = np.eye(len(MODES))[SKEW_INDEX : SKEW_INDEX + 2] / np.sqrt(2)
        limited_modes = np.vstack([np.eye(len(MODES))[ZOOM_INDEX:], skew + stretch, skew - stretch])
        mode_limits = np.append(MODE_LIMITS[ZOOM_INDEX:], [MODE_LIMITS[SKEW_INDEX]] * 2)
        frame_rows = sparse.csr_array(np.vstack([corner_rows, limited_modes, -limited_modes]))
        constraints = sparse.kron(sparse.eye_array(frame_count), frame_rows, "csr")
        limits = np.hstack([margins, np.tile(mode_limits, (frame_count, 2))])
        # Zooming in would add margin, so the mean zoom is constrained to keep the field of view of `crop`.
        mean_zoom = sparse.csr_array(np.tile([-limited_modes[0], limited_modes[0]], frame_count) / frame_count)
        return sparse.vstack([constraints, mean_zoom]), np.append(limits, [0.02, 0.02])


def _build_difference_matrix(frame_count: int, width: int) -> sparse.csr_array:
    """Return the first difference over `frame_count` consecutive frames of `width` values."""
    shape = ((frame_count - 1) * width, frame_count * width)
    return sparse.diags_array([-1.0, 1.0], offsets=[0, width], shape=shape, format="csr")


def _solve_quadratic_program(
    hessian: sparse.sparray, linear_term: np.ndarray, constraints: sparse.sparray, limits: np.ndarray, tolerance: float
) -> np.ndarray:
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.max_threads = 1
    settings.tol_gap_abs = tolerance
    settings.tol_gap_rel = tolerance
    settings.tol_feas = min(tolerance, 1e-4)
    settings.iterative_refinement_enable = False
    # A smooth path's cost is tiny, and the solver's tolerances are absolute.
    cost = (sparse.triu(hessian * 1e3, format="csc"), linear_term * 1e3)
    cones = [clarabel.NonnegativeConeT(len(limits))]
    return np.array(clarabel.DefaultSolver(*cost, constraints.tocsc(), limits, cones, settings).solve().x)
