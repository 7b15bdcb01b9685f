"""What the export pipeline needs from each kind of bundle."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from nndvs.bundle.any_bundle import AnyBundle
from nndvs.bundle.record import Record
from nndvs.calibration.plan import QuantizationPlan
from nndvs.export.config import ConversionConfig
from nndvs.export.options import ExportOptions
from nndvs.models.contract import Network
from nndvs.models.weights import save_weights

REINSTALL_REMEDY = "Install the versions in constraints.txt."


@dataclass(frozen=True)
class Candidate:
    """One set of conversion settings to try. With a `plan`, only the graph `quantized_graph` is quantized."""

    config: ConversionConfig
    plan: QuantizationPlan | None = None
    quantized_graph: str = ""

    def get_config(self, graph_name: str) -> ConversionConfig:
        """Return the settings for the graph `graph_name`."""
        if self.plan and self.quantized_graph != graph_name:
            return replace(self.config, quantized_layers=(), samples=())
        return self.config


class ExportJob[BundleType: AnyBundle, CheckType](ABC):
    """The networks of one export, and the algorithms that depend on their kind."""

    bundle_type: type[BundleType]
    networks: Mapping[str, Network]  # by graph name
    contract: Record
    format_version = 1

    def __init__(self, options: ExportOptions) -> None:
        self.options = options
        self.reference_weights: dict[str, bytes] = {}  # the content of each network's safetensors file

    def add_reference[Model: nn.Module](self, graph_name: str, model: Model, load: Callable[[Path], Model]) -> Model:
        """Record `model` as the float reference of `graph_name`, and return the model to export.

        That model is the result of `load` on the recorded file. Saving and loading both round the weights, so this
        guarantees that the bundle's reference loads as exactly the exported network.
        """
        with tempfile.TemporaryDirectory() as temporary_directory:
            path = Path(temporary_directory, f"{graph_name}.safetensors")
            save_weights(model, path, {})
            self.reference_weights[graph_name] = path.read_bytes()
            return load(path)

    @abstractmethod
    def generate_candidates(self) -> Iterator[Candidate]:
        """Yield the settings to try, best first. The first one that passes verification is kept."""

    def write_test_vectors(self, directory: Path, config: ConversionConfig) -> None:  # noqa: B027 - optional
        """Write any test data that this kind of bundle carries to the bundle directory `directory`."""

    @abstractmethod
    def create_manifest(self, **common_fields: Any) -> Record:
        """Return the manifest that has `common_fields` and the fields of this kind of bundle."""

    @abstractmethod
    def verify(self, bundle: BundleType) -> CheckType:
        """Run the graphs of `bundle`, and compare their outputs with the float models'."""

    @abstractmethod
    def find_failure(self, checks: CheckType) -> str | None:
        """Return a description of the first tolerance that `checks` exceeds, or None."""

    @abstractmethod
    def measure_times_ms(self, *bundles: BundleType) -> list[dict[str, float]]:
        """Return the minimum run time of each graph, for each of `bundles`."""

    def describe_rejection(self, failure: str | None) -> str:
        """Return the error message for when no candidate passed. `failure` is that of the last one, if any."""
        remedy = REINSTALL_REMEDY if self.options.precision.weight_dtype == "float32" else "Try --precision fp32."
        return f"The exported graphs differ from PyTorch: {failure}. Nothing was written. {remedy}"
