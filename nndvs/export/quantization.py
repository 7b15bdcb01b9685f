"""What every format's quantizer needs: the layer that each convolution belongs to, and activation ranges."""

from collections.abc import Callable, Hashable, Iterable, Mapping

import torch
from torch import fx, nn

from nndvs.bundle.graphs import Tensors
from nndvs.models.layers import list_convolution_layers

type ValueRanges = dict[str, tuple[float, float]]


def find_source_layer[Value: Hashable](
    weight: Value, layer_names: Mapping[Value, str], get_operands: Callable[[Value], Iterable[Value]]
) -> str | None:
    """Return the name of the one layer whose parameter `weight` is or is computed from, or None.

    `layer_names` maps the graph values that are layers' weight parameters to the layers' names. `get_operands`
    returns the values from which a value is computed.
    """
    source_layers = set()
    visited = set()
    pending = [weight]
    while pending:
        value = pending.pop()
        if value in layer_names:
            source_layers.add(layer_names[value])
        elif value not in visited:
            visited.add(value)
            pending.extend(get_operands(value))
    return source_layers.pop() if len(source_layers) == 1 else None


def map_weight_names(network: nn.Module) -> dict[str, str]:
    """Return the layer name for the parameter name of each convolution weight in `network`."""
    return {f"{name}.weight": name for name in list_convolution_layers(network)}


def find_fx_convolutions(
    graph: fx.Graph, network: nn.Module, parameter_names: Mapping[fx.Node, str]
) -> dict[fx.Node, str]:
    """Return the layer name of each convolution node in `graph`, a trace of `network`, that applies a layer's weight.

    `parameter_names` maps the nodes that read a parameter to that parameter's name.
    """
    weight_names = map_weight_names(network)
    layer_names = {node: weight_names[name] for node, name in parameter_names.items() if name in weight_names}
    convolutions = {}
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (torch.ops.aten.conv2d, torch.ops.aten.convolution) and (
            layer_name := find_source_layer(node.args[1], layer_names, lambda value: value.all_input_nodes)
        ):
            convolutions[node] = layer_name
    return convolutions


def compute_value_ranges(runs: Iterable[Tensors]) -> ValueRanges:
    """Return each tensor's minimum and maximum over `runs`. Every range includes zero, which int8 kernels require."""
    ranges: ValueRanges = {}
    for tensors in runs:
        for name, values in tensors.items():
            minimum, maximum = ranges.get(name, (0.0, 0.0))
            ranges[name] = (min(minimum, float(values.min())), max(maximum, float(values.max())))
    return ranges
