"""The storage of phones' benchmark results: the user's data directory, and `phones/` in an older bundle."""

from pathlib import Path

from platformdirs import user_data_path

from nndvs.bundle.manifest import Sha256
from nndvs.bundle.reader import hash_file
from nndvs.bundle.record import Record
from nndvs.files import atomic_write

PHONES_DIRECTORY = "phones"


class StoredResult(Record, frozen=True):
    graphs_sha256: Sha256  # of the graphs that ran, so that a later export does not inherit the result


def get_results_directory(graphs_sha256: str) -> Path:
    """Return the user's directory for the results of the graphs with the digest `graphs_sha256`."""
    return user_data_path("nndvs", appauthor=False) / PHONES_DIRECTORY / graphs_sha256


def list_result_files(directory: Path) -> list[Path]:
    """Return the JSON files in `directory` that are not hidden. A missing directory has none."""
    return sorted(directory.glob("[!.]*.json"))


def read_graphs_digest(path: Path) -> str | None:
    """Return the `graphs_sha256` of the result file at `path`, or None if it is not one."""
    if path.suffix != ".json" or path.name.startswith(".") or not path.is_file():
        return None
    try:
        return StoredResult.from_json(path.read_bytes()).graphs_sha256
    except ValueError:
        return None


def archive_results(bundle_directory: Path) -> None:
    """Copy a bundle's results to the user's data directory. A copy is named by its hash, so it replaces no other."""
    for path in list_result_files(bundle_directory / PHONES_DIRECTORY):
        if digest := read_graphs_digest(path):
            with atomic_write(get_results_directory(digest) / f"{hash_file(path)}.json", [path]) as temporary_path:
                temporary_path.write_bytes(path.read_bytes())
