"""The recurrent estimator, which remembers how each patch moved against the homography.

Parallax and moving objects leave each patch off the homography by a residual that changes slowly. A fit of one pair of
frames follows now one depth and now another, and that becomes jitter. So the mesh takes its fast part from the change
in each patch's residual, and only its slow part from the patches that the mask selects as the background.
"""

import torch
from torch import Tensor, nn

from nndvs.models.estimator.base import MAX_MOTION_PX, Estimate, Estimator, Stage, compute_confidence
from nndvs.models.estimator.fit import MeshFit, compute_squared_residual
from nndvs.models.estimator.half_tracker import HALF_HEIGHT, HALF_WIDTH, PATCH_SAMPLES, Downsampler, HalfTracker
from nndvs.models.estimator.mask import SUPPORT_CHANNELS, Mask
from nndvs.models.estimator.matcher import Descriptors
from nndvs.models.estimator.windows import SearchWindows
from nndvs.models.grid import PATCH_COLUMNS, PATCH_COUNT, PATCH_ROWS, VERTEX_COUNT, register_constants

DESCRIPTOR_SIZE = 16
MASK_WIDTH = 32
LOCAL_WIDTH = 16
MEMORY_CHANNELS = 8
MEMORY_DECAY = 0.6
# The fraction of the mesh's local part that lasts to the next frame. The rest decays, so errors cannot accumulate.
LOCAL_DECAY = 0.75
TRACKING_STEP_COUNTS = (2, 1)
MAX_RESIDUAL_PX = 16.0
TENSOR_SCALE = 16  # keeps small weights, and their products with small residuals, normal in fp16
# Training on generated scenes drives gates far below this, where they make the fit sensitive to noise in real footage
# and are subnormal in fp16. The value was chosen on real clips, and applies outside training.
MIN_GATE = 2.0**-9
# Compression can give a tripod shot a high logit, but only with a faint motion. Their product, in percent of the frame,
# stays under 0.6 there, and is above 1 on most frames of a calm hand-held shot.
MIN_MOTION_EVIDENCE = 0.7
PREDICTION_COUNT = 5
# Added to the squared residuals, the mismatch and the texture before their logarithm. Smaller values are noise.
MAGNITUDE_FLOORS = (0.01,) * PREDICTION_COUNT + (0.002, 0.01, 0.01, 0.005)
# A patch's change in residual has half its weight where the patch's gate equals this sum over those magnitudes. So a
# stable, well-textured patch counts even if it is not background, unless the mask rejects it firmly.
CHANGE_PENALTIES = (0, 0.01, 0, 0, 0, 5, 0.1, 0, 0)


class RecurrentEstimator(Estimator):
    """A coarse stage and two tracking stages, with one fit each.

    Its own state is each patch's flow and residual in the previous frame, the mesh's local part, and a learned memory.
    """

    magnitude_floors: Tensor
    change_penalties: Tensor
    local_gains: Tensor

    def __init__(self) -> None:
        state_shapes = {
            "flows": (1, 2, 2, PATCH_COUNT),
            "local": (1, 1, 2, VERTEX_COUNT),
            "memory": (1, 1, MEMORY_CHANNELS, PATCH_COUNT),
        }
        descriptors = Descriptors(8, 24, DESCRIPTOR_SIZE, stem_stride=2)
        fit = MeshFit(iteration_count=5, min_eigenvalue=1 / 16, full_weight=TENSOR_SCALE)
        super().__init__(descriptors, SearchWindows(PATCH_SAMPLES), fit, (HALF_WIDTH, HALF_HEIGHT), state_shapes)
        self.downsampler = Downsampler()
        self.tracker = HalfTracker()
        self.position_embedding = nn.Parameter(0.1 * torch.randn(1, DESCRIPTOR_SIZE, PATCH_COLUMNS, PATCH_ROWS))
        tracking_channels = MASK_WIDTH + len(MAGNITUDE_FLOORS) + 2
        input_channels = (
            DESCRIPTOR_SIZE + 4 + SUPPORT_CHANNELS + MEMORY_CHANNELS,
            tracking_channels + SUPPORT_CHANNELS,
            tracking_channels,
        )
        # Each stage's first gate weights the fit. In the first two stages, the other gates choose where the next stage
        # starts. In the last, they weight the residuals around each vertex, and write the memory.
        logit_counts = (3, 2, 2 + MEMORY_CHANNELS)
        self.masks = nn.ModuleList(
            Mask(channels, MASK_WIDTH, LOCAL_WIDTH, count)
            for channels, count in zip(input_channels, logit_counts, strict=True)
        )
        self.classifier = nn.Sequential(nn.Conv2d(2 * MASK_WIDTH, 32, 1), nn.ReLU(), nn.Conv2d(32, 3, 1))
        register_constants(
            self,
            magnitude_floors=torch.tensor(MAGNITUDE_FLOORS).view(1, 1, -1, 1),
            local_gains=torch.tensor([1 - LOCAL_DECAY, 1]).view(1, 2, 1, 1),
            change_penalties=torch.tensor(CHANGE_PENALTIES).view(1, 1, -1, 1),
        )

    def round_weights(self) -> None:
        """Round to values that both fp16 and int8, with a scale for each filter, represent exactly."""
        for layer in self.modules():
            if not isinstance(layer, nn.Conv2d):
                continue
            filters = layer.weight.detach().flatten(1)
            is_stem = layer is self.descriptors.stem
            if is_stem:
                filters -= filters.mean(1, keepdim=True)
            max_magnitudes, max_indices = filters.abs().max(1, keepdim=True)
            # A step of 4 significant bits and a level of 7 make fp16's 11.
            mantissas, exponents = torch.frexp(max_magnitudes.clamp(min=1e-2) / 127)
            steps = torch.ldexp((mantissas * 16).round() / 16, exponents)
            levels = (filters / steps).round().clamp(-127, 127)
            levels.scatter_(1, max_indices, 127 * filters.gather(1, max_indices).sign())
            if is_stem:  # Otherwise brightness outweighs the detail of snow or sky.
                levels.scatter_add_(1, levels.abs().argmin(1, keepdim=True), -levels.sum(1, keepdim=True))
            filters.copy_(levels * steps)

    def score_motion(self, motion_logit: Tensor, motion: Tensor) -> Tensor:
        return motion_logit * motion.abs().mean((2, 3), keepdim=True) - MIN_MOTION_EVIDENCE

    def encode_frame(self, frame: Tensor) -> tuple[Tensor, Tensor]:
        frame = self.downsampler(frame)
        return frame, self.descriptors(frame)

    def estimate_motion(
        self, previous_frame: Tensor, queries: Tensor, frame: Tensor, keys: Tensor, *state: Tensor
    ) -> Estimate:
        flows, local, memory = state
        previous_flow = flows[:, :1]
        previous_residual = flows[:, 1:]
        flow, quality = self.matcher(queries, keys)
        features = torch.cat([quality, self.support(flow.detach(), 3.0), (flow.detach() * 0.25).tanh(), memory], 2)
        hidden = queries + self.position_embedding
        hidden, logits = self.masks[0](hidden, features)
        gates = logits.sigmoid()
        coefficients = self.fit(None, flow, self.isotropic_tensor * TENSOR_SCALE * gates[:, :, :1])
        fitted = self.fit.evaluate_at_patches(coefficients)
        start = fitted + (flow - fitted) * gates[:, :, 1:2] + previous_residual * gates[:, :, 2:]
        stages = [Stage(flow, self.isotropic_tensor, logits[:, :, :1], fitted, start)]

        shift = (fitted.detach().mean(3, keepdim=True) * 0.5 + 0.5).floor()
        shift_px = shift * 2
        windows = self.windows(frame.transpose(2, 3), shift)
        template = self.tracker.build_template(previous_frame)
        tensor = template.structure_tensor
        scaled_tensor = tensor * TENSOR_SCALE
        for index, step_count in enumerate(TRACKING_STEP_COUNTS):
            start = start.detach()
            fitted = fitted.detach()
            offset, mismatch = self.tracker(template, windows, start - shift_px, step_count)
            flow = offset + shift_px
            predictions = torch.cat([fitted, fitted + previous_residual.detach(), start, previous_flow], 1)
            residuals = torch.cat([flow - predictions, flow], 1).clamp(-MAX_RESIDUAL_PX, MAX_RESIDUAL_PX)
            distances = compute_squared_residual(scaled_tensor, residuals).reshape(-1, 1, PREDICTION_COUNT, PATCH_COUNT)
            magnitudes = torch.cat([distances, mismatch, template.texture], 2) + self.magnitude_floors
            residual = residuals[:, :1]
            parts = [magnitudes.log() * 0.35, residual.tanh()]
            if index == 0:
                parts.append(self.support(residual, 0.5))
            hidden, logits = self.masks[index + 1](hidden, torch.cat(parts, 2))
            gates = logits.sigmoid() if self.training else logits.sigmoid().clamp(min=MIN_GATE)
            coefficients = self.fit(coefficients.detach(), residual, scaled_tensor * gates[:, :, :1])
            fitted = self.fit.evaluate_at_patches(coefficients)
            residual = flow - fitted
            start = flow - residual * gates[:, :, 1:2]
            stages.append(Stage(flow, tensor, logits[:, :, :1], fitted, start))

        residual = residual.clamp(-MAX_RESIDUAL_PX, MAX_RESIDUAL_PX)
        local_weight = gates[:, :, 1:2]
        change_penalty = (magnitudes * self.change_penalties).sum(2, keepdim=True)
        weights = torch.cat([local_weight, local_weight / (local_weight + change_penalty)], 1)
        averages = self.fit.average_residuals(
            torch.cat([residual, residual - previous_residual], 1), scaled_tensor * weights
        )
        local = local * LOCAL_DECAY + (averages * self.local_gains).sum(1, keepdim=True)
        homography = self.fit.evaluate_at_vertices(coefficients)
        logits = self.classifier(torch.cat([hidden.mean((2, 3), keepdim=True), hidden.amax((2, 3), keepdim=True)], 1))
        confidence = compute_confidence(logits[:, :1])
        gain = confidence.detach()
        return Estimate(
            mesh_px=(homography + local).clamp(-MAX_MOTION_PX, MAX_MOTION_PX),
            pair_mesh_px=homography + averages[:, :1],
            confidence_logit=logits[:, :1],
            confidence=confidence,
            motion_logit=logits[:, 1:2],
            stages=stages,
            state=(
                torch.cat([flow, residual], 1) * gain,
                local * gain,
                (memory * MEMORY_DECAY + gates[:, :, 2:]) * gain,
            ),
            cut_logit=logits[:, 2:],
        )
