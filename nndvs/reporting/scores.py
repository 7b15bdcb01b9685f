"""The JSON, table and HTML report of `nndvs evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, fields
from pathlib import Path

from nndvs.evaluation.score import Score, VideoMetrics, aggregate_scores
from nndvs.reporting.page import Plot, write_page
from nndvs.reporting.table import Table, format_number

_AXIS_LABELS = ("x, px at 1080p", "y, px at 1080p", "Roll, degrees")
_SERIALIZED_FIELDS = ("frames", "source_jitter_px", "output_jitter_px", "notes")


def serialize_scores(scores: Mapping[str, Score]) -> dict[str, object]:
    """Return the `--json` output for `scores`, which is keyed by clip name."""
    return {
        "clips": {
            name: asdict(score.metrics) | {field: getattr(score, field) for field in _SERIALIZED_FIELDS}
            for name, score in scores.items()
        },
        "overall": asdict(aggregate_scores(score.metrics for score in scores.values())),
    }


def build_scores_table(scores: Mapping[str, Score]) -> Table:
    """Return a table with one row for each clip in `scores`, and their aggregate if there are several."""
    columns = ["Clip", *(field.name.capitalize().replace("_", "\n") for field in fields(VideoMetrics))]
    rows = [_format_row(name, score.metrics) for name, score in scores.items()]
    if len(scores) > 1:
        rows.append(_format_row("Overall", aggregate_scores(score.metrics for score in scores.values())))
    notes = [
        "Jitter, jolt and sway are ratios of the output to the source: lower is better.",
        "Cropping, distortion and stability are best at 1. Border and unmeasured are best at 0.",
        *(f"{name}: {note}" for name, score in scores.items() for note in score.notes),
    ]
    return Table("Scores", columns, rows, notes=notes)


def write_scores_report(path: Path, scores: Mapping[str, Score], inputs: Sequence[Path]) -> None:
    """Write the table and each clip's camera path to the HTML file `path`, no more readable than `inputs`."""
    plots = [_plot_camera_path(name, score) for name, score in scores.items()]
    write_page(path, "nndvs evaluate", [], [build_scores_table(scores), *plots], inputs)


def _format_row(name: str, metrics: VideoMetrics) -> list[str]:
    return [name, *(format_number(value, 3) for value in astuple(metrics))]


def _plot_camera_path(name: str, score: Score) -> Plot:
    from nndvs.reporting.plots import plot_lines

    panels = {
        label: {"Source": score.source_path[:, index], "Output": score.output_path[:, index]}
        for index, label in enumerate(_AXIS_LABELS)
    }
    note = f"Jitter went from {score.source_jitter_px:.2f} px to {score.output_jitter_px:.2f} px at 1080p."
    return plot_lines(f"Camera path of {name}", "Frame", panels, notes=[note])
