"""Interception of a network's learned convolutions, by layer name."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# Applies the intercepted call's bias, stride and other arguments to an input and a weight.
type Convolve = Callable[[Tensor, Tensor], Tensor]
# Takes the layer name, the input, the weight and the convolution, and returns the output.
type ConvolutionHandler = Callable[[str, Tensor, Tensor, Convolve], Tensor]


class ConvolutionInterceptor(TorchFunctionMode):
    """A context in which `handler` replaces each convolution that uses one of `weights`, given by layer name.

    A tensor computed from exactly one layer's weight, such as a zero-mean filter, counts as that layer's weight.
    Module hooks would miss such convolutions. `rectified_layers` collects the layers whose output goes to a ReLU.
    """

    def __init__(self, weights: Mapping[str, Tensor], handler: ConvolutionHandler) -> None:
        super().__init__()
        self._layer_names = {weight: name for name, weight in weights.items()}
        self._handler = handler
        self._layers_by_output: dict[Tensor, str] = {}  # only the newest
        self.rectified_layers: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d:
            inputs, weight, *options = args
            if weight not in self._layer_names:
                return func(*args, **kwargs)
            name = self._layer_names[weight]
            output = self._handler(
                name, inputs, weight, lambda inputs, weight: func(inputs, weight, *options, **kwargs)
            )
            self._layers_by_output = {output: name}
            return output
        if func in (Tensor.relu, F.relu) and args[0] in self._layers_by_output:
            self.rectified_layers.add(self._layers_by_output[args[0]])
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            operands = args[0] if args and isinstance(args[0], list | tuple) else args  # as in `torch.cat`
            source_layers = {self._layer_names.get(operand) for operand in operands if isinstance(operand, Tensor)}
            if len(layer_names := list(filter(None, source_layers))) == 1:
                self._layer_names[result] = layer_names[0]
        return result
