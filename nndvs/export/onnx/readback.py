"""Reading the ops of an ONNX file."""

import math
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper

from nndvs.export.ops import DYNAMIC_AXIS_SIZES, Op, Value


def read_ops(path: Path) -> list[Op]:
    """Return the ops of the ONNX file `path`, with dynamic axes set to `DYNAMIC_AXIS_SIZES`."""
    model = onnx.load(path, load_external_data=False)
    for info in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        for axis in info.type.tensor_type.shape.dim:
            if axis.dim_param in DYNAMIC_AXIS_SIZES:
                axis.dim_value = DYNAMIC_AXIS_SIZES[axis.dim_param]
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    values = {}
    for info in (*graph.input, *graph.value_info, *graph.output):
        tensor_type = info.type.tensor_type
        shape = [axis.dim_value or -1 for axis in tensor_type.shape.dim]
        values[info.name] = _create_value(info.name, shape, tensor_type.elem_type)
    for tensor in graph.initializer:
        values[tensor.name] = replace(_create_value(tensor.name, list(tensor.dims), tensor.data_type), is_constant=True)
    ops = []
    for node in graph.node:
        inputs = tuple(values[name] for name in node.input if name)
        if node.op_type == "DequantizeLinear":
            output = values[node.output[0]]
            values[output.name] = replace(output, is_constant=inputs[0].is_constant, is_int8=inputs[0].is_int8)
        attributes = {attribute.name: str(helper.get_attribute_value(attribute)) for attribute in node.attribute}
        outputs = tuple(values[name] for name in node.output)
        ops.append(Op(node.op_type, inputs, outputs, attributes, _count_macs_per_output(node.op_type, inputs)))
    return ops


def _create_value(name: str, shape: list[int], element_type: int) -> Value:
    dtype = helper.tensor_dtype_to_np_dtype(element_type).name
    return Value(name, tuple(shape), dtype, is_int8=dtype in ("int8", "uint8"))


def _count_macs_per_output(op_type: str, inputs: tuple[Value, ...]) -> int:
    if op_type == "Conv":
        return math.prod(inputs[1].shape[1:])
    return inputs[0].shape[-1] if op_type in ("MatMul", "Gemm") else 0
