"""The placement rule tables, on hand-built ops."""

from itertools import pairwise

import pytest

from nndvs.export.coreml.rules import NEURAL_ENGINE
from nndvs.export.coreml.rules import RULES as COREML_RULES
from nndvs.export.ops import Op, Value
from nndvs.export.rules import find_violations
from nndvs.export.tflite.rules import GPU, XNNPACK
from nndvs.export.tflite.rules import RULES as TFLITE_RULES


def make_value(*shape, dtype="float16", name="value", **fields):
    return Value(name, shape, dtype, **fields)


SQUARE = make_value(1, 1, 8, 8)
CONSTANT = make_value(1, 1, 8, 8, is_constant=True)
RANK_TWO = make_value(8, 8)
SLICE_PARAMETERS = [make_value(4, dtype="int32", is_constant=True, integers=(1, 1, 1, 1))] * 3
SLICE_MASKS = {"ellipsisMask": 0, "newAxisMask": 0, "shrinkAxisMask": 2}
VIOLATIONS = [
    (GPU, "ARG_MAX", [SQUARE], SQUARE, {}, "not in the delegate's list"),
    (GPU, "ABS", [make_value(1, -1, 8, 8)], SQUARE, {}, "dynamic shape"),
    (GPU, "RESHAPE", [SQUARE], make_value(8, 1, 1, 8), {}, "leading axis"),
    (GPU, "BATCH_MATMUL", [SQUARE, SQUARE], SQUARE, {"adjX": False, "adjY": True}, "adj_y"),
    (GPU, "BATCH_MATMUL", [CONSTANT, SQUARE], SQUARE, {"adjX": False, "adjY": False}, "on the left"),
    (GPU, "FULLY_CONNECTED", [CONSTANT, SQUARE], SQUARE, {}, "constant input"),
    (GPU, "ADD", [SQUARE, make_value(8, 8, is_constant=True)], SQUARE, {}, "from a rank"),
    (GPU, "ADD", [make_value(1, 1, 1, 8), CONSTANT], SQUARE, {}, "first runtime input"),
    (GPU, "ADD", [CONSTANT, make_value(1, 1, 8, 1)], SQUARE, {}, "first runtime input"),
    (GPU, "ADD", [make_value(1, 1, 8, 1), SQUARE], SQUARE, {}, "first runtime input"),
    (GPU, "CEIL", [SQUARE], SQUARE, {}, "not in the delegate's list"),
    (GPU, "MUL", [make_value(1, 1, 8, 1), make_value(1, 1, 1, 8)], SQUARE, {}, "both operands"),
    (GPU, "SLICE", [RANK_TWO], RANK_TWO, {}, "rank other"),
    (GPU, "STRIDED_SLICE", [SQUARE, *SLICE_PARAMETERS], make_value(1, 8, 8), SLICE_MASKS, "drops an axis"),
    (GPU, "SOFTMAX", [SQUARE], SQUARE, {"beta": 2.0}, "beta"),
    (GPU, "GATHER", [SQUARE, make_value(8, dtype="int64")], SQUARE, {}, "indices"),
    (GPU, "MEAN", [SQUARE, make_value(1, dtype="int32")], SQUARE, {}, "not constant"),
    (XNNPACK, "TILE", [SQUARE], SQUARE, {}, "not in the delegate's list"),
    (XNNPACK, "CONCATENATION", [SQUARE] * 6, make_value(1, 6, 8, 8), {}, "more than 5"),
    (NEURAL_ENGINE, "abs", [make_value(1, -1)], SQUARE, {}, "dynamic shape"),
    (NEURAL_ENGINE, "gather", [SQUARE], SQUARE, {}, "gather"),
    (NEURAL_ENGINE, "conv", [SQUARE, CONSTANT], SQUARE, {"dilations": [1, 4]}, "dilation"),
    (NEURAL_ENGINE, "reshape", [SQUARE], make_value(1, 1, 2, 4, 2, 4), {}, "rank above"),
]


@pytest.mark.parametrize(("accelerator", "op_type", "inputs", "output", "attributes", "problem"), VIOLATIONS)
def test_rule_flags_its_violation(accelerator, op_type, inputs, output, attributes, problem):
    rules = [rule for rule in (*TFLITE_RULES, *COREML_RULES) if rule.accelerator == accelerator]
    [violation] = find_violations([Op(op_type, tuple(inputs), (output,), attributes)], rules)
    assert problem in violation.rule.problem


def test_only_boundary_casts_are_exempt():
    dtypes = {"input": "float32", "first": "float16", "second": "float32", "third": "float16", "output": "float32"}
    values = [make_value(8, dtype=dtype, name=name) for name, dtype in dtypes.items()]
    ops = [Op("cast", (operand,), (output,)) for operand, output in pairwise(values)]
    assert [violation.op.name for violation in find_violations(ops, COREML_RULES)] == ["second", "third"]
