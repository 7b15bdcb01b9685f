"""The NNDVS paper's path smoother: it maps a window of motions to the newest frame's warp, and has no state.

A linear filter over the window computes most of the warp, in float. The UNet sees the window normalized to unit RMS,
and its correction is multiplied by that RMS. So int8 rounds only a correction, and zero motion gives exactly zero warp.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.geometry import LOCAL_LIMIT, MODES
from nndvs.models.grid import VERTEX_COUNT, register_constants
from nndvs.models.smoothers.base import Smoother
from nndvs.models.smoothers.field import FIELD_COLUMNS, FIELD_ROWS, FieldFit, reshape_to_grid, upsample_field
from nndvs.models.smoothers.modes import clamp_with_excess
from nndvs.models.smoothers.shots import ShotMask

PRESET_CHANNELS = {"unet": 16, "paper": 64}  # of the first stage
STAGE_COUNT = 4
ATTENTION_REDUCTION = 8
DEFAULT_WINDOW = 15
MIN_WINDOW = 2
MAX_WINDOW = 64
# The largest offset of the frame's edge for each mode, in percent. Zoom loses field of view, and the last four distort.
MODE_LIMITS = (50.0, 50.0, 25.0, 2.5, 0.55, 0.55, 0.6, 0.6)
# The UNet's input is clipped at this multiple of the window's RMS, which fixes its int8 step.
INPUT_LIMIT = 4.0
# Motions that are all below LOW_MOTION_PERCENT are scaled up, or their squares would be subnormal in fp16.
LOW_MOTION_PERCENT = 1 / 8
LOW_MOTION_SCALE = 128


def _get_spatial_size(features: Tensor) -> list[int]:
    """Return the height and width as Python integers, which a tracer records as constants."""
    return [int(length) for length in features.shape[2:]]


class ChannelAttention(nn.Module):
    """Squeeze and excitation: scales each channel by a gate computed from all channels' means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(channels, channels // ATTENTION_REDUCTION, 1)
        self.excite = nn.Conv2d(channels // ATTENTION_REDUCTION, channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        means = F.avg_pool2d(features, _get_spatial_size(features))
        gates: Tensor = self.excite(self.squeeze(means).relu()).sigmoid()
        return features * gates


class ConvBlock(nn.Module):
    """Two convolutions. ReLU6 keeps the int8 step small, and keeps any input within the calibrated range."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.first = nn.Conv2d(in_channels, out_channels, 3, stride, 1)
        self.second = nn.Conv2d(out_channels, out_channels, 3, 1, 1)

    def forward(self, features: Tensor) -> Tensor:
        return F.relu6(self.second(F.relu6(self.first(features))))


class UNet(nn.Module):
    """Upsamples channels on the mesh to the field's size, and maps them to a field of x and y.

    A bundle's quantization.json names layers by these attributes.
    """

    dither: Tensor

    def __init__(self, in_channels: int, base_channels: int, attention: bool) -> None:
        super().__init__()
        stages = list(pairwise(base_channels << stage for stage in range(STAGE_COUNT)))
        self.encoder = nn.ModuleList([ConvBlock(in_channels, base_channels)])
        self.encoder.extend(ConvBlock(fine, coarse, stride=2) for fine, coarse in stages)
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in stages)
        self.attention = nn.ModuleList(ChannelAttention(coarse) if attention else nn.Identity() for _, coarse in stages)
        self.decoder = nn.ModuleList(ConvBlock(coarse, fine) for fine, coarse in stages)
        self.head = nn.Conv2d(base_channels, 2, 1, bias=False)
        for layer in _list_convolutions(self):
            nn.init.kaiming_normal_(layer.weight)
        nn.init.normal_(self.head.weight, std=0.01)
        # A pan has the same int8 error in every cell. One quantization step of dither lets that error average out.
        phases = torch.arange(FIELD_ROWS)[:, None] * 0.56984 + torch.arange(FIELD_COLUMNS) * 0.75488
        register_constants(self, dither=(phases.frac() - 0.5)[None, None] * (2 * INPUT_LIMIT / 255))

    def forward(self, grid: Tensor) -> Tensor:
        features = upsample_field(grid) + self.dither
        skips = []
        for block in self.encoder:
            features = block(features)
            skips.append(features)
        for stage in reversed(range(STAGE_COUNT - 1)):
            upsampled = upsample_field(F.relu6(self.narrow[stage](features)), _get_spatial_size(skips[stage]))
            features = self.decoder[stage](self.attention[stage](torch.cat([upsampled, skips[stage]], 1)))
        field: Tensor = self.head(features)
        return field


def _list_convolutions(*modules: nn.Module) -> list[nn.Conv2d]:
    return [layer for module in modules for layer in module.modules() if isinstance(layer, nn.Conv2d)]


class UNetSmoother(Smoother):
    """`preset` is a key of `PRESET_CHANNELS`, `window` counts motions, and `attention` enables channel attention."""

    mode_limits: Tensor
    is_shape_mode: Tensor
    axis_signs: Tensor
    outward_signs: Tensor

    def __init__(self, preset: str = "unet", window: int = DEFAULT_WINDOW, attention: bool = True) -> None:
        super().__init__()
        if not MIN_WINDOW <= window <= MAX_WINDOW:
            raise ValueError(f"`window` must be in [{MIN_WINDOW}, {MAX_WINDOW}], got {window}.")
        self.config = {"preset": preset, "window": window, "attention": attention}
        self.name = preset
        self.window = window
        self.shot_mask = ShotMask(window, self.current_index)
        self.fit = FieldFit()
        self.unet = UNet(2 * window + 2, PRESET_CHANNELS[preset], attention)
        # Training starts from low-pass filters: one for each mode, and one for the local residual. They decay slowly
        # for shift and roll, and quickly for the modes that use up the margin or distort.
        decays = torch.tensor([0.8, 0.8, 0.72, 0.2, 0.62, 0.45, 0.45, 0.55, 0.6])[:, None]
        ages = torch.arange(window, 0, -1)
        taps = decays**ages * (1 - (ages / (window + 1)) ** 3)
        self.mode_taps = nn.Parameter(taps[:-1].reshape(1, 1, len(MODES), window).clone())
        self.local_taps = nn.Parameter(taps[-1].reshape(1, window, 1, 1).clone())
        register_constants(
            self,
            mode_limits=torch.tensor(MODE_LIMITS).view(1, 1, -1, 1),
            is_shape_mode=(torch.arange(len(MODES)) >= 2).view(1, 1, -1, 1),
            axis_signs=torch.tensor([[1], [-1]]).expand(1, 1, 2, VERTEX_COUNT),
            outward_signs=self.algebra.vertices.sign(),
        )

    def get_quantizable_weights(self) -> list[Tensor]:
        """Exclude the head and the attention: they are tiny, and their errors do not average out."""
        return [layer.weight for layer in _list_convolutions(self.unet.encoder, self.unet.narrow, self.unet.decoder)]

    def round_weights(self) -> None:
        """Round to the fp16 values nearest to the int8 levels."""
        for layer in _list_convolutions(self.unet):
            step = layer.weight.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-9) / 127
            layer.weight.copy_(((layer.weight / step).round() * step).half())

    def forward(
        self, motions: Tensor, confidences: Tensor, intervals: Tensor, crop: Tensor, aspect: Tensor
    ) -> tuple[Tensor]:
        is_in_shot = self.shot_mask(motions, confidences)
        motions = self._equalize_motions(motions * is_in_shot, confidences * is_in_shot, intervals * is_in_shot)
        # The crop's vertices are nearer the center than the frame's, so roll and zoom move them less.
        motions = motions + (motions - motions.mean(3, keepdim=True)) * (crop - 1)
        warp, _ = self.predict_warp(motions, crop, aspect)
        return (warp,)

    def _equalize_motions(self, motions: Tensor, confidences: Tensor, intervals: Tensor) -> Tensor:
        """Compensate lost motion and dropped frames with the window's mean velocity, so that a pan stays uniform."""
        ticks = (intervals * 30).clamp(max=4)
        is_filled = (ticks * 64).clamp(max=1)
        filled_count = is_filled.sum(1, keepdim=True).clamp(min=1)
        tracked_ticks = confidences * ticks
        # Capped at the mean, a few long intervals barely change the typical one.
        capped_ticks = torch.minimum(ticks, ticks.sum(1, keepdim=True) / filled_count)
        typical_tick = (capped_ticks.sum(1, keepdim=True) / filled_count).clamp(min=0.01)
        total_motion = motions.sum(1, keepdim=True)
        velocity = total_motion / torch.maximum(tracked_ticks.sum(1, keepdim=True), typical_tick * (self.window / 2))
        return motions + (is_filled * typical_tick - tracked_ticks) * velocity

    def predict_warp(self, motions: Tensor, crop: Tensor, aspect: Tensor) -> tuple[Tensor, Tensor]:
        """Return the warp for evenly spaced `motions`, and the UNet's contribution to it as a field."""
        algebra = self.algebra
        margin = ((1 - crop) * 50).clamp(min=0.01)
        aspect_factors = algebra.compute_aspect_factors(aspect.clamp(0.25, 4))
        peak = motions.abs().amax((2, 3), keepdim=True).amax(1, keepdim=True)
        scale = (LOW_MOTION_SCALE - LOW_MOTION_SCALE * (peak * (1 / LOW_MOTION_PERCENT)).floor()).clamp(min=1)
        scaled_motions = motions * scale
        scaled_rms = (scaled_motions * scaled_motions).mean((2, 3), keepdim=True).mean(1, keepdim=True).sqrt()
        rms = scaled_rms / scale
        # An extra mesh encodes the motion's RMS relative to the margin.
        relative_rms = (rms / (rms + margin / 8) - 0.5) * INPUT_LIMIT * self.axis_signs
        window = torch.cat([(motions / (rms + 0.002)).clamp(-INPUT_LIMIT, INPUT_LIMIT), relative_rms], 1)
        scaled_field = self.unet(reshape_to_grid(window)) * scaled_rms
        correction = self.fit(scaled_field) / scale
        modes = (algebra.project_to_modes(motions, aspect_factors) * self.mode_taps).sum(3, keepdim=True)
        local = algebra.compute_local_residual((motions * self.local_taps).sum(1, keepdim=True) + correction)
        modes = modes + algebra.project_to_modes(correction, aspect_factors)
        return self.constrain_warp(modes, local, aspect_factors, margin), scaled_field / scale

    def constrain_warp(self, modes: Tensor, local: Tensor, aspect_factors: Tensor, margin: Tensor) -> Tensor:
        """Return the mesh of `modes` plus the residual `local`, within their limits and `margin`."""
        modes, _ = clamp_with_excess(modes, -1 * self.mode_limits, self.mode_limits)
        shape = self.algebra.build_mesh(modes * self.is_shape_mode, aspect_factors)
        shape = shape + local.clamp(-LOCAL_LIMIT, LOCAL_LIMIT)
        # An inward edge offset counts as an outward one. Otherwise training would zoom in to gain margin.
        limits, reduction = self.algebra.compute_shift_limits(shape.abs() * self.outward_signs, margin)
        shift, _ = clamp_with_excess(modes[:, :, :2], -1 * limits[:, :, 2:], limits[:, :, :2])
        return shape * (1 - reduction) + shift
