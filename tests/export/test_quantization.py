"""Every format's quantizer, and the sensitivity analysis, find a layer by its name."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nndvs.bundle.formats import FORMATS
from nndvs.bundle.precisions import PRECISIONS
from nndvs.calibration.interception import ConvolutionInterceptor
from nndvs.export.base import get_exporter
from nndvs.export.config import ConversionConfig
from nndvs.models.layers import list_convolution_layers
from tests.export.markers import ALL_FORMATS


class AmbiguousNetwork(nn.Module):
    """Its layers cannot be told apart by their weights' shapes or sorted values, or by module hooks."""

    input_names = ("x",)
    output_names = ("y",)
    state_pairs = ()

    def __init__(self):
        super().__init__()
        self.plain = nn.Conv2d(8, 8, 3)
        self.permuted = nn.Conv2d(8, 8, 3)
        self.zero_mean = nn.Conv2d(8, 8, 3, bias=False)
        self.doubled = nn.Conv2d(8, 8, 3, bias=False)
        self.nested = nn.Sequential(nn.Conv2d(8, 8, 3))
        self.shared = nn.Conv2d(8, 8, 3)
        self.permuted.weight.data = self.plain.weight.data.flip(0)

    def forward(self, x):
        x = self.permuted(self.plain(x).relu()).relu()
        x = F.conv2d(x, self.zero_mean.weight - self.zero_mean.weight.mean((2, 3), keepdim=True)).relu()
        x = F.conv2d(x, self.doubled.weight * 2).relu()
        x = (self.nested(x) * 0.5).relu()  # converters fold the factor into the weights
        return (self.shared(self.shared(x).relu()).tanh(),)

    def make_example_inputs(self):
        return (torch.zeros(1, 8, 16, 16),)


# The convolutions have no padding, so the output width identifies each call.
OUTPUT_WIDTHS = {"plain": [14], "permuted": [12], "zero_mean": [10], "doubled": [8], "nested.0": [6], "shared": [4, 2]}


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return AmbiguousNetwork().eval().requires_grad_(False)


@pytest.mark.parametrize("precision", ["w8", "int8"])
@pytest.mark.parametrize("layer_names", [("plain", "doubled", "shared"), ("permuted", "zero_mean", "nested.0")])
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_quantizes_only_named_layers(network, format, layer_names, precision, tmp_path):
    exporter = get_exporter(format)
    samples = [{"x": np.random.default_rng(0).normal(size=(1, 8, 16, 16)).astype(np.float32)}]
    path = tmp_path / f"graph{FORMATS[format].suffix}"
    exporter.load_converter().write_graph(
        network, path, ConversionConfig(PRECISIONS[precision], 17, layer_names, samples)
    )
    quantized_ops = [op for op in exporter.read_ops(path) if op.macs and op.inputs[1].is_int8]
    expected_widths = [width for name in layer_names for width in OUTPUT_WIDTHS[name]]
    assert [op.outputs[0].shape[2] for op in quantized_ops] == expected_widths
    assert all(op.inputs[0].is_int8 == (precision == "int8") for op in quantized_ops)


def test_interceptor_names_each_convolution(network):
    output_widths = {}

    def record_call(name, inputs, weight, convolve):
        outputs = convolve(inputs, weight)
        output_widths.setdefault(name, []).append(outputs.shape[3])
        return outputs

    weights = {name: layer.weight for name, layer in list_convolution_layers(network).items()}
    with ConvolutionInterceptor(weights, record_call):
        network(*network.make_example_inputs())
    assert output_widths == OUTPUT_WIDTHS
