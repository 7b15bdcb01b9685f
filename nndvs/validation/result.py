"""The result of one bundle on one backend, and the message for a failure."""

from dataclasses import dataclass

from nndvs.backends.base import Placement
from nndvs.bundle.precisions import PRECISIONS
from nndvs.validation.metrics import ClipMetrics, GoldenMetrics
from nndvs.validation.rgb_check import RgbError


@dataclass(frozen=True)
class BackendFailure:
    """Takes the place of the metrics when a backend cannot run the bundle."""

    message: str

    def describe_failure(self) -> str:
        """Return the backend's error message."""
        return self.message


type ParityMetrics = ClipMetrics | GoldenMetrics | RgbError | BackendFailure


@dataclass(frozen=True, kw_only=True)
class ParityResult:
    """One bundle of any kind on one backend, or in the fp16 simulation."""

    bundle: str
    format: str
    precision: str
    backend: str  # its label
    simulated: bool  # whether this is the fp16 simulation
    emulated: bool  # whether software stands in for the backend's hardware
    forces_fp16: bool  # whether every op computes in fp16, whatever the file declares
    advisory: bool  # whether the result passes even above its tolerance
    size_bytes: int
    reference: str
    clip: str
    placement: dict[str, Placement]  # by graph name; empty unless the backend was requested and can be asked
    metrics: ParityMetrics

    @property
    def is_within_tolerance(self) -> bool:
        return self.metrics.describe_failure() is None

    @property
    def passed(self) -> bool:
        return self.advisory or self.is_within_tolerance

    @property
    def backend_description(self) -> str:
        return f"{self.backend} (emulated)" if self.emulated else self.backend

    def describe_failure(self) -> str:
        """For a result outside its tolerance, return the cause, where it starts, and the next step."""
        if isinstance(self.metrics, BackendFailure):
            return self.metrics.message
        return (
            f"{self.bundle} on {self.backend_description} exceeds its tolerance on {self.clip}: "
            f"{self.metrics.describe_failure()} {self._suggest_next_step()}"
        )

    def _suggest_next_step(self) -> str:
        metrics = self.metrics
        if self.precision == "fp32" and not self.forces_fp16:
            return "Float32 should agree more closely. Export again with the versions in constraints.txt."
        if (
            isinstance(metrics, ClipMetrics)
            and metrics.failed_stage != "smoother"
            and metrics.input_rounding.p99_px >= max(metrics.closed_loop.p99_px, metrics.check.tolerance_px)
        ):
            return (
                f"Rounding the input moves the float models by {metrics.input_rounding.p99_px:.3g} px, so this clip "
                "amplifies any small error. Check the export with --golden or another clip, or raise --max-error-px."
            )
        if PRECISIONS[self.precision].is_quantized:
            return "Export again with --calibration on footage like this, or with --precision fp16."
        return "Export again with this version of nndvs. If it still fails, run an fp32 bundle in fp32 arithmetic."
