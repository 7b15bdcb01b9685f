"""`nndvs batch`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nndvs.cli.options import Json, Output
from nndvs.cli.video import with_settings

if TYPE_CHECKING:
    from nndvs.jobs.batch.summary import Summary
    from nndvs.jobs.settings import Settings

_INTERRUPTED_EXIT_CODE = 130


@with_settings
def batch(
    input_directory: Annotated[Path, typer.Argument(help="A directory with videos at any depth.")],
    output: Output,
    settings: Settings,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Concurrent files. Default: one per core, up to 4, or one per worker thread."),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster, which must share both directories.")
    ] = None,
    save_mesh: Annotated[
        Path | None, typer.Option(metavar="DIRECTORY", help="Also write each video's mesh file here, as NAME.json.")
    ] = None,
    load_mesh: Annotated[
        Path | None, typer.Option(metavar="DIRECTORY", help="Render from the files of --save-mesh, with no analysis.")
    ] = None,
    as_json: Json = False,
    force: Annotated[bool, typer.Option("--force", help="Reprocess every file, and replace existing outputs.")] = False,
) -> None:
    """Stabilize a directory tree of videos, locally or on a Dask cluster. A rerun skips finished files."""
    from nndvs.jobs.batch.run import SUMMARY_PATH, run_batch

    summary = run_batch(
        input_directory,
        output,
        settings,
        jobs=jobs,
        scheduler=scheduler,
        force=force,
        save_mesh=save_mesh,
        load_mesh=load_mesh,
    )
    if as_json:
        typer.echo(summary.to_json())
    else:
        _print_summary(summary, output / SUMMARY_PATH)
    if not summary.passed:
        raise typer.Exit(_INTERRUPTED_EXIT_CODE if summary.interrupted else 1)


def _print_summary(summary: Summary, summary_path: Path) -> None:
    from nndvs.reporting.table import Table, format_number, print_table

    rows = [
        (result.input, result.status, format_number(result.frames, 0), format_number(result.seconds, 1))
        for result in summary.files
    ]
    notes = [
        f"{result.input}: {note}" for result in summary.files if result.status != "skipped" for note in result.notes
    ]
    notes += [f"{result.input}: {result.message}" for result in summary.files if result.message]
    counts = [*summary.counts.items(), ("ignored as not video", len(summary.ignored))]
    notes += [", ".join(f"{count} {status}" for status, count in counts if count) + "."]
    notes += ["Run the same command without --force to resume."] if summary.interrupted else []
    notes += [f"The JSON summary is {summary_path}"] if summary_path.exists() else []
    print_table(Table("Batch", ("Video", "Status", "Frames", "Seconds"), rows, text_columns=2, notes=notes))
