"""Each format's fp16 simulation flushes subnormal inputs, constants and results to zero."""

import numpy as np
import pytest

from nndvs.backends import mil_interpreter
from nndvs.validation import simulation

FACTORS = {"gain": 2.0**8, "attenuation": 2.0**-8, "subnormal": 2.0**-15}
# Each op is a product: its result, its operand and its constant factor.
PRODUCTS = [
    ("amplified", "x", "gain"),
    ("attenuated", "x", "attenuation"),
    ("restored", "attenuated", "gain"),
    ("times_subnormal", "x", "subnormal"),
]
X = np.float32([2**-15, -(2**-15), 2**-14, -(2**-7), -(2**-6), 1 + 2**-12, 1024, np.nan])
EXPECTED = {
    "amplified": [0, 0, 2**-6, -2, -4, 256, np.inf, np.nan],
    "restored": [0, 0, 0, 0, -(2**-6), 1, 1024, np.nan],
    "times_subnormal": [0, 0, 0, 0, 0, 0, 0, np.nan],
}


def write_onnx(directory, dtype):
    import onnx
    from onnx import helper, numpy_helper

    x, *outputs = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, X.shape) for name in ("x", *EXPECTED))
    nodes = [helper.make_node("Mul", operands, [result]) for result, *operands in PRODUCTS]
    constants = [numpy_helper.from_array(np.array(value, dtype), name) for name, value in FACTORS.items()]
    graph = helper.make_graph(nodes, "tiny", [x], outputs, constants)
    path = directory / "tiny.onnx"
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def write_tflite(directory, dtype):
    from nndvs.bundle.flatbuffer import schema
    from tests.export.tiny_tflite import append_op, create_flatbuffer

    flatbuffer = create_flatbuffer(x=X.shape)
    tensors = {"x": flatbuffer.graph.inputs[0]}
    for name, value in FACTORS.items():
        tensors[name] = flatbuffer.add_constant(np.full(X.shape, value, dtype))
        if dtype == np.float16:
            tensors[name] = append_op(flatbuffer, "DEQUANTIZE", [tensors[name]], None)
    for result, *operands in PRODUCTS:
        inputs = [tensors[name] for name in operands]
        tensors[result] = append_op(
            flatbuffer, "MUL", inputs, schema.MulOptionsT(), result if result in EXPECTED else None
        )
    path = directory / "tiny.tflite"
    path.write_bytes(flatbuffer.to_bytes())
    return path


def write_coreml(directory, dtype):
    import coremltools
    from coremltools.converters.mil import Builder

    @Builder.program(input_specs=[Builder.TensorSpec(X.shape)], opset_version=coremltools.target.iOS16)
    def program(x):
        tensors = {"x": Builder.cast(x=x, dtype="fp16") if dtype == np.float16 else x}
        for result, operand, factor in PRODUCTS:
            tensors[result] = Builder.mul(x=tensors[operand], y=dtype(FACTORS[factor]), name=result)
        return tuple(tensors[name] for name in EXPECTED)

    path = directory / "tiny.mlpackage"
    options = {"minimum_deployment_target": coremltools.target.iOS16, "skip_model_load": True}
    coremltools.convert(program, pass_pipeline=coremltools.PassPipeline.EMPTY, **options).save(str(path))
    return path


def assert_flushes_subnormals(graph):
    outputs = graph({"x": X})
    for name, expected in EXPECTED.items():
        np.testing.assert_array_equal(outputs[name], expected, name)


@pytest.mark.parametrize(
    ("write_graph", "load_simulation", "dtype"),
    [
        (write_onnx, simulation.simulate_onnx, np.float32),
        (write_tflite, simulation.simulate_tflite, np.float32),
        (write_tflite, simulation.simulate_tflite, np.float16),
        (write_coreml, simulation.simulate_coreml, np.float32),
    ],
)
def test_simulation_flushes_subnormals(write_graph, load_simulation, dtype, tmp_path):
    assert_flushes_subnormals(load_simulation(write_graph(tmp_path, dtype)))


def test_mil_interpreter_flushes_subnormals_only_in_fp16_ops(tmp_path):
    fp16, fp32 = (
        mil_interpreter.MilInterpreter(mil_interpreter.read_function(write_coreml(tmp_path, dtype)))
        for dtype in (np.float16, np.float32)
    )
    assert_flushes_subnormals(fp16)
    np.testing.assert_array_equal(fp32({"x": X})["restored"], X)
