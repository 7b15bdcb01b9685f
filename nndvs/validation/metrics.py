"""What `nndvs parity` measures for the mesh models, on a clip or on the golden vectors."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from nndvs.bundle.graphs import Graphs
from nndvs.runtime.mesh import compute_safe_mesh
from nndvs.validation.closed_loop import (
    CROP,
    ClosedLoopResult,
    MeshError,
    compute_mesh_error,
    find_first_failing_frame,
)
from nndvs.validation.comparison import Baseline, Check
from nndvs.validation.dump import StageScore, score_stages
from nndvs.validation.footage import Footage
from nndvs.validation.golden import Golden
from nndvs.validation.golden_outputs import compute_stage_outputs
from nndvs.validation.tolerances import IDENTICAL_PSNR_DB, MeshTolerance

BOTH_GRAPHS = "closed loop, where both graphs' errors add up"


@dataclass(frozen=True)
class ClipMetrics:
    """The errors of one closed-loop run against the float models."""

    check: Check
    estimator: MeshError  # of the motions
    smoother: MeshError  # of the warps, against the float smoother on the same motions
    input_rounding: MeshError  # `Baseline.input_rounding_error`
    psnr_db: float  # of the worst rendered frame
    failed_stage: str | None  # "estimator", "smoother" or BOTH_GRAPHS
    failed_frame: int | None  # the first one above a tolerance, counted from 0
    run: ClosedLoopResult = field(repr=False, compare=False)

    @property
    def closed_loop(self) -> MeshError:
        return self.check.error

    @property
    def frames(self) -> int:
        return len(self.run.warps)

    def describe_failure(self) -> str | None:
        """Return what exceeds its tolerance and where the error starts, or None if nothing does."""
        if self.failed_stage is None:
            return None
        return f"{self.check.violations}. The error starts at frame {self.failed_frame}, in the {self.failed_stage}."


@dataclass(frozen=True)
class GoldenMetrics:
    """The errors of one run over the golden vectors."""

    stages: list[StageScore]
    failed_frame: int | None  # counted from 0; None also if the failing stage is not a sequence of meshes

    def get_stage(self, name: str) -> StageScore:
        """Return the score of the golden stage `name`."""
        return next(score for score in self.stages if score.stage == name)

    def describe_failure(self) -> str | None:
        """Return what exceeds its tolerance and where the error starts, or None if nothing does."""
        for score in self.stages:
            if not score.passed:
                frame = "" if self.failed_frame is None else f" at frame {self.failed_frame},"
                return f"{score.describe_violation()}. The error starts{frame} in the stage '{score.stage}'."
        return None


def measure_on_clip(graphs: Graphs, baseline: Baseline, footage: Footage, tolerance: MeshTolerance) -> ClipMetrics:
    """Run `graphs` once over `footage`, and compare the run with `baseline`, which is of the same footage."""
    check, run = baseline.compare(graphs, tolerance)
    intermediate_warps = baseline.smooth_with_reference(run)
    smoother_error = compute_mesh_error(run.warps, intermediate_warps)
    failed_stage = None
    failed_frame = None
    if check.failure:
        warp_errors = {
            "estimator": compute_mesh_error(intermediate_warps, baseline.run.warps),
            "smoother": smoother_error,
        }
        failed_stage = _find_failing_graph(warp_errors, tolerance)
        failed_frame = find_first_failing_frame(run.warps, baseline.run.warps, tolerance.p99_px, tolerance.jitter_px)
    return ClipMetrics(
        check=check,
        # The host sets the first motion to zero, so it has no error to measure.
        estimator=compute_mesh_error(run.motions[1:], baseline.run.motions[1:]),
        smoother=smoother_error,
        input_rounding=baseline.input_rounding_error,
        psnr_db=_compute_min_psnr_db(run, baseline, footage),
        failed_stage=failed_stage,
        failed_frame=failed_frame,
        run=run,
    )


def measure_on_golden(
    graphs: Graphs, golden: Golden, tolerance_px: float, *, run_scenarios: bool = True
) -> GoldenMetrics:
    """Run `graphs` once over the `golden` inputs. `tolerance_px` limits the p99 of each graph's mesh output."""
    outputs = compute_stage_outputs(graphs, golden.index, golden.inputs, run_scenarios=run_scenarios)
    stages = score_stages(golden, outputs, tolerance_px)
    failed_stage = next((score.stage for score in stages if not score.passed), None)
    failed_frame = None
    if failed_stage in ("motion", "warp"):
        failed_frame = find_first_failing_frame(outputs[failed_stage], golden.expected[failed_stage], tolerance_px)
    return GoldenMetrics(stages, failed_frame)


def _find_failing_graph(warp_errors: dict[str, MeshError], tolerance: MeshTolerance) -> str:
    for name, error in warp_errors.items():
        if not error.is_within(tolerance.p99_px, tolerance.jitter_px):
            return name
    return BOTH_GRAPHS


def _compute_min_psnr_db(run: ClosedLoopResult, baseline: Baseline, footage: Footage) -> float:
    contract = baseline.reference.contract

    def render_frame(warps: np.ndarray, index: int) -> np.ndarray:
        image = footage.psnr_frames[index]
        mesh = compute_safe_mesh(warps[index], contract.mesh_rows, contract.mesh_columns, CROP)
        return image.warp_planes(image.orient_mesh(mesh))[0]

    psnrs_db = [
        cv2.PSNR(render_frame(run.warps, index), render_frame(baseline.run.warps, index))
        for index in footage.psnr_frames
    ]
    return min([IDENTICAL_PSNR_DB, *psnrs_db])
