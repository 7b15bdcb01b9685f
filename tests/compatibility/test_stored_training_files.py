"""Weights, checkpoints and datasets of commit 39d8480."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.cli.commands import run_cli, run_cli_checked
from tests.compatibility import cases


@pytest.fixture
def optimizer_steps():
    """A list that receives, before each optimizer step, the optimizer's class name and copies of its tensors."""
    steps = []

    def record_step(optimizer, *_):
        state = {
            f"{index}/{name}": value.numpy().copy()
            for index, values in optimizer.state_dict()["state"].items()
            for name, value in values.items()
        }
        parameters = [value.detach().numpy().copy() for group in optimizer.param_groups for value in group["params"]]
        steps.append((type(optimizer).__name__, state, parameters))

    with register_optimizer_step_pre_hook(record_step):
        yield steps


def select_tensors(tensors, prefix):
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def assert_loaded_from(parameters, tensors):
    stored = {tensor.astype(np.float32).tobytes() for tensor in tensors.values()}
    assert parameters
    assert all(parameter.tobytes() in stored for parameter in parameters)


@pytest.mark.parametrize("name", cases.TRAINING_COMMANDS)
def test_checkpoint_resumes_at_second_step(name, tmp_path, optimizer_steps):
    """The UNet's run reads the stored motion dataset, and the regressor's runs read the stored RGB dataset."""
    checkpoint_path = Path(shutil.copy(f"checkpoints/{name}.safetensors.checkpoint", tmp_path))
    checkpoint = load_file(checkpoint_path)
    output = checkpoint_path.with_suffix("")
    run_cli_checked(*cases.TRAINING_COMMANDS[name].split(), "--steps", 2, "-o", output)

    optimizer_names = {key.partition("/")[0] for key in checkpoint} - {"model"}
    assert sorted(step[0] for step in optimizer_steps) == sorted(optimizer_names)
    for optimizer_name, state, parameters in optimizer_steps:
        np.testing.assert_equal(state, select_tensors(checkpoint, f"{optimizer_name}/"))
        assert_loaded_from(parameters, select_tensors(checkpoint, "model/"))
    assert load_file(output).keys() == load_file(f"weights/{name}.safetensors").keys()
    assert not checkpoint_path.exists()


@pytest.mark.parametrize(
    ("name", "command"),
    [("mobile", "train smoother --lookahead 7 --seed 1"), ("estimator", "train smoother")],
    ids=["other-seed", "other-network"],
)
def test_rejects_checkpoint_of_another_run(name, command, tmp_path):
    checkpoint_path = Path(shutil.copy(f"checkpoints/{name}.safetensors.checkpoint", tmp_path))
    result = run_cli(*command.split(), "--steps", 2, "-o", checkpoint_path.with_suffix(""))
    assert result.returncode == 1
    assert "other videos or options" in result.stderr
    assert list(tmp_path.iterdir()) == [checkpoint_path]


@pytest.mark.parametrize("network", cases.MESH_NETWORKS)
def test_weights_reproduce_mesh(network):
    np.testing.assert_allclose(cases.compute_last_mesh(network), np.load(f"meshes/{network}.npy"), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "options"), [("compact-stage-2", []), ("paper-regressor", ["--patch-px", 32])])
def test_regressor_weights_initialize_training(name, options, tmp_path, optimizer_steps):
    weights = f"weights/{name}.safetensors"
    output = tmp_path / "regressor.safetensors"
    run_cli_checked(
        "train", "rgb", "pairs", "--initial-weights", weights, "--batch", 1, "--steps", 1, *options, "-o", output
    )
    ((_, _, parameters),) = optimizer_steps
    assert_loaded_from(parameters, load_file(weights))


def test_refiner_weights_reproduce_dataset(tmp_path):
    run_cli_checked(*cases.RGB_DATASET_COMMAND.split(), "-o", tmp_path / "pairs")
    for name in ("0-shaky.npy", "0-steady.npy"):
        difference = np.load(tmp_path / "pairs" / name).astype(int) - np.load(f"pairs/{name}")
        assert np.abs(difference).mean() < 0.05
