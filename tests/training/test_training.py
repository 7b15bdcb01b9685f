import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from nndvs import NndvsError
from nndvs.cli.main import app
from nndvs.models.storage import load_tensors
from nndvs.models.weights import SHIPPED_WEIGHTS, load_estimator, load_smoother
from nndvs.training.estimator import train_estimator
from nndvs.training.loop import TrainingRun
from nndvs.training.motions import sample_episode
from nndvs.training.rollout_metrics import compute_backswing, evaluate_rollout
from nndvs.video import write_video
from tests.scenes import generate_tremor, render_frames


def run_train_command(*arguments):
    CliRunner().invoke(app, ["train", *map(str, arguments)], catch_exceptions=False)


def test_estimator_loss_decreases_on_generated_data(tmp_path):
    losses = train_estimator(TrainingRun(tmp_path / "weights", steps=40))
    assert np.mean(losses[-10:]) < np.mean(losses[:5]) - 1


def test_shipped_smoother_has_less_jitter_than_untrained(tmp_path):
    run_train_command("smoother", "-o", tmp_path / "weights", "--steps", 1)
    rng = np.random.default_rng(7)
    episodes = [sample_episode(rng, [], 120, 30) for _ in range(16)]
    models = load_smoother(tmp_path / "weights"), load_smoother(), load_smoother(lookahead=7)
    untrained, live, buffered = (evaluate_rollout(model, episodes, 30).jitter.log().mean().exp() for model in models)
    assert buffered < live < 0.8 * untrained


def test_fine_tuning_starts_from_initial_weights(tmp_path):
    initial_weights = SHIPPED_WEIGHTS / "mobile-lookahead-7.safetensors"
    run_train_command("smoother", "-o", tmp_path / "weights", "--initial-weights", initial_weights, "--steps", 1)
    before = load_smoother(initial_weights)
    after = load_smoother(tmp_path / "weights")
    assert after.lookahead == 7
    assert 0 < (after.hidden_layer.weight - before.hidden_layer.weight).abs().max() < 0.01


def test_fine_tuning_changes_lookahead(tmp_path):
    initial_weights = SHIPPED_WEIGHTS / "mobile-lookahead-0.safetensors"
    options = ("--initial-weights", initial_weights, "--lookahead", 3, "--steps", 1)
    run_train_command("smoother", "-o", tmp_path / "weights", *options)
    assert load_smoother(tmp_path / "weights").lookahead == 3


def test_fast_move_is_monotonic_and_starts_and_ends_at_rest():
    rng = np.random.default_rng(0)
    episodes = [sample_episode(rng, [], 120, 30, is_fast_move=True) for _ in range(20)]
    for episode in episodes:
        if episode.is_known.all():
            motions = episode.true_motions
            assert not motions[[0, -1]].any()
            np.testing.assert_allclose(np.abs(motions).sum(0), np.abs(motions.sum(0)), atol=1e-6)
    assert np.median([np.abs(episode.true_motions).max() for episode in episodes]) > 2


def test_backswing_excludes_reverse_motion_of_input():
    pan, reverse = torch.zeros(2, 1, 90, 2)
    pan[:, :20, 0] = 3
    reverse[:, 24:28, 0] = -0.5
    assert compute_backswing(pan, pan, 30) == 0
    assert compute_backswing(pan + reverse, pan, 30).item() == pytest.approx(2, abs=0.01)
    assert compute_backswing(pan / 20 + reverse, pan / 20, 30) == 0
    assert compute_backswing(pan - pan.roll(60, 1) / 2, pan - pan.roll(60, 1), 30) == 0


def test_resumed_run_matches_uninterrupted_run(tmp_path, interrupt_after_first_step):
    train_estimator(TrainingRun(tmp_path / "uninterrupted", steps=4))
    with interrupt_after_first_step():
        train_estimator(TrainingRun(tmp_path / "resumed", steps=4))
    with pytest.raises(NndvsError, match="other videos or options"):
        train_estimator(TrainingRun(tmp_path / "resumed", steps=4, seed=1))
    assert len(train_estimator(TrainingRun(tmp_path / "resumed", steps=4))) == 3
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "uninterrupted").read_bytes()
    assert not list(tmp_path.glob("*.checkpoint"))
    (tmp_path / "plain").touch()
    assert (tmp_path / "uninterrupted").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("network", ["estimator", "smoother"])
def test_input_videos_change_weights(tmp_path, network):
    write_video(tmp_path / "clips/a.mp4", render_frames(generate_tremor(35)), 30)
    run_train_command(network, tmp_path / "clips", "-o", tmp_path / "recorded", "--steps", 1)
    run_train_command(network, "-o", tmp_path / "generated", "--steps", 1)
    recorded, generated = (load_tensors(tmp_path / name)[0] for name in ("recorded", "generated"))
    assert any(not torch.equal(recorded[name], generated[name]) for name in recorded)


def test_gyro_file_changes_weights(tmp_path):
    np.savez(tmp_path / "gyro.npz", walk=np.random.default_rng(0).normal(0, 0.3, (500, 3)))
    run_train_command("smoother", "--gyro", tmp_path / "gyro.npz", "-o", tmp_path / "recorded", "--steps", 1)
    run_train_command("smoother", "-o", tmp_path / "generated", "--steps", 1)
    recorded, generated = (load_tensors(tmp_path / name)[0] for name in ("recorded", "generated"))
    assert not torch.equal(recorded["gains.weight"], generated["gains.weight"])


def test_rejects_short_video(tmp_path):
    write_video(tmp_path / "short.mp4", render_frames(generate_tremor(5)), 30)
    with pytest.raises(NndvsError, match=r"short\.mp4 has 5 frames"):
        run_train_command("smoother", tmp_path, "-o", tmp_path / "weights")


def test_rejects_invalid_weights_file(tmp_path):
    torch.save({}, tmp_path / "pickle.pt")
    with pytest.raises(NndvsError, match="Cannot read"):
        load_estimator(tmp_path / "pickle.pt")
    with pytest.raises(NndvsError, match="holds no smoother weights"):
        load_smoother(SHIPPED_WEIGHTS / "estimator.safetensors")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("network", ["estimator", "smoother"])
def test_trains_on_cuda(tmp_path, network):
    run_train_command(network, "-o", tmp_path / "weights", "--steps", 2, "--device", "cuda")
    assert all(tensor.isfinite().all() for tensor in load_tensors(tmp_path / "weights")[0].values())
