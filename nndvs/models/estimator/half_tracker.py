"""Lucas-Kanade tracking on a band-limited frame of half the size. It has no parameters.

That frame is transposed, [N, 1, HALF_WIDTH, HALF_HEIGHT], so that its patches are in column order.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.models.estimator.tracker import MAX_OFFSET_PX, MAX_STEP_PX, round_keeping_sums, square, transpose_patches
from nndvs.models.grid import FRAME_HEIGHT, FRAME_WIDTH, PATCH_COUNT, PATCH_PX, register_constants

HALF_WIDTH = FRAME_WIDTH // 2
HALF_HEIGHT = FRAME_HEIGHT // 2
PATCH_SAMPLES = PATCH_PX // 2
WINDOW_SAMPLES = 2 * PATCH_SAMPLES
TEMPLATE_MARGIN = 2  # samples around a patch that its gradients read
KNOT_STEP_PX = 0.5
# The downsampling filter. Frequencies above 0.25 cycles a pixel would alias, and their aliases move wrongly.
CUTOFF = 0.19
FILTER_SIGMA_PX = 2.5
FILTER_PADDING_PX = 4
BANDWIDTH = 0.4  # in cycles a sample, that the interpolation assumes
DAMPING = 0.01
# These scales keep faint detail above fp16's smallest normal value, and sums of squares below its largest.
GRAY_LEVELS_PER_UNIT = 8
GRADIENT_SCALE = 4
MAX_GRADIENT = 6.0 * GRADIENT_SCALE
MAX_DIFFERENCE = 8  # in standard deviations of the patch
MIN_VARIANCE = (0.5 / GRAY_LEVELS_PER_UNIT) ** 2
MIN_TRACE = 2e-3 * GRADIENT_SCALE**2


def build_downsampling_filters(size_px: int, padding_px: int = 0) -> Tensor:
    """Return [size_px / 2, size_px + 2 * padding_px]: windowed sinc filters of unit gain."""
    distances = torch.arange(0.5, size_px, 2)[:, None] - torch.arange(-padding_px, size_px + padding_px)
    filters = torch.sinc(2 * CUTOFF * distances) * torch.exp(-square(distances / FILTER_SIGMA_PX) / 2)
    filters = filters * (distances.abs() < FILTER_PADDING_PX + 1)
    return filters / filters.sum(1, keepdim=True)


def build_interpolation_filters(positions: Tensor, sample_count: int) -> Tensor:
    """Return [*positions.shape, sample_count]: the least-squares interpolation of a band-limited signal.

    Unlike a fixed kernel, it remains accurate near the first and last samples.
    """
    samples = torch.arange(sample_count, dtype=torch.float64)

    def compute_covariance(points: Tensor) -> Tensor:
        distances = points[..., None] - samples
        return 0.1 * torch.sinc(2 * BANDWIDTH * distances) + torch.exp(-square(distances) / 8) + 100

    covariance = compute_covariance(samples) + 1e-3 * torch.eye(sample_count)
    filters = compute_covariance(positions.double()) @ covariance.inverse()
    return filters / filters.sum(-1, keepdim=True)


def build_template_filters() -> Tensor:
    """Return the filters that map a transposed frame to a patch's values and its gradients along x and y."""
    size = PATCH_SAMPLES + 2 * TEMPLATE_MARGIN
    positions = torch.arange(PATCH_SAMPLES) + TEMPLATE_MARGIN
    identity = torch.eye(size)[positions]
    after = build_interpolation_filters(positions + 1 / 8, size)
    before = build_interpolation_filters(positions - 1 / 8, size)
    # Exact zero sums in fp16 keep brightness out of the gradients.
    derivative = round_keeping_sums((after - before).float() * 2 * GRADIENT_SCALE, 2**-8)
    along_x = torch.stack([identity, derivative, identity])
    along_y = torch.stack([identity, identity, derivative])
    filters = torch.einsum("kxi,kyj->kyxij", along_x, along_y).reshape(-1, 1, size, size)
    border = PATCH_SAMPLES // 2 - TEMPLATE_MARGIN  # Zero taps skip the frame's border, which saves two slices.
    return F.pad(filters, (border, 0, border, 0))


class Downsampler(nn.Module):
    """Maps frames [N, 1, FRAME_HEIGHT, FRAME_WIDTH] in gray levels to half-size frames of nearly zero mean."""

    column_filters: Tensor
    row_filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        register_constants(
            self,
            column_filters=build_downsampling_filters(PATCH_PX, FILTER_PADDING_PX)[:, None, None],
            row_filters=build_downsampling_filters(FRAME_HEIGHT) / GRAY_LEVELS_PER_UNIT,
        )

    def forward(self, frame: Tensor) -> Tensor:
        # Without its mean, a dark or flat frame keeps its faint detail in fp16. A rounded mean subtracts exactly.
        frame = frame - frame.mean(3, keepdim=True).mean(2, keepdim=True).floor()
        # Each channel is one of a block's columns. A single channel with stride 2 is far slower on every engine.
        blocks = F.conv2d(frame, self.column_filters, stride=(1, PATCH_PX), padding=(0, FILTER_PADDING_PX))
        return F.linear(blocks.permute(0, 3, 1, 2).reshape(-1, 1, HALF_WIDTH, FRAME_HEIGHT), self.row_filters)


@dataclass
class HalfTemplate:
    """The previous frame's patches."""

    values: Tensor  # [N, PATCH_COUNT, 1, samples], with zero mean
    difference_scale: Tensor  # [N, PATCH_COUNT, 1, 1]: maps MAX_DIFFERENCE standard deviations to 1
    descent: Tensor  # [N, PATCH_COUNT, 2, samples]: maps a scaled difference in values to a step in pixels
    structure_tensor: Tensor  # [N, 1, 3, PATCH_COUNT]: xx, xy and yy, divided by their trace
    texture: Tensor  # [N, 1, 3, PATCH_COUNT]: the inverse deviation, that trace, and the determinant


class HalfTracker(nn.Module):
    """Tracks every patch. It is invariant to a change in brightness and in contrast."""

    template_filters: Tensor
    knots: Tensor
    row_increments: Tensor
    column_increments: Tensor

    def __init__(self) -> None:
        super().__init__()
        offsets_px = torch.arange(-MAX_OFFSET_PX, MAX_OFFSET_PX + KNOT_STEP_PX, KNOT_STEP_PX)
        positions = torch.arange(PATCH_SAMPLES) + (PATCH_SAMPLES + offsets_px[:, None]) / 2
        filters = round_keeping_sums(build_interpolation_filters(positions, WINDOW_SAMPLES), 2**-10)
        # Between two knots the filters are a linear blend. That is a sum of ramps from -1 to 1, one for each
        # increment, after a first ramp that is always 1.
        increments = torch.cat([filters[:1] + filters[-1:], filters.diff(dim=0)]) / 2
        knots = offsets_px * 2 / KNOT_STEP_PX - 1
        knots[0] = -1024
        register_constants(
            self,
            template_filters=build_template_filters(),
            knots=knots.view(1, 1, 1, -1),
            row_increments=increments.flatten(1).T,
            column_increments=increments.transpose(1, 2).flatten(1).T,
        )

    def build_template(self, frame: Tensor) -> HalfTemplate:
        """Prepare the patches of the previous `frame` for tracking."""
        patches = F.conv2d(frame, self.template_filters, stride=PATCH_SAMPLES)
        patches = patches.permute(0, 2, 3, 1).reshape(-1, PATCH_COUNT, 3, PATCH_SAMPLES**2)
        patches = patches - patches.mean(3, keepdim=True)
        values = patches[:, :, :1]
        inverse_deviation = (square(values).mean(3, keepdim=True) + MIN_VARIANCE).rsqrt()
        normalized = values * inverse_deviation
        gradients = (patches[:, :, 1:] * inverse_deviation).clamp(-MAX_GRADIENT, MAX_GRADIENT)
        # A change in contrast is a multiple of the values, so gradients that are orthogonal to them ignore it.
        gradients = gradients - normalized * (gradients * normalized).mean(3, keepdim=True)
        dx = gradients[:, :, :1]
        dy = gradients[:, :, 1:]
        swapped = torch.cat([dy, dx], 2)
        diagonal = square(swapped).mean(3, keepdim=True)
        yy = diagonal[:, :, :1]
        xx = diagonal[:, :, 1:]
        trace = xx + yy + MIN_TRACE
        moments = torch.cat([xx, (dx * dy).mean(3, keepdim=True), yy], 2) / trace
        xy = moments[:, :, 1:2]
        damped = diagonal / trace + DAMPING
        determinant = damped[:, :, :1] * damped[:, :, 1:] - square(xy)
        # Two divisions, since the product of the divisors can be subnormal in fp16.
        descent = (gradients * damped - swapped * xy) / determinant / (trace * (1 / GRADIENT_SCALE / MAX_DIFFERENCE))
        return HalfTemplate(
            values=values,
            difference_scale=inverse_deviation * (1 / MAX_DIFFERENCE),
            descent=descent,
            structure_tensor=transpose_patches(moments),
            texture=transpose_patches(torch.cat([inverse_deviation, trace, determinant], 2)),
        )

    def forward(
        self, template: HalfTemplate, windows: Tensor, offset_px: Tensor, step_count: int
    ) -> tuple[Tensor, Tensor]:
        """Take steps from `offset_px` [N, 1, 2, PATCH_COUNT]. Return the offsets, and the mismatch before the last."""
        offset_px = transpose_patches(offset_px)
        for _ in range(step_count):
            difference = template.values - self._sample_windows(windows, offset_px)
            difference = ((difference - difference.mean(3, keepdim=True)) * template.difference_scale).clamp(-1, 1)
            step_px = (template.descent * difference).mean(3, keepdim=True)
            offset_px = offset_px + step_px.clamp(-MAX_STEP_PX, MAX_STEP_PX)
        return transpose_patches(offset_px), transpose_patches(difference.abs().mean(3, keepdim=True))

    def _sample_windows(self, windows: Tensor, offset_px: Tensor) -> Tensor:
        ramps = (offset_px * (2 / KNOT_STEP_PX) - self.knots).clamp(-1, 1)
        columns = F.linear(ramps[:, :, :1], self.column_increments)
        rows = F.linear(ramps[:, :, 1:], self.row_increments)
        samples = rows.reshape(-1, PATCH_COUNT, PATCH_SAMPLES, WINDOW_SAMPLES) @ windows
        samples = samples @ columns.reshape(-1, PATCH_COUNT, WINDOW_SAMPLES, PATCH_SAMPLES)
        return samples.reshape(-1, PATCH_COUNT, 1, PATCH_SAMPLES**2)
