"""Measuring the latency of each stage, the load time and the peak memory of bundles."""

import multiprocessing
import os
import platform
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from cpuinfo import get_cpu_info

from nndvs.backends.providers import Provider, list_providers
from nndvs.backends.worker import WorkerBackend
from nndvs.bundle.any_bundle import AnyBundle, open_bundle
from nndvs.bundle.reader import Bundle
from nndvs.errors import ArgumentError
from nndvs.profiling.hosts import Host, generate_nv12_frames, load_host
from nndvs.profiling.phones import STAGES, PhoneResult, load_phone_results
from nndvs.profiling.selection import assign_providers
from nndvs.progress import create_progress_bar
from nndvs.runtime.image import Planes
from nndvs.validation.closed_loop import SIZE_1080P

MIN_SIDE = 16
MAX_SIDE = 8192
FRAME_RATES = (30, 60)


class _Workload(NamedTuple):
    frame_size: tuple[int, int]
    frame_count: int
    warm_up_frame_count: int


_DEFAULT_WORKLOAD = _Workload(SIZE_1080P, 200, 20)
# The paper's regressor takes minutes for one 1080p frame.
_REDUCED_WORKLOAD = _Workload((320, 180), 3, 1)


class _ColdStart(NamedTuple):
    load_ms: float
    first_frame_ms: float
    peak_memory_bytes: int | None = None


@dataclass(frozen=True)
class Latency:
    """Percentiles of the time for one frame."""

    p50_ms: float
    p95_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Profile:
    """One bundle on one provider or phone. The field names are the keys of `nndvs profile --json`.

    `latency` has each stage and the whole `frame`. An `emulated` backend is not run, so its profile has no times.
    """

    bundle: str
    format: str
    precision: str
    size_bytes: int
    macs: int | None
    ran_on: str
    backend: str | None = None  # its name in the registry, or None for a phone
    emulated: bool = False
    phone: str | None = None
    golden_passed: bool | None = None  # on the phone
    frame_size: tuple[int, int] | None = None
    load_ms: float | None = None
    first_frame_ms: float | None = None
    peak_memory_bytes: int | None = None
    latency: dict[str, Latency] = field(default_factory=dict)
    budget_share: dict[int, float] = field(default_factory=dict)  # the p95 over the frame interval, by frame rate


@dataclass(frozen=True)
class Profiles:
    """The result of `profile_bundles`, with the conditions of the measurement."""

    hardware: str
    threads: int
    frames: int
    warm_up_frames: int
    providers: dict[str, list[str]]  # the installed ones, by format
    results: list[Profile]


def profile_bundles(
    paths: Sequence[Path | str],
    size: tuple[int, int] | None = None,
    *,
    threads: int = 1,
    frames: int | None = None,
    backends: Sequence[str] = (),
    providers: Sequence[str] = (),
    count_macs: Callable[[AnyBundle], int | None] = lambda bundle: None,
) -> Profiles:
    """Time the bundles at `paths` on this machine, and add their saved results from phones.

    Args:
        paths: The bundles' directories.
        size: The frame's width and height in pixels.
        threads: The thread count of the engine and of OpenCV.
        frames: The number of frames to time.
        backends: Names from `nndvs backends`, or "all". A bundle that none of these or of `providers` runs uses its
            default backend.
        providers: Execution providers, delegates, paths of delegate libraries, or "all".
        count_macs: Returns a bundle's multiply-accumulates for one frame, or None if they are unknown.

    Raises:
        ArgumentError: A side of `size` is out of range.
        BundleError: A bundle is missing or corrupt.
        BackendError: A backend or provider is unknown, is not installed or runs none of the bundles.
    """
    if size and not MIN_SIDE <= min(size) <= max(size) <= MAX_SIDE:
        raise ArgumentError(f"The sides of --size must be in [{MIN_SIDE}, {MAX_SIDE}], got {size[0]}x{size[1]}.")
    bundles = [open_bundle(path) for path in paths]
    workload = _REDUCED_WORKLOAD if any(map(_is_paper_regressor, bundles)) else _DEFAULT_WORKLOAD
    workload = workload._replace(frame_size=size or workload.frame_size, frame_count=frames or workload.frame_count)
    assignments = list(zip(bundles, assign_providers(bundles, backends, providers), strict=True))
    # Read first, so that a corrupt file fails before the long work.
    phone_results = [load_phone_results(bundle) if isinstance(bundle, Bundle) else [] for bundle in bundles]
    runs = [
        (bundle, provider)
        for bundle, bundle_providers in assignments
        for provider in bundle_providers
        if not provider.backend.is_emulated()
    ]
    measurements = iter(_measure_runs(runs, threads, workload))
    results = []
    for (bundle, bundle_providers), phones in zip(assignments, phone_results, strict=True):
        untimed = _create_untimed_profile(bundle, count_macs(bundle))
        for provider in bundle_providers:
            profile = replace(untimed, backend=provider.backend.name)
            if provider.backend.is_emulated():
                ran_on = f"not timed: {provider.backend.label} (emulated here)"
                results.append(replace(profile, ran_on=ran_on, emulated=True))
            else:
                profile = replace(profile, ran_on=provider.describe_placement(bundle.graph_paths.values()))
                results.append(_add_times(profile, workload.frame_size, *next(measurements)))
        results += [_add_phone_result(untimed, phone) for phone in phones]
    installed_providers = {
        bundle.manifest.format: [provider.name for provider in list_providers(bundle.manifest.format)]
        for bundle in bundles
    }
    return Profiles(
        describe_hardware(), threads, workload.frame_count, workload.warm_up_frame_count, installed_providers, results
    )


def describe_hardware() -> str:
    """Return this machine's processor, core count, operating system and architecture."""
    processor = get_cpu_info().get("brand_raw", "Unknown processor")
    return f"{processor}, {os.cpu_count()} cores, {platform.system()} {platform.machine()}"


def _is_paper_regressor(bundle: AnyBundle) -> bool:
    return not isinstance(bundle, Bundle) and bundle.manifest.contract.analysis_size is None


def _create_untimed_profile(bundle: AnyBundle, macs: int | None) -> Profile:
    manifest = bundle.manifest
    return Profile(str(bundle.path), manifest.format, manifest.precision, bundle.graph_bytes, macs, ran_on="")


def _add_phone_result(profile: Profile, result: PhoneResult) -> Profile:
    measurement = result.measurement
    profile = replace(profile, ran_on=measurement.engine, phone=measurement.device, golden_passed=result.golden_passed)
    stages_ms: dict[str, Sequence[float]] = {stage: measurement.stages_ms[stage] for stage in STAGES}
    return _add_times(profile, measurement.size, _ColdStart(measurement.load_ms, measurement.first_frame_ms), stages_ms)


def _add_times(
    profile: Profile, frame_size: tuple[int, int], cold_start: _ColdStart, stages_ms: Mapping[str, Sequence[float]]
) -> Profile:
    frames_ms = [sum(times_ms) for times_ms in zip(*stages_ms.values(), strict=False)]
    latency = {
        name: Latency(*np.percentile(times_ms, (50, 95, 99)).tolist())
        for name, times_ms in {**stages_ms, "frame": frames_ms}.items()
    }
    return replace(
        profile,
        frame_size=frame_size,
        load_ms=cold_start.load_ms,
        first_frame_ms=cold_start.first_frame_ms,
        peak_memory_bytes=cold_start.peak_memory_bytes,
        latency=latency,
        budget_share={fps: latency["frame"].p95_ms * fps / 1000 for fps in FRAME_RATES},
    )


def _measure_runs(
    runs: Sequence[tuple[AnyBundle, Provider]], threads: int, workload: _Workload
) -> list[tuple[_ColdStart, dict[str, list[float]]]]:
    """Return each run's cold start, and its milliseconds by stage and frame."""
    for bundle, _ in runs:
        bundle.load()  # Unlike a provider, this raises `BundleError` for a corrupt graph.
    frames = generate_nv12_frames(workload.frame_size)
    with _set_opencv_threads(threads):
        stage_times = _time_interleaved([load_host(*run, threads, frames)[0] for run in runs], workload)
    cold_starts = []
    with create_progress_bar(transient=True) as bar:
        for run in bar.track(runs, description="Cold starts"):
            # A spawned process would inherit this one's peak memory. The fork server's children do not.
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                future = pool.submit(_measure_cold_start, *run, threads, frames[:2], workload.warm_up_frame_count)
                cold_starts.append(future.result())
    return list(zip(cold_starts, stage_times, strict=True))


def _time_interleaved(hosts: list[Host], workload: _Workload) -> list[dict[str, list[float]]]:
    """The hosts alternate frame by frame, so that a change in load or clock speed affects all of them equally."""
    round_count = workload.warm_up_frame_count + workload.frame_count
    with create_progress_bar(transient=True) as bar:
        rounds = [list(map(next, hosts)) for _ in bar.track(range(round_count), description="Timing")]
    times_by_host = zip(*rounds[workload.warm_up_frame_count :], strict=True)
    return [{stage: [frame[stage] for frame in times] for stage in times[0]} for times in times_by_host]


def _measure_cold_start(
    bundle: AnyBundle, provider: Provider, threads: int, frames: list[Planes], frame_count: int
) -> _ColdStart:
    """Call it in a new process."""
    import resource  # not available on Windows

    cv2.setNumThreads(threads)
    host, load_ms = load_host(bundle, provider, threads, frames)
    first_frame_ms, *_ = [sum(next(host).values()) for _ in range(frame_count)]
    if isinstance(provider.backend, WorkerBackend):
        return _ColdStart(load_ms, first_frame_ms)  # This process's memory does not include the engine's.
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return _ColdStart(load_ms, first_frame_ms, max_rss if sys.platform == "darwin" else 1024 * max_rss)


@contextmanager
def _set_opencv_threads(threads: int) -> Iterator[None]:
    previous_threads = cv2.getNumThreads()
    cv2.setNumThreads(threads)
    try:
        yield
    finally:
        cv2.setNumThreads(previous_threads)
