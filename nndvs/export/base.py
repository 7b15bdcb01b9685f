"""The interface that each format's package implements."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol

from nndvs.bundle.formats import FORMATS, Format
from nndvs.bundle.precisions import PrecisionSpec
from nndvs.export.config import ConversionConfig
from nndvs.export.ops import Op
from nndvs.export.rules import Rule

if TYPE_CHECKING:
    from nndvs.models.contract import Network


class Converter(Protocol):
    """A format's `convert` module."""

    TOOLS: tuple[str, ...]  # the distributions whose versions the manifest records

    def get_minimum_runtime(self, config: ConversionConfig) -> str:
        """Return the oldest runtime that can load a graph written with `config`."""

    def write_graph(self, network: "Network", path: Path, config: ConversionConfig) -> None:
        """Convert `network` as `config` specifies, and write it to `path`."""


@dataclass(frozen=True, kw_only=True)
class Exporter:
    """A format's entry point. Importing it is fast: its functions import the format's libraries when called."""

    load_converter: Callable[[], Converter]
    read_ops: Callable[[Path], list[Op]]
    placement_rules: tuple[Rule, ...] = ()
    # Returns the valid values of `min_ios` for a precision, in ascending order. None if the format has no such option.
    list_ios_versions: Callable[[PrecisionSpec], tuple[int, ...]] | None = None


def get_exporter(format: Format) -> Exporter:
    """Return the exporter of the registered format `format`."""
    exporter: Exporter = resolve_name(FORMATS[format].exporter)
    return exporter
