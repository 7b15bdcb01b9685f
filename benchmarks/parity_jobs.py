"""Parity checks in worker processes, with results cached on disk so that an interrupted benchmark resumes."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import typer
from platformdirs import user_cache_path

import nndvs
from nndvs.bundle.reader import MANIFEST_NAME, hash_file
from nndvs.errors import VideoError
from nndvs.files import atomic_write
from nndvs.reporting.parity import serialize_parity
from nndvs.validation.parity import ParityOptions, check_parity
from nndvs.validation.result import BackendFailure

DEFAULT_CACHE_DIRECTORY = user_cache_path("nndvs") / "parity-results"
DEFAULT_PROCESS_COUNT = 2
# A change to one of these packages invalidates the cached results.
MEASURED_PACKAGES = ("backends", "models", "runtime", "validation")

CacheOption = Annotated[Path, typer.Option(help="The directory of finished results. Delete it to measure again.")]
ProcessCountOption = Annotated[int, typer.Option("--jobs", min=1, help="Worker processes.")]


@dataclass(frozen=True)
class ParityJob:
    """One call of `check_parity`, in which the bundles share the decoded frames and the float models' run."""

    bundles: Sequence[Path]
    options: ParityOptions

    def compute_cache_key(self) -> str:
        package = Path(nndvs.__file__).parent
        weights = self.options.weights
        files = [
            *(bundle / MANIFEST_NAME for bundle in self.bundles),
            *filter(None, (self.options.video, weights.estimator, weights.smoother)),
            *sorted(file for name in MEASURED_PACKAGES for file in (package / name).rglob("*.py")),
        ]
        return hashlib.sha256(repr((self, [hash_file(file) for file in files])).encode()).hexdigest()


def run_jobs(
    jobs: Sequence[ParityJob], cache_directory: Path, process_count: int
) -> list[list[dict[str, Any]] | VideoError]:
    """Return each job's results as `nndvs parity --json` prints them, or the error that rejected its video."""
    cache_directory.mkdir(parents=True, exist_ok=True)
    outcomes = []
    with ProcessPoolExecutor(process_count, get_context("spawn")) as pool:
        for outcome in pool.map(partial(_run_job, cache_directory), jobs):
            outcomes.append(outcome)
            typer.echo(f"Finished {len(outcomes)} of {len(jobs)} checks", err=True)
    return outcomes


def _run_job(cache_directory: Path, job: ParityJob) -> list[dict[str, Any]] | VideoError:
    import torch

    torch.set_num_threads(1)
    cache_path = cache_directory / f"{job.compute_cache_key()}.json"
    if cache_path.exists():
        return json.loads(cache_path.read_text())
    try:
        results = list(check_parity(job.bundles, job.options))
    except VideoError as error:
        return error
    records = list(map(serialize_parity, results))
    # A backend can fail for a transient cause, such as a timeout, so the next run tries it again.
    if not any(isinstance(result.metrics, BackendFailure) for result in results):
        with atomic_write(cache_path) as temporary_path:
            temporary_path.write_text(json.dumps(records))
    return records
