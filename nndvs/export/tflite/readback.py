"""Reading the ops of a TFLite file."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nndvs.bundle.flatbuffer import NO_TENSOR, Flatbuffer
from nndvs.export.ops import Op, Value

_MAX_PARAMETER_SIZE = 8


def read_ops(path: Path) -> list[Op]:
    """Return the ops of the TFLite file `path`."""
    flatbuffer = Flatbuffer(path.read_bytes())
    values = [_create_value(flatbuffer, tensor) for tensor in range(len(flatbuffer.graph.tensors))]
    ops = []
    for op in flatbuffer.graph.operators:
        op_type = flatbuffer.get_op_type(op)
        inputs = tuple(values[tensor] for tensor in op.inputs if tensor != NO_TENSOR)
        if op_type == "DEQUANTIZE" and inputs[0].is_constant:
            values[op.outputs[0]] = replace(values[op.outputs[0]], is_constant=True, is_int8=inputs[0].is_int8)
        options = vars(op.builtinOptions) if op.builtinOptions else {}
        attributes = {name: np.asarray(option).tolist() for name, option in options.items()}
        outputs = tuple(values[tensor] for tensor in op.outputs)
        ops.append(Op(op_type, inputs, outputs, attributes, _count_macs_per_output(op_type, inputs, attributes)))
    return ops


def _create_value(flatbuffer: Flatbuffer, tensor: int) -> Value:
    signature = flatbuffer.graph.tensors[tensor].shapeSignature
    shape = flatbuffer.get_shape(tensor) if signature is None else tuple(map(int, signature))
    dtype = flatbuffer.get_dtype(tensor)
    constant = flatbuffer.get_constant(tensor)
    integers: tuple[int, ...] = ()
    if constant is not None and dtype in ("int32", "int64") and constant.size <= _MAX_PARAMETER_SIZE:
        integers = tuple(constant.ravel().tolist())
    return Value(flatbuffer.get_name(tensor), shape, dtype, constant is not None, dtype == "int8", integers)


def _count_macs_per_output(op_type: str, inputs: tuple[Value, ...], attributes: dict[str, Any]) -> int:
    if op_type in ("CONV_2D", "FULLY_CONNECTED"):
        return math.prod(inputs[1].shape[1:])
    if op_type == "DEPTHWISE_CONV_2D":
        return math.prod(inputs[1].shape[1:3])
    return inputs[0].shape[-2 if attributes["adjX"] else -1] if op_type == "BATCH_MATMUL" else 0
