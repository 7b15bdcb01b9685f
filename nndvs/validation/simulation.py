"""A simulation of a phone GPU's fp16 arithmetic, derived from a bundle's graph files.

Desktop engines run fp16 files in float32, which hides overflow. Here inputs, constants and every op's result are
rounded to fp16, with subnormals flushed to zero. Sums inside one op, such as a convolution, still run in float32; a
device may round and flush those too.
"""

from pathlib import Path

import numpy as np

from nndvs.bundle.formats import FORMATS
from nndvs.bundle.graphs import Graph, Graphs, create_graphs
from nndvs.bundle.reader import Bundle
from nndvs.errors import require_extra
from nndvs.fp16 import SMALLEST_NORMAL, to_fp16

SIMULATION_LABEL = "fp16 simulation"
# These ops only copy or select values, so their results need no rounding.
_EXACT_ONNX_OPS = ("Abs", "Clip", "Concat", "Gather", "Relu", "Reshape", "Slice", "Split", "Transpose")
_EXACT_TFLITE_OPS = ("ABS", "CONCATENATION", "MAXIMUM", "MINIMUM", "RELU", "RESHAPE", "SLICE", "TRANSPOSE")


def load_fp16_simulation(bundle: Bundle) -> Graphs:
    """Load the graphs of `bundle` as simulations. Raises `DependencyError` without the format's extra."""
    simulate = FORMATS[bundle.manifest.format].load_simulator()
    graphs = {name: simulate(path) for name, path in bundle.graph_paths.items()}
    return create_graphs(bundle.manifest.contract, graphs, SIMULATION_LABEL)


def simulate_onnx(path: Path) -> Graph:
    """Load the ONNX file `path` with every float tensor as float32, rounded to fp16 before any op reads it."""
    with require_extra("onnx"):
        import onnx
        from onnx import helper, numpy_helper
    import onnxruntime

    from nndvs.backends.ort_session import wrap_session

    float32 = onnx.TensorProto.FLOAT
    float16 = onnx.TensorProto.FLOAT16
    model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False))
    graph = model.graph
    values = [*graph.input, *graph.value_info, *graph.output]
    float_names = {value.name for value in values if value.type.tensor_type.elem_type in (float32, float16)}
    del graph.value_info[:]
    scale_names = {node.input[1] for node in graph.node if node.op_type.endswith("uantizeLinear")}
    for tensor in graph.initializer:
        if tensor.data_type in (float32, float16) and tensor.name not in scale_names:
            rounded = to_fp16(numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
    threshold = numpy_helper.from_array(np.array(SMALLEST_NORMAL), "fp16/smallest_normal")
    graph.initializer.append(threshold)

    def make_rounding_ops(source: str, result: str) -> list[onnx.NodeProto]:
        # Multiplying by a mask preserves NaN, which the Shrink op would replace with zero.
        return [
            helper.make_node("Abs", [source], [f"{source}/magnitude"]),
            helper.make_node("GreaterOrEqual", [f"{source}/magnitude", threshold.name], [f"{source}/is_normal"]),
            helper.make_node("Cast", [f"{source}/is_normal"], [f"{source}/mask"], to=float32),
            helper.make_node("Mul", [source, f"{source}/mask"], [f"{source}/flushed"]),
            helper.make_node("Cast", [f"{source}/flushed"], [f"{source}/fp16"], to=float16),
            helper.make_node("Cast", [f"{source}/fp16"], [result], to=float32),
        ]

    inputs = {value.name: f"{value.name}/rounded" for value in graph.input if value.name in float_names}
    nodes = [op for source, result in inputs.items() for op in make_rounding_ops(source, result)]
    for node in graph.node:
        if node.op_type == "Cast" and node.output[0] in float_names:
            node.CopyFrom(helper.make_node("Cast", node.input, node.output, to=float32))
        results = [name for name in node.output if name in float_names and node.op_type not in _EXACT_ONNX_OPS]
        node.input[:] = [inputs.get(name, name) for name in node.input]
        node.output[:] = [f"{name}/unrounded" if name in results else name for name in node.output]
        nodes += [node, *(inserted for name in results for inserted in make_rounding_ops(f"{name}/unrounded", name))]
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # keeps the casts
    return wrap_session(onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]))


def simulate_tflite(path: Path) -> Graph:
    """Load the TFLite file `path` on LiteRT's builtin kernels, with every computed float32 tensor rounded to fp16."""
    from nndvs.backends.litert_cpu import wrap_interpreter
    from nndvs.bundle.flatbuffer import Flatbuffer, schema

    with require_extra("litert"):
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

    file = Flatbuffer(path.read_bytes())
    for index, tensor in enumerate(list(file.graph.tensors)):
        if (values := file.get_constant(index)) is not None and values.dtype.kind == "f":
            tensor.buffer = file.graph.tensors[file.add_constant(to_fp16(values).astype(values.dtype))].buffer
    inverse_threshold = file.add_constant(np.array(1 / SMALLEST_NORMAL, np.float32))
    clamp_to_one = schema.MulOptionsT(fusedActivationFunction=schema.ActivationFunctionType.RELU_N1_TO_1)

    def make_rounding_ops(source: int, result: int) -> list[schema.OperatorT]:
        # The mask is floor(min(|source| / SMALLEST_NORMAL, 1)), since the comparison kernels are not vectorized.
        magnitude, ratio, mask, flushed = (file.add_tensor(file.get_shape(source)) for _ in range(4))
        rounded = file.add_tensor(file.get_shape(source), "float16")
        return [
            file.make_op("ABS", [source], magnitude),
            file.make_op("MUL", [magnitude, inverse_threshold], ratio, clamp_to_one),
            file.make_op("FLOOR", [ratio], mask),
            file.make_op("MUL", [source, mask], flushed, schema.MulOptionsT()),
            file.make_op("CAST", [flushed], rounded),
            file.make_op("CAST", [rounded], result),
        ]

    inputs = {
        tensor: file.add_tensor(file.get_shape(tensor))
        for tensor in file.graph.inputs
        if file.get_dtype(tensor) == "float32"
    }
    ops = [op for source, result in inputs.items() for op in make_rounding_ops(source, result)]
    for op in file.graph.operators:
        is_exact = file.get_op_type(op) in _EXACT_TFLITE_OPS or file.get_dtype(op.inputs[0]) == "float16"
        results = [] if is_exact else [tensor for tensor in op.outputs if file.get_dtype(tensor) == "float32"]
        unrounded = {tensor: file.add_tensor(file.get_shape(tensor)) for tensor in results}
        op.inputs = [inputs.get(tensor, tensor) for tensor in op.inputs]
        op.outputs = [unrounded.get(tensor, tensor) for tensor in op.outputs]
        ops += [
            op,
            *(inserted for result, source in unrounded.items() for inserted in make_rounding_ops(source, result)),
        ]
    file.graph.operators = ops
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return wrap_interpreter(
        Interpreter(model_content=file.to_bytes(), num_threads=1, experimental_op_resolver_type=kernels)
    )


def simulate_coreml(path: Path) -> Graph:
    """Load the Core ML package `path` in the MIL interpreter, with every op in fp16."""
    from nndvs.backends.mil_interpreter import MilInterpreter, read_function

    return MilInterpreter(read_function(path), all_fp16=True)
