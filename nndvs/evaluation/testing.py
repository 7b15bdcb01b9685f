"""The parity gate, for a user's test suite."""

from collections.abc import Sequence
from pathlib import Path

from nndvs.arguments import validate_arguments
from nndvs.validation.parity import ParityOptions, check_parity
from nndvs.validation.reference import ReferenceOptions
from nndvs.validation.result import ParityResult


@validate_arguments
def assert_parity(
    bundle: Path | str,
    video: Path | str | None = None,
    *,
    frames: int | None = None,
    estimator_weights: Path | None = None,
    smoother_weights: Path | None = None,
    weights: Path | None = None,
    device: str | None = None,
    simulate: bool = True,
    backends: str | Sequence[str] = (),
    golden: bool = False,
    max_error_px: float | None = None,
    max_jitter_px: float | None = None,
) -> list[ParityResult]:
    """Run `nndvs parity` on the directory `bundle`, and return one result for each backend and for the simulation.

    Each parameter is the command's option of that name. `backends` takes one name, several, or "all".
    `max_error_px` and `max_jitter_px` are in pixels at 1080p. Raises `AssertionError` if a result exceeds its
    tolerance or a backend cannot run a graph, and `NndvsError` if an argument cannot be used.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    options = ParityOptions(
        video=None if video is None else Path(video),
        frames=frames,
        weights=ReferenceOptions(estimator_weights, smoother_weights, device, weights),
        backends=[backends] if isinstance(backends, str) else backends,
        simulate=simulate,
        golden=golden,
        max_error_px=max_error_px,
        max_jitter_px=max_jitter_px,
    )
    results = list(check_parity([bundle], options))
    if failures := [result.describe_failure() for result in results if not result.passed]:
        raise AssertionError("\n".join(failures))
    return results
