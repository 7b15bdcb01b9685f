"""Which ops leave an accelerator, according to the engines' own compilers or else to the rule tables."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from nndvs.backends.base import Backend, Placement
from nndvs.backends.registry import list_backends
from nndvs.bundle.any_bundle import AnyBundle
from nndvs.errors import BackendError
from nndvs.export.logs import suppress_logs
from nndvs.export.rules import Rule, Violation
from nndvs.progress import create_progress_bar


@dataclass(frozen=True, kw_only=True)
class GraphPlacement:
    """The placement of one graph on one accelerator."""

    accelerator: str
    origin: Literal["compiler", "rules"]
    backend: str | None = None  # whose compiler was queried
    partition_count: int | None = None  # None if unknown
    refused_ops: tuple[str, ...]  # op types
    fallback_op_count: int


@dataclass(frozen=True)
class CompilerReport:
    placements: dict[str, list[GraphPlacement]]  # by graph name
    skipped_backends: dict[str, str]  # the reason, by backend name


def query_compilers(bundle: AnyBundle, backend_names: Sequence[str] | None = None) -> CompilerReport:
    """Compile the graphs of `bundle` with the backends `backend_names`, in parallel, and return their placements.

    With None, query every backend of the bundle's format, and report those that are missing or fail as skipped.
    Raises `BackendError` if a named backend is unknown, is missing, fails or cannot report a placement.
    """
    if backend_names is None:
        backends = list(filter(_reports_placement, list_backends(bundle.manifest.format)))
    else:
        backends = [bundle.select_backend(name) for name in dict.fromkeys(backend_names)]
        for backend in backends:
            if not _reports_placement(backend):
                choices = filter(_reports_placement, list_backends(bundle.manifest.format))
                raise BackendError(
                    f"Backend '{backend.name}' cannot report a placement. "
                    f"Choose from {', '.join(choice.name for choice in choices)}."
                )
    report = CompilerReport({name: [] for name in bundle.graph_paths}, {})
    # Most compilers run in child processes, so threads are enough.
    with create_progress_bar(transient=True) as progress_bar, ThreadPoolExecutor() as executor:
        progress_bar.add_task("Compiling", total=None)
        progress_bar.refresh()
        with suppress_logs():
            results = list(executor.map(lambda backend: _query_backend(bundle, backend), backends))
    for backend, result in zip(backends, results, strict=True):
        if isinstance(result, BackendError):
            if backend_names is not None:
                raise result
            report.skipped_backends[backend.name] = str(result)
            continue
        for graph_name, placement in result.items():
            report.placements[graph_name].append(
                GraphPlacement(origin="compiler", backend=backend.name, **vars(placement))
            )
    return report


def predict_placements(
    rules: Sequence[Rule], violations: Sequence[Violation], compiled: Sequence[GraphPlacement]
) -> list[GraphPlacement]:
    """Return a graph's placement on each accelerator of `rules` that `compiled` lacks, from its rule `violations`."""
    compiled_accelerators = {placement.accelerator for placement in compiled}
    placements = []
    for accelerator in list_accelerators(rules):
        if accelerator not in compiled_accelerators:
            op_types = {item.op.name: item.op.type for item in violations if item.rule.accelerator == accelerator}
            placements.append(
                GraphPlacement(
                    accelerator=accelerator,
                    origin="rules",
                    refused_ops=tuple(sorted(set(op_types.values()))),
                    fallback_op_count=len(op_types),
                )
            )
    return placements


def list_accelerators(rules: Sequence[Rule]) -> list[str]:
    """Return the accelerators that `rules` cover."""
    return list(dict.fromkeys(rule.accelerator for rule in rules))


def _reports_placement(backend: Backend) -> bool:
    return type(backend).query_placement is not Backend.query_placement


def _query_backend(bundle: AnyBundle, backend: Backend) -> dict[str, Placement] | BackendError:
    try:
        bundle.select_backend(backend.name)
        placements = {name: backend.query_placement(path) for name, path in bundle.graph_paths.items()}
    except BackendError as error:
        return error
    except Exception as error:  # the in-process engines' exception types share no base class
        cause = " ".join(str(error).split()).rstrip(".")
        return BackendError(f"Backend '{backend.name}' cannot compile {bundle.path}: {cause}.")
    return {name: placement for name, placement in placements.items() if placement}
