"""Sub-pixel patch tracking (Lucas-Kanade) from matrix products alone. It has no parameters."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.models.grid import PATCH_COUNT, PATCH_PX, register_constants

WINDOW_PX = 2 * PATCH_PX
SAMPLES_PER_SIDE = PATCH_PX // 2
MAX_OFFSET_PX = 8.0
MIN_VARIANCE = 1e-3  # that of one gray level, at 32 levels to the unit
MAX_STEP_PX = 3.0
MAX_GRADIENT = 6.0
# Each filter has this gain, and the derivative filter its square in addition, or the squares of a dark patch would be
# subnormal in fp16. It is a power of two, so it changes no float32 result; a larger one would overflow their sums.
FILTER_GAIN = 2
SAMPLE_SCALE = FILTER_GAIN**2
VARIANCE_SCALE = SAMPLE_SCALE**2


def square(values: Tensor) -> Tensor:
    """Square `values` as a product: ONNX Runtime's power is ten times slower."""
    return values * values


def evaluate_tent(distance: Tensor) -> Tensor:
    """Return the weight of linear interpolation at `distance`, in samples."""
    return torch.relu(1 - distance.abs())


def round_keeping_sums(filters: Tensor, step: float) -> Tensor:
    """Round `filters` to multiples of `step`, so that the rounding errors along the last axis cancel."""
    sums = (filters.cumsum(-1) / step).round() * step
    return sums.diff(prepend=torch.zeros_like(sums[..., :1]))


def solve_2x2(xx: Tensor, xy: Tensor, yy: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Solve symmetric, well-damped 2x2 systems. The two unknowns are stacked on axis 2."""
    return torch.cat([yy * x - xy * y, xx * y - xy * x], 2) / (xx * yy - xy * xy)


def transpose_patches(values: Tensor) -> Tensor:
    """Convert between the tracker's [N, PATCH_COUNT, k, 1] and the fits' [N, 1, k, PATCH_COUNT]."""
    return values.permute(0, 3, 2, 1)


@dataclass
class Template:
    """The previous frame's patches at one blur."""

    values: Tensor  # [N, PATCH_COUNT, 1, samples], with zero mean and unit variance
    descent: Tensor  # [N, PATCH_COUNT, 2, samples]: maps a difference in values to a step in pixels
    structure_tensor: Tensor  # [N, 1, 3, PATCH_COUNT]: xx, xy and yy, divided by their trace
    sharpness: Tensor  # [N, 1, 1, PATCH_COUNT]: that trace
    variance: Tensor  # [N, 1, 1, PATCH_COUNT]


class PatchTracker(nn.Module):
    """Tracks every patch through a tent filter. A larger `radius_px` converges from further, and less exactly."""

    filters: Tensor
    knots: Tensor
    row_filters: Tensor
    column_filters: Tensor

    def __init__(self, radius_px: int) -> None:
        super().__init__()
        centers = PATCH_PX / 2 + 0.5 + 2 * torch.arange(SAMPLES_PER_SIDE)
        distances = (centers[:, None] - torch.arange(WINDOW_PX)) / radius_px
        derivative = evaluate_tent(distances + 0.5 / radius_px) - evaluate_tent(distances - 0.5 / radius_px)
        # Between two knots, the shifted filters are a linear blend of those at the knots.
        knots = torch.arange(-MAX_OFFSET_PX - 0.5, MAX_OFFSET_PX + 1)
        shifted = evaluate_tent(distances[:, :, None] + knots / radius_px) / radius_px * FILTER_GAIN
        register_constants(
            self,
            filters=torch.cat([evaluate_tent(distances), derivative * SAMPLE_SCALE]) / radius_px * FILTER_GAIN,
            knots=knots.view(1, 1, 1, -1),
            row_filters=shifted.flatten(0, 1),
            column_filters=shifted.transpose(0, 1).flatten(0, 1),
        )

    def build_template(self, windows: Tensor) -> Template:
        """Prepare the previous frame's `windows`, [N, PATCH_COUNT, WINDOW_PX, WINDOW_PX], for tracking."""
        # The quarters of the result are the blurred patch, its derivatives along y and x, and one that is unused.
        # As rows of one matrix, all the patches take one product and not one each.
        rows = F.linear(windows, self.filters).transpose(2, 3)
        filtered = F.linear(rows.reshape(-1, 1, PATCH_COUNT * 2 * SAMPLES_PER_SIDE, WINDOW_PX), self.filters)
        quarters = filtered.reshape(-1, 2 * PATCH_COUNT, SAMPLES_PER_SIDE, 2 * SAMPLES_PER_SIDE).transpose(2, 3)
        patches = quarters.reshape(-1, PATCH_COUNT, 4, SAMPLES_PER_SIDE**2)[:, :, :3]
        patches = patches - patches.mean(3, keepdim=True)
        variance = square(patches[:, :, :1]).mean(3, keepdim=True) + MIN_VARIANCE * VARIANCE_SCALE
        patches = patches * variance.rsqrt()
        # Fine patterns that the samples miss would otherwise have gradients beyond fp16 once squared.
        gradients = patches[:, :, 1:].clamp(-MAX_GRADIENT * SAMPLE_SCALE, MAX_GRADIENT * SAMPLE_SCALE)
        dy = gradients[:, :, :1]
        dx = gradients[:, :, 1:]
        xx, xy, yy = ((a * b).mean(3, keepdim=True) for a, b in ((dx, dx), (dx, dy), (dy, dy)))
        sharpness = xx + yy + 2e-3 * VARIANCE_SCALE
        xx, xy, yy = (moment / sharpness for moment in (xx, xy, yy))
        return Template(
            values=patches[:, :, :1],
            descent=solve_2x2(xx + 0.02, xy, yy + 0.02, dx, dy) / (sharpness * (1 / SAMPLE_SCALE)),
            structure_tensor=transpose_patches(torch.cat([xx, xy, yy], 2)),
            sharpness=transpose_patches(sharpness) * (1 / VARIANCE_SCALE),
            variance=transpose_patches(variance) * (1 / VARIANCE_SCALE),
        )

    def forward(self, template: Template, windows: Tensor, offset_px: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step from `offset_px` [N, 1, 2, PATCH_COUNT]. Return the new offsets, and the mismatch before it."""
        offset_px = offset_px.clamp(-MAX_OFFSET_PX, MAX_OFFSET_PX)
        blend = evaluate_tent(transpose_patches(offset_px) - self.knots)
        columns = F.linear(blend[:, :, :1], self.column_filters).reshape(-1, PATCH_COUNT, WINDOW_PX, SAMPLES_PER_SIDE)
        rows = F.linear(blend[:, :, 1:], self.row_filters).reshape(-1, PATCH_COUNT, SAMPLES_PER_SIDE, WINDOW_PX)
        samples = (rows @ windows @ columns).reshape(-1, PATCH_COUNT, 1, SAMPLES_PER_SIDE**2)
        samples = samples - samples.mean(3, keepdim=True)
        variance = square(samples).mean(3, keepdim=True) + MIN_VARIANCE * VARIANCE_SCALE
        difference = template.values - samples * variance.rsqrt()
        step_px = transpose_patches((template.descent * difference).mean(3, keepdim=True))
        mismatch = transpose_patches(square(difference).mean(3, keepdim=True))
        return offset_px + step_px.clamp(-MAX_STEP_PX, MAX_STEP_PX), mismatch
