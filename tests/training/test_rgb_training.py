import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nndvs.errors import NndvsError
from nndvs.models.rgb.resnet import PaperRegressor
from nndvs.models.storage import load_tensors
from nndvs.models.weights import SHIPPED_WEIGHTS, load_refiner, load_regressor, save_weights
from nndvs.training.loop import TrainingRun
from nndvs.training.rgb import dataset
from nndvs.training.rgb.dataset import find_pairs, open_pair, write_dataset
from nndvs.training.rgb.footage import Footage, Shot
from nndvs.training.rgb.interpolation import stabilize_frames
from nndvs.training.rgb.losses import PerceptualLoss, Vgg19, create_discriminator
from nndvs.training.rgb.refiner import measure_psnr_gain, sample_video_frames
from nndvs.training.rgb.regressor import RegressorConfig, compute_quality_loss, train_regressor
from nndvs.training.rgb.samples import FrameSampler
from nndvs.video import write_video
from tests.cli.commands import run_cli, run_cli_checked
from tests.export.commands import get_error_line
from tests.requirements import require
from tests.scenes import compute_jitter, generate_landscape, generate_tremor, render_frames, track_shifts

SIZE = (128, 72)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Two shots of 30 frames."""
    path = tmp_path_factory.mktemp("clip") / "shaky.mp4"
    shake = generate_tremor(30, fps=15, size_px=2)
    write_video(
        path, render_frames(shake, generate_landscape(0), SIZE) + render_frames(shake, generate_landscape(1), SIZE), 30
    )
    return path


@pytest.fixture(scope="module")
def pairs(clip, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataset") / "pairs"
    run_cli_checked("dataset", "rgb", clip, "-o", directory)
    return directory


@pytest.fixture(scope="module")
def vgg_directory(tmp_path_factory):
    """Random weights under the published names and shapes."""
    directory = tmp_path_factory.mktemp("vgg")
    widths = {0: (64, 3), 2: (64, 64), 5: (128, 64), 7: (128, 128)}
    widths |= {10: (256, 128), 12: (256, 256), 14: (256, 256), 16: (256, 256)}
    torch.manual_seed(0)
    tensors = {f"features.{index}.weight": torch.randn(*width, 3, 3) / 30 for index, width in widths.items()}
    tensors |= {f"features.{index}.bias": torch.zeros(width[0]) for index, width in widths.items()}
    save_file(tensors, directory / "model.safetensors")
    return directory


def test_refines_after_every_fourth_iteration_with_aligned_window():
    calls = []

    def refine(frame, window):
        calls.append((frame, window))
        return frame

    stabilized = list(stabilize_frames(np.arange(30.0), lambda before, after: (before + after) / 2, refine))
    assert stabilized == list(range(10, 20))
    assert len(calls) == 26 + 22 + 18 + 14 + 10
    assert all(list(window) == [frame + step for step in range(-2, 3)] for frame, window in calls)


def test_targets_are_stable_sharp_and_from_one_shot(pairs):
    files = find_pairs([pairs])
    assert len(files) == 2
    for pair in map(open_pair, files):
        assert pair.targets.shape == (10, 72, 128, 3)
        assert compute_jitter(track_shifts(pair.targets)) < 0.15 * compute_jitter(track_shifts(pair.inputs))
        frame = pair.inputs[7]
        target = pair.targets[5]
        aligned = cv2.warpAffine(frame, np.c_[np.eye(2), track_shifts([frame, target])[0]], SIZE)
        assert cv2.PSNR(aligned[8:-8, 8:-8], target[8:-8, 8:-8]) > 25


@pytest.mark.parametrize(("is_stable", "trimmed_count"), [(False, 10), (True, 2)])
def test_long_shot_is_split_into_aligned_pairs(tmp_path, monkeypatch, is_stable, trimmed_count):
    monkeypatch.setattr(dataset, "MAX_FRAMES_PER_PAIR", 7)
    frames = [np.full((32, 32, 3), 2 * index, np.uint8) for index in range(40)]
    footage = Footage([Shot(frames, is_stable)], 40, 32)
    write_dataset(tmp_path, footage, lambda frame, _: frame, lambda before, after: (before + after) // 2)
    stored = list(map(open_pair, find_pairs([tmp_path])))
    assert all(np.array_equal(pair.inputs[2:-2], pair.targets) for pair in stored)
    assert np.array_equal(np.concatenate([pair.targets for pair in stored]), frames[trimmed_count:-trimmed_count])


def test_synthesized_footage_has_recorded_generated_and_still_shots(clip, tmp_path):
    write_video(tmp_path / "tripod.mp4", render_frames([(0, 0)] * 3, size=(192, 108)), 30)
    options = ["--shaky", clip, "--pairs", 3, "--width", 96]
    (tmp_path / "tripod.mp4").chmod(0o600)
    run_cli_checked("dataset", "rgb", tmp_path / "tripod.mp4", "-o", tmp_path / "pairs", *options)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "pairs").iterdir()} == {0o600}
    *moving_pairs, still = map(open_pair, find_pairs([tmp_path / "pairs"]))
    for pair in moving_pairs:
        assert compute_jitter(track_shifts(pair.targets)) < 0.4 * compute_jitter(track_shifts(pair.inputs))
    assert np.array_equal(still.inputs[2:-2], still.targets) and compute_jitter(track_shifts(still.targets)) < 0.02


def test_refiner_increases_psnr_on_unseen_frames(clips):
    before, after = measure_psnr_gain(
        load_refiner(), sample_video_frames([clips / "train/street_telephoto.avi"], 4), 24
    )
    assert after > before + 0.5


def test_refiner_trains(tmp_path):
    run_cli_checked("train", "refiner", "-o", tmp_path / "weights", "--steps", 2)
    assert load_refiner(tmp_path / "weights").network.tail.weight.any()


def test_augmentation_is_identical_for_input_and_target(tmp_path):
    frames = np.array(render_frames(generate_tremor(9), size=SIZE))
    np.save(tmp_path / "0-shaky.npy", frames)
    np.save(tmp_path / "0-steady.npy", frames[2:-2])
    for use_full_frames in (True, False):
        samples = [
            FrameSampler(find_pairs([tmp_path]), (64, 48), use_full_frames).sample(np.random.default_rng(seed))
            for seed in range(30)
        ]
        assert all(sample.shape == (6, 48, 64, 3) and np.array_equal(sample[2], sample[5]) for sample in samples)
        assert np.std([sample.mean() for sample in samples]) > 5


def test_first_stage_increases_neighbor_weights(pairs, tmp_path):
    run_cli_checked("train", "rgb", pairs, "-o", tmp_path / "weights", "--steps", 6, "--batch", 2)
    assert (load_regressor(tmp_path / "weights").neighbor_weights > -0.248).all()


def test_paper_regressor_trains_in_both_stages_and_resumes(pairs, vgg_directory, tmp_path, interrupt_after_first_step):
    save_weights(PaperRegressor(channels=8, blocks=2), tmp_path / "start", {})
    options = ["--patch-px", 32, "--steps", 3]
    run_cli_checked("train", "rgb", pairs, "-o", tmp_path / "first", "--initial-weights", tmp_path / "start", *options)
    config = RegressorConfig(stage=2, patch_px=32, perceptual_weights=str(vgg_directory))

    def train_second_stage(name):
        return train_regressor(
            TrainingRun(tmp_path / name, 3, find_pairs([pairs]), initial_weights=tmp_path / "first"), config
        )

    train_second_stage("uninterrupted")
    with interrupt_after_first_step():
        train_second_stage("resumed")
    assert len(train_second_stage("resumed")) == 2
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "uninterrupted").read_bytes()
    start, first, second = (
        load_regressor(tmp_path / name).network.tail.weight for name in ("start", "first", "uninterrupted")
    )
    assert not torch.equal(start, first) and not torch.equal(first, second)


def test_quality_loss_separates_generator_and_discriminator_gradients():
    torch.manual_seed(0)
    predicted = torch.rand(2, 3, 32, 32, requires_grad=True)
    target = torch.rand(2, 3, 32, 32)
    discriminator = create_discriminator()
    content_loss = torch.nn.MSELoss()
    bias = discriminator[-1].bias
    loss = compute_quality_loss(predicted, target, content_loss, discriminator)
    equation_3 = content_loss(predicted, target) - 0.01 * discriminator(predicted).sigmoid().log().mean()
    discriminator_loss = (
        -(1 - discriminator(predicted).sigmoid()).log().mean() - discriminator(target).sigmoid().log().mean()
    )
    assert loss.item() == pytest.approx(equation_3.item())
    expected = torch.autograd.grad(equation_3, predicted) + torch.autograd.grad(discriminator_loss, bias)
    torch.testing.assert_close(torch.autograd.grad(loss, [predicted, bias]), expected, atol=1e-7, rtol=1e-3)


def test_perceptual_networks_load_published_keys(vgg_directory):
    assert list(Vgg19().state_dict())[-1] == "features.14.bias" and len(Vgg19().features) == 16
    with pytest.raises(NndvsError, match="does not hold resnet18"):
        PerceptualLoss("resnet18", str(vgg_directory))
    try:
        loss = PerceptualLoss("resnet18")
    except NndvsError as error:
        require(False, str(error))
    sharp = generate_landscape()[:96, :96]
    images = (sharp, cv2.blur(sharp, (5, 5)), cv2.add(sharp, (8, 8, 8, 0)))
    sharp, blurred, brighter = torch.tensor(np.array(images)).permute(0, 3, 1, 2)[:, None] / 255
    assert loss(blurred, sharp) > 5 * loss(brighter, sharp) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stage", 2], "as --initial-weights"),
        (["--perceptual", "resnet18"], "Pass --stage 2"),
        (["--patch-px", 64], "whole frames"),
        (["--arch", "paper", "--initial-weights", SHIPPED_WEIGHTS / "compact.safetensors"], "holds the compact"),
        (["--initial-weights", SHIPPED_WEIGHTS / "refiner.safetensors"], "holds no rgb weights"),
        (
            [
                "--stage",
                2,
                "--initial-weights",
                SHIPPED_WEIGHTS / "compact.safetensors",
                "--perceptual-weights",
                "a/b/c",
            ],
            "try --perceptual resnet18",
        ),
    ],
)
def test_rejects_invalid_regressor_options(pairs, tmp_path, options, message):
    assert message in get_error_line(run_cli("train", "rgb", pairs, "-o", tmp_path / "weights", *options))
    assert not list(tmp_path.iterdir())


def test_rejects_invalid_data_without_side_effects(clip, pairs, tmp_path):
    write_video(tmp_path / "short.mp4", render_frames(generate_tremor(20), size=SIZE), 30)
    assert "No shot has 21 frames" in run_cli("dataset", "rgb", tmp_path / "short.mp4", "-o", tmp_path / "new").stderr
    assert "is not a dataset" in get_error_line(run_cli("dataset", "rgb", clip, "-o", tmp_path, "--force"))
    assert "--force" in get_error_line(run_cli("dataset", "rgb", clip, "-o", pairs))
    assert [path.name for path in tmp_path.iterdir()] == ["short.mp4"]
    assert "nndvs dataset rgb" in get_error_line(run_cli("train", "rgb", tmp_path, "-o", tmp_path / "weights"))
    np.save(tmp_path / "0-shaky.npy", np.zeros((5, 8, 8, 3), np.uint8))
    np.save(tmp_path / "0-steady.npy", np.zeros((5, 8, 8, 3), np.uint8))
    assert "N + 4" in get_error_line(run_cli("train", "rgb", tmp_path, "-o", tmp_path / "weights"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("arch", ["compact", "paper"])
def test_both_stages_train_on_cuda(pairs, vgg_directory, tmp_path, arch):
    common = ["train", "rgb", pairs, "--arch", arch, "--steps", 2, "--device", "cuda"]
    run_cli_checked(*common, "-o", tmp_path / "first")
    second = ["--stage", 2, "--initial-weights", tmp_path / "first", "--perceptual-weights", vgg_directory]
    run_cli_checked(*common, "-o", tmp_path / "second", *second)
    assert all(tensor.isfinite().all() for tensor in load_tensors(tmp_path / "second")[0].values())
