"""Construction of small TFLite files without the converter."""

import numpy as np
from ai_edge_litert.tools import flatbuffer_utils

from nndvs.bundle.flatbuffer import Flatbuffer, schema


def create_flatbuffer(**input_shapes):
    signature = schema.SignatureDefT(inputs=[], outputs=[], signatureKey=b"main")
    graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
    model = schema.ModelT(version=3, subgraphs=[graph], buffers=[schema.BufferT()], signatureDefs=[signature])
    model.operatorCodes = []
    flatbuffer = Flatbuffer(flatbuffer_utils.convert_object_to_bytearray(model))
    for name, shape in input_shapes.items():
        flatbuffer.graph.inputs.append(flatbuffer.add_tensor(shape))
        flatbuffer.graph.tensors[-1].name = name.encode()
    return flatbuffer


def append_op(flatbuffer, op_type, inputs, options, output_name=None):
    """Append a broadcasting op and return its output tensor. With `output_name`, that is also a graph output."""
    output = flatbuffer.add_tensor(np.broadcast_shapes(*map(flatbuffer.get_shape, inputs)))
    flatbuffer.graph.operators.append(flatbuffer.make_op(op_type, inputs, output, options))
    if output_name:
        flatbuffer.graph.tensors[output].name = output_name.encode()
        flatbuffer.graph.outputs.append(output)
    return output
