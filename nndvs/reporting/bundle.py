"""The tables and text of `nndvs-export`, `nndvs calibrate` and `nndvs inspect`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nndvs.bundle.precisions import PRECISIONS
from nndvs.export.ops import DYNAMIC_AXIS_SIZES
from nndvs.reporting.table import Table, format_number

if TYPE_CHECKING:
    from nndvs.calibration.collect import Segment
    from nndvs.export.mesh import MeshExportResult
    from nndvs.export.pipeline import BundleCost
    from nndvs.export.rgb import RgbExportResult
    from nndvs.validation.rgb_check import RgbError

# A smaller relative saving is within the noise of a short timing, and does not justify the quantization error.
MIN_RELATIVE_GAIN = 0.05
RGB_ERROR_COLUMNS = ("Frames", "Worst\ndB", "Mean\ndB", "Required\ndB")


def format_rgb_error(error: "RgbError") -> list[str]:
    """Return the cells of `error` for `RGB_ERROR_COLUMNS`."""
    decibels = (error.psnr_db, error.mean_psnr_db, error.min_psnr_db)
    return ["{} of {}x{}".format(error.frames, *error.size), *(format_number(value, 1) for value in decibels)]


def build_export_tables(result: "MeshExportResult") -> Iterator[Table]:
    """Yield the cost table and the verification table of a mesh export."""
    manifest = result.bundle.manifest
    title = (
        f"{manifest.format} {manifest.precision} bundle, lookahead {manifest.contract.lookahead}, "
        f"for {manifest.minimum_runtime}"
    )
    notes = []
    if plan := result.plan:
        notes.append(f"{len(plan.int8_names)} of the {plan.graph}'s {len(plan.layers)} learned layers are int8.")
    yield _build_cost_table(title, result.costs, notes)
    rows = [
        [
            check.backend,
            check.clip,
            f"{check.error.p99_px:.3f} of {check.tolerance_px:g}",
            f"{check.error.jitter_px:.3f} of {check.jitter_tolerance_px:g}",
        ]
        for check in result.checks
    ]
    yield Table("Closed loop against PyTorch, px at 1080p", ["Backend", "Clip", "p99", "Added jitter"], rows, 2)


def build_rgb_export_tables(result: "RgbExportResult") -> Iterator[Table]:
    """Yield the cost table and the verification table of an RGB export."""
    manifest = result.bundle.manifest
    notes = ["MACs are for one frame of {width}x{height}.".format(**DYNAMIC_AXIS_SIZES)]
    if result.costs[0].time_ms:
        notes.append("Times are for the frame size in the next table.")
    yield _build_cost_table(f"rgb {manifest.contract.arch}, for {manifest.minimum_runtime}", result.costs, notes)
    yield Table("PSNR against PyTorch, on a generated clip", RGB_ERROR_COLUMNS, [format_rgb_error(result.checks)])


def _format_graph_precision(bundle_precision: str, int8_weight_count: int) -> str:
    if PRECISIONS[bundle_precision].is_quantized and not int8_weight_count:
        return "float"
    return bundle_precision


def _build_cost_table(title: str, costs: Sequence["BundleCost"], notes: Sequence[str]) -> Table:
    columns = ["Graph", "Precision", "kB", "MMACs", "int8 weights", "int8 MACs", "ms"]
    rows = []
    for name in costs[0].statistics:
        # A graph with no quantized layer would only repeat its float baseline.
        for cost in costs if costs[0].statistics[name].int8_weights else costs[:1]:
            statistics = cost.statistics[name]
            rows.append(
                [
                    name,
                    _format_graph_precision(cost.precision, statistics.int8_weights),
                    format_number(statistics.size_bytes / 1e3, 0),
                    format_number(statistics.macs / 1e6, 1),
                    f"{statistics.int8_weight_fraction:.0%}",
                    f"{statistics.int8_mac_fraction:.0%}",
                    format_number(cost.time_ms.get(name)),
                ]
            )
    if len(costs) == 1:
        column_count = columns.index("int8 weights")
        return Table(title, columns[:column_count], [row[:column_count] for row in rows], 2, notes)
    return Table(title, columns, rows, 2, [*notes, *_compare_with_baseline(*costs)])


def _compare_with_baseline(cost: "BundleCost", baseline: "BundleCost") -> Iterator[str]:
    for name, statistics in cost.statistics.items():
        ratios = {"size": statistics.size_bytes / baseline.statistics[name].size_bytes}
        if cost.time_ms:
            ratios["speed"] = cost.time_ms[name] / baseline.time_ms[name]
        if not statistics.int8_weights:
            yield f"The {name} stays float, so {cost.precision} gains nothing for it."
        elif metrics := [metric for metric, ratio in ratios.items() if ratio > 1 - MIN_RELATIVE_GAIN]:
            yield f"For the {name}, {cost.precision} gains nothing in {' or '.join(metrics)} over {baseline.precision}."
    yield "Times are the minimum on one thread of this machine." if cost.time_ms else "An emulator is not timed."


def build_calibration_table(selection: Sequence[tuple[str, "Segment"]]) -> Table:
    """Return the table of `selection`, a result of `select_segments`."""
    rows = [
        [
            kind,
            segment.video.name,
            format_number(segment.clip.timestamps_s[0], 1),
            format_number(segment.motion_px, 1),
            format_number(segment.brightness, 0),
            f"{segment.margin_fraction:.0%}",
        ]
        for kind, segment in selection
    ]
    columns = ["Kind", "Video", "Start (s)", "Motion (px at 1080p)", "Gray level", "Margin used"]
    return Table("Segments", columns, sorted(rows), 2)


def build_inspection_tables(report: Mapping[str, Any]) -> Iterator[Table]:
    """Yield one table for each graph in `report`, a result of `inspect_bundle`."""
    for name, graph in report["graphs"].items():
        state = graph.get("state", {})
        rows = [
            [
                side,
                tensor["name"],
                tensor["dtype"],
                str(list(tensor["shape"])),
                tensor["unit"],
                state.get(tensor["name"], ""),
            ]
            for side in ("input", "output")
            for tensor in graph[f"{side}s"]
        ]
        notes = [
            f"{graph['size_bytes']:,} bytes; {graph['weights']:,} weights, {graph['int8_weights']:,} of them int8; "
            f"{graph['macs']:,} MACs, {graph['int8_macs']:,} of them int8."
        ]
        if "counted_at" in report:
            notes.append("MACs are for one frame of {width}x{height}.".format(**report["counted_at"]))
        notes.append(f"Ops: {_format_counts(graph['ops'])}.")
        notes.append(f"Output dtypes: {_format_counts(graph['result_dtypes'])}.")
        precision = _format_graph_precision(report["precision"], graph["int8_weights"])
        title = f"{name} ({report['format']} {precision}, for {report['minimum_runtime']})"
        yield Table(title, ["", "Tensor", "Type", "Shape", "Unit", "Feeds"], rows, 6, notes)


def format_placements(report: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that describe the placements in `report`, each labeled with its origin."""
    for name, graph in report["graphs"].items():
        for placement in graph["placements"]:
            origin = f"compiler, {placement['backend']}" if placement["backend"] else placement["origin"]
            yield f"{name} on {placement['accelerator']} [{origin}]: {_summarize_placement(placement)}."
        # The rules name individual ops, but a compiler that accepts the whole graph overrides them.
        accelerators = {placement["accelerator"] for placement in graph["placements"] if placement["fallback_op_count"]}
        violations = [violation for violation in graph["misplaced"] if violation["accelerator"] in accelerators]
        yield from _format_violations(name, violations)
    for name, reason in report["skipped_backends"].items():
        yield f"Skipped {name}. {reason}"
    if not any(graph["placements"] for graph in report["graphs"].values()):
        yield f"No compiler was queried, and there are no placement rules for {report['format']}."


def _summarize_placement(placement: Mapping[str, Any]) -> str:
    summary = f"ops that leave it: {placement['fallback_op_count']}"
    if placement["refused_ops"]:
        summary += f" ({', '.join(placement['refused_ops'])})"
    if placement["partition_count"] is not None:
        summary += f"; partitions: {placement['partition_count']}"
    return summary


def _format_violations(graph_name: str, violations: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    lines_by_rule: dict[str, list[str]] = {}
    for violation in violations:
        heading = f"  {violation['accelerator']} [rules]: an op that {violation['problem']} ({violation['source']}):"
        arguments = [*violation["inputs"], *(f"{key}={value}" for key, value in violation["attributes"].items())]
        call = f"{violation['op']}({', '.join(arguments)}) -> {', '.join(violation['outputs'])}"
        lines_by_rule.setdefault(heading, []).append(f"    {graph_name}/{violation['name']}: {call}")
    for heading, lines in lines_by_rule.items():
        yield heading
        yield from lines


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
