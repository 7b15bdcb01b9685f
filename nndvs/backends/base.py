"""The protocol that every backend implements, and the values that it exchanges."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Literal, Protocol

from nndvs.errors import format_install_command

if TYPE_CHECKING:
    import numpy as np

type Tensors = dict[str, np.ndarray]
# Arrays by name, in and out: float32, except for a single graph's uint8 frame. A graph keeps no state, changes no
# input, never reuses an output, and may be called from several threads.
type Graph = Callable[[Tensors], Tensors]
# "file" means that each op computes in the type that the graph's file declares.
type Arithmetic = Literal["fp32", "fp16", "file"]


@dataclass(frozen=True)
class Requirement:
    """Something that a backend needs and this machine lacks. `command` installs it, or is None if nothing can."""

    description: str
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.description} (run: {self.command})" if self.command else self.description


@dataclass(frozen=True)
class Placement:
    """How an engine's own compiler divides one graph.

    `partition_count` is the number of subgraphs on `accelerator`, or None if the engine does not report it.
    `refused_ops` has the op types that it refuses, and `fallback_op_count` counts the ops that run elsewhere.
    """

    accelerator: str
    partition_count: int | None
    refused_ops: tuple[str, ...] = ()
    fallback_op_count: int = 0


class Backend(Protocol):
    """One engine in one configuration. Subclass it explicitly to inherit the default methods."""

    name: str  # as users type it
    label: str  # as tables and reports show it
    format: str  # of the bundles that it runs
    arithmetic: Arithmetic
    is_default: bool = False  # whether it may be selected when the user names no backend

    def is_emulated(self) -> bool:
        """Return whether software stands in for the hardware here. If so, its run times are not latencies."""
        return False

    def find_missing(self) -> list[Requirement]:
        """Return what this machine lacks to run the backend, without importing its engine."""

    def find_incompatibility(self, path: Path) -> str | None:
        """Return why the installed engine cannot run the valid graph file at `path`, or None if it can."""
        return None

    def load_graph(self, path: Path, threads: int) -> Graph:
        """Load the graph file at `path`, to run on at most `threads` CPU threads.

        Raises `BackendError` if the engine cannot start, or would run part of the graph on another device.
        """

    def query_placement(self, path: Path) -> Placement | None:
        """Compile the graph file at `path` and return its placement, or None if the engine cannot be asked.

        Raises `BackendError` if the engine cannot start.
        """
        return None


def find_missing_extra(module_name: str, extra: str) -> list[Requirement]:
    """Return the requirement to install the package extra `extra`, unless `module_name` is installed."""
    if find_spec(module_name):
        return []
    return [Requirement(f"the Python package {module_name}", format_install_command(extra))]


def get_state_output_name(input_name: str) -> str:
    """Return the output under which a graph returns the new value of a state that its engine holds itself."""
    return input_name.replace("previous_", "next_")


def is_arm64_host() -> bool:
    """Return whether this process runs on an ARM64 processor."""
    return platform.machine().lower() in ("aarch64", "arm64")


def serialize_calls(graph: Graph) -> Graph:
    """Return `graph` behind a lock, for an engine that is not thread-safe."""
    lock = Lock()

    def run_graph(inputs: Tensors) -> Tensors:
        with lock:
            return graph(inputs)

    return run_graph
