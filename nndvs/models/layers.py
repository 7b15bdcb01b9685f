"""The learned convolutions of a network, by name."""

from torch import nn


def list_convolution_layers(network: nn.Module) -> dict[str, nn.Conv2d]:
    """Return the `nn.Conv2d` modules of `network` by qualified name. Quantization identifies layers by these names."""
    return {name: module for name, module in network.named_modules() if isinstance(module, nn.Conv2d)}
