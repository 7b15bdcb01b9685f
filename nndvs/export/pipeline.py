"""The export pipeline: write each candidate to a temporary directory, verify it, and keep the first that passes."""

import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from nndvs.bundle.any_bundle import AnyBundle
from nndvs.bundle.precisions import PRECISIONS
from nndvs.calibration.plan import QuantizationPlan
from nndvs.errors import NndvsError, ToleranceError
from nndvs.export.base import Converter
from nndvs.export.config import ConversionConfig
from nndvs.export.destination import prepare_destination
from nndvs.export.job import REINSTALL_REMEDY, Candidate, ExportJob
from nndvs.export.statistics import GraphStatistics, compute_bundle_statistics
from nndvs.export.writer import BundleWriter
from nndvs.files import atomic_write
from nndvs.progress import show_activity
from nndvs.video import find_videos


@dataclass(frozen=True)
class BundleCost:
    """Size, MACs and run time by graph name. `time_ms` is empty if nothing was timed."""

    precision: str
    statistics: dict[str, GraphStatistics]
    time_ms: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ExportResult[BundleType: AnyBundle, CheckType]:
    bundle: BundleType
    checks: CheckType
    costs: list[BundleCost]  # of the bundle and, if it is quantized, of a float baseline
    plan: QuantizationPlan | None = None


def run_export[BundleType: AnyBundle, CheckType](
    job: ExportJob[BundleType, CheckType],
    converter: Converter,
    output: Path,
    weights_paths: Iterable[Path | None],
    *,
    force: bool,
    verbose: bool,
) -> ExportResult[BundleType, CheckType]:
    """Write the bundle of `job` to `output` atomically. Raises `ToleranceError` if no candidate passes verification.

    The bundle is no more readable than the calibration sources and `weights_paths`, where None is a shipped file.
    """
    calibration_paths = find_videos(job.options.calibration) if job.options.calibration else []
    writer = BundleWriter(job, converter, verbose)
    failure = None
    with atomic_write(output, [*filter(None, weights_paths), *calibration_paths]) as temporary_path:
        for candidate in job.generate_candidates():
            bundle = writer.write(temporary_path, candidate)
            checks = job.verify(bundle)
            failure = job.find_failure(checks)
            if not failure:
                break
            shutil.rmtree(temporary_path)
        else:
            raise ToleranceError(job.describe_rejection(failure))
        costs = _measure_costs(writer, bundle, candidate)
        prepare_destination(output, force=force)
    return ExportResult(replace(bundle, path=output), checks, costs, candidate.plan)


def _measure_costs[BundleType: AnyBundle](
    writer: BundleWriter[BundleType], bundle: BundleType, candidate: Candidate
) -> list[BundleCost]:
    options = writer.job.options
    statistics = compute_bundle_statistics(bundle)
    if not options.precision.is_quantized:
        return [BundleCost(options.precision.name, statistics)]
    if candidate.plan:
        _check_plan_applied(candidate.plan, statistics[candidate.quantized_graph])
    baseline_precision = PRECISIONS[options.format.default_precision]
    with tempfile.TemporaryDirectory() as temporary_directory:
        baseline_config = ConversionConfig(baseline_precision, options.min_ios)
        baseline = writer.write(Path(temporary_directory, "baseline"), Candidate(baseline_config), test_vectors=False)
        is_emulated = bundle.select_backend().is_emulated()
        with show_activity("Timing the graphs"):
            time_ms, baseline_time_ms = [{}, {}] if is_emulated else writer.job.measure_times_ms(bundle, baseline)
        return [
            BundleCost(options.precision.name, statistics, time_ms),
            BundleCost(baseline_precision.name, compute_bundle_statistics(baseline), baseline_time_ms),
        ]


def _check_plan_applied(plan: QuantizationPlan, statistics: GraphStatistics) -> None:
    layers = [layer for layer in plan.layers if layer.int8]
    expected_weights = sum(layer.weights for layer in layers)
    expected_macs = sum(layer.macs for layer in layers) if PRECISIONS[plan.precision].quantizes_activations else 0
    if (statistics.int8_weights, statistics.int8_macs) != (expected_weights, expected_macs):
        raise NndvsError(
            f"The quantizer made {statistics.int8_weights} weights and {statistics.int8_macs} MACs int8, but the plan "
            f"has {expected_weights} and {expected_macs}. Nothing was written. {REINSTALL_REMEDY}"
        )
