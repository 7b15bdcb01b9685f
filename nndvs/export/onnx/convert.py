"""Conversion to ONNX."""

import io
import math
import warnings
from collections.abc import Collection
from copy import deepcopy
from pathlib import Path

import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import (
    ClearMetadataAndDocStringPass,
    DeduplicateInitializersPass,
    IdentityEliminationPass,
    LiftConstantsToInitializersPass,
)
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxscript.optimizer import optimize

from nndvs.export.config import ConversionConfig
from nndvs.export.onnx.quantize import convert_layers_to_fp16, quantize_layers, quantize_weights
from nndvs.export.quantization import find_source_layer, map_weight_names
from nndvs.models.contract import Network
from nndvs.models.estimator.base import Estimator
from nndvs.models.estimator.windows import GatheredWindows
from nndvs.models.rgb.reference import RegressorGraph
from nndvs.models.single_graph import SingleGraphNetwork
from nndvs.models.trace import cache_per_network

TOOLS: tuple[str, ...] = ("onnx", "onnxscript", "onnxruntime")
OPSET = 18
IR_VERSION = 8
_MIN_PAIR_SUM_SIZE = 4096  # Below it, a second op costs more than it saves.


def get_minimum_runtime(config: ConversionConfig) -> str:
    """Return the oldest runtime that can load a graph written with `config`."""
    return f"ONNX Runtime 1.20 (opset {OPSET})"


def write_graph(network: Network, path: Path, config: ConversionConfig) -> None:
    """Convert `network` as `config` specifies, and write it to the ONNX file `path`."""
    model = onnx.load_from_string(_convert_network(network))
    if config.fp16_layers:
        model = convert_layers_to_fp16(model, _select_nodes(model, network, config.fp16_layers))
    elif config.precision.weight_dtype == "float16":
        model = convert_float_to_float16(model, keep_io_types=True, op_block_list=[])
    elif config.quantized_layers:
        nodes = _select_nodes(model, network, config.quantized_layers)
        if config.precision.quantizes_activations:
            model = quantize_layers(model, nodes, config.samples)
        else:
            model = quantize_weights(model, nodes)
    model = _normalize_model(model)
    onnx.helper.set_model_props(model, dict(config.metadata))
    onnx.checker.check_model(model)
    onnx.save(model, path)


@cache_per_network
def _convert_network(network: Network) -> bytes:
    model = onnx_ir.from_proto(_trace_network(network, fold_constants=True))
    IdentityEliminationPass()(model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    if not _get_dynamic_axes(network):
        optimize(model)
        _replace_pair_sums(model.graph)
    if isinstance(network, SingleGraphNetwork):
        _convert_frame_to_uint8(model.graph)
    return bytes(_normalize_model(onnx_ir.to_proto(model)).SerializeToString())


def _replace_pair_sums(graph: onnx_ir.Graph) -> None:
    """Replace each large ReduceSum over two channels with Split and Add, which ONNX Runtime runs far faster."""
    for node in [node for node in graph if node.op_type == "ReduceSum"]:
        values = node.inputs[0]
        output = node.outputs[0]
        if values is None or values.shape is None or output.shape is None:
            continue
        shape = output.shape.numpy()
        if math.prod(shape) < _MIN_PAIR_SUM_SIZE or values.shape.numpy() != (shape[0], 2 * shape[1], *shape[2:]):
            continue
        split = onnx_ir.node("Split", [values], {"axis": 1, "num_outputs": 2}, num_outputs=2, name=f"{node.name}_split")
        add = onnx_ir.node("Add", split.outputs, name=f"{node.name}_add")
        onnx_ir.convenience.replace_nodes_and_values(graph, node, [node], [split, add], [output], add.outputs)


def _convert_frame_to_uint8(graph: onnx_ir.Graph) -> None:
    frame = graph.inputs[0]
    consumers = frame.uses()
    cast = onnx_ir.node("Cast", [frame], {"to": onnx_ir.DataType.FLOAT}, name="cast_frame")
    graph.insert_before(graph[0], cast)
    for node, input_index in consumers:
        node.replace_input_with(input_index, cast.outputs[0])
    frame.dtype = onnx_ir.DataType.UINT8


def _trace_network(network: Network, *, fold_constants: bool) -> onnx.ModelProto:
    """Tracing takes seconds. The default exporter takes four times as long, and minutes with dynamic axes."""
    if isinstance(network, Estimator | SingleGraphNetwork):
        network = deepcopy(network)
        estimator = network if isinstance(network, Estimator) else network.estimator
        estimator.windows = GatheredWindows(estimator.windows.patch_size)
    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            network.make_example_inputs(),
            stream,  # type: ignore[arg-type]
            input_names=network.input_names,
            output_names=network.output_names,
            dynamic_axes=_get_dynamic_axes(network),
            opset_version=OPSET,
            do_constant_folding=fold_constants,
            dynamo=False,
        )
    return onnx.load_from_string(stream.getvalue())


def _get_dynamic_axes(network: Network) -> dict[str, dict[int, str]]:
    if not isinstance(network, RegressorGraph):
        return {}
    spec = network.contract.regressor
    return {
        tensor.name: {axis: size for axis, size in enumerate(tensor.shape) if isinstance(size, str)}
        for tensor in (*spec.inputs, *spec.outputs)
    }


def _normalize_model(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Sort the nodes topologically, and remove the exporter's stack traces, which contain local paths."""
    model = onnx_ir.from_proto(proto)
    graph = model.graph
    graph.sort()
    DeduplicateInitializersPass(size_limit=1 << 24)(model)  # the weights of a layer that runs twice are written twice
    ClearMetadataAndDocStringPass()(model)
    for value in [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]:
        value.metadata_props.clear()
    model.ir_version = IR_VERSION
    return onnx_ir.to_proto(model)


@cache_per_network
def _map_outputs_to_layers(network: Network) -> dict[str, str | None]:
    """Return the layer name for the output name of each Conv node.

    Constant folding keeps those names but hides where a derived weight comes from, so this traces without it.
    """
    nodes = _trace_network(network, fold_constants=False).graph.node
    operands = {output: node.input for node in nodes for output in node.output}
    weight_names = map_weight_names(network)
    return {
        node.output[0]: find_source_layer(node.input[1], weight_names, lambda name: operands.get(name, ()))
        for node in nodes
        if node.op_type == "Conv"
    }


def _select_nodes(model: onnx.ModelProto, network: Network, layer_names: Collection[str]) -> list[onnx.NodeProto]:
    layers_by_output = _map_outputs_to_layers(network)
    return [node for node in model.graph.node if layers_by_output.get(node.output[0]) in layer_names]
