"""Bundles, phone results and calibration files of commit 39d8480."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from nndvs import Stabilizer
from nndvs.calibration.collect import resolve_calibration
from nndvs.calibration.plan import get_analyzer, plan_quantization
from nndvs.models.contract import torch_graphs
from nndvs.models.weights import load_estimator, load_smoother
from tests.cli.commands import run_cli_checked

MESH_BUNDLES = ["onnx-fp32", "onnx-int8", "tflite-fp16", "coreml-fp16"]


def run_json_command(*arguments):
    return json.loads(run_cli_checked(*arguments, "--json").stdout)


@pytest.mark.parametrize("name", MESH_BUNDLES)
def test_stabilizer_reproduces_golden_meshes(name):
    bundle = Path("bundles", name)
    golden = json.loads((bundle / "golden/golden.json").read_text())
    frames = np.fromfile(bundle / "golden/frames.u8", np.uint8).reshape(-1, 144, 256)
    expected = np.fromfile(bundle / "golden/mesh.f32", "<f4").reshape(-1, 7, 9, 2)
    stabilizer = Stabilizer(bundle, golden["crop"])
    meshes = []
    for index, timestamp_s in zip(golden["order"], golden["timestamps_s"], strict=True):
        output = stabilizer.process((frames[index],), timestamp_s, pixel_aspect=golden["aspect"] * 144 / 256)
        if output is not None:
            meshes.append(np.array(stabilizer.mesh))
    assert len(meshes) == len(golden["order"]) - (7 if name == "onnx-fp32" else 0)
    error_px = np.linalg.norm((meshes - expected[: len(meshes)]) * (1920, 1080), axis=-1)
    assert np.percentile(error_px, 99) < golden["expected"]["mesh"]["tolerance"]


def test_dump_is_scored_against_every_golden_stage(tmp_path):
    dump = shutil.copytree("bundles/tflite-fp16/golden", tmp_path / "dump")
    (np.fromfile(dump / "warp.f32", "<f4") + np.float32(0.001)).tofile(dump / "warp.f32")
    result = run_json_command("parity", "bundles/tflite-fp16", "--dump", dump)
    expected = dict.fromkeys(json.loads((dump / "golden.json").read_text())["expected"], 0)
    expected["warp"] = pytest.approx(np.hypot(1920, 1080) * 0.001 / 100, rel=0.01)
    assert {stage["stage"]: stage["error"] for stage in result["stages"]} == expected


@pytest.mark.parametrize("name", MESH_BUNDLES)
def test_parity_passes(name):
    from nndvs.evaluation.testing import assert_parity

    # The shipped weights may no longer be those of the release, and the golden vectors need none.
    (result,) = assert_parity(f"bundles/{name}", golden=True, simulate=False)
    assert f"{result.format}-{result.precision}" == name
    assert result.metrics.get_stage("warp").error < {"fp32": 0.05, "fp16": 0.5, "int8": 1}[result.precision]


def test_rgb_parity_passes():
    report = run_json_command("parity", "bundles/rgb-fp32", "--weights", "weights/compact.safetensors", "--frames", 2)
    (result,) = report["results"]
    assert result["psnr_db"] > 60


def test_inspect_finds_int8_layers_of_quantization_plan():
    plan = json.loads(Path("bundles/onnx-int8/quantization.json").read_text())
    graph = run_json_command("inspect", "bundles/onnx-int8", "--rules-only")["graphs"][plan["graph"]]
    assert graph["int8_weights"] == sum(layer["weights"] for layer in plan["layers"] if layer["int8"]) > 0


def test_profile_shows_phone_result():
    report = run_json_command("profile", "bundles/onnx-fp32", "--size", "64x36", "--frames", 1)
    (result,) = (result for result in report["results"] if result["phone"])
    assert (result["phone"], result["frame_size"], result["golden_passed"]) == ("Synthetic phone", [1280, 720], True)
    assert (result["load_ms"], result["first_frame_ms"]) == (300, 50)
    medians_ms = {stage: latency["p50_ms"] for stage, latency in result["latency"].items()}
    assert medians_ms == {"resize": 1, "estimator": 2, "smoother": 3, "warp": 4, "frame": 10}


def test_calibration_file_gives_same_quantization_plan():
    networks = (load_estimator(Path("shipped/estimator.safetensors")), load_smoother(name="unet"))
    calibration = resolve_calibration([Path("calibration.npz")], torch_graphs(*networks))
    actual = plan_quantization(get_analyzer(*networks, calibration), "int8", 1.0)
    expected = json.loads(Path("bundles/onnx-int8/quantization.json").read_text())
    assert list(actual.calibration) == expected["calibration"]
    assert [layer.int8 for layer in actual.layers] == [layer["int8"] for layer in expected["layers"]]
