"""The networks' interface to a host: their contract, and the float torch backend."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from nndvs.arguments import validate_arguments
from nndvs.bundle.graphs import Graph, GraphPair, SingleGraph, Tensors
from nndvs.bundle.manifest import GraphSpec, PairContract, Preprocessing, SingleGraphContract, TensorSpec
from nndvs.bundle.signals import CUT_MOTION, DEFAULT_SMOOTHNESS
from nndvs.models.estimator.base import Estimator
from nndvs.models.grid import FRAME_HEIGHT, FRAME_WIDTH, MESH_COLUMNS, MESH_ROWS
from nndvs.models.rgb.reference import RegressorGraph
from nndvs.models.single_graph import SingleGraphNetwork
from nndvs.models.smoothers.base import Smoother
from nndvs.models.weights import get_torch_device

Network = Estimator | Smoother | SingleGraphNetwork | RegressorGraph

_MESH = "axis (x, y), vertex (row by row, from the top left)"
_PERCENT = "percent of the frame's width (x) and height (y)"
_MOTION = (
    "Where the picture at each vertex went since the frame before, times the confidence; +x is right, +y down. "
    f"With confidence 0, every value is {CUT_MOTION:g} at a cut, and otherwise 0."
)
_SCALAR = "one value"
# The layout, unit and meaning that manifests store for each tensor that a host must interpret. All others are state.
_TENSOR_DESCRIPTIONS = {
    "frame": ("batch, channel, row, column", "gray level, 0 to 255", "The newest frame, as `preprocessing` says."),
    "motion": (f"batch, 1, {_MESH}", _PERCENT, _MOTION),
    "confidence": (_SCALAR, "0 to 1", "Trust in `motion`: 0 across a cut or a blank frame."),
    "motions": (f"batch, time, {_MESH}", _PERCENT, f"The newest motions, oldest first; zeros at first. {_MOTION}"),
    "confidences": ("batch, time, 1, 1", "0 to 1", "The confidence of each of `motions`; zeros at first."),
    "intervals": ("batch, time, 1, 1", "seconds", "The time that each of `motions` took; zeros at first."),
    "crop": (_SCALAR, "share of each side, 0.5 to 1", "How much of the source the output shows."),
    "aspect": (_SCALAR, "ratio, 1 or more", "The frame's long side over its short side, as displayed."),
    "smoothness": (
        _SCALAR,
        "-0.5 to 0.5",
        "The smoothness setting minus 0.5. It is also state: write it to change the setting, or leave it at zero.",
    ),
    "warp": (
        f"batch, 1, {_MESH}",
        _PERCENT,
        "Offset from each vertex of the centred crop to the source point that it shows; +x is right, +y down.",
    ),
}
_SINGLE_GRAPH_DESCRIPTIONS = _TENSOR_DESCRIPTIONS | {
    "interval": (_SCALAR, "seconds", "The time since the previous frame. Zero or less repeats the last interval."),
    "smoothness": (_SCALAR, "0 to 1", f"0 follows the camera closely. The default is {DEFAULT_SMOOTHNESS:g}."),
    "flush": (_SCALAR, "0 or 1", "1 for the `lookahead` calls after the last frame, which ignore `frame`."),
    "offsets": (
        "batch, 1, vertex (row by row, from the top left), axis (x, y)",
        _PERCENT,
        "The safe mesh of the frame `lookahead` calls ago. The output's vertex at `position`, from 0 to 1, shows the "
        "source at 0.5 + crop * (position - 0.5) + offsets / 100; +x is right, +y down.",
    ),
    "previous_state": (
        "opaque",
        "none",
        "Zeros to start a stream, then the last `next_state`, unless Core ML holds it.",
    ),
}
_STATE_DESCRIPTION = ("opaque", "none", "State: carry it as `state` says.")


def build_graph_spec(network: Network) -> GraphSpec:
    """Describe the inputs, outputs and state of `network`, by running it once."""
    inputs = network.make_example_inputs()
    with torch.no_grad():
        outputs = network(*(tensor.to(next(network.parameters())) for tensor in inputs))
    build_tensor_spec = partial(_build_tensor_spec, isinstance(network, SingleGraphNetwork))
    return GraphSpec(
        inputs=tuple(map(build_tensor_spec, network.input_names, inputs)),
        outputs=tuple(map(build_tensor_spec, network.output_names, outputs)),
        state=dict(network.state_pairs),
    )


def _build_tensor_spec(is_single_graph: bool, name: str, tensor: Tensor) -> TensorSpec:
    descriptions = _SINGLE_GRAPH_DESCRIPTIONS if is_single_graph else _TENSOR_DESCRIPTIONS
    layout, unit, meaning = descriptions.get(name, _STATE_DESCRIPTION)
    dtype: Literal["float32", "uint8"] = "uint8" if is_single_graph and name == "frame" else "float32"
    return TensorSpec(name=name, shape=tuple(tensor.shape), dtype=dtype, layout=layout, unit=unit, meaning=meaning)


def build_contract(estimator: Estimator, smoother: Smoother) -> PairContract:
    """Describe both networks as a bundle's manifest does."""
    return PairContract(
        **_describe_mesh_models(smoother), estimator=build_graph_spec(estimator), smoother=build_graph_spec(smoother)
    )


def _describe_mesh_models(smoother: Smoother) -> dict[str, Any]:
    return {
        "smoother_name": smoother.name,
        "window": smoother.window,
        "lookahead": smoother.lookahead,
        "mesh_columns": MESH_COLUMNS,
        "mesh_rows": MESH_ROWS,
        "preprocessing": Preprocessing(width=FRAME_WIDTH, height=FRAME_HEIGHT),
    }


def make_torch_graph(network: Network) -> Graph:
    """Wrap `network` as a function of NumPy arrays. It runs on the network's device and in its dtype."""
    parameter = next(network.parameters())

    def run_graph(inputs: Tensors) -> Tensors:
        # TF32 has ten mantissa bits, which would make a GPU's float reference no more accurate than fp16.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            outputs = network(*(torch.tensor(inputs[name]).to(parameter) for name in network.input_names))
        arrays = (output.float().contiguous().cpu().numpy() for output in outputs)
        return dict(zip(network.output_names, arrays, strict=True))

    return run_graph


@validate_arguments
def torch_graphs(estimator: Estimator, smoother: Smoother, device: str = "cpu") -> GraphPair:
    """Wrap the float models as a backend for `Stabilizer`, and move both to `device`, "cpu" or "cuda"."""
    contract = build_contract(estimator, smoother)
    torch_device = get_torch_device(device)
    estimator_graph = make_torch_graph(estimator.to(torch_device))
    smoother_graph = make_torch_graph(smoother.to(torch_device))
    return GraphPair(contract, f"PyTorch ({device})", estimator_graph, smoother_graph)


def wrap_single_graph(network: SingleGraphNetwork) -> SingleGraph:
    """Wrap the float `network` as a backend for `Stabilizer`."""
    contract = SingleGraphContract(**_describe_mesh_models(network.smoother), stabilizer=build_graph_spec(network))
    return SingleGraph(contract, "PyTorch", make_torch_graph(network))
