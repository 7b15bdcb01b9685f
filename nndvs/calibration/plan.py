"""The quantization plan: which layers become int8. It is the same for every format."""

from bisect import bisect_left
from collections.abc import Collection
from functools import lru_cache
from typing import Self

from msgspec.structs import replace

from nndvs.bundle.precisions import PRECISIONS, Precision
from nndvs.bundle.record import Record
from nndvs.calibration.segments import Calibration
from nndvs.calibration.sensitivity import GraphName, SensitivityAnalyzer
from nndvs.models.estimator.base import Estimator
from nndvs.models.smoothers.base import Smoother
from nndvs.models.trace import cache_per_network
from nndvs.progress import show_activity, track_items
from nndvs.validation.closed_loop import MeshError
from nndvs.validation.tolerances import JITTER_TOLERANCE_PX

# The fraction of each tolerance that a plan may use on the calibration. The rest is for fp16 arithmetic and other
# footage. Where two camera motions fit almost equally well, an estimator's error is about five times as large.
PLANNED_TOLERANCE_FRACTIONS: dict[GraphName, float] = {"estimator": 0.15, "smoother": 0.5}
# The frames of each segment on which each layer is measured alone. A smoother's window takes longer to fill.
SENSITIVITY_FRAME_COUNTS: dict[GraphName, int] = {"estimator": 4, "smoother": 16}
# Converting a smaller layer's activations costs more time than int8 saves. Such layers also make decisions, such as the
# confidence, that a calibration with clear motion rarely tests.
MIN_MAC_FRACTION = 0.01


class PlannedLayer(Record, frozen=True):
    name: str
    weights: int
    macs: int
    error_px: float | None  # closed-loop p99 at 1080p with only this layer in int8, or None if not measured
    int8: bool


class QuantizationPlan(Record, frozen=True, kw_only=True):
    """The content of `quantization.json`."""

    precision: Precision
    graph: GraphName = "estimator"  # the graph that contains the layers
    max_error_px: float
    calibration: tuple[str, ...]  # the kind of each segment
    layers: tuple[PlannedLayer, ...]  # in ascending order of error per MAC or weight saved, if measured

    @property
    def int8_names(self) -> list[str]:
        return [layer.name for layer in self.layers if layer.int8]

    def with_int8_layers(self, layer_names: Collection[str]) -> Self:
        """Return a copy in which exactly the layers `layer_names` are int8."""
        return replace(self, layers=tuple(replace(layer, int8=layer.name in layer_names) for layer in self.layers))


@cache_per_network
def get_analyzer(estimator: Estimator, smoother: Smoother, calibration: Calibration) -> SensitivityAnalyzer:
    """Return the analyzer for these networks and `calibration`, cached for the process."""
    return SensitivityAnalyzer(estimator, smoother, calibration)


@lru_cache(maxsize=4)
def measure_sensitivities(analyzer: SensitivityAnalyzer, *, quantize_activations: bool) -> dict[str, MeshError]:
    """Return the error of each layer alone in int8, in ascending order of error per MAC or weight saved."""
    frame_count = SENSITIVITY_FRAME_COUNTS[analyzer.graph_name]
    errors = {
        name: analyzer.measure_error([name], quantize_activations=quantize_activations, frame_count=frame_count)
        for name in track_items(analyzer.layers, "Measuring each layer")
    }

    def compute_cost(name: str) -> float:
        layer = analyzer.layers[name]
        # Over so few frames, the mean is far less noisy than the p99.
        return errors[name].mean_px ** 2 / (layer.macs if quantize_activations else layer.weight_count)

    return {name: errors[name] for name in sorted(errors, key=compute_cost)}


@lru_cache(maxsize=4)
def plan_quantization(analyzer: SensitivityAnalyzer, precision: Precision, max_error_px: float) -> QuantizationPlan:
    """Select the least sensitive layers whose simulated error stays within its fraction of `max_error_px`.

    That is a p99 at 1080p. If no layer does, the plan has the one with the least error, and verification decides.
    """
    quantize_activations = PRECISIONS[precision].quantizes_activations
    fraction = PLANNED_TOLERANCE_FRACTIONS[analyzer.graph_name]
    tolerance_px = fraction * max_error_px

    def exceeds_tolerance(layer_names: list[str]) -> bool:
        with show_activity(f"Simulating {len(layer_names)} layers in int8"):
            error = analyzer.measure_error(layer_names, quantize_activations=quantize_activations)
        return not error.is_within(tolerance_px, fraction * JITTER_TOLERANCE_PX)

    selected_names = list(analyzer.layers)
    errors: dict[str, MeshError] = {}
    # A UNet usually passes with every layer quantized, and measuring its layers one by one would take minutes.
    if analyzer.graph_name == "estimator" or exceeds_tolerance(selected_names):
        errors = measure_sensitivities(analyzer, quantize_activations=quantize_activations)
        names = [name for name in errors if not quantize_activations or _accepts_int8_activations(analyzer, name)]
        candidates = [name for name in names if errors[name].p99_px <= tolerance_px]
        prefixes = [candidates[: index + 1] for index in range(len(candidates))]
        selected_names = candidates[: bisect_left(prefixes, True, key=exceeds_tolerance)]
        selected_names = selected_names or sorted(names, key=lambda name: errors[name].mean_px)[:1]
    layers = tuple(
        PlannedLayer(
            name=name,
            weights=analyzer.layers[name].weight_count,
            macs=analyzer.layers[name].macs,
            error_px=errors[name].p99_px if errors else None,
            int8=name in selected_names,
        )
        for name in errors or analyzer.layers
    )
    return QuantizationPlan(
        precision=precision,
        graph=analyzer.graph_name,
        max_error_px=float(max_error_px),
        calibration=analyzer.calibration.kinds,
        layers=layers,
    )


def _accepts_int8_activations(analyzer: SensitivityAnalyzer, name: str) -> bool:
    layer = analyzer.layers[name]
    total_macs = sum(other.macs for other in analyzer.layers.values())
    return layer.has_activation_scales and layer.macs >= MIN_MAC_FRACTION * total_macs
