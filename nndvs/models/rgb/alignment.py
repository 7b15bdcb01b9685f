"""The compact regressor's alignment of adjacent frames: Gauss-Newton steps, with networks that weight each cell.

Plain convolutions do not reach sub-pixel accuracy when trained on two cores, so the geometry is built in. A motion is
the eight terms of a small homography, [pairs, 8], in half frame widths.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.models.grid import register_constants

WIDTH = 256
HEIGHT = 144
ASPECT = WIDTH / HEIGHT
CELL_COLUMNS = 16
CELL_ROWS = 9
CELL_COUNT = CELL_COLUMNS * CELL_ROWS
TERM_COUNT = 8
FEATURE_CHANNELS = 7
STATE_CHANNELS = 8
HIDDEN_CHANNELS = 32
SQUARING_COUNT = 11
# Unrelated images match in under 2% of their detail, and adjacent frames of a selfie in over 25%.
ZERO_CONFIDENCE_MATCH = 0.04
FULL_CONFIDENCE_MATCH = 0.15
# Each stage's downsampling factor and, for each of its fits, the residual in its pixels that halves a cell's weight.
STAGES = ((8, (1.5,)), (8, (0.5,)), (4, (0.5, 0.25)), (2, (0.3,)), (1, (0.4, 0.2, 0.12)))
SEARCH_DOWNSAMPLING = 4
SEARCH_RADIUS_X = 12
SEARCH_RADIUS_Y = 8


def _get_pixel_centers(count: int) -> Tensor:
    """Return the centers of `count` pixels that span [-1, 1]."""
    return (torch.arange(count) + 0.5) * (2 / count) - 1


def _split_channels(maps: Tensor, count: int) -> tuple[Tensor, ...]:
    return torch.split(maps, [1] * count, 1)


def _compute_monomials(values: Tensor) -> Tensor:
    return torch.stack([torch.ones_like(values), values, values * values], -1)


def build_term_polynomials() -> Tensor:
    """Return [TERM_COUNT, 2, 3, 3]: each term's x and y offsets, in half frame widths, by powers of y and of x."""
    coefficients = torch.zeros(TERM_COUNT, 2, 3, 3)
    inverse_aspect = 1 / ASPECT
    terms: list[list[tuple[int, int, int, float]]] = [
        [(0, 0, 0, 1)],  # shift x
        [(1, 0, 0, 1)],  # shift y
        [(0, 1, 0, -inverse_aspect), (1, 0, 1, 1)],  # roll
        [(0, 0, 1, 1), (1, 1, 0, inverse_aspect)],  # zoom
        [(0, 1, 0, 1)],  # rolling-shutter skew
        [(1, 1, 0, 1)],  # rolling-shutter stretch
        [(0, 0, 2, 1), (0, 0, 0, -1 / 3), (1, 1, 1, inverse_aspect)],  # keystone x
        [(0, 1, 1, 1), (1, 2, 0, inverse_aspect), (1, 0, 0, -inverse_aspect / 3)],  # keystone y
    ]
    for term, entries in enumerate(terms):
        for axis, y_power, x_power, value in entries:
            coefficients[term, axis, y_power, x_power] = value
    return coefficients


def _build_gaussian_matrix(output_size: int, input_size: int, sigma: float) -> Tensor:
    """Return [output_size, input_size] for Gaussian resampling, with `sigma` in output pixels."""
    distances = _get_pixel_centers(output_size)[:, None] - _get_pixel_centers(input_size)
    weights = (-0.5 * (distances * output_size / 2 / sigma) ** 2).softmax(1)
    return weights * (weights > 1e-6)  # subnormals are slow


class LinearSolver(nn.Module):
    """Solves positive definite systems, for which ONNX has no op. Each squaring doubles the Jacobi iterations."""

    identity: Tensor
    augmented_identity: Tensor

    def __init__(self) -> None:
        super().__init__()
        register_constants(self, identity=torch.eye(TERM_COUNT), augmented_identity=torch.eye(TERM_COUNT + 1))

    def forward(self, matrix: Tensor, vector: Tensor) -> Tensor:
        # This scale puts the eigenvalues below 2, so that the iteration converges.
        diagonal = (matrix * self.identity).sum(2, keepdim=True) * (-TERM_COUNT / 2)
        embedding = self.augmented_identity[:, :TERM_COUNT]
        iteration = self.augmented_identity + embedding @ (torch.cat([matrix, -vector[:, :, None]], 2) / diagonal)
        for _ in range(SQUARING_COUNT):
            iteration = iteration @ iteration
        return iteration[:, :TERM_COUNT, TERM_COUNT]


class BandPassFilter(nn.Module):
    """Downsamples gray frames and removes their low frequencies, which change with exposure."""

    downsample_rows: Tensor
    downsample_columns: Tensor
    blur_rows: Tensor
    blur_columns: Tensor

    def __init__(self, downsampling: int) -> None:
        super().__init__()
        height = HEIGHT // downsampling
        width = WIDTH // downsampling
        register_constants(
            self,
            downsample_rows=_build_gaussian_matrix(height, HEIGHT, 0.7),
            downsample_columns=_build_gaussian_matrix(width, WIDTH, 0.7).T,
            blur_rows=_build_gaussian_matrix(height, height, 4),
            blur_columns=_build_gaussian_matrix(width, width, 4).T,
        )

    def forward(self, gray: Tensor) -> Tensor:
        downsampled = self.downsample_rows @ gray @ self.downsample_columns
        return downsampled - self.blur_rows @ downsampled @ self.blur_columns


class ShiftSearch(nn.Module):
    """Finds the whole-pixel shift with the highest correlation, to initialize motions too large for gradients."""

    diagonals: Tensor
    shifts: Tensor

    def __init__(self) -> None:
        super().__init__()
        width = WIDTH // SEARCH_DOWNSAMPLING
        shifts_x = torch.arange(-SEARCH_RADIUS_X, SEARCH_RADIUS_X + 1)
        shifts_y = torch.arange(-SEARCH_RADIUS_Y, SEARCH_RADIUS_Y + 1)
        column_offsets = torch.arange(width) - torch.arange(width)[:, None]
        shifts = torch.cartesian_prod(shifts_y, shifts_x).flip(1) * (2 / width)
        register_constants(
            self,
            diagonals=(column_offsets.reshape(-1, 1) == shifts_x).float(),
            shifts=F.pad(shifts, (0, TERM_COUNT - 2)),
        )

    def forward(self, previous: Tensor, current: Tensor) -> Tensor:
        # Compress the contrast, so that bright objects do not dominate.
        previous, current = (frame[:, 0] / (frame[:, 0].abs() + 4) for frame in (previous, current))
        zeros = 0 * current[:, :SEARCH_RADIUS_Y]  # an exported Pad op would hide the shapes from `nndvs inspect`
        padded = torch.cat([zeros, current, zeros], 1)
        height = HEIGHT // SEARCH_DOWNSAMPLING
        shifted = torch.stack([padded[:, top : top + height] for top in range(2 * SEARCH_RADIUS_Y + 1)], 1)
        scores = ((previous.transpose(1, 2)[:, None] @ shifted).flatten(2) @ self.diagonals).flatten(1)
        # If nothing correlates, the smallest shift has the highest score.
        return self.shifts[(scores - self.shifts.abs().sum(1)).argmax(1)]


class WeightedFit(nn.Module):
    """Weights each cell by how well it and its neighbors match, and solves for an update of the motion."""

    stored_attribute_names: ClassVar = {"local_layer": "local", "global_layer": "overall", "output_layer": "verdict"}

    term_fields: Tensor
    term_products: Tensor
    squared_positions: Tensor

    def __init__(self, tolerance_px: float) -> None:
        super().__init__()
        self.solver = LinearSolver()
        self.local_layer = nn.Conv2d(FEATURE_CHANNELS + STATE_CHANNELS, HIDDEN_CHANNELS, 3, padding=1)
        self.global_layer = nn.Conv2d(HIDDEN_CHANNELS, HIDDEN_CHANNELS, 1)
        self.output_layer = nn.Conv2d(HIDDEN_CHANNELS, 1 + STATE_CHANNELS, 1)
        for parameter in self.output_layer.parameters():
            parameter.data[0] = 0
        self.log_tolerance = nn.Parameter(torch.tensor([tolerance_px]).log())
        # Each term's regularization toward zero. Frames without texture should give a pure shift.
        self.log_stiffness = nn.Parameter(torch.tensor([0.003, 0.003, 0.02, 0.05, 0.1, 0.1, 0.1, 0.1]).log())
        y = _get_pixel_centers(CELL_ROWS)
        x = _get_pixel_centers(CELL_COLUMNS)
        fields = (_compute_monomials(y) @ build_term_polynomials() @ _compute_monomials(x).T).flatten(2)
        outer = torch.einsum("iac,jbc->abcij", fields, fields).flatten(3)
        register_constants(
            self,
            term_fields=fields.flatten(1),
            term_products=torch.cat([outer[0, 0], outer[0, 1] + outer[1, 0], outer[1, 1]]),
            squared_positions=torch.stack(torch.meshgrid(y * y, x * x, indexing="ij"))[None],
        )

    def forward(
        self, moments: Tensor, texture: Tensor, motion_px: Tensor, update_px: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a new update and state. `moments` are taken at `motion_px`, and `update_px` is the previous fit's."""
        # Per-cell means of products of the gradients x and y and the temporal difference t.
        xx, xy, yy, xt, yt, tt, unaligned_error = _split_channels(moments, 7)
        dx, dy = _split_channels((update_px @ self.term_fields).view(-1, 2, CELL_ROWS, CELL_COLUMNS), 2)
        rhs_x = xt - xx * dx - xy * dy
        rhs_y = yt - xy * dx - yy * dy
        photometric_error = (tt - dx * (xt + rhs_x) - dy * (yt + rhs_y)).relu() + 1e-3
        determinant = xx * yy - xy * xy
        residual = (yy + 0.05) * rhs_x * rhs_x - 2 * xy * rhs_x * rhs_y + (xx + 0.05) * rhs_y * rhs_y
        residual = residual.relu() / (determinant + 0.05 * (xx + yy + 0.05))
        error_features = [residual + 1e-3, photometric_error, (unaligned_error + 1e-3) / photometric_error]
        log_features = torch.cat([*error_features, determinant.relu() + 0.01, texture], 1).log()
        hidden = self.local_layer(torch.cat([log_features / 3, self.squared_positions + 0 * texture, state], 1)).relu()
        outputs = self.output_layer((hidden + self.global_layer(hidden.mean((2, 3), keepdim=True))).relu())
        tolerance = (2 * self.log_tolerance).exp()
        weights = 2 * outputs[:, :1].sigmoid() * tolerance / (tolerance + residual + photometric_error / 8)
        weighted_moments = (moments[:, :5] * weights).flatten(1)
        stiffness = self.log_stiffness.exp()
        matrix = (weighted_moments[:, : 3 * CELL_COUNT] @ self.term_products).view(-1, TERM_COUNT, TERM_COUNT)
        matrix = matrix + self.solver.identity * stiffness
        vector = weighted_moments[:, 3 * CELL_COUNT :] @ self.term_fields.T - stiffness * motion_px
        return self.solver(matrix, vector), outputs[:, 1:].tanh()


class AlignmentStage(nn.Module):
    """Warps the later frame onto the earlier one at one resolution, and fits the remaining motion."""

    identity_grid: Tensor
    grid_rows: Tensor
    grid_columns: Tensor
    interior_mask: Tensor
    gradient_kernels: Tensor
    pool_rows: Tensor
    pool_columns: Tensor

    def __init__(self, downsampling: int, tolerances_px: tuple[float, ...]) -> None:
        super().__init__()
        self.height = HEIGHT // downsampling
        self.width = WIDTH // downsampling
        self.fits = nn.ModuleList(WeightedFit(tolerance_px) for tolerance_px in tolerances_px)
        self.log_noise = nn.Parameter(torch.zeros(1))
        y = _compute_monomials(_get_pixel_centers(self.height))
        x = _compute_monomials(_get_pixel_centers(self.width))
        identity = torch.zeros(2, 3, 3)
        identity[0, 0, 1] = 1
        identity[1, 1, 0] = 1
        polynomials = build_term_polynomials() * torch.tensor([1, ASPECT]).view(2, 1, 1)
        kernel = torch.tensor([1.0, 6, 1])[:, None] * torch.tensor([-1.0, 0, 1]) / 16
        register_constants(
            self,
            identity_grid=(identity @ x.T).permute(1, 2, 0).flatten(),
            grid_rows=y,
            grid_columns=(polynomials @ x.T).permute(0, 2, 3, 1).flatten(1),
            interior_mask=F.pad(torch.ones(self.height - 2, self.width - 2), (1, 1, 1, 1)),
            gradient_kernels=torch.stack([kernel, kernel.T])[:, None] / 2,
            pool_rows=_build_gaussian_matrix(CELL_ROWS, self.height, 0.4),
            pool_columns=_build_gaussian_matrix(CELL_COLUMNS, self.width, 0.4).T,
        )

    def forward(self, previous: Tensor, current: Tensor, motion: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        """Return the new motion and state, and the fraction of the detail that matched before this update."""
        grid = self.grid_rows @ (motion @ self.grid_columns + self.identity_grid).view(-1, 3, 2 * self.width)
        grid = grid.view(-1, self.height, self.width, 2)
        warped = F.grid_sample(current, grid, align_corners=False)
        # The gradient kernels' taps must lie inside both frames.
        extent = grid.detach().abs().permute(0, 3, 1, 2)
        valid_mask = ((1 - torch.maximum(extent[:, :1], extent[:, 1:])) * (self.height / 2) - 1).clamp(0, 1)
        gradients = F.conv2d((previous + warped).detach(), self.gradient_kernels, padding=1)
        x, y = _split_channels(gradients * (valid_mask * self.interior_mask), 2)
        t = (previous - warped) * valid_mask
        unaligned = previous - current
        factors = [(x, x), (x, y), (y, y), (x, t), (y, t), (t, t), (unaligned, unaligned)]
        moments = self.pool_rows @ torch.cat([(first * second) @ self.pool_columns for first, second in factors], 1)
        # Normalize, so that all cells have equal weight except those dominated by noise.
        texture = moments[:, :1] + moments[:, 2:3] + 0.3 * self.log_noise.exp()
        moments = moments / texture
        motion_px = motion * (self.width / 2)
        update_px = torch.zeros_like(motion)
        for fit in self.fits:
            update_px, state = fit(moments, texture, motion_px, update_px, state)
        detail = moments[:, :1] + moments[:, 2:3]
        error = moments[:, 5:6]
        matched_fraction = (detail / (1 + error * error)).sum((2, 3)) / (detail.sum((2, 3)) + 1)
        return motion + update_px * (2 / self.width), state, matched_fraction


class Alignment(nn.Module):
    """Estimates the motion between adjacent frames, coarse to fine."""

    stored_attribute_names: ClassVar = {"classifier": "judge"}

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.ModuleDict({str(downsampling): BandPassFilter(downsampling) for downsampling, _ in STAGES})
        self.search = ShiftSearch()
        self.stages = nn.ModuleList(AlignmentStage(*stage) for stage in STAGES)
        self.classifier = nn.Sequential(
            nn.Linear(STATE_CHANNELS, HIDDEN_CHANNELS), nn.ReLU(), nn.Linear(HIDDEN_CHANNELS, 1)
        )

    def forward(self, gray: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Align `gray`, [N, frames, HEIGHT, WIDTH] in [0, 255].

        Return each adjacent pair's motion, the confidence in it, and the probability that the camera moved and not
        only foreground objects.
        """
        pairs = {}
        for key, band_pass in self.filters.items():
            downsampling = int(key)
            filtered = band_pass(gray)
            size = (HEIGHT // downsampling, WIDTH // downsampling)
            pairs[downsampling] = [frames.reshape(-1, 1, *size) for frames in (filtered[:, :-1], filtered[:, 1:])]
        motion = self.search(*pairs[SEARCH_DOWNSAMPLING])
        state = motion[:, :1, None, None] * motion.new_zeros(STATE_CHANNELS, CELL_ROWS, CELL_COLUMNS)
        for (downsampling, _), stage in zip(STAGES, self.stages, strict=True):
            motion, state, matched_fraction = stage(*pairs[downsampling], motion, state)
        # A learned confidence would drop whenever much of the view moves, and each drop makes the output jump.
        match_range = FULL_CONFIDENCE_MATCH - ZERO_CONFIDENCE_MATCH
        confidence = ((matched_fraction.detach() - ZERO_CONFIDENCE_MATCH) / match_range).clamp(0, 1)
        return motion, confidence, (4 * self.classifier(state.mean((2, 3))) + 2).sigmoid()
