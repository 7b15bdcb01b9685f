"""Rewrites of the ops that LiteRT's converter emits and its delegates refuse or compute wrongly. See `rules`."""

import math
from collections.abc import Sequence

import numpy as np

from nndvs.bundle.flatbuffer import NO_TENSOR, Flatbuffer, schema
from nndvs.export.tflite.rules import XNNPACK_MAX_CONCAT_INPUTS

_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
LAYER_OP_TYPES = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_SWAP_LAST_AXES = (0, 1, 3, 2)


def legalize_ops(flatbuffer: Flatbuffer) -> None:
    """Replace such ops in `flatbuffer` with equivalent ones. Existing tensors keep their indices."""
    _restore_rank_four(flatbuffer)
    _remove_identity_reshapes(flatbuffer)
    rewriter = _Rewriter(flatbuffer)
    rewrites = {
        "ADD": rewriter.rewrite_add,
        "BATCH_MATMUL": rewriter.rewrite_matmul,
        "CONCATENATION": rewriter.rewrite_concatenation,
        "MUL": rewriter.rewrite_mul,
        "RELU_0_TO_1": rewriter.rewrite_clamp,
    }
    for op in flatbuffer.graph.operators:
        rewrites.get(flatbuffer.get_op_type(op), rewriter.ops.append)(op)
    flatbuffer.graph.operators = rewriter.ops


def _restore_rank_four(flatbuffer: Flatbuffer) -> None:
    """The converter lets a reduction drop its axis, and restores the axis a few elementwise ops later."""
    reduced_shapes: dict[int, tuple[int, ...]] = {}
    ops = []

    def restore_shape(tensor: int, shape: Sequence[int]) -> None:
        reduced_shapes[tensor] = flatbuffer.get_shape(tensor)
        flatbuffer.graph.tensors[tensor].shape = list(shape)

    def reshape_for_broadcast(tensor: int) -> int:
        shape = (1, 1, 1, 1, *reduced_shapes[tensor])[-4:]
        output = flatbuffer.add_tensor(shape)
        ops.append(flatbuffer.make_op("RESHAPE", [tensor, flatbuffer.add_constant(np.array(shape, np.int32))], output))
        return output

    for op in flatbuffer.graph.operators:
        op_type = flatbuffer.get_op_type(op)
        operands = [tensor for tensor in op.inputs if flatbuffer.get_shape(tensor)]
        if op_type in _REDUCTIONS and not op.builtinOptions.keepDims:
            op.builtinOptions.keepDims = True
            shape = np.array(flatbuffer.get_shape(op.inputs[0]))
            shape[flatbuffer.get_constant(op.inputs[1])] = 1
            restore_shape(op.outputs[0], shape.tolist())
        elif len(set(operands)) == 1 and operands[0] in reduced_shapes:
            restore_shape(op.outputs[0], flatbuffer.get_shape(operands[0]))
        elif op_type != "RESHAPE":
            op.inputs = [reshape_for_broadcast(tensor) if tensor in reduced_shapes else tensor for tensor in op.inputs]
        ops.append(op)
    flatbuffer.graph.operators = ops


def _remove_identity_reshapes(flatbuffer: Flatbuffer) -> None:
    replacements: dict[int, int] = {}
    ops = []
    for op in flatbuffer.graph.operators:
        op.inputs = [replacements.get(tensor, tensor) for tensor in op.inputs]
        operand = op.inputs[0]
        output = op.outputs[0]
        keeps_shape = flatbuffer.get_shape(operand) == flatbuffer.get_shape(output)
        if flatbuffer.get_op_type(op) == "RESHAPE" and keeps_shape and output not in flatbuffer.graph.outputs:
            replacements[output] = operand
        else:
            ops.append(op)
    flatbuffer.graph.operators = ops


class _Rewriter:
    """Each `rewrite_` method appends the replacement of its argument `op` to `ops`."""

    def __init__(self, flatbuffer: Flatbuffer) -> None:
        self.ops: list[schema.OperatorT] = []
        self._flatbuffer = flatbuffer
        self._zero = flatbuffer.add_constant(np.array(0, np.float32))
        self._one = flatbuffer.add_constant(np.array(1, np.float32))
        self._layer_outputs = {
            op.outputs[0] for op in flatbuffer.graph.operators if flatbuffer.get_op_type(op) in LAYER_OP_TYPES
        }

    def rewrite_matmul(self, op: schema.OperatorT) -> None:
        """The GPU delegate ignores adj_x and adj_y, and refuses a constant left operand and identical operands."""
        flatbuffer = self._flatbuffer
        options = op.builtinOptions
        left, right = op.inputs
        if (weights := flatbuffer.get_constant(left)) is not None:
            # W @ X is the transpose of X' @ W', which is a fully connected layer.
            weights = weights.T if options.adjX else weights
            rows = right if options.adjY else self._append_transpose(right)
            product = flatbuffer.add_tensor((*flatbuffer.get_shape(rows)[:-1], len(weights)))
            inputs = [rows, flatbuffer.add_constant(weights), NO_TENSOR]
            layer_options = schema.FullyConnectedOptionsT(keepNumDims=True)
            self.ops.append(flatbuffer.make_op("FULLY_CONNECTED", inputs, product, layer_options, version=5))
            self._append_transpose(product, op.outputs[0])
            return
        left = self._append_transpose(left) if options.adjX else left
        right = self._append_transpose(right) if options.adjY else right
        if left == right:
            right = flatbuffer.add_tensor(flatbuffer.get_shape(left))
            self.ops.append(flatbuffer.make_op("MUL", [left, self._one], right, schema.MulOptionsT()))
        op.inputs = [left, right]
        options.adjX = False
        options.adjY = False
        self.ops.append(op)

    def rewrite_add(self, op: schema.OperatorT) -> None:
        """ADD does not broadcast its first runtime input. SUB does, and a - (-b) is exactly a + b."""
        flatbuffer = self._flatbuffer
        output = op.outputs[0]

        def get_size(tensor: int) -> int:
            return math.prod(flatbuffer.get_shape(tensor))

        first, second = sorted(
            op.inputs, key=lambda tensor: (flatbuffer.get_constant(tensor) is not None, -get_size(tensor))
        )
        if get_size(first) == get_size(output):
            op.inputs = [first, second]
            self.ops.append(op)
            return
        if (values := flatbuffer.get_constant(second)) is not None:
            negated = flatbuffer.add_constant(-values)
        else:
            negated = flatbuffer.add_tensor(flatbuffer.get_shape(second))
            self.ops.append(flatbuffer.make_op("NEG", [second], negated))
        options = schema.SubOptionsT(fusedActivationFunction=op.builtinOptions.fusedActivationFunction)
        self.ops.append(flatbuffer.make_op("SUB", [first, negated], output, options))

    def rewrite_mul(self, op: schema.OperatorT) -> None:
        """MUL needs one operand with the shape of its output, and must not broadcast a layer's output to a constant.

        In the second case LiteRT's GPU accelerator computes a wrong result, with no error.
        """
        flatbuffer = self._flatbuffer
        output_shape = flatbuffer.get_shape(op.outputs[0])
        first, second = sorted(op.inputs, key=lambda tensor: flatbuffer.get_constant(tensor) is not None)
        values = flatbuffer.get_constant(second)
        if values is not None and first in self._layer_outputs and flatbuffer.get_shape(first) != output_shape:
            op.inputs = [self._append_broadcast(first, second, output_shape), second]
        elif output_shape not in map(flatbuffer.get_shape, op.inputs):
            if values is None:
                op.inputs = [self._append_broadcast(first, second, output_shape), second]
            else:
                constant = flatbuffer.add_constant(np.broadcast_to(values, output_shape))
                op.inputs = [constant if tensor == second else tensor for tensor in op.inputs]
        self.ops.append(op)

    def _append_broadcast(self, tensor: int, other: int, output_shape: Sequence[int]) -> int:
        """Broadcast `tensor` against `other` by subtracting zeros, since SUB broadcasts both operands."""
        flatbuffer = self._flatbuffer
        zeros = flatbuffer.add_constant(np.zeros(flatbuffer.get_shape(other), np.float32))
        output = flatbuffer.add_tensor(output_shape)
        self.ops.append(flatbuffer.make_op("SUB", [tensor, zeros], output, schema.SubOptionsT()))
        return output

    def rewrite_clamp(self, op: schema.OperatorT) -> None:
        """Neither delegate supports RELU_0_TO_1."""
        flatbuffer = self._flatbuffer
        nonnegative = flatbuffer.add_tensor(flatbuffer.get_shape(op.outputs[0]))
        self.ops.append(flatbuffer.make_op("MAXIMUM", [op.inputs[0], self._zero], nonnegative))
        self.ops.append(flatbuffer.make_op("MINIMUM", [nonnegative, self._one], op.outputs[0]))

    def rewrite_concatenation(self, op: schema.OperatorT) -> None:
        """XNNPACK concatenates at most `XNNPACK_MAX_CONCAT_INPUTS` tensors in one op."""
        flatbuffer = self._flatbuffer
        axis = op.builtinOptions.axis
        while len(op.inputs) > XNNPACK_MAX_CONCAT_INPUTS:
            operands = op.inputs[:XNNPACK_MAX_CONCAT_INPUTS]
            shape = list(flatbuffer.get_shape(op.outputs[0]))
            shape[axis] = sum(flatbuffer.get_shape(operand)[axis] for operand in operands)
            partial_output = flatbuffer.add_tensor(shape)
            options = schema.ConcatenationOptionsT(axis=axis)
            self.ops.append(flatbuffer.make_op("CONCATENATION", operands, partial_output, options))
            op.inputs[:XNNPACK_MAX_CONCAT_INPUTS] = [partial_output]
        self.ops.append(op)

    def _append_transpose(self, tensor: int, output: int | None = None) -> int:
        flatbuffer = self._flatbuffer
        if output is None:
            output = flatbuffer.add_tensor([flatbuffer.get_shape(tensor)[axis] for axis in _SWAP_LAST_AXES])
        permutation = flatbuffer.add_constant(np.array(_SWAP_LAST_AXES, np.int32))
        self.ops.append(flatbuffer.make_op("TRANSPOSE", [tensor, permutation], output))
        return output
