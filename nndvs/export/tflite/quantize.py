"""Reduced precision for a TFLite file: int8 for selected layers, and fp16 for constants."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_quantizer import Quantizer, qtyping

from nndvs.backends.litert_cpu import wrap_interpreter
from nndvs.bundle.flatbuffer import Flatbuffer
from nndvs.bundle.graphs import Tensors
from nndvs.export.config import ConversionConfig
from nndvs.export.quantization import compute_value_ranges

# A smaller constant saves fewer bytes in fp16 than its DEQUANTIZE op adds.
_MIN_FP16_CONSTANT_SIZE = 128


def quantize_layers(content: bytes, output_names: Collection[str], config: ConversionConfig) -> bytes:
    """Return the file `content` with the ops that write `output_names` quantized to `config.precision`."""
    flatbuffer = Flatbuffer(content)
    quantizer = Quantizer(bytearray(content))
    activation_indices: dict[str, int] = {}
    for op in flatbuffer.graph.operators:
        output_name = flatbuffer.get_name(op.outputs[0])
        if output_name not in output_names:
            continue
        scope = rf"^{output_name}\b"
        op_type = qtyping.TFLOperationName(flatbuffer.get_op_type(op))
        if config.precision.quantizes_activations:
            quantizer.add_static_config(scope, op_type, activation_num_bits=8, weight_num_bits=8)
            activation_indices |= {flatbuffer.get_name(tensor): tensor for tensor in (op.inputs[0], op.outputs[0])}
        else:
            quantizer.add_weight_only_config(scope, op_type, num_bits=8)
    statistics = None
    if activation_indices:
        # The quantizer's own calibration averages the samples' extremes, which would clip rare inputs.
        ranges = compute_value_ranges(_compute_activations(content, activation_indices, config.samples))
        statistics = {
            name: {"min": np.full((1, 1, 1, 1), minimum, np.float32), "max": np.full((1, 1, 1, 1), maximum, np.float32)}
            for name, (minimum, maximum) in ranges.items()
        }
    return bytes(quantizer.quantize(statistics, enable_progress_report=False).quantized_model)


def convert_constants_to_fp16(content: bytes) -> bytes:
    """Return the file `content` in TFLite's fp16 form: constants pass through DEQUANTIZE ops, which delegates fold."""
    flatbuffer = Flatbuffer(content)
    dequantize_ops = []
    for index, tensor in enumerate(list(flatbuffer.graph.tensors)):
        values = flatbuffer.get_constant(index)
        if values is not None and values.dtype == np.float32 and values.size >= _MIN_FP16_CONSTANT_SIZE:
            tensor.buffer = 0
            fp16_tensor = flatbuffer.add_constant(values.astype(np.float16))
            dequantize_ops.append(flatbuffer.make_op("DEQUANTIZE", [fp16_tensor], index, version=3))
    flatbuffer.graph.operators = dequantize_ops + flatbuffer.graph.operators
    return flatbuffer.to_bytes()


def _compute_activations(content: bytes, indices: Mapping[str, int], samples: Sequence[Tensors]) -> Iterator[Tensors]:
    interpreter = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    run_graph = wrap_interpreter(interpreter)
    for sample in samples:
        run_graph(sample)
        yield {name: interpreter.get_tensor(index) for name, index in indices.items()}
