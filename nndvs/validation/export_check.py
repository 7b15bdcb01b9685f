"""The check of a newly written bundle against the float PyTorch models, and the timing of its graphs."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from nndvs.bundle.graphs import Graph, Graphs, Tensors
from nndvs.bundle.reader import Bundle
from nndvs.models.contract import torch_graphs
from nndvs.models.estimator.base import Estimator
from nndvs.models.smoothers.base import Smoother
from nndvs.models.trace import cache_per_network
from nndvs.validation.closed_loop import GENERATED_CLIP_NAME, Clip, adapt_reference, generate_clip, run_closed_loop
from nndvs.validation.comparison import Baseline, Check
from nndvs.validation.simulation import load_fp16_simulation
from nndvs.validation.tolerances import MeshTolerance, must_pass_simulation, widen_for_fp16

TIMED_CALL_COUNT = 60


@cache_per_network
def _create_baseline(estimator: Estimator, smoother: Smoother, is_single_graph: bool) -> Baseline:
    reference = adapt_reference(torch_graphs(estimator, smoother), is_single_graph)
    return Baseline(reference, generate_clip(reference.contract.frame_size), GENERATED_CLIP_NAME)


def verify_bundle(
    bundle: Bundle, graphs: Graphs, estimator: Estimator, smoother: Smoother, tolerance_px: float
) -> list[Check]:
    """Compare `bundle`, loaded as `graphs`, with the float models on a generated clip that no calibration contains.

    `tolerance_px` limits the closed loop's p99 at 1080p. Unless the bundle is fp32, the fp16 simulation is checked too.
    """
    baseline = _create_baseline(estimator, smoother, graphs.contract.is_single_graph)
    targets = [(graphs, tolerance_px)]
    if must_pass_simulation(bundle.manifest.precision):
        targets.append((load_fp16_simulation(bundle), widen_for_fp16(tolerance_px)))
    return [baseline.compare(target, MeshTolerance(p99_px))[0] for target, p99_px in targets]


def measure_min_times_ms(*candidates: Graphs) -> list[dict[str, float]]:
    """Return, for each of `candidates`, the fastest call of each graph in milliseconds, by graph name."""
    full_clip = generate_clip(candidates[0].contract.frame_size)
    clip = Clip(full_clip.frames[:TIMED_CALL_COUNT], full_clip.timestamps_s[:TIMED_CALL_COUNT])
    results: list[dict[str, float]] = [{} for _ in candidates]
    for name, calls in run_closed_loop(candidates[0], clip, record=True).calls.items():
        graphs = [candidate.by_name[name] for candidate in candidates]
        for result, time_ms in zip(results, measure_min_call_ms(graphs, [call.inputs for call in calls]), strict=True):
            result[name] = time_ms
    return results


def measure_min_call_ms(graphs: Sequence[Graph], inputs: Sequence[Tensors]) -> list[float]:
    """Return each graph's fastest call on `inputs` in milliseconds.

    The minimum is the statistic least affected by other load, and the graphs' calls are interleaved.
    """
    times_s = np.empty((len(inputs), len(graphs)))
    for input_index, graph_index in np.ndindex(times_s.shape):
        start_s = perf_counter()
        graphs[graph_index](inputs[input_index])
        times_s[input_index, graph_index] = perf_counter() - start_s
    return list(map(float, 1000 * times_s.min(0)))
