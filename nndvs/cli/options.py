"""Options shared by several commands, so that each has one name and one help text."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer


def _print_version(requested: bool) -> None:
    if requested:
        print(f"nndvs {version('nndvs')}")
        raise typer.Exit


Output = Annotated[Path, typer.Option("--output", "-o", help="The output path.", show_default=False)]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Seed = Annotated[int, typer.Option(min=0, help="The random seed.")]
Device = Annotated[Literal["cpu", "cuda"], typer.Option(help="The PyTorch device.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
Version = Annotated[
    bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
]
Report = Annotated[Path | None, typer.Option(help="Also write one HTML file with plots.")]
Bundles = Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="Directories from nndvs-export.")]
BundleOption = Annotated[
    Path | None, typer.Option("--bundle", help="A directory from nndvs-export. Default: the shipped models.")
]
EstimatorWeights = Annotated[
    Path | None, typer.Option(help="A file from `nndvs train estimator`. Default: the shipped weights.")
]
RegressorWeights = Annotated[
    Path | None,
    typer.Option(help="For the RGB regressor: a file from `nndvs train rgb`. Default: the shipped weights."),
]
SmootherWeights = Annotated[
    Path | None, typer.Option(help="A file from `nndvs train smoother`. Default: the shipped weights.")
]
