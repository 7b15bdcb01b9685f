"""The export of the mesh models: an estimator and a smoother, as two graphs or as one."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nndvs.bundle.graphs import Tensors
from nndvs.bundle.manifest import SINGLE_GRAPH_FORMAT_VERSION, Contract, Manifest, PairManifest, SingleGraphManifest
from nndvs.bundle.reader import Bundle
from nndvs.calibration.collect import resolve_calibration
from nndvs.calibration.plan import QuantizationPlan, get_analyzer, plan_quantization
from nndvs.calibration.segments import compute_pooled_error
from nndvs.calibration.sensitivity import SAMPLE_STRIDE_FRAMES, SensitivityAnalyzer
from nndvs.export.config import ConversionConfig
from nndvs.export.job import Candidate, ExportJob
from nndvs.export.options import ExportOptions
from nndvs.export.pipeline import ExportResult
from nndvs.models.contract import torch_graphs, wrap_single_graph
from nndvs.models.estimator.base import Estimator
from nndvs.models.single_graph import SingleGraphNetwork
from nndvs.models.smoothers.base import Smoother
from nndvs.models.weights import load_estimator, load_smoother
from nndvs.progress import show_activity, track_items
from nndvs.validation.closed_loop import adapt_reference, run_closed_loop
from nndvs.validation.comparison import Check
from nndvs.validation.export_check import measure_min_times_ms, verify_bundle
from nndvs.validation.golden import GOLDEN_DIRECTORY
from nndvs.validation.golden_inputs import generate_golden_inputs
from nndvs.validation.golden_outputs import compute_golden

type MeshExportResult = ExportResult[Bundle, list[Check]]


class MeshExportJob(ExportJob[Bundle, list[Check]]):
    """Exports the estimator and the smoother as two graphs."""

    bundle_type = Bundle
    contract: Contract

    def __init__(self, options: ExportOptions, estimator: Estimator, smoother: Smoother) -> None:
        super().__init__(options)
        self._estimator = self.add_reference("estimator", estimator, load_estimator)
        self._smoother = self.add_reference("smoother", smoother, load_smoother)
        self._float_graphs = torch_graphs(self._estimator, self._smoother)
        self.networks = {"estimator": self._estimator, "smoother": self._smoother}
        self.contract = self._float_graphs.contract

    @cached_property
    def _analyzer(self) -> SensitivityAnalyzer:
        calibration = resolve_calibration(self.options.calibration, self._float_graphs)
        with show_activity("Measuring activation ranges"):
            return get_analyzer(self._estimator, self._smoother, calibration)

    def generate_candidates(self) -> Iterator[Candidate]:
        options = self.options
        if not options.precision.is_quantized:
            yield Candidate(ConversionConfig(options.precision, options.min_ios))
            return
        plan = plan_quantization(self._analyzer, options.precision.name, options.tolerance_px)
        while layer_names := plan.int8_names:
            yield self._create_quantized_candidate(plan)
            # The plan is based on a simulation. If the written graphs fail, retry with its less sensitive half.
            plan = plan.with_int8_layers(layer_names[: len(layer_names) // 2])

    def _create_quantized_candidate(self, plan: QuantizationPlan) -> Candidate:
        config = ConversionConfig(self.options.precision, self.options.min_ios, plan.int8_names, self._analyzer.samples)
        return Candidate(config, plan, plan.graph)

    def _compute_calibration_warps(self) -> np.ndarray:
        """Return what the graphs should compute for the calibration's segments."""
        return self._analyzer.warps

    def write_test_vectors(self, directory: Path, config: ConversionConfig) -> None:
        index, inputs = generate_golden_inputs(self.contract)
        reference = adapt_reference(self._float_graphs, self.contract.is_single_graph)
        compute_golden(reference, index, inputs, config.precision.name).save(directory / GOLDEN_DIRECTORY)

    def create_manifest(self, **common_fields: Any) -> Manifest:
        return PairManifest(contract=self._float_graphs.contract, **common_fields)

    def verify(self, bundle: Bundle) -> list[Check]:
        tolerance_px = self.options.tolerance_px
        graphs = bundle.load()
        checks = verify_bundle(bundle, graphs, self._estimator, self._smoother, tolerance_px)
        if self.options.precision.is_quantized:
            clips = self._analyzer.calibration.to_clips()
            warps = np.array([run_closed_loop(graphs, clip).warps for clip in track_items(clips, "Verifying")])
            error = compute_pooled_error(warps, self._compute_calibration_warps())
            checks.append(Check(graphs.backend, "the calibration", error, tolerance_px))
        return checks

    def find_failure(self, checks: list[Check]) -> str | None:
        return next(filter(None, (check.failure for check in checks)), None)

    def measure_times_ms(self, *bundles: Bundle) -> list[dict[str, float]]:
        return measure_min_times_ms(*(bundle.load() for bundle in bundles))

    def describe_rejection(self, failure: str | None) -> str:
        if not self.options.precision.is_quantized:
            return super().describe_rejection(failure)
        detail = f" (one layer gave {failure})" if failure else ""
        return (
            f"No layer can be quantized within a tolerance of {self.options.tolerance_px:g} px{detail}. "
            "Nothing was written. Raise --max-error-px, or export a float precision."
        )


class SingleGraphExportJob(MeshExportJob):
    """Exports the same networks as one graph. The two float networks in the reference host remain its reference."""

    format_version = SINGLE_GRAPH_FORMAT_VERSION

    def __init__(self, options: ExportOptions, estimator: Estimator, smoother: Smoother) -> None:
        super().__init__(options, estimator, smoother)
        network = SingleGraphNetwork(self._estimator, self._smoother)
        self._float_graph = wrap_single_graph(network)
        self.networks = {"stabilizer": network}
        self.contract = self._float_graph.contract

    @cached_property
    def _samples(self) -> list[Tensors]:
        runs = (run_closed_loop(self._float_graph, clip, record=True) for clip in self._analyzer.calibration.to_clips())
        return [call.inputs for run in runs for call in run.calls["stabilizer"][::SAMPLE_STRIDE_FRAMES]]

    def _create_quantized_candidate(self, plan: QuantizationPlan) -> Candidate:
        precision = self.options.precision
        layer_names = [f"{plan.graph}.{name}" for name in plan.int8_names]
        samples = self._samples if precision.quantizes_activations else ()
        return Candidate(ConversionConfig(precision, self.options.min_ios, layer_names, samples), plan, "stabilizer")

    def _compute_calibration_warps(self) -> np.ndarray:
        reference = adapt_reference(self._float_graphs, is_single_graph=True)
        return np.array([run_closed_loop(reference, clip).warps for clip in self._analyzer.calibration.to_clips()])

    def create_manifest(self, **common_fields: Any) -> Manifest:
        return SingleGraphManifest(contract=self._float_graph.contract, **common_fields)
