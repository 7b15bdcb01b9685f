"""The size of a bundle's graphs and their int8 fraction, read back from the written files."""

from dataclasses import dataclass
from pathlib import Path

from nndvs.bundle.any_bundle import AnyBundle
from nndvs.bundle.reader import measure_graph_bytes
from nndvs.errors import BundleError, NndvsError
from nndvs.export.base import get_exporter
from nndvs.export.ops import Op


@dataclass(frozen=True)
class GraphStatistics:
    """Counts over the convolutions and matrix products. The weights include the geometry's constant matrices."""

    size_bytes: int
    weights: int
    int8_weights: int
    macs: int
    int8_macs: int  # with both operands in int8

    @property
    def int8_weight_fraction(self) -> float:
        return self.int8_weights / max(1, self.weights)

    @property
    def int8_mac_fraction(self) -> float:
        return self.int8_macs / max(1, self.macs)


def read_bundle_ops(bundle: AnyBundle) -> dict[str, list[Op]]:
    """Return the ops of each graph in `bundle`.

    Raises `DependencyError` if the format's extra is not installed, and `BundleError` if a graph cannot be parsed.
    """
    exporter = get_exporter(bundle.manifest.format)
    try:
        return {name: exporter.read_ops(path) for name, path in bundle.graph_paths.items()}
    except (NndvsError, ImportError):
        raise
    except Exception as error:  # the parsers' exception types share no base class
        raise BundleError(
            f"Cannot read the graphs in {bundle.path} ({type(error).__name__}). Write it again with nndvs-export."
        ) from error


def compute_bundle_statistics(bundle: AnyBundle) -> dict[str, GraphStatistics]:
    """Return the statistics of each graph in `bundle`. Raises as `read_bundle_ops` does."""
    return {
        name: compute_graph_statistics(ops, bundle.graph_paths[name]) for name, ops in read_bundle_ops(bundle).items()
    }


def compute_graph_statistics(ops: list[Op], path: Path) -> GraphStatistics:
    """Return the statistics of the graph file or package at `path`, which consists of `ops`."""
    products = [op for op in ops if op.macs_per_output]
    weights = {operand for op in products for operand in op.inputs[:2] if operand.is_constant}
    return GraphStatistics(
        size_bytes=measure_graph_bytes(path),
        weights=sum(weight.size for weight in weights),
        int8_weights=sum(weight.size for weight in weights if weight.is_int8),
        macs=sum(op.macs for op in products),
        int8_macs=sum(op.macs for op in products if all(operand.is_int8 for operand in op.inputs[:2])),
    )
