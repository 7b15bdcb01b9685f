"""Run exported bundles on every installed engine, and write the table of errors and placement in docs/backends.md.

    python benchmarks/engines.py BUNDLE... --video CLIP

Repeat an interrupted command to resume it. Exits non-zero if a bundle fails on an engine; the table shows that too.
"""

import re
from pathlib import Path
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

from nndvs.backends.base import Placement
from nndvs.bundle.reader import Bundle
from nndvs.cli.main import run
from nndvs.errors import OutputError, ToleranceError, VideoError
from nndvs.files import atomic_write
from nndvs.reporting.parity import format_passed, format_placements
from nndvs.reporting.table import MISSING, Table, format_markdown, format_number
from nndvs.validation.parity import EMULATED_FRAME_COUNT, ParityOptions
from nndvs.validation.reference import ReferenceOptions
from nndvs.validation.targets import ALL_BACKENDS, select_backends

DOCUMENT = Path(__file__).parents[1] / "docs/backends.md"
START_MARKER = "<!-- engines:start -->"
END_MARKER = "<!-- engines:end -->"
COLUMNS = ("Bundle", "Backend", "Placement", "Golden", "Clip", "Input rounding", "Tolerance", "Result")


def describe_bundle(bundle: Bundle) -> str:
    manifest = bundle.manifest
    contract = manifest.contract
    lookahead = f", look-ahead {contract.lookahead}" if contract.lookahead else ""
    return f"{manifest.format} {manifest.precision}, {contract.smoother_name}{lookahead}"


def format_row(bundle: Bundle, backend_name: str, golden: dict[str, Any], clip: dict[str, Any]) -> list[str]:
    """Return one row from two `--json` results, which have no metrics if the backend could not run the bundle."""
    placements = {name: Placement(**fields) for name, fields in (golden["placement"] or clip["placement"]).items()}
    golden_errors_px = {stage["stage"]: stage["error"] for stage in golden.get("stages", ())}
    has_run = "stages" in golden and "closed_loop" in clip
    return [
        describe_bundle(bundle),
        backend_name + (" (emulated)" if golden["emulated"] else ""),
        format_placements(placements) if placements else MISSING,
        format_number(golden_errors_px.get("warp"), 4),
        *(format_number(clip.get(name, {}).get("p99_px"), 4) for name in ("closed_loop", "input_rounding")),
        format_number(clip.get("budget_px")),
        format_passed(golden["passed"] and clip["passed"]) if has_run else "did not run",
    ]


def split_document(path: Path) -> tuple[str, str]:
    """Return the text up to the end of the start marker, and from the start of the end marker."""
    match = re.fullmatch(f"(.*?{START_MARKER}).*({END_MARKER}.*)", path.read_text(), re.DOTALL)
    if not match:
        raise OutputError(f"{path} has no place for the table. Add the lines {START_MARKER} and {END_MARKER}.")
    return match[1], match[2]


def main(
    paths: Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="Directories from nndvs-export.")],
    video: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="A real clip with camera shake.")],
    frames: Annotated[int, typer.Option(help="Frames of the clip to compare.")] = EMULATED_FRAME_COUNT,
    backend: Annotated[list[str] | None, typer.Option(help="Only this backend. May be repeated.")] = None,
    document: Annotated[Path, typer.Option(help="The Markdown file that holds the table.")] = DOCUMENT,
    cache: CacheOption = DEFAULT_CACHE_DIRECTORY,
    process_count: ProcessCountOption = DEFAULT_PROCESS_COUNT,
) -> None:
    split_document(document)
    bundles = [Bundle.open(path) for path in paths]
    selections = zip(bundles, select_backends(bundles, backend or [ALL_BACKENDS]), strict=True)
    pairs = [(bundle, selected.name) for bundle, backends in selections for selected in backends]
    weights = ReferenceOptions(device="cpu")
    jobs = [
        ParityJob([bundle.path], options)
        for bundle, name in pairs
        for options in (
            ParityOptions(backends=[name], simulate=False, golden=True),
            ParityOptions(backends=[name], simulate=False, video=video, frames=frames, weights=weights),
        )
    ]
    results = []
    for outcome in run_jobs(jobs, cache, process_count):
        if isinstance(outcome, VideoError):
            raise outcome
        results += outcome
    rows = [
        format_row(bundle, name, golden, clip)
        for (bundle, name), golden, clip in zip(pairs, results[::2], results[1::2], strict=True)
    ]
    table = format_markdown(Table("", COLUMNS, rows, text_columns=3))
    caption = (
        "Errors are the closed loop's p99 in pixels at 1080p, on the golden vectors and on "
        f"{frames} frames of `{video.name}`."
    )
    head, tail = split_document(document)
    with atomic_write(document) as temporary_path:
        temporary_path.write_text(f"{head}\n{table}\n\n{caption}\n{tail}")
    print(table)
    if failures := [result["failure"] for result in results if not result["passed"]]:
        raise ToleranceError(" ".join(failures))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(help=__doc__)(main)
    run(app)
