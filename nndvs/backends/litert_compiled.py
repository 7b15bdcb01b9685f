"""LiteRT's CompiledModel API, as the worker processes of `litert-gpu` and `litert-arm64` use it."""

import math
from typing import Any

from nndvs.backends.base import Graph, Tensors


def wrap_compiled_model(model: Any) -> Graph:
    """Return the `CompiledModel` `model`, which has one signature, as a graph."""
    [(key, signature)] = model.get_signature_list().items()
    input_buffers = {name: model.create_input_buffer_by_name(key, name) for name in signature["inputs"]}
    output_buffers = {name: model.create_output_buffer_by_name(key, name) for name in signature["outputs"]}
    shapes = {name: details["shape"] for name, details in model.get_output_tensor_details(key).items()}

    def run_graph(inputs: Tensors) -> Tensors:
        for name, buffer in input_buffers.items():
            buffer.write(inputs[name])
        model.run_by_name(key, input_buffers, output_buffers)
        return {
            name: buffer.read(math.prod(shapes[name]), "float32").reshape(shapes[name])
            for name, buffer in output_buffers.items()
        }

    return run_graph
