"""Check bundles on real clips, and print Markdown tables of size, error and latency.

    python benchmarks/bundles.py CLIP_OR_DIRECTORY...
    python benchmarks/bundles.py DIRECTORY --bundle BUNDLE --bundle BUNDLE --no-profile

Without --bundle, it exports every format in every precision. With a UNet, the size and the int8 fractions are the
smoother's alone. Repeat an interrupted command with --bundle or --keep to resume it. Exits non-zero if a bundle
exceeds its tolerance on any clip.
"""

import tempfile
from itertools import product
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer
from parity_jobs import (
    DEFAULT_CACHE_DIRECTORY,
    DEFAULT_PROCESS_COUNT,
    CacheOption,
    ParityJob,
    ProcessCountOption,
    run_jobs,
)

from nndvs.bundle.architectures import DEFAULT_SMOOTHER, SmootherName
from nndvs.bundle.formats import FORMATS
from nndvs.bundle.precisions import PRECISIONS
from nndvs.bundle.reader import Bundle
from nndvs.cli.main import run
from nndvs.cli.options import SmootherWeights
from nndvs.errors import BackendError, ToleranceError, VideoError
from nndvs.export.statistics import compute_bundle_statistics
from nndvs.profiling.profile import Profile, profile_bundles
from nndvs.reporting.table import MISSING, Table, format_markdown, format_number
from nndvs.validation.parity import ParityOptions
from nndvs.video import find_videos

type Results = list[dict[str, Any]]

SUMMARY_COLUMNS = (
    *("Bundle", "Backend", "Size, kB", "int8 weights", "int8 MACs", "Median p99, px", "Worst p99, px"),
    *("Worst added jitter, px", "Worst PSNR, dB", "Worst simulated fp16 p99, px", "Clips passed"),
    *("Estimator, ms", "Smoother, ms"),
)


def export_bundles(
    directory: Path, formats: list[str], precisions: list[str], lookahead: int, smoother: str, weights: Path | None
) -> list[Path]:
    # Each worker and cold start imports this file again, so the converters are imported here, where they add no memory.
    from nndvs.export.bundle import export_bundle

    paths = []
    for format, precision in product(formats, precisions):
        path = directory / f"{smoother}-{format}-{precision}-{lookahead}"
        if not path.exists():
            typer.echo(f"Exporting {format} {precision}", err=True)
            export_bundle(
                format, path, precision=precision, lookahead=lookahead, smoother=smoother, smoother_weights=weights
            )
        paths.append(path)
    return paths


def filter_results(results: Results, path: Path) -> Results:
    return [result for result in results if result["bundle"] == str(path)]


def format_summary_row(path: Path, results_by_clip: dict[str, Results], profile: Profile | None) -> list[str]:
    clip_results = [filter_results(results, path) for results in results_by_clip.values()]
    native = [result for results in clip_results for result in results if not result["simulated"]]
    simulated = [result for results in clip_results for result in results if result["simulated"]]
    bundle = Bundle.open(path)
    statistics = compute_bundle_statistics(bundle)
    is_mobile = bundle.manifest.contract.smoother_name == "mobile"
    graphs = list(statistics.values()) if is_mobile else [statistics["smoother"]]
    errors_px = [result["closed_loop"]["p99_px"] for result in native]
    passed_count = sum(all(result["passed"] for result in results) for results in clip_results)
    return [
        path.name,
        native[0]["backend"],
        format_number(sum(graph.size_bytes for graph in graphs) / 1e3, 0),
        f"{sum(graph.int8_weights for graph in graphs) / sum(graph.weights for graph in graphs):.0%}",
        f"{sum(graph.int8_macs for graph in graphs) / sum(graph.macs for graph in graphs):.0%}",
        format_number(median(errors_px), 4),
        format_number(max(errors_px), 4),
        format_number(max(result["closed_loop"]["jitter_px"] for result in native), 4),
        format_number(min(result["psnr_db"] for result in native), 1),
        format_number(max((result["closed_loop"]["p99_px"] for result in simulated), default=None), 4),
        f"{passed_count} of {len(clip_results)}",
        *(
            format_number(profile.latency[stage].p50_ms) if profile and profile.latency else MISSING
            for stage in ("estimator", "smoother")
        ),
    ]


def format_clip_row(name: str, results: Results, paths: list[Path]) -> list[str]:
    """Return each bundle's p99 on its backend and in the simulation, after the first bundle's input rounding."""
    cells = [name, format_number(results[0]["input_rounding"]["p99_px"], 3)]
    for path in paths:
        bundle_results = filter_results(results, path)
        errors = " / ".join(format_number(result["closed_loop"]["p99_px"], 3) for result in bundle_results)
        cells.append(errors if all(result["passed"] for result in bundle_results) else f"{errors} FAIL")
    return cells


def main(
    clips: Annotated[list[Path], typer.Argument(help="Real videos with camera shake, or directories of them.")],
    bundles: Annotated[
        list[Path] | None, typer.Option("--bundle", help="Check this bundle, and export none. May be repeated.")
    ] = None,
    frames: Annotated[int, typer.Option(help="Frames of each clip to compare.")] = 150,
    simulate: Annotated[bool, typer.Option(help="Also run the fp16 simulation.")] = True,
    profile: Annotated[bool, typer.Option(help="Also measure latency.")] = True,
    lookahead: Annotated[int, typer.Option(help="0 for the live smoother, 7 for the buffered one.")] = 0,
    smoother: SmootherName = DEFAULT_SMOOTHER,
    smoother_weights: SmootherWeights = None,
    formats: Annotated[list[str] | None, typer.Option("--format", help="Only this one. May be repeated.")] = None,
    precisions: Annotated[list[str] | None, typer.Option("--precision", help="Only this one. May be repeated.")] = None,
    keep: Annotated[Path | None, typer.Option(help="Keep the exports here, and reuse those already there.")] = None,
    cache: CacheOption = DEFAULT_CACHE_DIRECTORY,
    process_count: ProcessCountOption = DEFAULT_PROCESS_COUNT,
) -> None:
    videos = find_videos(clips)
    with tempfile.TemporaryDirectory() as temporary_directory:
        paths = bundles or export_bundles(
            keep or Path(temporary_directory),
            formats or list(FORMATS),
            precisions or list(PRECISIONS),
            lookahead,
            smoother,
            smoother_weights,
        )
        jobs = [ParityJob(paths, ParityOptions(video=video, frames=frames, simulate=simulate)) for video in videos]
        results_by_clip = {}
        notes = []
        for video, outcome in zip(videos, run_jobs(jobs, cache, process_count), strict=True):
            if isinstance(outcome, VideoError):
                notes.append(f"Skipped: {outcome}")
                continue
            if errors := [result["failure"] for result in outcome if "closed_loop" not in result]:
                raise BackendError(errors[0])
            results_by_clip[str(video)] = outcome
        if not results_by_clip:
            raise VideoError(f"No clip can be checked. {' '.join(notes)}")
        profiles = {}
        if profile:
            measured = profile_bundles(paths)
            profiles = {result.bundle: result for result in measured.results if not result.phone}
            notes.append(f"Times are medians on one thread of {measured.hardware}.")
        summary_rows = [format_summary_row(path, results_by_clip, profiles.get(str(path))) for path in paths]
    clip_rows = [format_clip_row(Path(name).name, results, paths) for name, results in results_by_clip.items()]
    print(format_markdown(Table("", SUMMARY_COLUMNS, summary_rows, text_columns=2)), end="\n\n")
    print(format_markdown(Table("", ["Clip", "Input rounding", *(path.name for path in paths)], clip_rows)), end="\n\n")
    layout = ", on the backend / in the fp16 simulation" if simulate else ""
    print(f"Errors are the closed loop's p99 in pixels at 1080p over {frames} frames{layout}.", *notes, sep="\n")
    if failures := [result["failure"] for rows in results_by_clip.values() for result in rows if not result["passed"]]:
        raise ToleranceError(" ".join(failures))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(help=__doc__)(main)
    run(app)
