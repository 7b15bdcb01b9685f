"""Conversion to TFLite."""

import re
from pathlib import Path
from typing import NamedTuple

import litert_torch
import litert_torch.backend.experimental.torch_tfl
import torch

from nndvs.bundle.flatbuffer import Flatbuffer, schema
from nndvs.export.config import ConversionConfig
from nndvs.export.quantization import find_fx_convolutions
from nndvs.export.tflite.legalize import LAYER_OP_TYPES, legalize_ops
from nndvs.export.tflite.quantize import convert_constants_to_fp16, quantize_layers
from nndvs.models.contract import Network
from nndvs.models.single_graph import SingleGraphNetwork
from nndvs.models.trace import cache_per_network, trace_network

TOOLS: tuple[str, ...] = ("litert-torch", "ai-edge-litert", "ai-edge-quantizer")
_LAYER_TAG = re.compile(r"layer\[([^\]]+)\]")


class _ConvertedGraph(NamedTuple):
    content: bytes
    layers_by_output: dict[str, str]  # the layer name for the output tensor name of each learned convolution


def get_minimum_runtime(config: ConversionConfig) -> str:
    """Return the oldest runtime that can load a graph written with `config`."""
    return "TensorFlow Lite 2.14, or any LiteRT"


def write_graph(network: Network, path: Path, config: ConversionConfig) -> None:
    """Convert `network` as `config` specifies, and write it to the TFLite file `path`."""
    content, layers_by_output = _convert_network(network)
    if config.quantized_layers:
        output_names = {name for name, layer in layers_by_output.items() if layer in config.quantized_layers}
        content = quantize_layers(content, output_names, config)
    if config.precision.weight_dtype != "float32":
        content = convert_constants_to_fp16(content)
    flatbuffer = Flatbuffer(content)
    for key, value in config.metadata.items():
        flatbuffer.add_metadata(key, value.encode())
    path.write_bytes(flatbuffer.to_bytes())


@cache_per_network
def _convert_network(network: Network) -> _ConvertedGraph:
    module = trace_network(network).module()
    _tag_layers(module, network)
    _lower_matrix_products(module)
    flatbuffer = Flatbuffer(litert_torch.convert(module, network.make_example_inputs()).model_content())
    layers_by_tensor = _read_layer_tags(flatbuffer)
    legalize_ops(flatbuffer)
    if isinstance(network, SingleGraphNetwork):
        _convert_frame_to_uint8(flatbuffer)
    _rename_tensors(flatbuffer, network)
    layers_by_output = {flatbuffer.get_name(tensor): layer for tensor, layer in layers_by_tensor.items()}
    return _ConvertedGraph(flatbuffer.to_bytes(), layers_by_output)


def _tag_layers(module: torch.fx.GraphModule, network: Network) -> None:
    """Put each convolution's layer name in its module stack, from which the converter derives tensor names."""
    parameter_names = {node: str(node.target) for node in module.graph.find_nodes(op="get_attr")}
    for node, layer_name in find_fx_convolutions(module.graph, network, parameter_names).items():
        node.meta["nn_module_stack"] = {layer_name: ("", f"layer[{layer_name}]")}


def _read_layer_tags(flatbuffer: Flatbuffer) -> dict[int, str]:
    """Return the layer name for the output tensor of each tagged convolution."""
    layers_by_tensor = {}
    for op in flatbuffer.graph.operators:
        # A fused op's name lists its sources. Its own tag precedes those of ops that it shares a constant with.
        tag = _LAYER_TAG.search(flatbuffer.get_name(op.outputs[0]))
        if tag and flatbuffer.get_op_type(op) in LAYER_OP_TYPES:
            layers_by_tensor[op.outputs[0]] = tag[1]
    return layers_by_tensor


def _lower_matrix_products(module: torch.fx.GraphModule) -> None:
    """Emit BATCH_MATMUL directly. The converter would flatten the operands to rank 2 or 3, and then fail on them."""
    aten = torch.ops.aten
    batch_matmul = torch.ops.tfl.batch_matmul.default
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten.matmul.default):
        node.target = batch_matmul
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        values, weight, *bias = node.args
        with graph.inserting_before(node):
            replacement = graph.call_function(batch_matmul, (values, weight, False, True))
            if bias:
                replacement = graph.call_function(aten.add.Tensor, (replacement, *bias))
        node.replace_all_uses_with(replacement)
        graph.erase_node(node)
    module.recompile()


def _convert_frame_to_uint8(flatbuffer: Flatbuffer) -> None:
    """A quantized input with scale 1 is how every delegate takes bytes. XNNPACK has no CAST."""
    entry = next(entry for entry in flatbuffer.model.signatureDefs[0].inputs if entry.name == b"args_0")
    frame = flatbuffer.add_tensor(flatbuffer.get_shape(entry.tensorIndex), "uint8")
    flatbuffer.graph.tensors[frame].quantization = schema.QuantizationParametersT(scale=[1.0], zeroPoint=[0])
    flatbuffer.graph.operators.insert(0, flatbuffer.make_op("DEQUANTIZE", [frame], entry.tensorIndex))
    entry.tensorIndex = frame


def _rename_tensors(flatbuffer: Flatbuffer, network: Network) -> None:
    """Give inputs and outputs the manifest's names and order, and all other tensors short names."""
    graph = flatbuffer.graph
    signature = flatbuffer.model.signatureDefs[0]
    for index, tensor in enumerate(graph.tensors):
        tensor.name = f"t{index}".encode()
    for entries, names in ((signature.inputs, network.input_names), (signature.outputs, network.output_names)):
        entries.sort(key=lambda entry: int(entry.name.rsplit(b"_")[-1]))  # args_0, output_0, ...
        for entry, name in zip(entries, names, strict=True):
            entry.name = name.encode()
            graph.tensors[entry.tensorIndex].name = entry.name
    graph.inputs = [entry.tensorIndex for entry in signature.inputs]
    graph.outputs = [entry.tensorIndex for entry in signature.outputs]
