"""The `--json` and `--report` outputs that several commands share."""

import json
from collections.abc import Iterable
from pathlib import Path

import typer

from nndvs.files import check_output
from nndvs.reporting.page import require_report_extra


def check_report_output(report: Path | None, force: bool, inputs: list[Path], bundles: Iterable[Path] = ()) -> None:
    """Raise before any long work if `report` cannot be written, or if the report extra is not installed."""
    if report:
        bundle_files = [file for bundle in bundles for file in bundle.rglob("*") if file.suffix != ".html"]
        check_output(report, force=force, inputs=inputs + bundle_files)
        require_report_extra()


def print_json(value: object) -> None:
    """Print `value` as strict JSON to stdout."""
    typer.echo(json.dumps(value, indent=1, allow_nan=False))
