"""The effect of int8 layers on the closed loop, simulated in torch."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nndvs.bundle.graphs import Tensors
from nndvs.calibration.collect import GENERATED_DARK_KIND, MIN_MOTION_PX, compute_mean_motion_px
from nndvs.calibration.interception import ConvolutionInterceptor, Convolve
from nndvs.calibration.segments import SEGMENT_FRAME_COUNT, Calibration, compute_pooled_error
from nndvs.errors import NndvsError
from nndvs.models.estimator.base import Estimator
from nndvs.models.layers import list_convolution_layers
from nndvs.models.smoothers.base import Smoother
from nndvs.models.smoothers.rollout import roll_out
from nndvs.runtime.stream import DEFAULT_INTERVAL_S
from nndvs.validation.closed_loop import CROP, MeshError

SAMPLE_STRIDE_FRAMES = 3
GraphName = Literal["estimator", "smoother"]


@dataclass
class ActivationRange:
    """The observed range of a tensor. It always includes zero."""

    minimum: float = 0.0
    maximum: float = 0.0

    def update(self, values: Tensor) -> None:
        """Widen the range to include `values`."""
        self.minimum = min(self.minimum, values.min().item())
        self.maximum = max(self.maximum, values.max().item())

    def fake_quantize(self, values: Tensor) -> Tensor:
        """Return `values` rounded to 256 levels over the range."""
        scale = max(self.maximum - self.minimum, 1e-6) / 255
        return torch.fake_quantize_per_tensor_affine(values, scale, round(-self.minimum / scale), 0, 255)


@dataclass
class LayerStatistics:
    """What the float run observed of one learned convolution."""

    weight_count: int
    macs: int = 0  # per frame, over all calls of the layer
    input_range: ActivationRange = field(default_factory=ActivationRange)
    output_range: ActivationRange = field(default_factory=ActivationRange)

    @property
    def has_activation_scales(self) -> bool:
        """False if the input, or the output after a fused ReLU, was always zero. No format takes a scale of zero."""
        return self.input_range.maximum > self.input_range.minimum and self.output_range.maximum > 0


class SensitivityAnalyzer:
    """Runs the float networks over `calibration`, all segments in one batch, and compares quantized runs with that.

    Raises `NndvsError` if the estimator finds no camera motion in `calibration`.
    """

    def __init__(self, estimator: Estimator, smoother: Smoother, calibration: Calibration) -> None:
        self._estimator = estimator
        self._smoother = smoother
        self.calibration = calibration
        self.layers: dict[str, LayerStatistics] = {}
        # Only one graph is quantized. The mobile smoother is too small to gain, and a UNet far exceeds the estimator.
        smoother_weights = set(smoother.get_quantizable_weights())
        self.graph_name: GraphName = "smoother" if smoother_weights else "estimator"
        network = smoother if smoother_weights else estimator
        self._weights = {
            name: layer.weight
            for name, layer in list_convolution_layers(network).items()
            if network is estimator or layer.weight in smoother_weights
        }

        batches: list[tuple[Tensor, ...]] = []
        input_hook = network.register_forward_pre_hook(lambda _, inputs: batches.append(inputs))
        with input_hook, ConvolutionInterceptor(self._weights, self._observe_layer) as interceptor:
            self._motions, self._confidences = self._estimate_motions(SEGMENT_FRAME_COUNT)
            self.warps = self._compute_warps(self._motions, self._confidences)
        for name in interceptor.rectified_layers:  # Every format fuses a ReLU with its convolution.
            self.layers[name].output_range.minimum = 0
        segment_count = len(calibration.kinds)
        for layer in self.layers.values():
            layer.macs //= len(batches) * segment_count
        if all(
            kind == GENERATED_DARK_KIND or compute_mean_motion_px(motions) < MIN_MOTION_PX
            for kind, motions in zip(calibration.kinds, self._motions.numpy(), strict=True)
        ):
            raise NndvsError("The estimator finds no camera motion in the calibration. Calibrate on hand-held videos.")
        # Inputs of the quantized graph, from which each format's quantizer computes its activation ranges.
        self.samples: list[Tensors] = [
            {name: tensor[index, None].numpy().copy() for name, tensor in zip(network.input_names, batch, strict=True)}
            for batch in batches[::SAMPLE_STRIDE_FRAMES]
            for index in range(segment_count)
        ]

    def measure_error(
        self, layer_names: Collection[str], *, quantize_activations: bool, frame_count: int = SEGMENT_FRAME_COUNT
    ) -> MeshError:
        """Return the warp error with `layer_names` in int8, over the first `frame_count` frames of each segment."""

        def convolve_quantized(name: str, inputs: Tensor, weight: Tensor, convolve: Convolve) -> Tensor:
            scale = weight.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-9) / 127
            weight = (weight / scale).round() * scale
            if not quantize_activations:
                return convolve(inputs, weight)
            layer = self.layers[name]
            return layer.output_range.fake_quantize(convolve(layer.input_range.fake_quantize(inputs), weight))

        float_estimates = (self._motions[:, :frame_count], self._confidences[:, :frame_count])
        with ConvolutionInterceptor({name: self._weights[name] for name in layer_names}, convolve_quantized):
            estimates = self._estimate_motions(frame_count) if self.graph_name == "estimator" else float_estimates
            warps = self._compute_warps(*estimates)
        # With lookahead, truncating a segment changes its last warps.
        expected = self._compute_warps(*float_estimates) if self._smoother.lookahead else self.warps[:, :frame_count]
        return compute_pooled_error(warps, expected)

    def _observe_layer(self, name: str, inputs: Tensor, weight: Tensor, convolve: Convolve) -> Tensor:
        outputs = convolve(inputs, weight)
        if self.graph_name == "smoother":
            # Every format fuses the ReLU6 with its convolution, so the output range excludes what the ReLU6 clips.
            outputs = F.relu6(outputs)
        layer = self.layers.setdefault(name, LayerStatistics(weight.numel()))
        layer.macs += outputs.numel() * weight[0].numel()
        layer.input_range.update(inputs)
        layer.output_range.update(outputs)
        return outputs

    @torch.inference_mode()
    def _estimate_motions(self, frame_count: int) -> tuple[Tensor, Tensor]:
        """Return the motions and confidences, each [segments, frame_count, ...]."""
        estimator = self._estimator
        frames = torch.tensor(self.calibration.frames[:, :frame_count]).float()
        inputs = {
            name: torch.cat([example] * len(frames))
            for name, example in zip(estimator.input_names, estimator.make_example_inputs(), strict=True)
        }
        motions = []
        confidences = []
        for frame_index, frame in enumerate(torch.split(frames, 1, 1)):
            inputs["frame"] = frame
            outputs = dict(zip(estimator.output_names, estimator(*inputs.values()), strict=True))
            inputs |= {input_name: outputs[output_name] for output_name, input_name in estimator.state_pairs}
            # A host discards the first frame's motion.
            motions.append(outputs["motion"] * bool(frame_index))
            confidences.append(outputs["confidence"] * bool(frame_index))
        return torch.cat(motions, 1), torch.cat(confidences, 1)

    @torch.no_grad()
    def _compute_warps(self, motions: Tensor, confidences: Tensor) -> np.ndarray:
        timestamps_s = self.calibration.timestamps_s[:, : motions.shape[1]]
        intervals_s = np.diff(timestamps_s, prepend=timestamps_s[:, :1] - DEFAULT_INTERVAL_S)
        aspects = torch.tensor(self.calibration.aspects).float().view(-1, 1, 1, 1)
        batch = {
            "motions": motions,
            "confidences": confidences,
            "intervals": torch.tensor(intervals_s).float()[..., None, None],
            "crop": torch.full_like(aspects, CROP),
            "aspect": aspects,
        }
        return roll_out(self._smoother, batch).numpy()
