"""Every tolerance of the export check, `nndvs parity` and the golden vectors."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from nndvs.bundle.precisions import Precision, RgbPrecision

Metric = Literal["rms", "max", "p99_px"]

# The 99th percentile of the closed loop's warp error, in pixels at 1080p.
TOLERANCE_PX: dict[Precision, float] = {"fp32": 0.05, "fp16": 0.5, "w8": 1.0, "int8": 1.0}
# The RMS of the warp error's second difference over time, in pixels at 1080p.
JITTER_TOLERANCE_PX = 0.2
# Drift, as a fraction of the p99 tolerance.
DRIFT_TOLERANCE_FRACTION = 0.1
# Over a shorter run, drift reflects the clip's content more than accumulated error, so it is not checked.
MIN_DRIFT_FRAME_COUNT = 2400

# The PSNR of the RGB regressor's worst frame against the float model.
MIN_PSNR_DB: dict[RgbPrecision, float] = {"fp32": 60, "fp16": 50, "int8": 40}
# An undertrained regressor changes its input little, so an identity graph would meet MIN_PSNR_DB.
# The error must also be this far below the regressor's own effect on the frame.
MIN_MARGIN_BELOW_EFFECT_DB = 10
# The PSNR reported for identical frames, since JSON has no infinity.
IDENTICAL_PSNR_DB = 99.0

IMAGE_TOLERANCE_GRAY_LEVELS = 2.0
CONFIDENCE_TOLERANCE = 0.05
# The stages of the golden vectors for filling. Positions are in frame widths and heights.
FILL_TOLERANCES: dict[str, tuple[Metric, float]] = {
    "fill_mesh": ("max", 1e-4),
    "fill_gain": ("max", 0.003),
    "fill_displacement": ("max", 0.003),
    "fill_output": ("rms", 0.7),
}


@dataclass(frozen=True)
class MeshTolerance:
    """The limits of a closed-loop run, in pixels at 1080p."""

    p99_px: float
    jitter_px: float = JITTER_TOLERANCE_PX


def widen_for_fp16(tolerance_px: float) -> float:
    """Return the p99 tolerance of a bundle when an engine computes it in fp16."""
    return max(tolerance_px, TOLERANCE_PX["fp16"])


def get_golden_tolerances(tolerance_px: float, scenario_names: Iterable[str]) -> dict[str, tuple[Metric, float]]:
    """Return the metric and tolerance of each golden stage, in pipeline order, for a mesh tolerance in pixels."""
    return {
        "small": ("rms", IMAGE_TOLERANCE_GRAY_LEVELS),
        "transposed_small": ("rms", IMAGE_TOLERANCE_GRAY_LEVELS),
        "motion": ("p99_px", tolerance_px),
        "confidence": ("max", CONFIDENCE_TOLERANCE),
        "warp": ("p99_px", tolerance_px),
        "mesh": ("p99_px", tolerance_px),
        "safe_mesh": ("p99_px", TOLERANCE_PX["fp32"]),
        "picture": ("rms", IMAGE_TOLERANCE_GRAY_LEVELS),
        **dict.fromkeys(scenario_names, ("p99_px", tolerance_px)),
    }


def must_pass_simulation(precision: Precision) -> bool:
    """Return whether the fp16 simulation can fail a bundle. An fp32 bundle makes no claim about fp16 arithmetic."""
    return precision != "fp32"
