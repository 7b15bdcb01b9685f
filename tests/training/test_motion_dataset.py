"""Motion transfer, the MotionStab layout, and training a UNet from it."""

import json

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from nndvs.cli.main import app
from nndvs.errors import NndvsError
from nndvs.geometry import build_term_meshes
from nndvs.models.storage import load_tensors
from nndvs.models.weights import load_smoother
from nndvs.runtime.image import Image
from nndvs.runtime.loading import load_graphs
from nndvs.synthetic.clip import generate_frames
from nndvs.synthetic.images import generate_image
from nndvs.training.loop import TrainingRun
from nndvs.training.motionstab import find_pairs, read_pairs, write_pair
from nndvs.training.transfer import sample_pair, transfer_motion
from nndvs.training.unet import UNetConfig, WindowSampler, train_unet
from nndvs.validation.closed_loop import Clip, run_closed_loop
from nndvs.video import write_video

TERMS = build_term_meshes(7, 9).T.reshape(8, 2, 63)


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def make_random_pair(frame_count=40):
    """Return a constant pan and zoom, with random shifts, rolls and zooms added."""
    shake = np.random.default_rng(0).normal(size=(frame_count + 1, 4)) * [1, 1, 0.2, 0.2]
    return transfer_motion(
        np.tile(0.4 * TERMS[0] + 0.1 * TERMS[3], (frame_count + 1, 1, 1)), np.tensordot(shake, TERMS[:4], 1)
    )


@pytest.fixture(scope="module")
def dataset_options(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    frames = list(generate_frames(32, 320, 180))
    write_video(directory / "shaky.mp4", frames, 30)
    write_video(directory / "stable.mp4", frames[:1] * 32, 30)
    return "--stable", directory / "stable.mp4", "--shaky", directory / "shaky.mp4", "--pairs", 3, "--frames", 80


@pytest.fixture(scope="module")
def dataset(dataset_options, tmp_path_factory):
    run_command("dataset", "motion", *dataset_options, "-o", directory := tmp_path_factory.mktemp("data") / "set")
    return directory


def test_rendered_pair_matches_equation_7_and_its_warp_stabilizes_it(tmp_path):
    write_pair(tmp_path, 0, make_random_pair(12))
    motions = np.load(tmp_path / "0-fi.npy")
    warps = np.load(tmp_path / "0-bi.npy")
    scene = generate_image(np.random.default_rng(1), 1000, 600, detail=1)[..., 1]
    pixels = np.dstack(np.meshgrid(np.arange(640), np.arange(360))).astype(np.float32)
    centered = pixels - (319.5, 179.5)
    graphs = load_graphs(None)

    def upsample_to_pixels(field):
        return cv2.remap(field, pixels * np.float32([79 / 639, 44 / 359]), None, cv2.INTER_LINEAR)

    def measure_motions_px(frames):
        downsampled = [Image((frame,)).downsample_gray(*graphs.contract.frame_size) for frame in frames]
        run = run_closed_loop(graphs, Clip(downsampled, np.arange(len(downsampled)) / 30))
        return run.motions[1:] * [[6.4], [3.6]]

    input_frames = []
    for index, warp in enumerate(warps):
        # Equation 5 samples the stable frame by the unstable motion, which is the negative of the true warp.
        source_points = (centered - upsample_to_pixels(warp)) / 1.002**index - (2.56 * index, 0) + (500, 300)
        input_frames.append(cv2.remap(scene, source_points.astype(np.float32), None, cv2.INTER_CUBIC))
    expected = read_pairs(find_pairs([tmp_path]))[0].motions[1:] * [[6.4], [3.6]]
    assert np.allclose(expected[:, :, [0, -1]], motions[1:, [0, -1], [0, -1]].transpose(0, 2, 1), atol=1e-3)
    assert np.abs(measure_motions_px(input_frames) - expected).mean() < 0.15 and np.abs(expected).mean() > 4

    stabilized_frames = [
        cv2.remap(frame, pixels + upsample_to_pixels(warp), None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        for frame, warp in zip(input_frames, warps, strict=True)
    ]
    assert (
        np.abs(measure_motions_px(stabilized_frames) - (0.4 * TERMS[0] + 0.1 * TERMS[3]) * [[6.4], [3.6]]).mean() < 0.2
    )


def test_dataset_command_is_seeded_and_replaces_only_datasets(dataset, dataset_options, tmp_path):
    names = sorted(str(path.relative_to(dataset)) for path in dataset.rglob("*.*"))
    assert names == [f"{stem}-{end}.npy" for stem in ("Generated/1", "Smoothed/2", "Stable/0") for end in ("bi", "fi")]
    assert {np.load(dataset / name).shape for name in names} == {(80, 45, 80, 2)}
    # The stable clip is a tripod's, so all of the motion is the change in the warp.
    motions = np.load(dataset / "Stable/0-fi.npy")
    warps = np.load(dataset / "Stable/0-bi.npy")
    assert np.allclose(motions[1:], np.diff(warps, axis=0), atol=0.01) and motions.std() > 0.1

    with pytest.raises(NndvsError, match="--force"):
        run_command("dataset", "motion", *dataset_options, "-o", dataset)
    before = [(dataset / name).read_bytes() for name in names]
    dataset_options[1].chmod(0o600)
    run_command("dataset", "motion", *dataset_options, "-o", dataset, "--force")
    assert {path.stat().st_mode & 0o077 for path in [dataset, *dataset.rglob("*")]} == {0}
    assert [(dataset / name).read_bytes() for name in names] == before
    (tmp_path / "0-fi.npy").write_text("mine")
    with pytest.raises(NndvsError, match="not a dataset that nndvs wrote"):
        run_command("dataset", "motion", *dataset_options, "-o", tmp_path, "--force")
    with pytest.raises(NndvsError, match="GB are free"):
        run_command("dataset", "motion", *dataset_options, "-o", tmp_path / "huge", "--pairs", 10**10)


def test_generated_paths_pan_roll_and_zoom_smoothly():
    class Tripod:
        motions = np.zeros((40, 2, 63))

    pairs = [sample_pair(np.random.default_rng(seed), "Generated", [], [Tripod], 120) for seed in range(60)]
    velocities = np.array([pair.motions.reshape(120, -1) for pair in pairs]) @ np.linalg.pinv(TERMS.reshape(8, -1))
    assert (np.abs(velocities[..., :4]).max((0, 1)) > 0.1).all()
    assert np.abs(np.diff(velocities, axis=1)).mean() < 0.05 * np.abs(velocities).mean()


@pytest.mark.parametrize(("sign", "first_index", "dtype"), [(1, 0, "f4"), (-1, 0, ">f8"), (1, 1, "f2")])
def test_reads_either_sign_any_float_type_and_missing_first_motion(tmp_path, sign, first_index, dtype):
    write_pair(tmp_path / "Regular", 7, pair := make_random_pair())
    path = tmp_path / "Regular/7-fi.npy"
    np.save(path, (sign * np.load(path)[first_index:]).astype(dtype))
    (tmp_path / "Regular/7-stab.mp4").touch()
    [actual] = read_pairs(find_pairs([tmp_path]))
    assert np.allclose(actual.motions, pair.motions[first_index:], atol=0.01)
    assert np.allclose(actual.warps, pair.warps[first_index:], atol=1e-4)


def test_rejects_malformed_pair(tmp_path):
    with pytest.raises(NndvsError, match="nndvs dataset motion"):
        find_pairs([tmp_path])
    write_pair(tmp_path, 0, make_random_pair(10))
    with pytest.raises(NndvsError, match="No pair has 29 frames"):
        WindowSampler(read_pairs(find_pairs([tmp_path])), 15, True)
    valid = np.load(path := tmp_path / "0-bi.npy")
    invalid_contents = [
        valid[:5],
        valid[:0],
        valid[..., 0],
        valid * np.nan,
        valid.astype(object),
        b"",
        path.read_bytes()[:999],
        None,
    ]
    for content in invalid_contents:
        path.unlink()
        if content is not None:
            path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
        with pytest.raises(NndvsError, match=r"0-bi\.npy.*Fix or remove"):
            read_pairs(find_pairs([tmp_path]))


def test_unaugmented_sample_has_adjacent_windows_and_warp_difference():
    pair = make_random_pair()
    windows, warps = WindowSampler([pair], 15, augment=False).sample(np.random.default_rng(0))
    last = np.abs(pair.motions - windows[1, -1]).sum((1, 2)).argmin()
    assert np.allclose(windows, [pair.motions[last - 15 : last], pair.motions[last - 14 : last + 1]])
    assert np.allclose(warps[1] - warps[0], pair.warps[last] - pair.warps[last - 1])


def test_training_decreases_loss(tmp_path):
    config = UNetConfig(window=4, batch=1, augment=False, learning_rate=2e-3)
    losses = train_unet(TrainingRun(tmp_path / "weights", 30), [make_random_pair(18)], config)
    assert np.mean(losses[-5:]) < 0.5 * losses[0]


def test_paper_architecture_trains_with_paper_defaults(dataset, tmp_path):
    options = ["--arch", "paper", "--window", 30, "--steps", 1, "--batch", 1]
    run_command("train", "smoother", dataset, "-o", path := tmp_path / "weights", *options)
    smoother = load_smoother(path)
    config = json.loads(load_tensors(path)[1]["nndvs"])["training"]
    assert [block.second.out_channels for block in smoother.unet.encoder] == [64, 128, 256, 512]
    assert (smoother.name, smoother.window, smoother.unet.encoder[0].first.in_channels) == ("paper", 30, 62)
    assert (config["learning_rate"], config["shape_weight"], config["scale_weight"]) == (1e-4, 0.01, 0.01)
    with pytest.raises(NndvsError, match="holds the paper smoother, not unet"):
        load_smoother(path, name="unet")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--window", 30], "--window is for the UNet"),
        (["--arch", "unet"], "Pass a directory"),
        ([".", "--arch", "unet", "--lookahead", 7], "no future frame"),
        ([".", "--arch", "unet", "--learning-rate", 0], "above 0"),
        ([".", "--arch", "unet", "--shape-weight", "inf"], "must be finite"),
    ],
)
def test_rejects_invalid_smoother_options(tmp_path, options, message):
    with pytest.raises(NndvsError, match=message):
        run_command("train", "smoother", "-o", tmp_path / "weights", *options)
