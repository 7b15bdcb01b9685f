"""Faults that a converter could introduce, injected into a bundle whose hashes stay valid."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nndvs.bundle.reader import MANIFEST_NAME, hash_file


def inject_fault(bundle, graph_name, fault):
    """Apply `fault` to the ONNX graph `graph_name` of `bundle`, update its hash, and return `bundle`."""
    manifest = json.loads((bundle / MANIFEST_NAME).read_text())
    file = manifest["graph_files"][graph_name]
    model = onnx.load(bundle / file)
    fault(model.graph)
    onnx.save(model, bundle / file)
    manifest["sha256"][file] = hash_file(bundle / file)
    (bundle / MANIFEST_NAME).write_text(json.dumps(manifest))
    return bundle


def change_weight(graph):
    """Change one value of the smoother's gains."""
    tensor = next(tensor for tensor in graph.initializer if tensor.name.endswith("mode_gains"))
    values = numpy_helper.to_array(tensor).copy()
    values[0, 0, 0, -2] += 0.5
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def create_layout_fault(name, permute):
    """Return a fault that rearranges the values of the input or output `name` as `permute` rearranges an array."""

    def apply_fault(graph):
        value = next(value for value in [*graph.input, *graph.output] if value.name == name)
        shape = [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
        indices = permute(np.arange(np.prod(shape)).reshape(shape)).reshape(shape)
        constants = {"fault/indices": indices, "fault/flat_shape": np.array([-1])}
        graph.initializer.extend(numpy_helper.from_array(array, key) for key, array in constants.items())
        for node in graph.node:
            node.input[:] = ["fault/inner" if tensor == name else tensor for tensor in node.input]
            node.output[:] = ["fault/inner" if tensor == name else tensor for tensor in node.output]
        is_input = value in graph.input
        source, result = (name, "fault/inner") if is_input else ("fault/inner", name)
        new_nodes = [
            helper.make_node("Reshape", [source, "fault/flat_shape"], ["fault/flat"]),
            helper.make_node("Gather", ["fault/flat", "fault/indices"], [result]),
        ]
        nodes = [*new_nodes, *graph.node] if is_input else [*graph.node, *new_nodes]
        del graph.node[:]
        graph.node.extend(nodes)

    return apply_fault


def append_to_motion(graph, steps):
    """Pass the estimator's motion through `steps`, each an op type and its inputs beside the running value."""
    create_layout_fault("motion", lambda values: values)(graph)
    graph.node[-1].output[0] = "fault/0"
    for index, (op_type, *operands) in enumerate(steps):
        result = "motion" if index == len(steps) - 1 else f"fault/{index + 1}"
        graph.node.append(helper.make_node(op_type, [f"fault/{index}", *operands], [result]))


def add_fp16_overflow(graph):
    """Scale the motion by 1e6 and back, which float32 can represent and fp16 cannot."""
    graph.initializer.append(numpy_helper.from_array(np.array(1000, np.float32), "fault/gain"))
    append_to_motion(graph, [(op_type, "fault/gain") for op_type in ("Mul", "Mul", "Div", "Div")])


def add_op_without_accelerator_kernel(graph):
    """Add a Shrink op, which the WebGPU provider refuses."""
    append_to_motion(graph, [("Shrink",)])
