"""The loss networks of the second training stage: pretrained feature extractors and a discriminator."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.errors import NndvsError, require_extra
from nndvs.models.grid import register_constants
from nndvs.models.storage import load_tensors

WEIGHTS_FILENAME = "model.safetensors"


class Vgg19(nn.Module):
    """VGG-19 up to relu3_3. Attribute names match the keys of the published weights."""

    source = "timm/vgg19.tv_in1k"

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for index, (in_channels, out_channels) in enumerate(pairwise((3, 64, 64, 128, 128, 256, 256, 256))):
            if index in (2, 4):
                self.features.append(nn.MaxPool2d(2))
            self.features.extend([nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU()])

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.features(images)
        return features


class _BasicBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(64, 64, 3, padding=1, bias=False)
        self.conv2 = nn.Conv2d(64, 64, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.bn2 = nn.BatchNorm2d(64)

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(features + self.bn2(self.conv2(self.bn1(self.conv1(features)).relu())))


class ResNet18(nn.Module):
    """ResNet-18 up to layer1, which has the stride of relu3_3 and a similar receptive field."""

    source = "timm/resnet18.a1_in1k"

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(_BasicBlock(), _BasicBlock())

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.layer1(F.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1))
        return features


PERCEPTUAL_NETWORKS: dict[str, type[Vgg19 | ResNet18]] = {"vgg19": Vgg19, "resnet18": ResNet18}


class PerceptualLoss(nn.Module):
    """Equation 2. `source` is a Hugging Face repository or a directory with a model.safetensors.

    Construction raises NndvsError if it cannot be read, or does not hold the network `name`.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, source: str | None = None) -> None:
        super().__init__()
        self.network = PERCEPTUAL_NETWORKS[name]()
        self.weights_path = _find_weights(source or self.network.source)
        tensors = load_tensors(self.weights_path, f"Pass a directory with {name}'s {WEIGHTS_FILENAME}.")[0]
        try:
            self.network.load_state_dict({key: tensors[key] for key in self.network.state_dict()})
        except (KeyError, RuntimeError) as error:
            raise NndvsError(
                f"{self.weights_path} does not hold {name}. Pass other weights, or another --perceptual."
            ) from error
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
        register_constants(self, mean=mean, std=std)
        self.eval().requires_grad_(False)

    def forward(self, predicted: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(*(self.network((images - self.mean) / self.std) for images in (predicted, target)))


def _find_weights(source: str) -> Path:
    if Path(source).is_dir():
        return Path(source, WEIGHTS_FILENAME)
    with require_extra("train"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(source, WEIGHTS_FILENAME))
    except (OSError, ValueError) as error:
        raise NndvsError(
            f"'{source}' is not a directory, and cannot be downloaded from Hugging Face ({type(error).__name__}). "
            f"Pass a directory with its {WEIGHTS_FILENAME} as --perceptual-weights, or try --perceptual resnet18."
        ) from error


def create_discriminator() -> nn.Sequential:
    """Figure 6: a convolutional network that out_channels, for each patch of an image, the logit that it is real."""
    layers = nn.Sequential()
    for in_channels, out_channels in pairwise((3, 32, 64, 128, 128)):
        layers.extend([nn.Conv2d(in_channels, out_channels, 4, 2, 1), nn.LeakyReLU(0.2)])
    return layers.append(nn.Conv2d(128, 1, 3, padding=1))
