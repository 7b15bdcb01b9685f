"""Quantization of selected convolutions in a Core ML model."""

import tempfile
from collections.abc import Collection
from pathlib import Path

import coremltools as ct
from coremltools.converters.mil.mil.passes.graph_pass import PassOption
from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY
from coremltools.optimize.coreml import OpLinearQuantizerConfig, OptimizationConfig, linear_quantize_weights

from nndvs.backends.mil_interpreter import MilInterpreter, read_function
from nndvs.export.config import ConversionConfig
from nndvs.export.quantization import ValueRanges, compute_value_ranges

_ACTIVATION_PASSES = ("insert_prefix_quantize_dequantize_pair", "insert_suffix_quantize_dequantize_pair")


def quantize_layers(model: ct.models.MLModel, op_names: Collection[str], config: ConversionConfig) -> ct.models.MLModel:
    """Return `model` with the convolutions among `op_names` quantized to `config.precision`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "float.mlpackage")
        model.save(str(path))
        function = read_function(path)
    ops = [op for op in function.operations if op.op_type == "conv" and op.name in op_names]
    if config.precision.quantizes_activations:
        # An activation function can be fused with its convolution, so its output needs a range too.
        producers = [producer for op in ops for producer in (op, *op.outputs[0].child_ops)]
        names = {op.x.name for op in ops} | {output.name for producer in producers for output in producer.outputs}
        runs = map(MilInterpreter(function).compute_tensors, config.samples)
        ranges = compute_value_ranges({name: tensors[name] for name in names} for tensors in runs)
        model = _quantize_activations(model, [op.name for op in ops], ranges)
    symmetric = OpLinearQuantizerConfig(mode="linear_symmetric", weight_threshold=0)
    weight_config = OptimizationConfig(op_name_configs={op.weight.op.name: symmetric for op in ops})
    return linear_quantize_weights(model, weight_config)


def _quantize_activations(model: ct.models.MLModel, op_names: list[str], ranges: ValueRanges) -> ct.models.MLModel:
    """Apply the passes of `linear_quantize_activations`, which itself needs macOS to measure the ranges."""
    config = OptimizationConfig(op_name_configs=dict.fromkeys(op_names, OpLinearQuantizerConfig(mode="linear")))
    statistics = {name: {"rmin": minimum, "rmax": maximum} for name, (minimum, maximum) in ranges.items()}
    graph_passes = [PASS_REGISTRY[f"compression::{name}"] for name in _ACTIVATION_PASSES]
    for graph_pass in graph_passes:
        graph_pass.set_options([PassOption("config", config), PassOption("activation_stats", statistics)])
    return ct.models.utils._apply_graph_pass(model, graph_passes, skip_model_load=True)
