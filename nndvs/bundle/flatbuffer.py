"""Reading and editing a TFLite file that has one graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nndvs.errors import require_extra

with require_extra("litert"):
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools import flatbuffer_utils

__all__ = ["NO_TENSOR", "Flatbuffer", "schema"]

NO_TENSOR = -1  # the index of an omitted optional input
_OP_TYPES: dict[int, str] = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_DTYPES: dict[int, str] = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}


class Flatbuffer:
    """The parsed file `content`. As in the file, a tensor is identified by its index in `graph.tensors`."""

    def __init__(self, content: bytes) -> None:
        self.model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
        self.graph = self.model.subgraphs[0]
        for node in (self.graph, *self.graph.operators):
            node.inputs = list(map(int, node.inputs))
            node.outputs = list(map(int, node.outputs))

    def get_op_type(self, op: schema.OperatorT) -> str:
        """Return the name of the builtin operator of `op`, such as "CONV_2D"."""
        return _OP_TYPES[flatbuffer_utils.get_builtin_code_from_operator_code(self.model.operatorCodes[op.opcodeIndex])]

    def get_name(self, tensor: int) -> str:
        """Return the name of the tensor with the index `tensor`."""
        return bytes(self.graph.tensors[tensor].name).decode()

    def get_shape(self, tensor: int) -> tuple[int, ...]:
        """Return the shape of `tensor`, which is empty for a scalar."""
        shape = self.graph.tensors[tensor].shape
        return () if shape is None else tuple(map(int, shape))

    def get_dtype(self, tensor: int) -> str:
        """Return the element type of `tensor`, such as "float32"."""
        return _DTYPES[self.graph.tensors[tensor].type]

    def get_constant(self, tensor: int) -> np.ndarray | None:
        """Return the values of `tensor`, or None if it is not a constant."""
        data = None if tensor == NO_TENSOR else self.model.buffers[self.graph.tensors[tensor].buffer].data
        if data is None or not len(data):
            return None
        return np.frombuffer(bytes(data), self.get_dtype(tensor)).reshape(self.get_shape(tensor))

    def add_tensor(self, shape: Sequence[int], dtype: str = "float32") -> int:
        """Add a runtime tensor and return its index."""
        tensor = schema.TensorT(shape=list(shape), type=getattr(schema.TensorType, dtype.upper()), hasRank=True)
        tensor.name = f"added_{len(self.graph.tensors)}".encode()
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add_constant(self, values: np.ndarray) -> int:
        """Add a constant tensor and return its index."""
        tensor = self.add_tensor(values.shape, values.dtype.name)
        self.graph.tensors[tensor].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return tensor

    def add_metadata(self, name: str, content: bytes) -> None:
        """Add an entry to the model's metadata table."""
        entry = schema.MetadataT(name=name.encode(), buffer=len(self.model.buffers))
        self.model.metadata = [*(self.model.metadata or []), entry]
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(content, np.uint8)))

    def make_op(
        self, op_type: str, inputs: Sequence[int], output: int, options: Any = None, version: int = 1
    ) -> schema.OperatorT:
        """Return a new op, which the caller inserts into `graph.operators`. `version` is the kernel that it needs."""
        builtin_code = getattr(schema.BuiltinOperator, op_type)
        codes = self.model.operatorCodes
        index = next((index for index, code in enumerate(codes) if code.builtinCode == builtin_code), len(codes))
        if index == len(codes):
            deprecated_code = min(builtin_code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
            codes.append(schema.OperatorCodeT(deprecatedBuiltinCode=deprecated_code, builtinCode=builtin_code))
        codes[index].version = max(codes[index].version, version)
        op = schema.OperatorT(opcodeIndex=index, inputs=list(inputs), outputs=[output], builtinOptions=options)
        if options is not None:
            op.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        return op

    def to_bytes(self) -> bytes:
        """Remove the unused tensors, buffers and op codes, which changes indices, and return the serialized file."""
        model = self.model
        graph = self.graph
        nodes = [graph, *graph.operators]
        used_tensors = {tensor for node in nodes for tensor in node.inputs + node.outputs} - {NO_TENSOR}
        graph.tensors, tensor_indices = _compact_list(graph.tensors, used_tensors)
        for node in nodes:
            node.inputs = [tensor_indices.get(tensor, NO_TENSOR) for tensor in node.inputs]
            node.outputs = [tensor_indices[tensor] for tensor in node.outputs]
        signature = model.signatureDefs[0]
        for entry in signature.inputs + signature.outputs:
            entry.tensorIndex = tensor_indices[entry.tensorIndex]
        buffer_owners = graph.tensors + (model.metadata or [])
        model.buffers, buffer_indices = _compact_list(model.buffers, {0, *(owner.buffer for owner in buffer_owners)})
        for owner in buffer_owners:
            owner.buffer = buffer_indices[owner.buffer]
        used_codes = {op.opcodeIndex for op in graph.operators}
        model.operatorCodes, code_indices = _compact_list(model.operatorCodes, used_codes)
        for op in graph.operators:
            op.opcodeIndex = code_indices[op.opcodeIndex]
        return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _compact_list(items: list[Any], used_indices: set[int]) -> tuple[list[Any], dict[int, int]]:
    """Return the items at `used_indices`, and a map from their old indices to their new ones."""
    old_indices = sorted(used_indices)
    return [items[index] for index in old_indices], {old: new for new, old in enumerate(old_indices)}
