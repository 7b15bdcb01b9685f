"""Scoring of the arrays that an app or a backend computed from a bundle's golden inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from nndvs.bundle.graphs import Tensors
from nndvs.errors import ArgumentError
from nndvs.validation.closed_loop import compute_mesh_error
from nndvs.validation.golden import GOLDEN_DIRECTORY, INDEX_NAME, Golden, GoldenIndex, read_array, read_golden
from nndvs.validation.tolerances import FILL_TOLERANCES, Metric, get_golden_tolerances

UNITS = {"rms": "gray levels, RMS", "max": "largest difference", "p99_px": "px at 1080p, p99"}
# These stages, and every scenario, hold [steps, rows, columns, 2] positions as fractions of the frame.
_POSITION_STAGES = ("mesh", "safe_mesh")
_RESULT_STAGES = ("warp", "mesh", "fill_output")
# Map each common porting error to its inverse transform, on the actual and expected [steps, 2, vertices] arrays.
PORTING_ERRORS: dict[str, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    "x and y are swapped": lambda actual, expected: (actual[:, ::-1], expected),
    "y has the wrong sign": lambda actual, expected: (actual * [[1], [-1]], expected),
    "it is one frame late": lambda actual, expected: (actual[1:], expected[:-1]),
    "it is one frame early": lambda actual, expected: (actual[:-1], expected[1:]),
    "x and y are interleaved": lambda actual, expected: (actual.reshape(len(actual), -1, 2).swapaxes(1, 2), expected),
}


@dataclass(frozen=True)
class StageScore:
    stage: str
    error: float | None  # None if the app did not write this stage
    tolerance: float
    unit: str
    passed: bool
    hint: str = ""  # the key of `PORTING_ERRORS` that explains the error, if one does

    def describe_violation(self) -> str:
        """Return the error, tolerance and unit of a stage that failed."""
        return f"{self.error:.3g} against a tolerance of {self.tolerance:g} ({self.unit})"


def score_dump(bundle: Path, directory: Path, vectors: Path | None = None) -> list[StageScore]:
    """Score the files in `directory` against golden vectors, whose names and layouts they have.

    The vectors are those in the directory `vectors`, or by default those of `bundle`. Raises `ArgumentError` if
    `directory` has none of `_RESULT_STAGES`, has an unknown file, or holds the vectors themselves.
    """
    golden = read_golden(bundle, vectors)
    if directory.is_dir():
        _check_file_names(directory, golden.index)
    result_files = [golden.index.expected[stage].file for stage in _RESULT_STAGES if stage in golden.expected]
    if not any((directory / file).is_file() for file in result_files):
        raise ArgumentError(
            f"{directory} has no {' or '.join(result_files)}. Pass the directory of the app's golden outputs."
        )
    if directory.samefile(vectors or bundle / GOLDEN_DIRECTORY):
        raise ArgumentError(f"{directory} holds the expected outputs. Pass the directory that the app wrote.")
    specs = {name: spec for name, spec in golden.index.expected.items() if (directory / spec.file).exists()}
    return score_stages(golden, {name: read_array(directory, spec) for name, spec in specs.items()})


def _check_file_names(directory: Path, index: GoldenIndex) -> None:
    """A misnamed output would count as a stage that the app did not write, and so pass."""
    output_names = [spec.file for spec in index.expected.values()]
    known_names = {INDEX_NAME, *output_names, *(spec.file for spec in index.inputs.values())}
    for path in sorted(directory.iterdir()):
        if path.name not in known_names and not path.name.startswith("."):
            matches = get_close_matches(path.name, output_names, n=1)
            new_name = matches[0] if matches else f"one of {', '.join(output_names)}"
            raise ArgumentError(f"{path} is not a golden output. Rename it to {new_name}, or remove it.")


def score_stages(golden: Golden, outputs: Tensors, tolerance_px: float | None = None) -> list[StageScore]:
    """Score `outputs` by stage name, in pipeline order. `tolerance_px` replaces the graphs' stored mesh tolerance."""
    overrides = {} if tolerance_px is None else get_golden_tolerances(tolerance_px, golden.index.scenarios)
    scores = []
    for stage, spec in golden.index.expected.items():
        metric, tolerance = overrides.get(stage, (spec.metric, spec.tolerance))
        if stage not in outputs:
            scores.append(StageScore(stage, None, tolerance, UNITS[metric], passed=True))
            continue
        actual = _convert_to_metric_layout(golden.index, stage, outputs[stage])
        expected = _convert_to_metric_layout(golden.index, stage, golden.expected[stage])
        error = _compute_error(metric, actual, expected)
        hint = ""
        if error > tolerance and stage in ("motion", "warp"):
            hint = _find_porting_error(metric, tolerance, actual, expected)
        scores.append(StageScore(stage, error, tolerance, UNITS[metric], error <= tolerance, hint))
    return scores


def describe_first_failure(scores: list[StageScore]) -> str | None:
    """Return a message for a port's earliest stage above its tolerance, or None if every stage passed."""
    for score in scores:
        if not score.passed:
            hint = f"It looks as if {score.hint}. " if score.hint else ""
            page = "porting-fill" if score.stage in FILL_TOLERANCES else "porting"
            return (
                f"The error starts at '{score.stage}': {score.describe_violation()}. "
                f"{hint}Check that stage against docs/{page}.md."
            )
    return None


def _find_porting_error(metric: Metric, tolerance: float, actual: np.ndarray, expected: np.ndarray) -> str:
    for description, invert in PORTING_ERRORS.items():
        if _compute_error(metric, *invert(actual, expected)) <= tolerance:
            return description
    return ""


def _convert_to_metric_layout(index: GoldenIndex, stage: str, values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64)
    scenario = index.scenarios.get(stage)
    if not scenario and stage not in _POSITION_STAGES:
        return values
    meshes = 100 * values.reshape(len(values), -1, 2).swapaxes(1, 2)
    # The metric takes the first axis as the frame's long side.
    return meshes[:, ::-1] if scenario and scenario.is_portrait else meshes


def _compute_error(metric: Metric, actual: np.ndarray, expected: np.ndarray) -> float:
    if not np.isfinite(actual).all():
        # A percentile would ignore a few non-finite values.
        actual = np.full_like(actual, np.nan)
    if metric == "p99_px":
        return compute_mesh_error(actual, expected).p99_px
    difference = np.nan_to_num(np.abs(actual - expected), nan=255)
    return float(difference.max() if metric == "max" else np.sqrt(np.mean(difference**2)))
