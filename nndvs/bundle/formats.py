"""The registry of graph file formats. To add one, write its package under `nndvs.export` and list it in `FORMATS`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal

from nndvs.bundle.precisions import Precision

if TYPE_CHECKING:
    from nndvs.backends.base import Graph


@dataclass(frozen=True, kw_only=True)
class FormatSpec:
    """One file format. Entry points have the form `module:attribute` and are imported on first use."""

    name: str
    suffix: str
    target: str  # the platforms that run it, for help text
    default_precision: Precision
    exporter: str  # entry point of its `nndvs.export.base.Exporter`
    simulator: str  # entry point of a function that loads a graph file as its fp16 simulation

    def load_simulator(self) -> "Callable[[Path], Graph]":
        """Import and return the function that `simulator` names."""
        simulator: Callable[[Path], Graph] = resolve_name(self.simulator)
        return simulator


FORMATS: dict[str, FormatSpec] = {
    spec.name: spec
    for spec in (
        FormatSpec(
            name="coreml",
            suffix=".mlpackage",
            target="iOS",
            default_precision="fp16",
            exporter="nndvs.export.coreml:EXPORTER",
            simulator="nndvs.validation.simulation:simulate_coreml",
        ),
        FormatSpec(
            name="tflite",
            suffix=".tflite",
            target="Android",
            default_precision="fp16",
            exporter="nndvs.export.tflite:EXPORTER",
            simulator="nndvs.validation.simulation:simulate_tflite",
        ),
        FormatSpec(
            name="onnx",
            suffix=".onnx",
            target="desktops and browsers",
            default_precision="fp32",  # ONNX Runtime's CPU kernels are float32, so fp16 would only add casts
            exporter="nndvs.export.onnx:EXPORTER",
            simulator="nndvs.validation.simulation:simulate_onnx",
        ),
    )
}

# At run time this is a literal type, from which msgspec and Typer take their choices.
if TYPE_CHECKING:
    Format = str
else:
    Format = Literal[*FORMATS]
