"""The commands `nndvs export` (also `nndvs-export`), `nndvs calibrate` and `nndvs inspect`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from nndvs.bundle.architectures import DEFAULT_SMOOTHER, SHIPPED_SMOOTHER_NAMES, SMOOTHERS, SmootherName
from nndvs.bundle.formats import FORMATS
from nndvs.bundle.precisions import PRECISIONS, Precision
from nndvs.cli.options import (
    EstimatorWeights,
    Force,
    Json,
    Output,
    RegressorWeights,
    SmootherWeights,
    Version,
)
from nndvs.errors import ArgumentError
from nndvs.files import check_output
from nndvs.terminal import print_line
from nndvs.validation.tolerances import TOLERANCE_PX

if TYPE_CHECKING:
    ExportTarget = str
else:
    ExportTarget = Literal[*FORMATS, "rgb"]

_TARGET_HELP = "; ".join(f"{name} for {spec.target}" for name, spec in FORMATS.items())
_DEFAULT_PRECISIONS = ", ".join(f"{spec.default_precision} for {name}" for name, spec in FORMATS.items())
_DEFAULT_TOLERANCES = ", ".join(
    f"{TOLERANCE_PX[name]:g} for {name}" for name, spec in PRECISIONS.items() if spec.is_quantized
)
_UNSHIPPED_SMOOTHERS = " or ".join(name for name in SMOOTHERS if name not in SHIPPED_SMOOTHER_NAMES)

app = typer.Typer(add_completion=False)


@app.command(no_args_is_help=True)
def export(
    format: Annotated[ExportTarget, typer.Argument(help=f"{_TARGET_HELP}; rgb for the RGB regressor, in ONNX.")],
    output: Output,
    extra_videos: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")] = None,
    precision: Annotated[
        Precision | None,
        typer.Option(help=f"w8 is int8 weights with float activations. Default: {_DEFAULT_PRECISIONS} and rgb."),
    ] = None,
    smoother: Annotated[
        SmootherName | None,
        typer.Option(
            help=f"{_UNSHIPPED_SMOOTHERS} needs --smoother-weights. "
            f"Default: the one in those weights, or {DEFAULT_SMOOTHER}."
        ),
    ] = None,
    estimator_weights: EstimatorWeights = None,
    smoother_weights: SmootherWeights = None,
    weights: RegressorWeights = None,
    lookahead: Annotated[
        int | None, typer.Option(help="Future frames that the smoother reads: 0 (live) or 7 (buffered). Default: 0.")
    ] = None,
    single_graph: Annotated[
        bool,
        typer.Option("--single-graph", help="Write one model from a frame to a safe mesh, with one state tensor."),
    ] = False,
    min_ios: Annotated[
        int | None, typer.Option(help="Core ML's deployment target. Default: 16, or 17 for int8.")
    ] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(help="A file from `nndvs calibrate`, videos, or video directories. Default: generated scenes."),
    ] = None,
    max_error_px: Annotated[
        float | None,
        typer.Option(
            help=f"The tolerance of a quantized export: closed-loop p99 at 1080p. Default: {_DEFAULT_TOLERANCES}."
        ),
    ] = None,
    force: Force = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the converters' logs.")] = False,
    version: Version = False,
) -> None:
    """Write a bundle for an app: graphs verified against PyTorch, their manifest and golden vectors."""
    from nndvs.export.bundle import export_bundle, export_rgb
    from nndvs.reporting.bundle import build_export_tables, build_rgb_export_tables
    from nndvs.reporting.table import print_table

    # A shell expands `--calibration *.mp4` to one option value and further positional arguments.
    if extra_videos and not calibration:
        raise ArgumentError(
            f"Unexpected argument '{extra_videos[0]}'. Pass one format, and videos after --calibration."
        )
    common_options: dict[str, Any] = {
        "precision": precision,
        "calibration": [*(calibration or ()), *(extra_videos or ())],
        "force": force,
        "verbose": verbose,
    }
    mesh_options: dict[str, Any] = {
        "estimator_weights": estimator_weights,
        "smoother_weights": smoother_weights,
        "smoother": smoother,
        "lookahead": lookahead,
        "single_graph": single_graph,
        "min_ios": min_ios,
        "max_error_px": max_error_px,
    }
    if format == "rgb":
        for name, value in mesh_options.items():
            if value is not None and value is not False:
                raise ArgumentError(f"--{name.replace('_', '-')} is for the mesh models. Omit it for rgb.")
        tables = build_rgb_export_tables(export_rgb(output, weights=weights, **common_options))
    elif weights:
        raise ArgumentError(f"--weights is for rgb. For {format}, pass --estimator-weights or --smoother-weights.")
    else:
        tables = build_export_tables(export_bundle(format, output, **mesh_options, **common_options))
    for table in tables:
        print_table(table)
        typer.echo()
    print_line(f"Wrote {output}.")


def calibrate(
    videos: Annotated[list[Path], typer.Argument(help="Hand-held videos, or directories of them.")],
    output: Output,
    force: Force = False,
) -> None:
    """Collect segments with low motion, high motion, low light and large warps in one .npz file, for quantization."""
    from nndvs.calibration.collect import build_calibration, select_segments
    from nndvs.calibration.segments import CALIBRATION_SUFFIX
    from nndvs.reporting.bundle import build_calibration_table
    from nndvs.reporting.table import print_table
    from nndvs.runtime.loading import load_graphs

    if output.suffix != CALIBRATION_SUFFIX:
        raise ArgumentError(f"--output must end in {CALIBRATION_SUFFIX}, got '{output}'.")
    check_output(output, force=force, inputs=videos)
    selection = select_segments(videos, load_graphs(None))
    build_calibration(selection).save(output, [segment.video for _, segment in selection])
    print_table(build_calibration_table(selection))
    print_line(f"Wrote {output}. Use it with: nndvs-export FORMAT --precision int8 --calibration FILE")


def inspect(
    bundle: Annotated[Path, typer.Argument(help="A directory from nndvs-export.")],
    backend_names: Annotated[
        list[str] | None,
        typer.Option(
            "--backend", metavar="NAME", help="Query only this backend's compiler; repeatable. Default: all installed."
        ),
    ] = None,
    rules_only: Annotated[
        bool, typer.Option("--rules-only", help="Query no compiler, and apply only the rule tables. This is faster.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List a bundle's tensors, ops and dtypes, and the ops that leave each accelerator."""
    from nndvs.export.inspection import inspect_bundle
    from nndvs.reporting.bundle import build_inspection_tables, format_placements
    from nndvs.reporting.table import print_table

    if rules_only and backend_names:
        raise ArgumentError("--rules-only conflicts with --backend. Omit one of them.")
    report = inspect_bundle(bundle, [] if rules_only else backend_names or None)
    if as_json:
        typer.echo(json.dumps(report, indent=1))
        return
    for table in build_inspection_tables(report):
        print_table(table)
        typer.echo()
    for line in format_placements(report):
        print_line(line)
