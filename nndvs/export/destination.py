"""Checks of the output directory. Replacing a bundle deletes it, so it must contain a bundle and nothing else."""

from collections.abc import Callable
from pathlib import Path

from nndvs.bundle.formats import FORMATS
from nndvs.bundle.reader import MANIFEST_NAME, REFERENCE_DIRECTORY, Bundle
from nndvs.bundle.result_store import PHONES_DIRECTORY, archive_results, read_graphs_digest
from nndvs.errors import OutputError
from nndvs.validation.golden import GOLDEN_DIRECTORY, is_golden_file

PLAN_NAME = "quantization.json"
_GRAPH_NAMES = ("estimator", "smoother", "stabilizer", "regressor")
_GRAPH_FILES = {f"{name}{spec.suffix}" for name in _GRAPH_NAMES for spec in FORMATS.values()}
_FINDER_FILE = ".DS_Store"
_REMEDY = "Pass a new or empty directory, such as out/bundle."


def check_destination(output: Path, *, force: bool) -> None:
    """Raise `OutputError` unless `output` is absent, is empty, or with `force` contains only a bundle."""
    if output.resolve() == Path.cwd():
        raise OutputError(f"Cannot write a bundle to the current directory. {_REMEDY}")
    if not output.exists():
        return
    if not output.is_dir():
        raise OutputError(f"{output} exists and is not a directory. {_REMEDY}")
    names = {entry.name for entry in _list_entries(output)}
    if not names:
        return
    if MANIFEST_NAME not in names or names.isdisjoint({*_GRAPH_FILES, GOLDEN_DIRECTORY}):
        raise OutputError(f"{output} exists and is not a bundle. {_REMEDY}")
    if unexpected_entries := _find_unexpected_entries(output):
        raise OutputError(
            f"Cannot overwrite output directory '{output}': unexpected entry "
            f"'{min(unexpected_entries).relative_to(output).as_posix()}'. Move it, or pass another directory."
        )
    if not force:
        raise OutputError(f"{output} already exists. Choose another output path, or pass --force to replace it.")


def prepare_destination(output: Path, *, force: bool) -> None:
    """Call just before replacing `output`: check it again, and archive the benchmark results that it contains."""
    check_destination(output, force=force)
    archive_results(output)


def _list_entries(directory: Path) -> list[Path]:
    return [entry for entry in directory.iterdir() if entry.name != _FINDER_FILE]


def _find_unexpected_entries(output: Path) -> list[Path]:
    entries = _list_entries(output)
    graph_names = {entry.stem for entry in entries if entry.name in _GRAPH_FILES}
    network_names = Bundle.network_names if "stabilizer" in graph_names else graph_names
    reference_files = {f"{name}.safetensors" for name in network_names}
    predicates: dict[str, Callable[[Path], object]] = {
        GOLDEN_DIRECTORY: is_golden_file,
        REFERENCE_DIRECTORY: lambda path: path.name in reference_files,
        PHONES_DIRECTORY: read_graphs_digest,
    }
    unexpected_entries = []
    for entry in entries:
        if entry.is_dir() and (is_expected := predicates.get(entry.name)):
            unexpected_entries += [path for path in _list_entries(entry) if not is_expected(path)]
        elif entry.name not in {*_GRAPH_FILES, MANIFEST_NAME, PLAN_NAME}:
            unexpected_entries.append(entry)
    return unexpected_entries
