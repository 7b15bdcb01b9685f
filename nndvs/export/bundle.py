"""The entry points of an export. They validate their options before they import torch or a converter."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nndvs.arguments import validate_arguments
from nndvs.bundle.formats import Format
from nndvs.bundle.precisions import Precision
from nndvs.export.base import Converter, get_exporter
from nndvs.export.destination import check_destination
from nndvs.export.logs import suppress_logs
from nndvs.export.options import RGB_FORMAT, ExportOptions, resolve_options
from nndvs.progress import show_activity

if TYPE_CHECKING:
    from nndvs.export.mesh import MeshExportResult
    from nndvs.export.rgb import RgbExportResult


@validate_arguments
def export_bundle(
    format: Format,
    output: Path | str,
    *,
    precision: Precision | None = None,
    smoother: str | None = None,
    estimator_weights: Path | None = None,
    smoother_weights: Path | None = None,
    lookahead: int | None = None,
    single_graph: bool = False,
    min_ios: int | None = None,
    calibration: Sequence[Path] = (),
    max_error_px: float | None = None,
    force: bool = False,
    verbose: bool = False,
) -> "MeshExportResult":
    """Export the estimator and a smoother to the directory `output`, which is created only if they pass verification.

    The parameters are the options of `nndvs-export`. `lookahead` is in frames, and `max_error_px` in pixels at 1080p.
    Unless `verbose`, the process's stdout and stderr are discarded while a converter runs.

    Raises `ArgumentError` for an invalid option, `OutputError` if `output` cannot be replaced, `DependencyError` if
    the format's extra is not installed, and `ToleranceError` if the graphs differ too much from the float models.
    """
    options = resolve_options(format, precision, calibration, min_ios=min_ios, max_error_px=max_error_px)
    check_destination(Path(output), force=force)
    converter = _load_converter(options, verbose=verbose)
    from nndvs.export.mesh import MeshExportJob, SingleGraphExportJob
    from nndvs.export.pipeline import run_export
    from nndvs.models.weights import load_estimator, load_smoother

    job_type = SingleGraphExportJob if single_graph else MeshExportJob
    job = job_type(options, load_estimator(estimator_weights), load_smoother(smoother_weights, lookahead, smoother))
    return run_export(job, converter, Path(output), [estimator_weights, smoother_weights], force=force, verbose=verbose)


def export_rgb(
    output: Path | str,
    *,
    precision: Precision | None = None,
    weights: Path | None = None,
    calibration: Sequence[Path] = (),
    force: bool = False,
    verbose: bool = False,
) -> "RgbExportResult":
    """Export the RGB regressor in `weights`, by default the shipped one. Otherwise the same as `export_bundle`."""
    options = resolve_options(RGB_FORMAT, precision, calibration, is_rgb=True)
    check_destination(Path(output), force=force)
    converter = _load_converter(options, verbose=verbose)
    from nndvs.export.pipeline import run_export
    from nndvs.export.rgb import RgbExportJob
    from nndvs.models.weights import load_regressor

    job = RgbExportJob(options, load_regressor(weights))
    return run_export(job, converter, Path(output), [weights], force=force, verbose=verbose)


def _load_converter(options: ExportOptions, *, verbose: bool) -> Converter:
    with show_activity("Loading the converter"), suppress_logs(verbose=verbose):
        return get_exporter(options.format.name).load_converter()
