"""The JSON, tables and HTML report of `nndvs parity`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from nndvs.backends.base import Placement
from nndvs.profiling.profile import Profiles
from nndvs.reporting.bundle import RGB_ERROR_COLUMNS, format_rgb_error
from nndvs.reporting.page import Plot, write_page
from nndvs.reporting.profile import build_latency_sections
from nndvs.reporting.table import Table, format_number
from nndvs.validation.closed_loop import MeshError, convert_to_pixels
from nndvs.validation.dump import StageScore
from nndvs.validation.metrics import ClipMetrics, GoldenMetrics
from nndvs.validation.result import BackendFailure, ParityMetrics, ParityResult
from nndvs.validation.rgb_check import RgbError

# A logarithmic axis cannot show zero.
_MIN_PLOTTED_PX = 1e-6
_SERIALIZED_FIELDS = (
    *("bundle", "format", "precision", "backend", "simulated", "emulated", "advisory", "size_bytes"),
    *("reference", "clip", "passed"),
)
_CLIP_COLUMNS = (
    *("Frames", "Estimator\nalone p99", "Smoother\nalone p99", "Loop\nmean", "Loop\np99", "Input\nrounding"),
    *("Loop\nmax", "Added\njitter", "Drift", "PSNR\ndB", "p99\ntolerance"),
)
_GOLDEN_COLUMNS = ("Motion\np99", "Confidence\nmax", "Warp\np99", "p99\ntolerance")


def serialize_parity(result: ParityResult) -> dict[str, object]:
    """Return one element of `results` in the `--json` output."""
    return {
        **{name: getattr(result, name) for name in _SERIALIZED_FIELDS},
        "failure": None if result.is_within_tolerance else result.describe_failure(),
        "placement": {name: asdict(placement) for name, placement in result.placement.items()},
        **_serialize_metrics(result.metrics),
    }


def _serialize_metrics(metrics: ParityMetrics) -> dict[str, object]:
    match metrics:
        case ClipMetrics():
            return {
                "frames": metrics.frames,
                "budget_px": metrics.check.tolerance_px,
                "jitter_budget_px": metrics.check.jitter_tolerance_px,
                "estimator": _serialize_mesh_error(metrics.estimator),
                "smoother": _serialize_mesh_error(metrics.smoother),
                "closed_loop": _serialize_mesh_error(metrics.closed_loop),
                "input_rounding": _serialize_mesh_error(metrics.input_rounding),
                "psnr_db": metrics.psnr_db,
                "failed_stage": metrics.failed_stage,
                "failed_frame": metrics.failed_frame,
            }
        case GoldenMetrics():
            return asdict(metrics)
        case RgbError():
            fields = asdict(metrics)
            fields["budget_db"] = fields.pop("min_psnr_db")
            return fields
        case BackendFailure():
            return {}


def _serialize_mesh_error(error: MeshError) -> dict[str, float]:
    return {name: value for name, value in vars(error).items() if name != "by_frame_px"}


def build_parity_tables(results: Sequence[ParityResult]) -> Iterator[Table]:
    """Yield one table for each kind of metrics in `results`, and one of the placements if there are any."""
    if rows := _filter_by_metrics(results, ClipMetrics):
        jitter_tolerance_px = rows[0][1].check.jitter_tolerance_px
        notes = [
            f"Mesh errors are in pixels at 1080p. Added jitter has a tolerance of {jitter_tolerance_px:g} px.",
            "Input rounding is how far the float models move (p99) when the frames are rounded to whole gray levels.",
        ]
        yield _build_table(_CLIP_COLUMNS, [(result, _format_clip_cells(metrics)) for result, metrics in rows], notes)
    if golden_rows := _filter_by_metrics(results, GoldenMetrics):
        cells = [(result, _format_golden_cells(metrics)) for result, metrics in golden_rows]
        yield _build_table(_GOLDEN_COLUMNS, cells, ["Mesh errors are in pixels at 1080p."])
    if rgb_rows := _filter_by_metrics(results, RgbError):
        cells = [(result, format_rgb_error(metrics)) for result, metrics in rgb_rows]
        has_fp16 = any(result.precision == "fp16" for result, _ in rgb_rows)
        yield _build_table(RGB_ERROR_COLUMNS, cells, ["A CPU runs an fp16 graph in fp32."] if has_fp16 else [])
    placement_rows = [
        [*_format_identity_cells(result), format_placements(result.placement)] for result in results if result.placement
    ]
    if placement_rows:
        yield Table("Placement, from each engine's compiler", ["Bundle", "Backend", "Placement"], placement_rows, 3)


def format_placements(placements: Mapping[str, Placement]) -> str:
    """Return one phrase for a bundle's `placements` by graph name, naming the graphs only if they differ."""
    phrases = {name: _format_placement(placement) for name, placement in placements.items()}
    if len(set(phrases.values())) == 1:
        return f"each graph: {next(iter(phrases.values()))}"
    return "; ".join(f"{name}: {phrase}" for name, phrase in phrases.items())


def _format_placement(placement: Placement) -> str:
    phrase = f"every op on {placement.accelerator}"
    if placement.fallback_op_count:
        phrase = f"{placement.fallback_op_count} ops off {placement.accelerator} ({', '.join(placement.refused_ops)})"
    if (count := placement.partition_count) is not None:
        phrase += f", {count} partition{'' if count == 1 else 's'}"
    return phrase


def _filter_by_metrics[Metrics](
    results: Sequence[ParityResult], metrics_type: type[Metrics]
) -> list[tuple[ParityResult, Metrics]]:
    return [(result, result.metrics) for result in results if isinstance(result.metrics, metrics_type)]


def _build_table(
    metric_columns: Sequence[str], entries: Sequence[tuple[ParityResult, Sequence[str]]], notes: Sequence[str]
) -> Table:
    results = [result for result, _ in entries]
    notes = list(notes)
    if any(result.emulated for result in results):
        notes.append("An emulated backend ran on this machine's CPU, in place of its hardware.")
    if any(result.simulated for result in results):
        notes.append("The fp16 simulation rounds after each op, as a phone's GPU does. It did not run on a phone.")
    notes += [
        f"Advisory, since the bundle is fp32: {result.describe_failure()}"
        for result in results
        if result.advisory and not result.is_within_tolerance
    ]
    rows = [[*_format_identity_cells(result), *cells, _format_result(result)] for result, cells in entries]
    title = f"Against {results[0].reference}, on {results[0].clip}"
    return Table(title, ["Bundle", "Backend", *metric_columns, "Result"], rows, 2, notes)


def _format_identity_cells(result: ParityResult) -> list[str]:
    return [f"{result.bundle} ({result.precision})", result.backend_description]


def _format_clip_cells(metrics: ClipMetrics) -> list[str]:
    loop = metrics.closed_loop
    errors_px = [
        *(metrics.estimator.p99_px, metrics.smoother.p99_px, loop.mean_px, loop.p99_px),
        *(metrics.input_rounding.p99_px, loop.max_px, loop.jitter_px, loop.drift_px),
    ]
    return [
        str(metrics.frames),
        *(format_number(error_px, 4) for error_px in errors_px),
        format_number(metrics.psnr_db, 1),
        f"{metrics.check.tolerance_px:g}",
    ]


def _format_golden_cells(metrics: GoldenMetrics) -> list[str]:
    errors = [format_number(metrics.get_stage(name).error, 4) for name in ("motion", "confidence", "warp")]
    return [*errors, f"{metrics.get_stage('warp').tolerance:g}"]


def _format_result(result: ParityResult) -> str:
    return "advisory" if result.passed and not result.is_within_tolerance else format_passed(result.passed)


def format_passed(passed: bool) -> str:
    """Return the text of a table's Result column."""
    return "pass" if passed else "FAIL"


def build_dump_table(directory: Path, scores: Sequence[StageScore]) -> Table:
    """Return a table with one row for each golden stage, for the outputs that an app wrote to `directory`."""
    rows = [
        [
            score.stage,
            score.unit,
            format_number(score.error, 4),
            f"{score.tolerance:g}",
            "not written" if score.error is None else format_passed(score.passed),
        ]
        for score in scores
    ]
    return Table(f"{directory} against the golden vectors", ["Stage", "Unit", "Error", "Tolerance", "Result"], rows, 2)


def write_parity_report(
    path: Path, results: Sequence[ParityResult], profiles: Profiles, inputs: Sequence[Path]
) -> None:
    """Write the tables, plots and latency `profiles` to the HTML file `path`, no more readable than `inputs`."""
    clip_rows = _filter_by_metrics(results, ClipMetrics)
    plots = [_plot_camera_path(*clip_rows[0]), *_plot_errors(clip_rows)] if clip_rows else []
    sections = [*build_parity_tables(results), *plots, *build_latency_sections(profiles)]
    failures = [result.describe_failure() for result in results if not result.passed]
    write_page(path, "nndvs parity", failures or ["Every bundle passed."], sections, inputs)


def _plot_errors(rows: Sequence[tuple[ParityResult, ClipMetrics]]) -> list[Plot]:
    from nndvs.reporting.plots import plot_lines, plot_scatter

    series = {}
    points = {}
    for result, metrics in rows:
        name = f"{result.bundle}, {result.backend_description}"
        series[name] = np.maximum(metrics.closed_loop.by_frame_px, _MIN_PLOTTED_PX)
        points[name] = (result.size_bytes / 1e3, max(metrics.closed_loop.p99_px, _MIN_PLOTTED_PX))
    tolerances_px = sorted({metrics.check.tolerance_px for _, metrics in rows})
    thresholds = {f"p99 tolerance, {tolerance_px:g} px": tolerance_px for tolerance_px in tolerances_px}
    y_label = "Closed-loop p99, px at 1080p"
    return [
        plot_lines("Error over time", "Frame", {"Worst vertex, px at 1080p": series}, log=True, thresholds=thresholds),
        plot_scatter("Error against size", "Both graphs, kB", y_label, points, log=True, thresholds=thresholds),
    ]


def _plot_camera_path(result: ParityResult, metrics: ClipMetrics) -> Plot:
    from nndvs.reporting.plots import plot_lines

    # The camera moves opposite to the image content, and in the direction of the warp.
    input_path = -convert_to_pixels(metrics.run.motions).mean(2).cumsum(0)
    stabilized_path = input_path + convert_to_pixels(metrics.run.warps).mean(2)
    panels = {
        f"{axis}, px at 1080p": {"Before": input_path[:, index], "After": stabilized_path[:, index]}
        for index, axis in enumerate("xy")
    }
    note = f"As the estimator of {result.bundle} measures it. The command nndvs evaluate measures it independently."
    return plot_lines("Camera path before and after", "Frame", panels, notes=[note])
