"""Reduced precision for selected Conv nodes of an ONNX model. The functions may modify the model in place."""

import tempfile
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from nndvs.backends.ort_session import open_session, wrap_session
from nndvs.bundle.graphs import Tensors
from nndvs.export.quantization import compute_value_ranges
from nndvs.threads import get_core_count

_FUSED_ACTIVATIONS = ("Relu", "Clip")
_CHANNEL_AXIS = 0


def convert_layers_to_fp16(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> onnx.ModelProto:
    """Return `model` with the parameters of `nodes` in fp16, and with casts around each of those nodes."""
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in nodes:
        for name in node.input[1:]:
            values = numpy_helper.to_array(initializers[name]).astype(np.float16)
            initializers[name].CopyFrom(numpy_helper.from_array(values, name))
        input_name = node.input[0]
        output_name = node.output[0]
        node.input[0] = f"{output_name}_fp16_input"
        node.output[0] = f"{output_name}_fp16"
        model.graph.node.append(helper.make_node("Cast", [input_name], [node.input[0]], to=onnx.TensorProto.FLOAT16))
        model.graph.node.append(helper.make_node("Cast", [node.output[0]], [output_name], to=onnx.TensorProto.FLOAT))
    del model.graph.value_info[:]
    return model


def quantize_layers(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], samples: Sequence[Tensors]
) -> onnx.ModelProto:
    """Return `model` with 8-bit weights and activations for `nodes`. The graph inputs `samples` set the ranges."""
    overrides = {weight.name: _compute_channel_overrides(weight) for weight in _list_weights(model, nodes)}
    output_names = {node.output[0] for node in nodes}
    # With its ReLU fused, a layer's output spends no quantization levels on negative values.
    activations = [
        node for node in model.graph.node if node.op_type in _FUSED_ACTIVATIONS and node.input[0] in output_names
    ]
    nodes = [*nodes, *activations]
    with tempfile.TemporaryDirectory() as temporary_directory:
        ranges_path = Path(temporary_directory, "ranges.json")
        quantized_path = Path(temporary_directory, "int8.onnx")
        # The quantizer's own calibration takes no session options, and its threads would spin on every core.
        quantization.save_tensors_data(_measure_ranges(model, nodes, samples), ranges_path)
        quantization.quantize_static(
            model,
            quantized_path,
            calibration_cache_path=ranges_path,
            quant_format=quantization.QuantFormat.QDQ,
            nodes_to_quantize=[node.name for node in nodes],
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            per_channel=True,
            # On x86, ONNX Runtime leaves some layers with signed activations in float, and signed weights can saturate.
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QUInt8,
            extra_options={"WeightSymmetric": True, "TensorQuantOverrides": overrides},
        )
        return onnx.load(quantized_path)


def quantize_weights(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> onnx.ModelProto:
    """Return `model` with int8 weights and float activations for `nodes`.

    ONNX Runtime has no weight-only mode for convolutions, so this applies its quantizer to each output channel.
    """
    for weight in _list_weights(model, nodes):
        channels = [
            quantization.quant_utils.quantize_data(channel, onnx.TensorProto.INT8, True)
            for channel in numpy_helper.to_array(weight)
        ]
        zero_points, scales, integers = (np.array(column) for column in zip(*channels, strict=True))
        arrays = {"int8": integers, "scale": scales, "zero_point": zero_points}
        tensors = [numpy_helper.from_array(array, f"{weight.name}_{suffix}") for suffix, array in arrays.items()]
        names = [tensor.name for tensor in tensors]
        model.graph.node.append(
            helper.make_node("DequantizeLinear", names, [weight.name], names[0], axis=_CHANNEL_AXIS)
        )
        model.graph.initializer.remove(weight)
        model.graph.initializer.extend(tensors)
    return model


def _measure_ranges(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], samples: Sequence[Tensors]
) -> quantization.TensorsData:
    """Return the range of the input and the output of each of `nodes`, over the graph inputs `samples`."""
    names = dict.fromkeys(name for node in nodes for name in (node.input[0], node.output[0]))
    probe = deepcopy(model)
    del probe.graph.output[:]
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    graph = wrap_session(open_session(probe.SerializeToString(), get_core_count()))
    ranges = compute_value_ranges(map(graph, samples))
    arrays = {name: tuple(np.array(limit, np.float32) for limit in limits) for name, limits in ranges.items()}
    return quantization.TensorsData(quantization.CalibrationMethod.MinMax, arrays)


def _list_weights(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> list[onnx.TensorProto]:
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    return [initializers[name] for name in dict.fromkeys(node.input[1] for node in nodes)]


def _compute_channel_overrides(weight: onnx.TensorProto) -> list[dict[str, object]]:
    """Use 127 levels for each sign, like the plan and the other formats. The default for unsigned weights is 127.5."""
    magnitudes = (np.abs(channel).max() for channel in numpy_helper.to_array(weight))
    zero_point = np.array(128, np.uint8)
    return [
        {"axis": _CHANNEL_AXIS, "scale": np.array(max(magnitude, 1e-9) / 127, np.float32), "zero_point": zero_point}
        for magnitude in magnitudes
    ]
