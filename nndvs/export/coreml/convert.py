"""Conversion to Core ML packages: ML Programs with named inputs and outputs."""

import shutil
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path

import coremltools as ct
import numpy as np
import torch
from torch.export import ExportedProgram

from nndvs.bundle.manifest import TensorSpec
from nndvs.export.config import ConversionConfig
from nndvs.export.coreml.quantize import quantize_layers
from nndvs.export.coreml.stateful import StatefulNetwork
from nndvs.export.quantization import find_fx_convolutions
from nndvs.models.contract import Network, build_graph_spec
from nndvs.models.single_graph import SingleGraphNetwork
from nndvs.models.trace import cache_per_network, trace_network

TOOLS: tuple[str, ...] = ("coremltools",)
_MIN_IOS_FOR_STATE = 18
# coremltools folds these ops into a preceding convolution if their other operand is constant.
_FOLDABLE_OPS = (torch.ops.aten.add, torch.ops.aten.sub, torch.ops.aten.mul, torch.ops.aten.div)


def get_minimum_runtime(config: ConversionConfig) -> str:
    """Return the oldest runtime that can load a graph written with `config`."""
    return f"iOS {config.min_ios}"


def write_graph(network: Network, path: Path, config: ConversionConfig) -> None:
    """Convert `network` as `config` specifies, and write it to the package directory `path`."""
    use_fp16 = config.precision.weight_dtype != "float32"
    # Core ML's own state is always fp16.
    if isinstance(network, SingleGraphNetwork) and use_fp16 and (config.min_ios or 0) >= _MIN_IOS_FOR_STATE:
        network = StatefulNetwork(network)
    model = _convert_network(network, use_fp16, config.min_ios)
    if config.quantized_layers:
        model = quantize_layers(model, _list_op_names(network, config.quantized_layers), config)
    _set_metadata(model, network, path.stem, config)
    model.save(str(path))
    # coremltools also writes a map for ExecuTorch's debugger, and makes the spec readable only by its owner.
    (path / "executorch_debug_handle_mapping.json").unlink(missing_ok=True)
    for spec_path in path.rglob("*.mlmodel"):
        shutil.copymode(path / "Manifest.json", spec_path)


@cache_per_network
def _decompose_network(network: Network) -> ExportedProgram:
    program: ExportedProgram = trace_network(network).run_decompositions({})
    return program


@cache_per_network
def _convert_network(network: Network, use_fp16: bool, min_ios: int | None) -> ct.models.MLModel:
    spec = build_graph_spec(network)
    return ct.convert(
        _decompose_network(network),
        inputs=list(map(_create_input_type, spec.inputs)),
        outputs=[ct.TensorType(tensor.name, dtype=np.float32) for tensor in spec.outputs],
        compute_precision=ct.precision.FLOAT16 if use_fp16 else ct.precision.FLOAT32,
        minimum_deployment_target=ct.target[f"iOS{min_ios}"],
        skip_model_load=True,
    )


def _create_input_type(tensor: TensorSpec) -> ct.TensorType | ct.ImageType:
    if tensor.dtype == "uint8":
        return ct.ImageType(tensor.name, tensor.shape, color_layout=ct.colorlayout.GRAYSCALE)
    return ct.TensorType(tensor.name, tensor.shape, dtype=np.float32)


def _list_op_names(network: Network, layer_names: Collection[str]) -> set[str]:
    """Return the names that the convolutions of `layer_names` can have in the fp16 program.

    An op is named after its FX node, or after the last node that was folded into it.
    """
    program = _decompose_network(network)
    parameters = program.graph_signature.inputs_to_parameters
    parameter_names = {node: parameters[node.name] for node in program.graph.nodes if node.name in parameters}
    nodes = []
    for node, layer_name in find_fx_convolutions(program.graph, network, parameter_names).items():
        if layer_name in layer_names:
            nodes.append(node)
            while len(users := list(nodes[-1].users)) == 1:
                if getattr(users[0].target, "overloadpacket", None) not in _FOLDABLE_OPS:
                    break
                nodes.append(users[0])
    return {f"{node.name}_cast_fp16" for node in nodes}


def _set_metadata(model: ct.models.MLModel, network: Network, graph_name: str, config: ConversionConfig) -> None:
    """Set the descriptions that Xcode shows."""
    spec = build_graph_spec(network)
    model.author = "nndvs"
    model.version = version("nndvs")
    model.short_description = f"The video stabilizer's {graph_name}. Its contract is in the metadata."
    for descriptions, tensors in ((model.input_description, spec.inputs), (model.output_description, spec.outputs)):
        for tensor in tensors:
            descriptions[tensor.name] = f"{tensor.meaning} Layout: {tensor.layout}. Unit: {tensor.unit}."
    model.user_defined_metadata.update(config.metadata)
    model.user_defined_metadata["nndvs.precision"] = config.precision.name
    model.user_defined_metadata["nndvs.state"] = ", ".join(" -> ".join(pair) for pair in spec.state.items())
