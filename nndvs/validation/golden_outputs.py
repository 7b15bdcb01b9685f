"""Golden vectors: the expected output of every stage of a host, and of each scenario, from the reference host."""

from itertools import count

import numpy as np
from msgspec import structs

from nndvs.bundle.graphs import Graph, Graphs, Tensors, create_graphs
from nndvs.bundle.precisions import Precision
from nndvs.runtime.image import Image
from nndvs.runtime.mesh import compute_safe_mesh, transpose_mesh
from nndvs.runtime.stream import MotionStream
from nndvs.validation.closed_loop import Clip, run_closed_loop
from nndvs.validation.golden import Golden, GoldenIndex, Scenario, StageSpec, create_array_spec
from nndvs.validation.golden_inputs import downsample_to_uint8
from nndvs.validation.tolerances import TOLERANCE_PX, get_golden_tolerances


def compute_golden(reference: Graphs, index: GoldenIndex, inputs: Tensors, precision: Precision) -> Golden:
    """Complete `index` with the outputs of the float `reference` for `inputs`, and the tolerances of `precision`."""
    outputs = compute_stage_outputs(reference, index, inputs)
    stage_specs = {
        name: StageSpec(**create_array_spec(name, outputs[name]).to_dict(), metric=metric, tolerance=tolerance)
        for name, (metric, tolerance) in get_golden_tolerances(TOLERANCE_PX[precision], index.scenarios).items()
    }
    return Golden(structs.replace(index, expected=stage_specs), inputs, outputs)


def compute_stage_outputs(
    graphs: Graphs, index: GoldenIndex, inputs: Tensors, *, run_scenarios: bool = True
) -> Tensors:
    """Run `graphs` in the reference host on the golden `inputs`, and return the arrays that a port must compute."""
    contract = graphs.contract
    frames = inputs["frames"]
    clip = Clip([frames[step].astype(np.float32) for step in index.order], index.timestamps_s, index.aspect)
    run = run_closed_loop(graphs, clip, index.crop)

    def compute_meshes(warps: np.ndarray) -> np.ndarray:
        return np.array(
            [compute_safe_mesh(warp, contract.mesh_rows, contract.mesh_columns, index.crop) for warp in warps]
        )

    safe_meshes = compute_meshes(inputs["wild_warps"])
    scenarios = index.scenarios if run_scenarios else {}
    return {
        "small": downsample_to_uint8(inputs["source"], contract.frame_size),
        "transposed_small": downsample_to_uint8(inputs["source"].T.copy(), contract.frame_size),
        "motion": run.motions,
        "confidence": run.confidences,
        "warp": run.warps,
        "mesh": compute_meshes(run.warps),
        "safe_mesh": safe_meshes,
        "picture": Image((frames[0],)).warp_planes(safe_meshes[0])[0],
        **{name: run_scenario(graphs, scenario, frames) for name, scenario in scenarios.items()},
    }


def run_scenario(graphs: Graphs, scenario: Scenario, frames: np.ndarray) -> np.ndarray:
    """Return the mesh of each step of `scenario`, in its camera's orientation. `frames` is the golden input."""
    faulty_graphs = {name: _inject_nan(graph, scenario.nan_calls) for name, graph in graphs.by_name.items()}
    stream = MotionStream(create_graphs(graphs.contract, faulty_graphs, graphs.backend))
    meshes = []
    for step in scenario.steps:
        gray = frames[step.frame].astype(np.float32)
        warp = stream.push(gray, step.timestamp_s, step.crop, scenario.aspect, step.smoothness).warp
        if warp is not None:
            meshes.append(stream.compute_mesh(warp, step.crop))
    meshes += [stream.compute_mesh(warp, step.crop) for warp in stream.drain(step.crop, step.smoothness)]
    return np.array([transpose_mesh(mesh) for mesh in meshes] if scenario.is_portrait else meshes)


def _inject_nan(graph: Graph, nan_calls: dict[str, int]) -> Graph:
    call_indices = count()

    def run_graph(inputs: Tensors) -> Tensors:
        outputs = graph(inputs)
        call_index = next(call_indices)
        for name, values in outputs.items():
            if nan_calls.get(name) == call_index:
                values.flat[0] = np.nan
        return outputs

    return run_graph
