from dataclasses import replace
from typing import ClassVar

import pytest
import torch
from torch import nn

from nndvs.errors import NndvsError
from nndvs.models.storage import load_tensors
from nndvs.training.checkpoint import find_checkpoint_class
from nndvs.training.loop import TrainingRun, train_model


class Network(nn.Module):
    def __init__(self, lookahead=0):
        super().__init__()
        self.config = {"lookahead": lookahead}
        self.layers = nn.Sequential(nn.Linear(3, 2))


class RenamedNetwork(nn.Module):
    stored_class_name = "Network"
    stored_attribute_names: ClassVar = {"encoder": "layers"}

    def __init__(self):
        super().__init__()
        self.config = {"lookahead": 0}
        self.encoder = nn.Sequential(nn.Linear(3, 2))


class OtherNetwork(Network):
    pass


def train_network(run, model_class, **config):
    torch.manual_seed(0)
    model = model_class(**config)
    (layers,) = model.children()
    return train_model(model, lambda rng, _: layers(torch.tensor(rng.normal(size=3)).float()).square().sum(), run, 0.1)


@pytest.fixture
def run(tmp_path, interrupt_after_first_step):
    run = TrainingRun(tmp_path / "resumed", steps=4, settings={"size": (2, 3)})
    with interrupt_after_first_step():
        train_network(run, Network)
    return run


def test_renamed_network_resumes_to_identical_weights_file(run, tmp_path):
    assert len(train_network(run, RenamedNetwork)) == 3
    train_network(replace(run, output=tmp_path / "uninterrupted", force=True), Network)
    assert run.output.read_bytes() == (tmp_path / "uninterrupted").read_bytes()
    assert set(load_tensors(run.output)[0]) == {"layers.0.weight", "layers.0.bias"}


def test_rejects_checkpoint_of_another_run(run):
    content = run.checkpoint_path.read_bytes()
    for other_run, model_class, config in [
        (replace(run, seed=1), Network, {}),
        (replace(run, settings={"size": (2, 4)}), Network, {}),
        (run, Network, {"lookahead": 7}),
        (run, OtherNetwork, {}),
    ]:
        with pytest.raises(NndvsError, match="other videos or options"):
            train_network(other_run, model_class, **config)
    assert run.checkpoint_path.read_bytes() == content


@pytest.mark.parametrize("private_name", ["clip", "initial"])
def test_checkpoint_and_weights_are_no_more_readable_than_inputs(tmp_path, interrupt_after_first_step, private_name):
    for name in ("clip", "initial"):
        (tmp_path / name).touch(0o600 if name == private_name else 0o644)
    run = TrainingRun(tmp_path / "weights", 2, [tmp_path / "clip"], initial_weights=tmp_path / "initial")
    with interrupt_after_first_step():
        train_network(run, Network)
    assert run.checkpoint_path.stat().st_mode & 0o777 == 0o600
    train_network(run, Network)
    assert run.output.stat().st_mode & 0o777 == 0o600


def test_finds_network_class_of_checkpoint(run, tmp_path):
    assert find_checkpoint_class(run.checkpoint_path, [OtherNetwork, RenamedNetwork]) is RenamedNetwork
    assert find_checkpoint_class(tmp_path / "missing", [Network]) is None
    with pytest.raises(NndvsError, match="other videos or options"):
        find_checkpoint_class(run.checkpoint_path, [OtherNetwork])
