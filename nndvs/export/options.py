"""The options of an export, validated before any slow work."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nndvs.bundle.formats import FORMATS, Format, FormatSpec
from nndvs.bundle.precisions import PRECISIONS, Precision, PrecisionSpec
from nndvs.errors import ArgumentError
from nndvs.export.base import get_exporter
from nndvs.validation.tolerances import TOLERANCE_PX

RGB_FORMAT = "onnx"


@dataclass(frozen=True)
class ExportOptions:
    format: FormatSpec
    precision: PrecisionSpec
    calibration: Sequence[Path]
    min_ios: int | None
    tolerance_px: float  # for the mesh models


def resolve_options(
    format: Format,
    precision: Precision | None,
    calibration: Sequence[Path],
    *,
    min_ios: int | None = None,
    max_error_px: float | None = None,
    is_rgb: bool = False,
) -> ExportOptions:
    """Apply the defaults to the arguments of `export_bundle` or `export_rgb`. Raises `ArgumentError` for a bad one."""
    if format not in FORMATS:
        raise ArgumentError(f"Unknown format '{format}'. Choose {_join_choices(FORMATS)}.")
    precisions = {name: spec for name, spec in PRECISIONS.items() if spec.supports_rgb or not is_rgb}
    precision = precision or FORMATS[format].default_precision
    if precision not in precisions:
        context = " for the RGB regressor" if is_rgb else ""
        raise ArgumentError(f"Unknown precision '{precision}'{context}. Choose {_join_choices(precisions)}.")
    if not precisions[precision].is_quantized and (calibration or max_error_px is not None):
        option = "--calibration" if calibration else "--max-error-px"
        choices = _join_choices(name for name, spec in precisions.items() if spec.is_quantized)
        raise ArgumentError(f"{option} needs a quantized precision, got {precision}. Add --precision {choices}.")
    if max_error_px is not None and not (math.isfinite(max_error_px) and max_error_px > 0):
        raise ArgumentError(f"--max-error-px must be a finite number above 0, got {max_error_px}.")
    return ExportOptions(
        format=FORMATS[format],
        precision=precisions[precision],
        calibration=calibration,
        min_ios=_resolve_min_ios(format, precisions[precision], min_ios),
        tolerance_px=max_error_px or TOLERANCE_PX[precision],
    )


def _resolve_min_ios(format: Format, precision: PrecisionSpec, min_ios: int | None) -> int | None:
    list_ios_versions = get_exporter(format).list_ios_versions
    if list_ios_versions is None:
        if min_ios is not None:
            raise ArgumentError(f"--min-ios is for Core ML. Omit it for {format}.")
        return None
    versions = list_ios_versions(precision)
    if min_ios not in (None, *versions):
        raise ArgumentError(f"--min-ios must be {_join_choices(versions)} for {precision.name}, got {min_ios}.")
    return min_ios or versions[0]


def _join_choices(choices: Iterable[object]) -> str:
    *leading, last = map(str, choices)
    return f"{', '.join(leading)} or {last}" if leading else last
