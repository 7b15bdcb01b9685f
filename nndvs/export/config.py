"""The settings for converting one graph."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from nndvs.bundle.graphs import Tensors
from nndvs.bundle.precisions import PrecisionSpec


@dataclass(frozen=True)
class ConversionConfig:
    """Layers are `nn.Conv2d` modules, identified by their names in the network's `named_modules()`."""

    precision: PrecisionSpec
    min_ios: int | None = None
    quantized_layers: Collection[str] = ()
    samples: Sequence[Tensors] = ()  # graph inputs that set the activation ranges of `quantized_layers`
    fp16_layers: Collection[str] = ()  # for ONNX: the only layers to convert to fp16, instead of the whole graph
    metadata: Mapping[str, str] = field(default_factory=dict)  # to store in the format's own metadata
