import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from nndvs.backends.litert_cpu import wrap_interpreter
from nndvs.bundle.flatbuffer import schema
from nndvs.export.rules import find_violations
from nndvs.export.tflite.legalize import legalize_ops
from nndvs.export.tflite.readback import read_ops
from nndvs.export.tflite.rules import RULES
from tests.export.tiny_tflite import append_op, create_flatbuffer

ROW = (1, 1, 1, 4)
COLUMN = (1, 1, 3, 1)
MATRIX = (1, 1, 3, 4)


@pytest.mark.parametrize(
    ("op_type", "shapes", "constant_index"),
    [
        ("ADD", (ROW, MATRIX), 1),
        ("ADD", (ROW, COLUMN), 0),
        ("ADD", (COLUMN, MATRIX), None),
        ("ADD", (ROW, COLUMN), None),
        ("MUL", (ROW, COLUMN), None),
    ],
)
def test_rewrites_unsupported_broadcast(op_type, shapes, constant_index, tmp_path):
    rng = np.random.default_rng(0)
    operands = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    inputs = {f"x{index}": operand for index, operand in enumerate(operands) if index != constant_index}
    flatbuffer = create_flatbuffer(**{name: operand.shape for name, operand in inputs.items()})
    tensors = list(flatbuffer.graph.inputs)
    if constant_index is not None:
        tensors.insert(constant_index, flatbuffer.add_constant(operands[constant_index]))
    options_type, compute = {"ADD": (schema.AddOptionsT, np.add), "MUL": (schema.MulOptionsT, np.multiply)}[op_type]
    append_op(
        flatbuffer, op_type, tensors, options_type(fusedActivationFunction=schema.ActivationFunctionType.RELU), "y"
    )
    path = tmp_path / "tiny.tflite"

    path.write_bytes(flatbuffer.to_bytes())
    assert [violation.op.type for violation in find_violations(read_ops(path), RULES)] == [op_type]

    legalize_ops(flatbuffer)
    path.write_bytes(flatbuffer.to_bytes())
    assert find_violations(read_ops(path), RULES) == []
    np.testing.assert_array_equal(
        wrap_interpreter(Interpreter(str(path)))(inputs)["y"], np.maximum(compute(*operands), 0)
    )
