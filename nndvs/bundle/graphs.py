"""A bundle's loaded graphs: the interface between the host logic and any backend."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nndvs.backends.base import Graph as Graph
from nndvs.backends.base import Tensors as Tensors
from nndvs.bundle.manifest import Contract, GraphSpec, PairContract, SingleGraphContract


@dataclass(frozen=True)
class Graphs:
    """Loaded mesh models. `backend` is the label of the engine that runs them.

    A subclass has a field for each name in `contract.graph_specs`.
    """

    contract: Contract
    backend: str

    @property
    def by_name(self) -> dict[str, Graph]:
        return {name: getattr(self, name) for name in self.contract.graph_specs}


@dataclass(frozen=True)
class GraphPair(Graphs):
    """An estimator and a smoother, which the host connects."""

    contract: PairContract
    estimator: Graph
    smoother: Graph


@dataclass(frozen=True)
class SingleGraph(Graphs):
    """One graph from a frame to a safe mesh."""

    contract: SingleGraphContract
    stabilizer: Graph


def create_graphs(contract: Contract, graphs: Mapping[str, Graph], backend: str) -> Graphs:
    """Return the kind of `Graphs` that `contract` describes, from `graphs` by name."""
    if isinstance(contract, SingleGraphContract):
        return SingleGraph(contract, backend, **graphs)
    assert isinstance(contract, PairContract)
    return GraphPair(contract, backend, **graphs)


def make_zero_inputs(spec: GraphSpec) -> Tensors:
    """Return a zero array for each input of `spec`, by name."""
    return {tensor.name: np.zeros(tensor.shape, tensor.dtype) for tensor in spec.inputs}
