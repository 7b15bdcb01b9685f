"""Reading the ops of a Core ML package."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from nndvs.backends.mil_interpreter import mil, read_function
from nndvs.export.ops import Op, Value

_OPERAND_NAMES = ("x", "input", "y", "weight", "bias", "values")
_DTYPES = {"fp16": "float16", "fp32": "float32"}
_MAX_ATTRIBUTE_SIZE = 8


def read_ops(path: Path) -> list[Op]:
    """Return the ops of the package at `path`, except those that define constants."""
    ops = []
    for op in read_function(path).operations:
        if _is_constant(op):
            continue
        arguments = {name: var if isinstance(var, list | tuple) else [var] for name, var in op.inputs.items()}
        attributes = {
            name: np.asarray(variables[0].val).tolist()
            for name, variables in arguments.items()
            if name not in _OPERAND_NAMES and variables[0].val is not None
            if np.size(variables[0].val) <= _MAX_ATTRIBUTE_SIZE
        }
        input_names = [name for name in _OPERAND_NAMES if name in arguments]
        input_names += sorted(arguments.keys() - {*_OPERAND_NAMES, *attributes})
        inputs = tuple(_create_value(variable) for name in input_names for variable in arguments[name])
        outputs = tuple(map(_create_value, op.outputs))
        ops.append(Op(op.op_type, inputs, outputs, attributes, _count_macs_per_output(op.op_type, inputs, attributes)))
    return ops


def _is_constant(op: mil.Operation | None) -> bool:
    return op is not None and op.op_type.startswith("const")  # includes the constexpr_ ops


def _create_value(variable: mil.Var) -> Value:
    producer = variable.op
    is_dequantized = producer is not None and producer.op_type.startswith(("constexpr_", "dequantize"))
    stored_variables = producer.inputs.values() if is_dequantized else [variable]
    # coremltools makes the output of a ReLU unsigned.
    is_int8 = any(stored.dtype in (mil.types.int8, mil.types.uint8) for stored in stored_variables)
    shape = tuple(int(size) if isinstance(size, int | np.integer) else -1 for size in variable.shape)
    dtype = mil.types.builtin_to_string(variable.dtype)
    return Value(variable.name, shape, _DTYPES.get(dtype, dtype), _is_constant(producer), is_int8)


def _count_macs_per_output(op_type: str, inputs: tuple[Value, ...], attributes: dict[str, Any]) -> int:
    if op_type in ("conv", "linear"):
        return math.prod(inputs[1].shape[1:])
    return inputs[0].shape[-2 if attributes["transpose_x"] else -1] if op_type == "matmul" else 0
