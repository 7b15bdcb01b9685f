"""Trainers keep their tensors on the run's device. PyTorch's meta device, which holds no data, simulates a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode

from nndvs.models.rgb.resnet import PaperRegressor
from nndvs.models.weights import save_weights
from nndvs.training import loop, smoother, unet
from nndvs.training.motions import sample_episode
from nndvs.training.motionstab import MotionPair
from nndvs.training.rgb import refiner, regressor
from nndvs.training.rgb.losses import ResNet18


class RejectMixedDevices(TorchFunctionMode):
    """Fails an op whose tensors are on different devices, as CUDA does. Some meta kernels do not check."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is not torch.Tensor.to:
            devices = {arg.device for arg in (*args, *kwargs.values()) if torch.is_tensor(arg) and arg.ndim}
            assert len(devices) <= 1, function
        return function(*args, **kwargs)


def compute_one_loss(model, compute_loss, *_, **__):
    with RejectMixedDevices():
        return compute_loss(np.random.default_rng(0), 0)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run on the meta device, for which each trainer returns its first loss."""
    monkeypatch.setattr(loop, "get_torch_device", torch.device)
    for trainer in (smoother, unet, refiner, regressor):
        monkeypatch.setattr(trainer, "train_model", compute_one_loss)
    return loop.TrainingRun(tmp_path / "weights", steps=1, device="meta")


def test_rollout_trainer(run, monkeypatch):
    monkeypatch.setattr(
        smoother,
        "sample_episode",
        lambda rng, sequences, _, fps, recordings=(), **options: sample_episode(rng, [], 5, fps, **options),
    )
    assert smoother.train_smoother(run, "mobile").is_meta


def test_supervised_trainer(run, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_: lambda function: function)  # The meta device has no autocast.
    pair = MotionPair(*np.ones((2, 30, 2, 63)))
    assert unet.train_unet(run, [pair], unet.UNetConfig(batch=1)).is_meta


def test_refiner_trainer(run):
    assert refiner.train_refiner(run).is_meta


def test_regressor_trainer(run, tmp_path):
    np.save(tmp_path / "0-shaky.npy", np.zeros((5, 32, 32, 3), np.uint8))
    np.save(tmp_path / "0-steady.npy", np.zeros((1, 32, 32, 3), np.uint8))
    run = replace(run, input_paths=[tmp_path / "0-shaky.npy"])
    assert regressor.train_regressor(run, regressor.RegressorConfig(batch=1)).is_meta

    save_file(ResNet18().state_dict(), tmp_path / "model.safetensors")
    save_weights(PaperRegressor(channels=8, blocks=1), tmp_path / "initial", {})
    config = regressor.RegressorConfig(stage=2, patch_px=32, perceptual="resnet18", perceptual_weights=str(tmp_path))
    assert regressor.train_regressor(replace(run, initial_weights=tmp_path / "initial"), config).is_meta
