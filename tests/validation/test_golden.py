import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from nndvs.bundle.reader import Bundle
from nndvs.errors import NndvsError
from nndvs.synthetic.clip import generate_frames
from nndvs.validation.dump import describe_first_failure, score_dump, score_stages
from nndvs.validation.golden import read_golden, write_arrays
from nndvs.validation.golden_outputs import compute_stage_outputs
from nndvs.video import write_video
from tests.validation.resize import downsample_with_mipmaps

CLI_WITHOUT_TORCH = [
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; from nndvs.cli.main import main; main()",
]


@pytest.fixture(scope="module")
def bundle(bundles):
    return bundles("onnx", "fp32")


@pytest.fixture(scope="module")
def golden(bundle):
    return read_golden(bundle)


@pytest.fixture
def dump(bundle, golden, tmp_path):
    """A directory with the outputs of a correct port."""
    write_arrays(
        tmp_path, golden.index.expected, compute_stage_outputs(Bundle.open(bundle).load(), golden.index, golden.inputs)
    )
    return tmp_path


@pytest.mark.parametrize(("format", "lookahead"), [("onnx", 7), ("tflite", 0), ("coreml", 0)])
def test_bundle_passes_golden_vectors(bundles, format, lookahead):
    path = bundles(format, lookahead=lookahead)
    golden = read_golden(path)
    scores = score_stages(golden, compute_stage_outputs(Bundle.open(path).load(), golden.index, golden.inputs))
    assert describe_first_failure(scores) is None
    assert None not in [score.error for score in scores]


def test_files_are_plain_json_and_raw_arrays(bundle, golden):
    index = json.loads((bundle / "golden/golden.json").read_text())
    for name, array in (index["inputs"] | index["expected"]).items():
        values = np.fromfile(bundle / "golden" / array["file"], {"uint8": "u1", "float32": "<f4"}[array["dtype"]])
        np.testing.assert_array_equal(values.reshape(array["shape"]), (golden.inputs | golden.expected)[name])


def test_resize_tolerance_accepts_mipmaps_and_rejects_nearest(golden):
    source = golden.inputs["source"]
    height, width = golden.expected["small"].shape
    nearest = source[np.arange(height) * len(source) // height][:, np.arange(width) * source.shape[1] // width]
    assert (
        describe_first_failure(score_stages(golden, {"small": downsample_with_mipmaps(source, width, height)})) is None
    )
    assert "'small'" in describe_first_failure(score_stages(golden, {"small": nearest}))


def test_resize_tolerance_accepts_lanczos(golden):
    height, width = golden.expected["small"].shape
    image = Image.fromarray(golden.inputs["source"]).resize((width, height), Image.Resampling.LANCZOS)
    assert describe_first_failure(score_stages(golden, {"small": np.array(image)})) is None


@pytest.mark.parametrize(
    ("porting_error", "hint"),
    [
        (lambda warps: warps[:, ::-1], "x and y are swapped"),
        (lambda warps: warps * [[1], [-1]], "y has the wrong sign"),
        (lambda warps: np.roll(warps, 1, 0), "one frame late"),
        (lambda warps: np.roll(warps, -1, 0), "one frame early"),
        (lambda warps: warps.swapaxes(1, 2).reshape(warps.shape), "interleaved"),
        (lambda warps: np.where(np.arange(warps.size).reshape(warps.shape) == 700, np.nan, warps), "Check that stage"),
    ],
)
def test_identifies_porting_error(bundle, golden, tmp_path, porting_error, hint):
    write_arrays(tmp_path, golden.index.expected, golden.expected | {"warp": porting_error(golden.expected["warp"])})
    failure = describe_first_failure(score_dump(bundle, tmp_path))
    assert "starts at 'warp'" in failure
    assert hint in failure


def test_command_scores_dump_without_torch(bundle, golden, dump):
    command = [*CLI_WITHOUT_TORCH, "parity", bundle, "--dump", dump]
    (dump / "picture.u8").unlink()
    stages = {stage["stage"]: stage for stage in json.loads(subprocess.check_output([*command, "--json"]))["stages"]}
    assert stages["picture"]["error"] is None
    assert stages["warp"]["error"] < stages["warp"]["tolerance"]
    (2 * golden.expected["motion"]).tofile(dump / "motion.f32")
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "FAIL" in result.stdout
    assert "starts at 'motion'" in result.stderr


def test_command_runs_golden_vectors_without_torch(bundle):
    command = [*CLI_WITHOUT_TORCH, "parity", bundle, "--golden", "--no-simulate", "--json"]
    (result,) = json.loads(subprocess.check_output(command))["results"]
    warp = next(stage for stage in result["stages"] if stage["stage"] == "warp")
    assert result["passed"] and 0 < warp["error"] < warp["tolerance"] == 0.05


@pytest.mark.parametrize(("name", "remedy"), [("small.f32", "to small.u8,"), ("log.txt", "to one of small.u8, ")])
def test_command_rejects_unknown_file_in_dump(bundle, dump, cli, name, remedy):
    (dump / ".DS_Store").touch()
    assert cli("parity", bundle, "--dump", dump).exit_code == 0
    (dump / "small.u8").rename(dump / name)
    result = cli("parity", bundle, "--dump", dump)
    assert result.exit_code == 1
    assert f"{name} is not a golden output. Rename it {remedy}" in str(result.exception)


def test_vectors_from_own_clip_score_dump(bundle, cli, tmp_path):
    video = tmp_path / "clip.mp4"
    vectors = tmp_path / "vectors"
    outputs = tmp_path / "outputs"
    write_video(video, generate_frames(20, 180, 320, fps=60, strength=2), 60)
    video.chmod(0o600)
    command = ["golden", bundle, video, "--frames", 20, "--crop", 0.8, "-o"]
    assert cli(*command, vectors).exit_code == 0
    golden = read_golden(bundle, vectors)
    assert (golden.index.crop, golden.index.aspect, golden.inputs["source"].shape) == (0.8, 16 / 9, (320, 180))
    np.testing.assert_allclose(np.diff(golden.index.timestamps_s), 1 / 60, rtol=0.01)
    assert (vectors / "frames.u8").stat().st_mode & 0o077 == 0

    outputs.mkdir()
    actual = compute_stage_outputs(Bundle.open(bundle).load(), golden.index, golden.inputs)
    write_arrays(outputs, golden.index.expected, actual)
    assert cli("parity", bundle, "--dump", outputs, "--vectors", vectors).exit_code == 0
    (actual["warp"] * 1.1).tofile(outputs / "warp.f32")
    assert "starts at 'warp'" in str(cli("parity", bundle, "--dump", outputs, "--vectors", vectors).exception)

    assert "already exists" in str(cli(*command, vectors).exception)
    assert "is not golden vectors" in str(cli(*command, outputs, "--force").exception)
    assert "is part of a bundle" in str(cli(*command, bundle / "golden", "--force").exception)


def test_rejects_invalid_dump(bundle, dump):
    with pytest.raises(NndvsError, match="holds the expected outputs"):
        score_dump(bundle, bundle / "golden")
    (dump / "warp.f32").write_bytes(bytes(10))
    with pytest.raises(NndvsError, match="has 10 bytes"):
        score_dump(bundle, dump)
    shutil.rmtree(dump)
    with pytest.raises(NndvsError, match=r"has no warp\.f32"):
        score_dump(bundle, dump)
