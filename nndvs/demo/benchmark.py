"""Validation and storage of the results that the page's Benchmark button submits."""

import math
import shlex
from statistics import median

import numpy as np

from nndvs.bundle.reader import Bundle
from nndvs.bundle.record import Record
from nndvs.bundle.result_store import get_results_directory
from nndvs.errors import NndvsError
from nndvs.profiling.phones import PhoneMeasurement, hash_graphs, load_phone_results, save_phone_result
from nndvs.validation.dump import describe_first_failure, score_stages
from nndvs.validation.golden import read_golden

MAX_STORED_RESULTS = 100
FRAME_RATES = (30, 60)
FRAME_TIME_PERCENTILE = 95


class BenchmarkSubmission(Record, frozen=True):
    """The request body: the device's timings, and its flattened output for each golden stage."""

    measurement: PhoneMeasurement
    outputs: dict[str, list[float | None]]  # JSON encodes NaN as null.


class BenchmarkReport(Record, frozen=True):
    """The response body. `passed` is true if the outputs match the golden vectors."""

    device: str
    passed: bool
    summary: str


def process_submission(bundle: Bundle, body: bytes) -> BenchmarkReport:
    """Compare the submission in the JSON `body` with `bundle`'s golden vectors, and save its timings.

    Raise `NndvsError` if `body` is malformed or an output has the wrong size. A failure to save is reported in the
    summary instead, so that the user still sees the timings.
    """
    try:
        submission = BenchmarkSubmission.from_json(body)
        frame_times_ms = [sum(times_ms) for times_ms in zip(*submission.measurement.stages_ms.values(), strict=True)]
    except ValueError as error:
        raise NndvsError("That is not a benchmark's result. Reload the page, and run it again.") from error
    golden = read_golden(bundle.path)
    outputs = {}
    for stage, spec in golden.index.expected.items():
        values = submission.outputs.get(stage, [])
        if len(values) != math.prod(spec.shape):
            raise NndvsError(f"The result's '{stage}' does not fit this bundle. Reload the page, and run it again.")
        outputs[stage] = np.array(values, float).reshape(spec.shape)
    failure = describe_first_failure(score_stages(golden, outputs))
    measurement = submission.measurement
    width, height = measurement.size
    medians = ", ".join(f"{stage} {median(times_ms):.1f}" for stage, times_ms in measurement.stages_ms.items())
    sentences = (
        f"The golden vectors do not match. {failure}" if failure else "The golden vectors match.",
        f"Median ms at {width}x{height}: {medians}.",
        _describe_speed(frame_times_ms),
        _try_save_result(bundle, measurement, golden_passed=not failure),
    )
    return BenchmarkReport(device=measurement.device, passed=not failure, summary=" ".join(sentences))


def _describe_speed(frame_times_ms: list[float]) -> str:
    """Say whether the device keeps up with each of `FRAME_RATES`.

    The page drops a frame that arrives during another, so a high percentile decides, and not the median.
    """
    time_ms = np.percentile(frame_times_ms, FRAME_TIME_PERCENTILE)
    rate_results = ", ".join(f"{rate} fps: {'yes' if time_ms <= 1000 / rate else 'no'}" for rate in FRAME_RATES)
    return f"{FRAME_TIME_PERCENTILE}% of frames take at most {time_ms:.1f} ms. Keeps up with {rate_results}."


def _try_save_result(bundle: Bundle, measurement: PhoneMeasurement, *, golden_passed: bool) -> str:
    """Save the result if possible, and return a status message for the user."""
    directory = get_results_directory(hash_graphs(bundle))
    try:
        if len(load_phone_results(bundle)) >= MAX_STORED_RESULTS:
            return f"Not saved: these graphs have {MAX_STORED_RESULTS} results. Delete some from {directory}."
        save_phone_result(bundle, measurement, golden_passed=golden_passed)
    except OSError as error:
        return f"Not saved: {error.strerror}. Check that {directory} can be written."
    return f"Saved. To compare, run: nndvs profile {shlex.quote(str(bundle.path))}"
