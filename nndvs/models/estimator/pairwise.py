"""The pairwise estimator, which the weights and checkpoints of commit 39d8480 need.

Its networks see one pair of frames at full size, and fixed rules add what the previous pair shows.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from nndvs.models.estimator.base import MAX_MOTION_PX, Estimate, Estimator, Stage, compute_confidence
from nndvs.models.estimator.continuity import Tracks, compute_motion_logit, compute_tracking_quality, update_correction
from nndvs.models.estimator.fit import MeshFit, compute_squared_residual
from nndvs.models.estimator.mask import Mask
from nndvs.models.estimator.matcher import Descriptors
from nndvs.models.estimator.tracker import PatchTracker, Template, round_keeping_sums, square
from nndvs.models.estimator.windows import SearchWindows
from nndvs.models.grid import (
    FRAME_HEIGHT,
    FRAME_WIDTH,
    PATCH_COUNT,
    PATCH_PX,
    VERTEX_COUNT,
    build_lattice_px,
    get_frame_size_px,
    register_constants,
)

DESCRIPTOR_SIZE = 32
MASK_WIDTH = 32
# The scale of an inlier's residual after the coarse stage, and after each tracking stage.
COARSE_SCALE_PX = 2.0
TRACKING_SCALES_PX = (0.7, 0.3)


class PairwiseEstimator(Estimator):
    """Two tracking stages of two steps each, and two fits after every stage."""

    stored_class_name = "Estimator"
    stored_attribute_names: ClassVar = {"classifier": "judge"}
    patches_px: Tensor
    half_frame_px: Tensor

    def __init__(self) -> None:
        state_shapes = {"patches": (1, 1, 3, PATCH_COUNT), "correction": (1, 1, 2, VERTEX_COUNT)}
        descriptors = Descriptors(16, 32, DESCRIPTOR_SIZE, stem_stride=4)
        fit = MeshFit(iteration_count=9)
        super().__init__(descriptors, SearchWindows(PATCH_PX), fit, (FRAME_HEIGHT, FRAME_WIDTH), state_shapes)
        self.trackers = nn.ModuleList([PatchTracker(radius_px=4), PatchTracker(radius_px=2)])
        input_channels = (DESCRIPTOR_SIZE + 13, MASK_WIDTH + 17, MASK_WIDTH + 17)
        self.masks = nn.ModuleList(Mask(channels, MASK_WIDTH, MASK_WIDTH, logit_count=2) for channels in input_channels)
        self.classifier = nn.Sequential(nn.Conv2d(MASK_WIDTH + 2, 16, 1), nn.ReLU(), nn.Conv2d(16, 1, 1))
        register_constants(
            self, patches_px=build_lattice_px(PATCH_PX)[None, None], half_frame_px=get_frame_size_px()[None, None] / 2
        )

    def round_weights(self) -> None:
        """Make each stem filter sum to exactly zero in fp16, or brightness outweighs the detail of snow or sky."""
        filters = self.descriptors.stem.weight.detach().flatten(1)
        centered = filters - filters.mean(1, keepdim=True)
        filters.copy_(round_keeping_sums(centered, 2 ** float(centered.abs().max().log2().ceil() - 10)))

    def encode_frame(self, frame: Tensor) -> tuple[Tensor, Tensor]:
        frame = frame * (1 / 32)
        # Without its mean, a dark or flat frame keeps its faint detail in fp16. A rounded mean subtracts exactly.
        frame = frame - (frame.mean(3, keepdim=True).mean(2, keepdim=True) * 16).floor() / 16
        return frame, self.descriptors(frame).transpose(2, 3)

    def estimate_motion(
        self, previous_frame: Tensor, queries: Tensor, frame: Tensor, keys: Tensor, *state: Tensor
    ) -> Estimate:
        flow, quality = self.matcher(queries, keys)
        features = torch.cat(
            [quality, self._describe_support(flow.detach(), 3.0), self._locate_patches(flow.detach())], 2
        )
        hidden, logits = self.masks[0](queries, features)
        weight = logits[:, :, :1].sigmoid()
        coefficients = self.fit(None, flow, self.isotropic_tensor * weight)
        coefficients, fitted = self._refit(coefficients, flow, self.isotropic_tensor, weight, COARSE_SCALE_PX)
        stages = [Stage(flow, self.isotropic_tensor, logits[:, :, :1], fitted, fitted)]

        shift = (fitted.detach().mean(3, keepdim=True) + 0.5).floor()
        windows = self.windows(frame, shift)
        previous_windows = self.windows(previous_frame)
        offset = fitted.detach() - shift
        for index, scale_px in enumerate(TRACKING_SCALES_PX):
            tracker = self.trackers[index]
            assert isinstance(tracker, PatchTracker)
            template = tracker.build_template(previous_windows)
            tensor = template.structure_tensor
            start, _ = tracker(template, windows, offset)
            offset, mismatch = tracker(template, windows, start)
            flow = offset + shift
            residual = flow - fitted.detach()
            features = self._describe_tracking(template, mismatch, offset - start, residual, scale_px)
            hidden, logits = self.masks[index + 1](hidden, torch.cat([features, self._locate_patches(flow)], 2))
            weight = logits[:, :, :1].sigmoid() / (1 + 10 * mismatch)
            coefficients = self.fit(coefficients.detach(), residual, tensor * weight)
            coefficients, fitted = self._refit(coefficients, flow, tensor, weight, scale_px)
            stages.append(Stage(flow, tensor, logits[:, :, :1], fitted, fitted))

        residual = (flow - fitted).clamp(-16, 16)
        squared_residual = compute_squared_residual(tensor, residual)
        local_weight = logits[:, :, 1:].sigmoid() / (1 + squared_residual)
        mesh = self.fit.compute_mesh(coefficients, residual, tensor * local_weight).clamp(-MAX_MOTION_PX, MAX_MOTION_PX)
        mean_weights = torch.cat([weight / (1 + 4 * squared_residual), weight], 2).mean(3, keepdim=True)
        log_weights = (mean_weights.reshape(-1, 2, 1, 1).detach() + 1e-3).log()
        confidence_logit = self.classifier(torch.cat([hidden.mean((2, 3), keepdim=True), log_weights], 1))
        confidence = compute_confidence(confidence_logit)

        tracks = Tracks(flow, fitted, tensor, compute_tracking_quality(template, mismatch))
        patches, correction = update_correction(self.fit, mesh, tracks, confidence, *state)
        motion_logit = compute_motion_logit(tracks, confidence)
        return Estimate(
            mesh + correction, mesh, confidence_logit, confidence, motion_logit, stages, (patches, correction)
        )

    def _refit(
        self, coefficients: Tensor, flow: Tensor, structure_tensor: Tensor, weight: Tensor, scale_px: float
    ) -> tuple[Tensor, Tensor]:
        """Fit again with less weight on the outliers. Return the coefficients, and their flow at the patches."""
        residual = (flow - self.fit.evaluate_at_patches(coefficients)).clamp(-24, 24)
        weight = weight / (1 + compute_squared_residual(structure_tensor, residual) / scale_px**2)
        coefficients = self.fit(coefficients, residual, structure_tensor * weight)
        return coefficients, self.fit.evaluate_at_patches(coefficients).clamp(-MAX_MOTION_PX, MAX_MOTION_PX)

    def _describe_support(self, flow: Tensor, scale_px: float) -> Tensor:
        moments = self.support(flow.clamp(-60 * scale_px, 60 * scale_px), scale_px)
        fraction = moments[:, :, :1]
        return torch.cat([fraction, fraction.log(), moments[:, :, 1:] / fraction * 2], 2)

    def _locate_patches(self, flow: Tensor) -> Tensor:
        """Return each patch's destination, how far that is beyond the frame's edge, and the log of its distance."""
        destination = (flow + self.patches_px).abs()
        beyond_edge = ((destination - self.half_frame_px) / PATCH_PX + 0.75).clamp(0, 1)
        log_distance = (flow.abs().sum(2, keepdim=True) + 0.5).log() / 2
        return torch.cat([destination / self.half_frame_px, beyond_edge, log_distance], 2)

    def _describe_tracking(
        self, template: Template, mismatch: Tensor, step: Tensor, residual: Tensor, scale_px: float
    ) -> Tensor:
        tensor = template.structure_tensor
        residual = residual.clamp(-16, 16)
        distances = [compute_squared_residual(tensor, residual), square(step).sum(2, keepdim=True)]
        determinant = tensor[:, :, :1] * tensor[:, :, 2:] - square(tensor[:, :, 1:2])
        magnitudes = torch.cat([template.variance, template.sharpness, mismatch, *distances, determinant.relu()], 2)
        return torch.cat([(magnitudes + 2e-3).log() / 2 + 1, self._describe_support(residual, scale_px)], 2)
