"""Graph files of a few elementwise ops, from input `x` to output `y`, which any engine compiles quickly."""

import flatbuffers
import onnx
from ai_edge_litert import schema_py_generated as schema

SHAPE = (1, 4, 4, 4)


def create_table(table_type, **fields):
    table = table_type()
    vars(table).update(fields)
    return table


def write_tflite(path, op_types):
    names = ["x", *(f"t{index}" for index in range(1, len(op_types))), "y"]
    output_index = len(op_types)
    graph = create_table(
        schema.SubGraphT,
        tensors=[create_table(schema.TensorT, name=name, shape=list(SHAPE)) for name in names],
        inputs=[0],
        outputs=[output_index],
        operators=[
            create_table(schema.OperatorT, opcodeIndex=index, inputs=[index], outputs=[index + 1])
            for index in range(len(op_types))
        ],
    )
    signature = create_table(
        schema.SignatureDefT,
        signatureKey="serving_default",
        inputs=[create_table(schema.TensorMapT, name="x", tensorIndex=0)],
        outputs=[create_table(schema.TensorMapT, name="y", tensorIndex=output_index)],
    )
    codes = [getattr(schema.BuiltinOperator, op_type) for op_type in op_types]
    model = create_table(
        schema.ModelT,
        version=3,
        operatorCodes=[
            create_table(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=min(code, 127)) for code in codes
        ],
        subgraphs=[graph],
        buffers=[schema.BufferT()],
        signatureDefs=[signature],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def write_onnx(path, op_types):
    names = ["x", *(f"t{index}" for index in range(1, len(op_types))), "y"]
    nodes = [onnx.helper.make_node(op_type, [names[i]], [names[i + 1]]) for i, op_type in enumerate(op_types)]
    inputs, outputs = ([onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, SHAPE)] for name in "xy")
    graph = onnx.helper.make_graph(nodes, "graph", inputs, outputs)
    onnx.save(onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 18)]), path)
    return path
