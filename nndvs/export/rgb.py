"""The export of the RGB regressor: one ONNX graph with dynamic batch size, height and width."""

from collections.abc import Iterator
from typing import Any

from nndvs.bundle.graphs import Tensors
from nndvs.bundle.rgb import RgbBundle, RgbManifest
from nndvs.export.config import ConversionConfig
from nndvs.export.job import Candidate, ExportJob
from nndvs.export.options import ExportOptions
from nndvs.export.pipeline import ExportResult
from nndvs.models.contract import make_torch_graph
from nndvs.models.layers import list_convolution_layers
from nndvs.models.rgb.reference import RegressorGraph, hash_weights
from nndvs.models.weights import Regressor, load_regressor
from nndvs.validation.export_check import measure_min_call_ms
from nndvs.validation.rgb_check import RgbError, compare_rgb_graphs, sample_windows
from nndvs.video import find_videos

GRAPH_NAME = "regressor"
CALIBRATION_WINDOWS_PER_VIDEO = 2
MAX_CALIBRATION_VIDEOS = 8
GENERATED_CALIBRATION_CLIP_COUNT = 3
TIMED_CALL_COUNT = 3
# In int8, the layers that read or write pixel values would be off by whole gray levels.
_PIXEL_LAYER_SUFFIXES = (".head", ".tail")

type RgbExportResult = ExportResult[RgbBundle, RgbError]


class RgbExportJob(ExportJob[RgbBundle, RgbError]):
    bundle_type = RgbBundle

    def __init__(self, options: ExportOptions, regressor: Regressor) -> None:
        super().__init__(options)
        self._network = RegressorGraph(self.add_reference(GRAPH_NAME, regressor, load_regressor))
        self._test_windows = sample_windows(None, self._network.contract)
        self.networks = {GRAPH_NAME: self._network}
        self.contract = self._network.contract

    def generate_candidates(self) -> Iterator[Candidate]:
        precision = self.options.precision
        layer_names = list(list_convolution_layers(self._network))
        if precision.is_quantized:
            hidden_layers = [name for name in layer_names if not name.endswith(_PIXEL_LAYER_SUFFIXES)]
            config = ConversionConfig(precision, quantized_layers=hidden_layers, samples=self._collect_samples())
        elif precision.weight_dtype == "float16" and self._network.contract.analysis_size:
            # Pixel positions need more than fp16's 11 bits, so the geometry stays in float32.
            config = ConversionConfig(precision, fp16_layers=layer_names)
        else:
            config = ConversionConfig(precision)
        yield Candidate(config)

    def _collect_samples(self) -> list[Tensors]:
        sources = self.options.calibration
        videos = find_videos(sources)[:MAX_CALIBRATION_VIDEOS] if sources else [None] * GENERATED_CALIBRATION_CLIP_COUNT
        return [
            window
            for seed, video in enumerate(videos, 1)  # the test windows use seed 0
            for window in sample_windows(video, self._network.contract, CALIBRATION_WINDOWS_PER_VIDEO, seed)
        ]

    def create_manifest(self, **common_fields: Any) -> RgbManifest:
        network = self._network
        return RgbManifest(contract=network.contract, weights_sha256=hash_weights(network.model), **common_fields)

    def verify(self, bundle: RgbBundle) -> RgbError:
        reference = make_torch_graph(self._network)
        return compare_rgb_graphs(bundle.load(), reference, self._test_windows, self.options.precision.name)

    def find_failure(self, checks: RgbError) -> str | None:
        return None if checks.passed else str(checks)

    def measure_times_ms(self, *bundles: RgbBundle) -> list[dict[str, float]]:
        times_ms = measure_min_call_ms([bundle.load() for bundle in bundles], self._test_windows[:TIMED_CALL_COUNT])
        return [{GRAPH_NAME: time_ms} for time_ms in times_ms]
