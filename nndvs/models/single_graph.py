"""The estimator, the motion buffer, the smoother and the safe mesh as one network with one state tensor.

It computes what `nndvs.runtime.stream` computes around two graphs. Its conditions are products with 0 or 1, which
every accelerator supports. Only the reset after a non-finite value needs a comparison.
"""

import torch
from torch import Tensor, nn

from nndvs.bundle.manifest import BUFFER_NAMES
from nndvs.bundle.signals import DEFAULT_SMOOTHNESS
from nndvs.models.estimator.base import Estimator
from nndvs.models.packing import StateLayout
from nndvs.models.safe_warp import SafeWarp
from nndvs.models.smoothers.base import Smoother
from nndvs.runtime.stream import DEFAULT_INTERVAL_S, MAX_INTERVAL_S

# It only prevents a division by zero, and is below every crop that a host passes.
CROP_FLOOR = 0.25
MIN_INTERVAL_S = 2.0**-12
# Scaled by this, the sum of a valid state is far below the limit, which is within fp16's range.
CHECKSUM_SCALE = 2.0**-8
CHECKSUM_LIMIT = 2.0**15


class SingleGraphNetwork(nn.Module):
    """Maps a gray frame, its interval and the settings to a safe warp. `forward` takes `input_names`, with batch 1.

    The inputs include `smoothness` if the smoother has that setting, and `flush` if it has look-ahead.
    """

    output_names: tuple[str, ...] = ("offsets", "confidence", "motion", "next_state")
    state_pairs = (("next_state", "previous_state"),)

    def __init__(self, estimator: Estimator, smoother: Smoother) -> None:
        super().__init__()
        self.estimator = estimator
        self.smoother = smoother
        self.safe_warp = SafeWarp()
        optional_inputs = {"smoothness": "smoothness" in smoother.input_names, "flush": smoother.lookahead > 0}
        self._scalar_names = ("interval", "crop", "aspect", *filter(optional_inputs.get, optional_inputs))
        self.input_names = ("frame", *self._scalar_names, "previous_state")
        estimator_shapes = _get_input_shapes(estimator)
        smoother_shapes = _get_input_shapes(smoother)
        self._frame_shape = estimator_shapes["frame"]
        # The smoother lists a setting as state only to give it a default.
        self._smoother_state_pairs = [pair for pair in smoother.state_pairs if pair[1] not in self._scalar_names]
        self.layout = StateLayout(
            {f"estimator.{name}": estimator_shapes[name] for _, name in estimator.state_pairs}
            | {f"smoother.{name}": smoother_shapes[name] for _, name in self._smoother_state_pairs}
            | {name: smoother_shapes[name] for name in BUFFER_NAMES}
            | {"call_count": (1, 1, 1, 1)}
        )
        self.eval()

    def make_example_inputs(self) -> tuple[Tensor, ...]:
        """Return zeros for each of `input_names`. The frame is float32; each converter adds the 8-bit input."""
        shapes = [self._frame_shape, *[(1, 1, 1, 1)] * len(self._scalar_names), self.layout.shape]
        return tuple(torch.zeros(shape) for shape in shapes)

    def forward(self, frame: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Map `input_names` to `output_names`."""
        scalars = dict(zip(self._scalar_names, inputs[:-1], strict=True))
        state = self.layout.unpack(inputs[-1])
        call_count = state["call_count"]
        has_previous_frame = call_count.clamp(max=1)

        estimates = _call_by_name(self.estimator, _select_state(state, "estimator.") | {"frame": frame})
        interval = _resolve_interval(scalars["interval"], state["intervals"][:, -1:], has_previous_frame)
        entries = [estimates["motion"] * has_previous_frame, estimates["confidence"] * has_previous_frame, interval]
        if "flush" in scalars:
            entries = [entry * (1 - scalars["flush"]) for entry in entries]
        buffers = {
            name: torch.cat([state[name][:, 1:], entry], 1) for name, entry in zip(BUFFER_NAMES, entries, strict=True)
        }

        crop = scalars["crop"].clamp(CROP_FLOOR, 1)
        settings = {"crop": crop, "aspect": scalars["aspect"]}
        if "smoothness" in scalars:
            settings["smoothness"] = scalars["smoothness"] - DEFAULT_SMOOTHNESS
        smoothed = _call_by_name(self.smoother, _select_state(state, "smoother.") | buffers | settings)
        if lookahead := self.smoother.lookahead:
            # Until the look-ahead is full, the smoother's state stays zero, as if it had not run.
            is_ready = (call_count - (lookahead - 1)).relu().clamp(max=1)
            smoothed = {name: output * is_ready for name, output in smoothed.items()}

        next_state = self.layout.pack(
            {f"estimator.{target}": estimates[source] for source, target in self.estimator.state_pairs}
            | {f"smoother.{target}": smoothed[source] for source, target in self._smoother_state_pairs}
            | buffers
            | {"call_count": (call_count + 1).clamp(max=self.smoother.window)}
        )
        warp = self.safe_warp(smoothed["warp"], crop)
        # No output may come from a transpose: ONNX Runtime would move that onto the boolean condition below, and its
        # WebGPU provider refuses it there.
        offsets = torch.cat([warp[:, :, axis : axis + 1].reshape(1, 1, -1, 1) for axis in range(2)], 3)
        stored = self.layout.unpack(next_state)
        motion, confidence = (stored[name][:, -1:] for name in ("motions", "confidences"))
        checksum = _compute_checksum(next_state) + _compute_checksum(smoothed["warp"]) + _compute_checksum(offsets)
        is_finite = checksum.abs() < CHECKSUM_LIMIT
        return tuple(torch.where(is_finite, output, 0.0) for output in (offsets, confidence, motion, next_state))


def _get_input_shapes(network: Estimator | Smoother) -> dict[str, tuple[int, ...]]:
    examples = zip(network.input_names, network.make_example_inputs(), strict=True)
    return {name: tuple(example.shape) for name, example in examples}


def _select_state(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _call_by_name(network: Estimator | Smoother, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    outputs = network(*(inputs[name] for name in network.input_names))
    return dict(zip(network.output_names, outputs, strict=True))


def _resolve_interval(interval: Tensor, last_interval: Tensor, has_previous_frame: Tensor) -> Tensor:
    """Return the default for the first frame, `last_interval` if `interval` is not positive, or else `interval`."""
    interval = interval.clamp(0, MAX_INTERVAL_S)
    is_valid = (interval * (1 / MIN_INTERVAL_S)).clamp(max=1) * has_previous_frame
    fallback = last_interval + (1 - has_previous_frame) * DEFAULT_INTERVAL_S
    return interval * is_valid + fallback * (1 - is_valid)


def _compute_checksum(values: Tensor) -> Tensor:
    """Return a sum that is finite if all of `values` are."""
    return (values * CHECKSUM_SCALE).sum(3, keepdim=True).sum(2, keepdim=True)
