"""Benchmark results from phones: `nndvs demo` saves them, and `nndvs profile` shows them."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from nndvs.bundle.reader import Bundle
from nndvs.bundle.record import Record
from nndvs.bundle.result_store import PHONES_DIRECTORY, StoredResult, get_results_directory, list_result_files
from nndvs.errors import NndvsError
from nndvs.files import atomic_write

Stage = Literal["resize", "estimator", "smoother", "warp"]
STAGES: tuple[Stage, ...] = get_args(Stage)
Milliseconds = Annotated[float, Meta(ge=0, le=1e7)]
DisplayName = Annotated[str, Meta(min_length=1, max_length=200)]
SidePx = Annotated[int, Meta(ge=1, le=16384)]
FrameTimes = Annotated[tuple[Milliseconds, ...], Meta(min_length=1, max_length=10_000)]


class PhoneMeasurement(Record, frozen=True):
    """The `measurement` field that the demo page's benchmark submits."""

    device: DisplayName
    engine: DisplayName
    size: tuple[SidePx, SidePx]
    load_ms: Milliseconds
    first_frame_ms: Milliseconds
    stages_ms: Annotated[dict[Stage, FrameTimes], Meta(min_length=4)]  # one time for each frame


class PhoneResult(StoredResult, frozen=True):
    """A stored measurement, and whether the device's outputs matched the golden vectors."""

    measurement: PhoneMeasurement
    golden_passed: bool


def save_phone_result(bundle: Bundle, measurement: PhoneMeasurement, *, golden_passed: bool) -> Path:
    """Write to the user's data directory, replacing the result of the same graphs, device, engine and size."""
    result = PhoneResult(measurement=measurement, golden_passed=golden_passed, graphs_sha256=hash_graphs(bundle))
    path = get_results_directory(result.graphs_sha256) / f"{_hash_configuration(measurement)}.json"
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(result.to_json())
    return path


def load_phone_results(bundle: Bundle) -> list[PhoneResult]:
    """Return the results for the graphs of `bundle`, one for each device, engine and size.

    A result in the user's data directory overrides one in the bundle's `phones/`. Raises `NndvsError` if a result
    file is corrupt.
    """
    # A result that was saved inside a bundle has the digest of all the manifest's hashes.
    digests = [_hash_text("".join(sorted(bundle.manifest.sha256.values()))), hash_graphs(bundle)]
    archive_directory, current_directory = map(get_results_directory, digests)
    results = {}
    for directory in (archive_directory, bundle.path / PHONES_DIRECTORY, current_directory):
        for path in list_result_files(directory):
            try:
                result = PhoneResult.from_json(path.read_bytes())
            except ValueError as error:
                raise NndvsError(f"{path} is not a phone's result. Delete it, and run the benchmark again.") from error
            if result.graphs_sha256 in digests:
                results[_hash_configuration(result.measurement)] = result
    return list(results.values())


def hash_graphs(bundle: Bundle) -> str:
    """Return the digest of the graph files' hashes. A Core ML graph is a directory of several files."""
    graphs = bundle.manifest.graph_files.values()
    hashes = [digest for name, digest in bundle.manifest.sha256.items() if any(map(Path(name).is_relative_to, graphs))]
    return _hash_text("".join(sorted(hashes)))


def _hash_configuration(measurement: PhoneMeasurement) -> str:
    return _hash_text(msgspec.json.encode([measurement.device, measurement.engine, measurement.size]).decode())[:16]


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
