"""The ops that LiteRT's classic GPU delegate and XNNPACK refuse, or compute wrongly."""

from nndvs.export.ops import Op
from nndvs.export.rules import Rule, has_dynamic_shape, list_runtime_shapes

GPU = "LiteRT GPU delegate"
XNNPACK = "XNNPACK"

_LITERT = "https://github.com/google-ai-edge/LiteRT"
_GPU_CHECKS = f"{_LITERT}/blob/d6d8577b91f6/tflite/tools/versioning/gpu_compatibility.cc"
_OLD_GPU_CHECKS = f"{_GPU_CHECKS}, in its earlier versions"
_GPU_PARSERS = f"{_LITERT}/blob/e3b6183f0e04/tflite/delegates/gpu/common/model_builder.cc"
_GPU_KERNELS = f"{_LITERT}/blob/106b723c72ec/tflite/delegates/gpu/common/selectors/operation_selector.cc"
_XNNPACK_CHECKS = f"{_LITERT}/blob/01d971c556e3/tflite/delegates/xnnpack/xnnpack_delegate.cc"
_OBSERVED = "observed in LiteRT 2.3"
_TENSORFLOW_ISSUES = "https://github.com/tensorflow/tensorflow/issues"

# The classic GPU delegate's ops must pass _GPU_CHECKS and have a parser in _GPU_PARSERS.
_COMMON_OPS = """ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION CONV_2D COS DEPTH_TO_SPACE DEPTHWISE_CONV_2D
    DEQUANTIZE DIV ELU EXP FLOOR FULLY_CONNECTED GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC MAX_POOL_2D MAXIMUM MEAN
    MINIMUM MUL NEG PAD PRELU QUANTIZE REDUCE_MAX REDUCE_MIN RELU RELU6 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR RSQRT
    SIN SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TRANSPOSE
    TRANSPOSE_CONV"""
_GPU_ONLY_OPS = """ADD_N CAST CUMSUM DENSIFY EQUAL FLOOR_DIV FLOOR_MOD GATHER GREATER GREATER_EQUAL LESS LESS_EQUAL
    LOGICAL_AND LSTM MIRROR_PAD NOT_EQUAL ONE_HOT PACK PADV2 POW REDUCE_PROD RESIZE_NEAREST_NEIGHBOR SELECT SELECT_V2
    SIGN SPLIT_V TILE"""
_XNNPACK_ONLY_OPS = "ASSIGN_VARIABLE CEIL EXPAND_DIMS READ_VARIABLE ROUND VAR_HANDLE"
_GPU_OPS = frozenset(f"{_COMMON_OPS} {_GPU_ONLY_OPS}".split())
_XNNPACK_OPS = frozenset(f"{_COMMON_OPS} {_XNNPACK_ONLY_OPS}".split())
XNNPACK_MAX_CONCAT_INPUTS = 5
_REDUCTIONS = "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD"


def _broadcasts_both_operands(op: Op) -> bool:
    first, second = (value.shape for value in op.inputs)
    return len(first) == len(second) and op.outputs[0].shape not in (first, second)


def _broadcasts_first_runtime_input(op: Op) -> bool:
    inputs = [value for value in op.inputs if not value.is_constant]
    if len(inputs) == 2 and inputs[0].shape[-1:] == inputs[1].shape[-1:]:
        inputs.sort(key=lambda value: -value.size)  # the parser swaps them only if their last axes match
    return any(value.size < op.outputs[0].size for value in inputs[:1])


def _broadcasts_across_ranks(op: Op) -> bool:
    low_rank, high_rank = sorted((value.shape for value in op.inputs), key=len)
    if len(low_rank) < 2 or len(low_rank) == len(high_rank):
        return False
    is_rank_three_or_scalar = high_rank[0] == 1 and (len(low_rank) == 3 or low_rank == (1, 1))
    return len(high_rank) != 4 or not (is_rank_three_or_scalar or low_rank == (high_rank[0], high_rank[3]))


def _has_runtime_parameters(op: Op) -> bool:
    return not all(value.is_constant for value in op.inputs[1:])


def _changes_batch(op: Op) -> bool:
    return len({shape[0] for shape in list_runtime_shapes(op) if len(shape) > 1}) > 1


def _has_masks(op: Op) -> bool:
    return any(op.attributes[mask] for mask in ("ellipsisMask", "newAxisMask", "shrinkAxisMask"))


def _is_adjoint(op: Op) -> bool:
    return bool(op.attributes["adjX"] or op.attributes["adjY"])


# fmt: off
RULES = (
    Rule(GPU, "", "is not in the delegate's list", f"{_GPU_CHECKS} and {_GPU_PARSERS}",
         lambda op: op.type not in _GPU_OPS),
    Rule(GPU, "", "has a dynamic shape", f"{_TENSORFLOW_ISSUES}/38036", has_dynamic_shape),
    Rule(GPU, "", "changes the leading axis", f"{_TENSORFLOW_ISSUES}/88357", _changes_batch),
    Rule(GPU, "BATCH_MATMUL", "sets adj_x or adj_y, which are ignored", f"{_LITERT}/issues/8913", _is_adjoint),
    Rule(GPU, "BATCH_MATMUL", "has a constant on the left", f"{_TENSORFLOW_ISSUES}/66727",
         lambda op: op.inputs[0].is_constant),
    Rule(GPU, "FULLY_CONNECTED", "has a constant input", _GPU_CHECKS, lambda op: op.inputs[0].is_constant),
    Rule(GPU, "ADD MUL", "broadcasts from a rank that is not supported", _GPU_CHECKS, _broadcasts_across_ranks),
    Rule(GPU, "ADD", "must broadcast its first runtime input, and gives a wrong result", _GPU_KERNELS,
         _broadcasts_first_runtime_input),
    Rule(GPU, "MUL", "broadcasts both operands", _OLD_GPU_CHECKS, _broadcasts_both_operands),
    Rule(GPU, "SLICE STRIDED_SLICE PAD", "has a rank other than 3 or 4", _GPU_CHECKS,
         lambda op: len(op.inputs[0].shape) not in (3, 4)),
    Rule(GPU, "STRIDED_SLICE", "adds or drops an axis", _GPU_CHECKS, _has_masks),
    Rule(GPU, "SOFTMAX", "has a beta other than 1", _GPU_CHECKS, lambda op: op.attributes["beta"] != 1),
    Rule(GPU, "GATHER", "has indices that are not one row of int32", _GPU_CHECKS,
         lambda op: len(op.inputs[1].shape) != 1 or op.inputs[1].dtype != "int32"),
    Rule(GPU, f"{_REDUCTIONS} PAD RESHAPE TILE TRANSPOSE", "has axes or sizes that are not constant", _GPU_CHECKS,
         _has_runtime_parameters),
    Rule(XNNPACK, "", "is not in the delegate's list", _XNNPACK_CHECKS, lambda op: op.type not in _XNNPACK_OPS),
    Rule(XNNPACK, "STRIDED_SLICE", "has a stride other than 1", _OBSERVED,
         lambda op: set(op.inputs[3].integers) != {1}),
    Rule(XNNPACK, "CONCATENATION", f"concatenates more than {XNNPACK_MAX_CONCAT_INPUTS} tensors", _OBSERVED,
         lambda op: len(op.inputs) > XNNPACK_MAX_CONCAT_INPUTS),
)
# fmt: on
