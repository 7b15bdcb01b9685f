"""The one closed-loop comparison of graphs with the float models, for the export check and `nndvs parity`."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nndvs.bundle.graphs import GraphPair, Graphs, Tensors
from nndvs.progress import create_progress_bar
from nndvs.validation.closed_loop import (
    Clip,
    ClosedLoopResult,
    MeshError,
    SingleGraphReference,
    compute_mesh_error,
    run_closed_loop,
)
from nndvs.validation.tolerances import JITTER_TOLERANCE_PX, MeshTolerance

# Rounding changes a uniformly distributed value by 0.25 on average. A clip with less than half of that change mostly
# holds whole gray levels already.
_MIN_MEAN_ROUNDING_CHANGE = 0.125


@dataclass(frozen=True)
class Check:
    """The closed-loop error of one backend on one clip, with its tolerances in pixels at 1080p."""

    backend: str
    clip: str
    error: MeshError
    tolerance_px: float
    jitter_tolerance_px: float = JITTER_TOLERANCE_PX

    @property
    def violations(self) -> str:
        """The metrics above their tolerances, or an empty string."""
        return " and ".join(self.error.describe_violations(self.tolerance_px, self.jitter_tolerance_px))

    @property
    def failure(self) -> str | None:
        return f"{self.violations} on {self.clip}, run by {self.backend}" if self.violations else None


class Baseline:
    """The run of the float `reference` over `clip`, which any number of comparisons share."""

    def __init__(self, reference: GraphPair, clip: Clip, clip_name: str) -> None:
        self.reference = reference
        self.clip = clip
        self.clip_name = clip_name
        self.run = self._run_graphs(reference, reference.backend)

    def compare(self, graphs: Graphs, tolerance: MeshTolerance) -> tuple[Check, ClosedLoopResult]:
        """Run `graphs` over the clip once. Return the error of their warps, and the run."""
        run = self._run_graphs(graphs, graphs.backend)
        error = compute_mesh_error(run.warps, self.run.warps)
        return Check(graphs.backend, self.clip_name, error, tolerance.p99_px, tolerance.jitter_px), run

    def smooth_with_reference(self, run: ClosedLoopResult) -> np.ndarray:
        """Return the warps that the float smoother computes from the motions of `run`.

        The estimator never reads the smoother's output. These warps therefore differ from the baseline's only by the
        estimator's error, and from `run.warps` only by the smoother's, and neither graph has to run again.
        """
        steps = zip(run.motions, run.confidences, strict=True)
        zero_outputs = {
            spec.name: np.zeros(spec.shape, np.float32) for spec in self.reference.contract.estimator.outputs
        }

        def replay_estimator(inputs: Tensors) -> Tensors:
            motion, confidence = next(steps)
            return zero_outputs | {"motion": motion[None, None], "confidence": np.full((1, 1, 1, 1), confidence)}

        return self._run_graphs(replace(self.reference, estimator=replay_estimator), "Isolating each graph").warps

    @cached_property
    def input_rounding_error(self) -> MeshError:
        """How far the float models' warps move when the frames are rounded to whole gray levels.

        Rounding would leave a clip of whole levels unchanged, so that gets uniform noise of the same size instead.
        """
        mean_change = np.mean([np.abs(np.rint(frame) - frame).mean() for frame in self.clip.frames])
        is_rounded = mean_change < _MIN_MEAN_ROUNDING_CHANGE or isinstance(self.reference, SingleGraphReference)
        rng = np.random.default_rng(0)

        def estimate_perturbed(inputs: Tensors) -> Tensors:
            frame = inputs["frame"]
            if not is_rounded:
                frame = np.rint(frame)
            else:
                frame = np.clip(frame + rng.random(frame.shape, np.float32) - 0.5, 0, 255)
            return self.reference.estimator(inputs | {"frame": frame})

        run = self._run_graphs(replace(self.reference, estimator=estimate_perturbed), "Rounding the input")
        return compute_mesh_error(run.warps, self.run.warps)

    def _run_graphs(self, graphs: Graphs, description: str) -> ClosedLoopResult:
        with create_progress_bar(transient=True) as bar:
            task = bar.add_task(description, total=len(self.clip.frames))
            return run_closed_loop(graphs, self.clip, on_frame=lambda: bar.advance(task))
