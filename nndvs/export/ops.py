"""A format-independent description of the ops in a graph file."""

import math
from dataclasses import dataclass, field
from typing import Any

# The RGB regressor has dynamic axes. Its shapes and MACs are reported for these sizes.
DYNAMIC_AXIS_SIZES = {"batch": 1, "height": 360, "width": 640}


@dataclass(frozen=True)
class Value:
    """An input or output of an op."""

    name: str
    shape: tuple[int, ...]  # -1 for a dynamic axis
    dtype: str
    is_constant: bool = False  # also true for a dequantized constant
    is_int8: bool = False  # stored or passed as 8-bit integers, even if it is dequantized before use
    integers: tuple[int, ...] = ()  # the content of a TFLite constant that specifies axes, sizes or strides

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        if self.integers:
            return str(list(self.integers))
        return f"{'constant ' if self.is_constant else ''}{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Op:
    """One node of a graph."""

    type: str  # as the format names it
    inputs: tuple[Value, ...]  # the two operands of a convolution or matrix product come first
    outputs: tuple[Value, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    macs_per_output: int = 0  # 0 unless the op is a convolution or matrix product

    @property
    def name(self) -> str:
        return self.outputs[0].name

    @property
    def macs(self) -> int:
        return self.macs_per_output * self.outputs[0].size
