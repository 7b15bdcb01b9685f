"""The mobile path smoother: a recurrent controller that maps recent motions and its previous warp to the next warp.

It steers a virtual camera. Each of a homography's eight modes has signals: motions relative to that camera, its
position in the margin, and running means. One small network, shared by the modes, sets a gain on each signal. The
weighted sum is the camera's acceleration, so zero motion gives exactly zero warp for any weights.

Time is in ticks of 1/30 s and distance in percent of the frame, which keeps values above fp16's subnormal range.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.geometry import LOCAL_LIMIT, MODES
from nndvs.models.grid import register_constants
from nndvs.models.smoothers.base import Smoother
from nndvs.models.smoothers.modes import clamp_with_excess
from nndvs.models.smoothers.shots import ShotMask

WINDOW = 15
# Time constants of the running means.
VELOCITY_MEAN_TICKS = (2.0, 6.0, 16.0, 45.0)
POSITION_MEAN_TICKS = (6.0, 24.0)
# Resonators track the phase of a walk, which is longer than the window at high frame rates.
RESONATOR_HZ = (0.6, 1.1, 1.8, 2.8)
RESONATOR_DAMPING = 0.5
MAX_RESONATOR_STEP = 1.2  # in radians per frame, below the integrator's stability limit
FEATURE_COUNT = 40
CONTEXT_SIZE = 9
HIDDEN_SIZE = 64
HIDDEN_STATE_SIZE = 12
MIXED_CHANNEL_COUNT = 6  # hidden channels that each mode passes to the other modes
COARSE_STEP = 1 / 32  # fp16 represents its multiples exactly up to 64
# The largest offset of the frame's edge for each mode. Zoom loses field of view, and the last four modes distort.
MODE_LIMITS = (50.0, 50.0, 25.0, 2.5, 0.7, 0.7)
KEYSTONE_LIMITS = {1: 0.6, 2: 1.3}  # by revision
# The change in the logits of the spring's damping and stiffness per unit of smoothness. It keeps the damping ratio.
SMOOTHNESS_SLOPES = (-2.0, -4.0)
DRAG_TICKS = 2.0
MAX_DRAG_LAG = 2.0  # a velocity, whose limit keeps the state bounded
FP16_STEPS_PER_UNIT = 2048  # between 0.5 and 1
LOCAL_SCALE = 16  # a power of two that keeps the local warp's steps above fp16's subnormal range
CONTROL_SCALE = 4  # the same for the terms of the control input, and small enough that their sum does not overflow


class MobileSmoother(Smoother):
    """The default smoother. `lookahead` is the number of future frames that it sees, in [0, WINDOW - 1].

    `revision` 2 adds the resonators, context weights for each mode, and the smoothness as a context feature. Weights
    files that store no revision have revision 1.
    """

    name = "mobile"
    window = WINDOW
    input_names = (*Smoother.input_names, "previous_warp", "local", "memory", "smoothness")
    output_names = ("warp", "next_local", "next_memory", "next_smoothness")
    # `smoothness` is state, so that a host that does not know it supplies zero, which is the default.
    state_pairs = tuple(zip(output_names, input_names[len(Smoother.input_names) :], strict=True))
    training_config: ClassVar = {"revision": 2}
    training_grid = (4, 4)  # No weight depends on the mesh, and a coarse one halves the time of a step.
    stored_class_name = "Smoother"
    stored_attribute_names: ClassVar = {
        "feature_projection": "probe",
        "input_projection": "read",
        "context_projection": "context",
        "mode_mixer": "share",
        "hidden_layer": "think",
        "local_taps": "local_window",
    }

    velocity_mean_ticks: Tensor
    position_mean_ticks: Tensor
    hidden_state_ticks: Tensor
    resonator_rates: Tensor
    mode_limits: Tensor
    is_shape_mode: Tensor
    span_mask: Tensor
    smoothness_slopes: Tensor

    def __init__(self, lookahead: int = 0, revision: int = 1) -> None:
        super().__init__()
        if not 0 <= lookahead < WINDOW:
            raise ValueError(f"`lookahead` must be in [0, {WINDOW - 1}], got {lookahead}.")
        self.config = {"lookahead": lookahead} | ({"revision": revision} if revision > 1 else {})
        self.lookahead = lookahead
        self.revision = revision
        # Values that accumulate over frames: position, velocity, the running means of both, the hidden state, and the
        # resonators' low-pass and band-pass outputs.
        resonator_sizes = [len(RESONATOR_HZ)] * 2 if revision > 1 else []
        mean_sizes = [len(VELOCITY_MEAN_TICKS), len(POSITION_MEAN_TICKS)]
        self.accumulator_sizes = [1, 1, *mean_sizes, HIDDEN_STATE_SIZE, *resonator_sizes]
        # Columns of `memory`, which has one row per mode: the accumulators' coarse and fine parts, the acceleration,
        # and the ticks since tracking was last lost.
        self.memory_sizes = [sum(self.accumulator_sizes)] * 2 + [1, 1]
        signal_count = WINDOW + sum(mean_sizes) + sum(resonator_sizes) + 4
        context_sizes = (CONTEXT_SIZE + 1, len(MODES) * HIDDEN_SIZE) if revision > 1 else (CONTEXT_SIZE, HIDDEN_SIZE)
        self.feature_projection = nn.Linear(signal_count, FEATURE_COUNT, bias=False)
        self.input_projection = nn.Linear(FEATURE_COUNT + HIDDEN_STATE_SIZE, HIDDEN_SIZE)
        self.context_projection = nn.Linear(*context_sizes, bias=False)
        self.mode_bias = nn.Parameter(0.3 * torch.randn(1, 1, len(MODES), HIDDEN_SIZE))
        self.mode_mixer = nn.Linear(len(MODES) * MIXED_CHANNEL_COUNT, HIDDEN_SIZE)
        self.hidden_layer = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.gains = nn.Linear(HIDDEN_SIZE, signal_count + 2, bias=False)
        self.mode_gains = nn.Parameter(torch.zeros(1, 1, len(MODES), signal_count + 2))
        self.local_gains = nn.Linear(HIDDEN_SIZE, 3)
        self.local_taps = nn.Parameter(torch.zeros(1, WINDOW, 1, 1))
        for weight in (self.gains.weight, self.local_gains.weight):
            nn.init.zeros_(weight)
        self.shot_mask = ShotMask(WINDOW, self.current_index)
        indices = torch.arange(WINDOW)
        span_starts = indices.clamp(max=self.current_index)[:, None]
        span_ends = indices.clamp(min=self.current_index)[:, None]
        register_constants(
            self,
            velocity_mean_ticks=torch.tensor(VELOCITY_MEAN_TICKS).view(1, 1, 1, -1),
            position_mean_ticks=torch.tensor(POSITION_MEAN_TICKS).view(1, 1, 1, -1),
            hidden_state_ticks=torch.logspace(0.3, 1.5, HIDDEN_STATE_SIZE).view(1, 1, 1, -1),
            resonator_rates=torch.tensor(RESONATOR_HZ).view(1, 1, 1, -1) * (2 * math.pi / 30),
            mode_limits=torch.tensor([*MODE_LIMITS, *[KEYSTONE_LIMITS[revision]] * 2]).view(1, 1, -1, 1),
            is_shape_mode=(torch.arange(len(MODES)) >= 2).view(1, 1, -1, 1),
            smoothness_slopes=torch.tensor(SMOOTHNESS_SLOPES).view(1, 1, 1, -1),
            # Row i selects the motions from index i to the current one, inclusive.
            span_mask=(indices >= span_starts) & (indices <= span_ends),
        )
        with torch.no_grad():
            # Training starts from a damped spring: soft for shift and roll, stiff for the other modes.
            self.mode_gains[0, 0, :, -2:] = torch.tensor([[-2.3, -4.5]] * 3 + [[-1.0, -2.5]] * 5)

    def make_initial_state(self) -> tuple[Tensor, ...]:
        vertex_count = self.algebra.vertex_count
        shapes = [(1, 2, vertex_count), (1, 4, vertex_count), (1, len(MODES), sum(self.memory_sizes)), (1, 1, 1)]
        return tuple(torch.zeros(1, *shape) for shape in shapes)

    def upgrade(self, config: Mapping[str, int]) -> "MobileSmoother":
        """Return a network with the lookahead and the revision in `config`. The weights that it adds start at zero.

        The weights of each motion keep their offset from the current frame, and are dropped if they leave the window.
        """
        upgraded = MobileSmoother(config["lookahead"], max(config.get("revision", 1), self.revision))
        shift = upgraded.lookahead - self.lookahead
        adds_resonators = upgraded.revision > self.revision
        weights = self.state_dict()
        resonator_index = WINDOW + len(VELOCITY_MEAN_TICKS) + len(POSITION_MEAN_TICKS) + 1
        for key, axis in (("feature_projection.weight", 1), ("gains.weight", 0), ("mode_gains", 3)):
            window, means, tail = weights[key].movedim(axis, -1).tensor_split([WINDOW, resonator_index], -1)
            means = F.pad(means, (0, 2 * len(RESONATOR_HZ) * adds_resonators))
            weights[key] = torch.cat([F.pad(window, (-shift, shift)), means, tail], -1).movedim(-1, axis)
        weights["local_taps"] = F.pad(weights["local_taps"], (0, 0, 0, 0, -shift, shift))
        if adds_resonators:
            context_weight = F.pad(weights["context_projection.weight"], (0, 1))
            weights["context_projection.weight"] = context_weight.repeat(len(MODES), 1)
        upgraded.load_state_dict(weights)
        return upgraded

    def forward(
        self,
        motions: Tensor,
        confidences: Tensor,
        intervals: Tensor,
        crop: Tensor,
        aspect: Tensor,
        previous_warp: Tensor,
        local: Tensor,
        memory: Tensor,
        smoothness: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        algebra = self.algebra
        current = slice(self.current_index, self.current_index + 1)
        # A cut gives the inputs and the state that the first frame of a stream has.
        is_in_shot = self.shot_mask(motions, confidences)
        motions, confidences = (values * is_in_shot for values in (motions, confidences))
        previous_warp, local, memory = (state * is_in_shot[:, current] for state in (previous_warp, local, memory))
        # Revision 1 was not trained with a softer spring, which makes it oscillate.
        smoothness = smoothness.clamp(-0.5, 0.5 if self.revision > 1 else 0)
        coarse, fine, acceleration, age = torch.split(memory, self.memory_sizes, 3)
        accumulators = torch.split(coarse + fine, self.accumulator_sizes, 3)
        position, velocity, velocity_means, position_means, hidden_state, *resonators = accumulators
        ticks = (intervals * 30).clamp(1 / 16, 4)
        tick = ticks[:, current]
        confidence = confidences[:, current]
        aspect = aspect.clamp(0.25, 4)
        # Round as fp16 would, so that every precision reaches the margin at the same position.
        crop = 1 - ((1 - crop) * FP16_STEPS_PER_UNIT + 0.5).floor() / FP16_STEPS_PER_UNIT
        aspect_factors = algebra.compute_aspect_factors(aspect)
        margin = ((1 - crop) * 50).clamp(min=0.01)

        # Motion arrives multiplied by its confidence. The remainder is assumed to equal the virtual camera's motion.
        motion = algebra.resample_motion(motions[:, current], previous_warp, crop)
        velocity_error = algebra.project_to_modes(motion, aspect_factors) / tick - velocity * confidence
        predicted_position = position + velocity_error * tick
        # The rate of a plain average over the time since tracking was lost.
        warmup_rate = tick * confidence / (age + tick)
        age = (age + tick).clamp(max=40) * confidence
        mean_errors = velocity + velocity_error - velocity_means
        velocity_mean_step = mean_errors * torch.maximum(warmup_rate, _compute_rate(tick, self.velocity_mean_ticks))
        window = algebra.project_to_modes(motions, aspect_factors) * (self.is_shape_mode * (crop - 1) + 1)
        window = window / ticks.reshape(-1, 1, 1, WINDOW)
        # Motions beyond a loss of tracking, before or after the current frame, are masked.
        confidence_row = confidences.reshape(-1, 1, 1, WINDOW)
        window = (window - velocity * confidence_row) * torch.relu(1 - F.linear(1 - confidence_row, self.span_mask))
        relative_means = velocity_means - velocity + velocity_mean_step
        signal_groups = [window, relative_means, position_means / 6, acceleration * 3]
        resonator_steps: tuple[Tensor, ...] = ()
        if resonators:
            # Their input is the camera's velocity less its third running mean, so that a pan does not excite them.
            oscillation = (velocity_error - relative_means[:, :, :, 2:3]) * confidence
            resonator_steps = _step_resonators(resonators[0], resonators[1], oscillation, tick * self.resonator_rates)
            signal_groups += [(value + step) / 2 for value, step in zip(resonators, resonator_steps, strict=True)]
        signals = torch.cat(signal_groups, 3)
        signals = torch.cat([signals, velocity / 4, velocity_error * warmup_rate / tick, predicted_position / 4], 3)

        # Log magnitudes make the gains independent of direction, and similar for weak and strong shake.
        features = ((self.feature_projection(signals).abs() * (40 / (margin + 0.5))).clamp(max=1000) + 1).log()
        margin_usage = (algebra.compute_overhang(previous_warp) / margin).clamp(-1, 1)
        margin_usage = margin_usage.reshape(-1, 1, 2, 2).amax(2, keepdim=True)
        future_confidence = confidence_row[:, :, :, self.current_index :].mean(3, keepdim=True)
        log_inputs = [tick.log(), ((margin + 0.5) / 5).log(), aspect.log()]
        tracking_inputs = [confidence, future_confidence, age[:, :, :1] / 20, warmup_rate[:, :, :1]]
        setting_inputs = [smoothness * 2] if self.revision > 1 else []
        context = self.context_projection(torch.cat([*log_inputs, *tracking_inputs, margin_usage, *setting_inputs], 3))
        context = context.reshape(-1, 1, self.context_projection.out_features // HIDDEN_SIZE, HIDDEN_SIZE)
        hidden = self.input_projection(torch.cat([features, hidden_state], 3))
        hidden = (hidden + self.mode_bias + context).relu()
        mixed_channels = hidden[:, :, :, :MIXED_CHANNEL_COUNT].reshape(-1, 1, 1, len(MODES) * MIXED_CHANNEL_COUNT)
        global_features = self.mode_mixer(mixed_channels)
        hidden = (self.hidden_layer(hidden) + global_features).relu()
        hidden_state_error = hidden[:, :, :, :HIDDEN_STATE_SIZE].tanh() - hidden_state
        hidden_state_step = hidden_state_error * _compute_rate(tick, self.hidden_state_ticks)

        signal_gains, spring_logits = torch.split(self.gains(hidden) + self.mode_gains, [signals.shape[3], 2], 3)
        spring_inputs = torch.cat([velocity_error, predicted_position], 3)
        spring_gains = (spring_logits + smoothness * self.smoothness_slopes).sigmoid()
        spring = (spring_inputs * (spring_gains * CONTROL_SCALE)).sum(3, keepdim=True)
        # Scaled by the spring's damping, the signal gains can be small on a calm path and large near the margin.
        gain_scale = spring_gains[:, :, :, :1] * 0.8 + 0.04
        weighted_signals = (signals * (signal_gains.tanh() * CONTROL_SCALE)).sum(3, keepdim=True)
        control_input = (spring + weighted_signals * gain_scale) * (1 / CONTROL_SCALE)
        velocity_step = control_input * tick.clamp(max=1.5)
        position_step = (velocity_error - velocity_step) * tick
        target, excess = clamp_with_excess(position + position_step, -1 * self.mode_limits, self.mode_limits)

        # The local residual has a controller of its own. The `scaled_` values are multiplied by LOCAL_SCALE.
        local_position = local[:, :, :2]
        local_velocity = local[:, :, 2:]
        local_error = algebra.compute_local_residual(motion) / tick - local_velocity * confidence
        local_prediction = local_position + local_error * tick
        local_gains = self.local_gains(global_features.relu()).sigmoid() * LOCAL_SCALE
        scaled_control = local_error * local_gains[:, :, :, :1] + local_prediction * local_gains[:, :, :, 1:2] / 2
        taps = confidences * self.local_taps
        filtered_error = (motions * (taps / ticks)).sum(1, keepdim=True) - local_velocity * taps.sum(1, keepdim=True)
        scaled_control = scaled_control + algebra.compute_local_residual(filtered_error) * local_gains[:, :, :, 2:]
        scaled_prediction = local_prediction * LOCAL_SCALE
        scaled_limit = LOCAL_LIMIT * LOCAL_SCALE
        scaled_offset = scaled_prediction - scaled_control * tick.clamp(max=1) * tick
        scaled_offset = scaled_offset.clamp(-scaled_limit, scaled_limit)

        shape = algebra.build_mesh(target * self.is_shape_mode, aspect_factors) + scaled_offset * (1 / LOCAL_SCALE)
        limits, reduction = algebra.compute_shift_limits(shape, margin)
        shift, shift_excess = clamp_with_excess(target[:, :, :2], -1 * limits[:, :, 2:], limits[:, :, :2])
        shape_scale = 1 - reduction
        excess = excess + torch.cat([shift_excess, target[:, :, 2:] * reduction], 2)
        position = torch.cat([shift, target[:, :, 2:] * shape_scale], 2)
        scaled_offset = scaled_offset * shape_scale

        # The margin changes the camera's velocity over a few ticks. Doing so in one frame would amplify tiny errors.
        blocked_velocity = excess / tick
        velocity_step = velocity_step + blocked_velocity
        drag_lag = (blocked_velocity * (DRAG_TICKS / (tick + DRAG_TICKS))).clamp(-MAX_DRAG_LAG, MAX_DRAG_LAG)
        velocity_step = velocity_step - drag_lag
        position_mean_step = (position - position_means) * _compute_rate(tick, self.position_mean_ticks)
        steps = [position_step - excess, velocity_step, velocity_mean_step, position_mean_step, hidden_state_step]
        coarse, fine = _accumulate(coarse, fine, torch.cat([*steps, *resonator_steps], 3))
        acceleration = velocity_step / tick.clamp(min=0.5)
        memory = torch.cat([coarse, fine, acceleration, age], 3)
        scaled_velocity = local_velocity * LOCAL_SCALE + (scaled_prediction - scaled_offset) / tick
        local = torch.cat([scaled_offset, scaled_velocity], 2) * (1 / LOCAL_SCALE)
        return shape * shape_scale + shift, local, memory, smoothness


def _compute_rate(tick: Tensor, time_constant: Tensor) -> Tensor:
    """Return the fraction by which a running mean moves toward a new value in a frame of `tick` ticks."""
    return tick / (time_constant + tick)


def _step_resonators(low_pass: Tensor, band_pass: Tensor, value: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Return the steps of state-variable filters' two outputs for the input `value`, over `angle` radians."""
    angle = angle.clamp(max=MAX_RESONATOR_STEP)
    band_pass_step = (value - low_pass - band_pass * RESONATOR_DAMPING) * angle
    return (band_pass + band_pass_step) * angle, band_pass_step


def _accumulate(coarse: Tensor, fine: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """Add `step` to a sum stored in two parts. A single fp16 value would lose small steps and drift over frames."""
    fine = fine + step
    carry = (fine.detach() / COARSE_STEP + 0.5).floor() * COARSE_STEP
    return coarse + carry, fine - carry
