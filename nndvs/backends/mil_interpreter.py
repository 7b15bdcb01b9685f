"""A NumPy interpreter for the MIL program in a Core ML package.

It validates the file's graph and weights. It shows nothing about Apple's runtime or its speed.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nndvs.backends.base import Tensors, get_state_output_name
from nndvs.backends.mil_ops import EXACT_OPS, KERNELS
from nndvs.errors import BackendError, require_extra
from nndvs.fp16 import to_fp16


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """coremltools logs a warning for every missing macOS library, and so do the packages that it tries to import."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(level)


with require_extra("coreml"), _suppress_warnings():
    import coremltools as coremltools
    from coremltools.converters.mil import mil as mil
    from coremltools.converters.mil.frontend.milproto.load import load as load_program

WEIGHTS_DIRECTORY = "Data/com.apple.CoreML/weights"


def read_function(path: Path) -> mil.Function:
    """Return the main function of the package at `path`. Loading checks every op against coremltools' definitions."""
    spec = coremltools.utils.load_spec(str(path))
    return load_program(spec, spec.specificationVersion, str(path / WEIGHTS_DIRECTORY)).functions["main"]


@dataclass(frozen=True)
class _Instruction:
    kernel: Callable[..., Any]
    arguments: dict[str, str | list[str]]
    outputs: list[str]
    rounds_to_fp16: bool


class MilInterpreter:
    """Runs `function` as a graph. Raises `BackendError` if it has an op with no kernel.

    Every op computes in float32. Its result is rounded to fp16 if the package declares fp16, or if `all_fp16` is true.
    """

    def __init__(self, function: mil.Function, *, all_fp16: bool = False) -> None:
        self._all_fp16 = all_fp16
        self._input_names = list(function.inputs)
        self._output_sources = {var.name: var.name for var in function.outputs}
        self._constants: dict[str, Any] = {}
        self._instructions: list[_Instruction] = []
        for op in function.operations:
            if op.op_type == "const" or op.op_type.startswith("constexpr_"):
                value = op.outputs[0].val if op.op_type == "const" else op.materialized_val_inference()
                self._constants[op.outputs[0].name] = self._convert_to_storage_type(value)
            else:
                self._instructions.append(self._compile_op(op))
            if op.op_type == "coreml_update_state":
                self._output_sources[get_state_output_name(op.state.name)] = op.outputs[0].name

    def _convert_to_storage_type(self, value: Any) -> Any:
        if np.asarray(value).dtype.kind != "f":
            return value
        is_fp16 = self._all_fp16 or np.asarray(value).dtype == np.float16
        return to_fp16(value) if is_fp16 else np.asarray(value, np.float32)

    def _compile_op(self, op: mil.Operation) -> _Instruction:
        if op.op_type not in KERNELS:
            raise BackendError(f"The Core ML replay has no '{op.op_type}' op. Run this bundle on macOS.")
        arguments = {
            name: [item.name for item in var] if isinstance(var, list | tuple) else var.name
            for name, var in op.inputs.items()
        }
        dtype = op.outputs[0].dtype
        is_fp16 = dtype == mil.types.fp16 or (self._all_fp16 and dtype == mil.types.fp32)
        outputs = [var.name for var in op.outputs]
        return _Instruction(KERNELS[op.op_type], arguments, outputs, is_fp16 and op.op_type not in EXACT_OPS)

    def compute_tensors(self, inputs: Tensors) -> Tensors:
        """Run the function, and return all of its tensors by name."""
        # Core ML converts an image's pixels to floats.
        arrays = {name: np.asarray(inputs[name], np.float32) for name in self._input_names}
        values = self._constants | {name: self._convert_to_storage_type(array) for name, array in arrays.items()}
        with np.errstate(all="ignore"):  # an overflow shows in the outputs, as on a device
            for instruction in self._instructions:
                arguments = {
                    name: values[source] if isinstance(source, str) else [values[item] for item in source]
                    for name, source in instruction.arguments.items()
                }
                result = instruction.kernel(**arguments)
                if isinstance(result, list):
                    values.update(zip(instruction.outputs, result, strict=True))
                else:
                    values[instruction.outputs[0]] = to_fp16(result) if instruction.rounds_to_fp16 else result
        return values

    def __call__(self, inputs: Tensors) -> Tensors:
        values = self.compute_tensors(inputs)
        return {name: np.array(values[var], np.float32, order="C") for name, var in self._output_sources.items()}
