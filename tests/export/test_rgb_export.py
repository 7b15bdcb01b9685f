"""Export, parity and profiling of the RGB regressor."""

import json
import shutil

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch.utils.flop_counter import FlopCounterMode

from nndvs.bundle.reader import hash_file
from nndvs.bundle.rgb import RgbBundle
from nndvs.errors import NndvsError
from nndvs.evaluation.testing import assert_parity
from nndvs.export.bundle import export_rgb
from nndvs.models.contract import make_torch_graph
from nndvs.models.rgb.reference import RegressorGraph, hash_weights
from nndvs.models.rgb.resnet import PaperRegressor
from nndvs.models.weights import SHIPPED_WEIGHTS, load_regressor, save_weights
from nndvs.runtime.loading import SHIPPED_BUNDLES
from nndvs.runtime.rgb import regressor
from nndvs.runtime.rgb.color import YuvFrame
from nndvs.video import write_video
from tests.cli.commands import run_cli, run_cli_checked
from tests.export.commands import get_error_line
from tests.scenes import generate_tremor, render_frames

SHIPPED_BUNDLE = SHIPPED_BUNDLES / "rgb"


@pytest.fixture(scope="module")
def shallow_weights(tmp_path_factory):
    """The paper's network with few blocks, and with random weights that visibly change the frame."""
    torch.manual_seed(0)
    model = PaperRegressor(channels=32, blocks=3)
    path = tmp_path_factory.mktemp("weights") / "shallow.safetensors"
    torch.nn.init.normal_(model.network.tail.weight, std=0.02)
    save_weights(model, path, {})
    return path


def generate_batch(batch_size, frame_size):
    windows = [
        np.concatenate(render_frames(generate_tremor(5, 10 + index), size=frame_size), 2) for index in range(batch_size)
    ]
    return {"frames": np.array(windows).transpose(0, 3, 1, 2) / np.float32(255)}


def test_shipped_bundle_matches_shipped_weights_at_any_size():
    graph = RgbBundle.open(SHIPPED_BUNDLE).load()
    reference = make_torch_graph(RegressorGraph(load_regressor()))
    for batch_size, frame_size in ((1, (321, 179)), (2, (90, 160))):
        inputs = generate_batch(batch_size, frame_size)
        actual = graph(inputs)["steady"]
        assert actual.shape == (batch_size, 3, *frame_size[::-1])
        assert cv2.PSNR(actual, reference(inputs)["steady"], 1) > 60


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_compact_regressor_exports_in_reduced_precision(tmp_path, precision):
    summary = run_cli_checked("export", "rgb", "-o", tmp_path, "--precision", precision).stdout
    graph = json.loads(run_cli_checked("inspect", tmp_path, "--rules-only", "--json").stdout)["graphs"]["regressor"]
    assert "PSNR against PyTorch" in summary
    assert graph["result_dtypes"]["uint8" if precision == "int8" else "float16"] > 20
    assert (graph["int8_macs"] > 0) == (precision == "int8")
    assert b"site-packages" not in (tmp_path / "regressor.onnx").read_bytes()
    assert list(RgbBundle.open(tmp_path).load(for_host=True)(generate_batch(1, (64, 36)))) == ["meshes"]
    reference_path = RgbBundle.open(tmp_path).reference_paths["regressor"]
    assert hash_weights(load_regressor(reference_path)) == hash_weights(load_regressor())


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_paper_regressor_exports_and_passes_parity(shallow_weights, tmp_path, precision):
    statistics = export_rgb(tmp_path, precision=precision, weights=shallow_weights).costs[0].statistics["regressor"]
    assert statistics.macs == 640 * 360 * 9 * (15 * 32 + 6 * 32 * 32 + 32 * 3)
    assert statistics.int8_mac_fraction > 0.9 if precision == "int8" else statistics.int8_macs == 0
    assert_parity(tmp_path)
    with pytest.raises(NndvsError, match="--weights"):
        assert_parity(tmp_path, weights=SHIPPED_WEIGHTS / "compact.safetensors")


def test_mac_counts_match_documentation():
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        PaperRegressor()(torch.zeros(1, 15, 360, 640))
    assert counter.get_total_flops() / 2 == pytest.approx(1090e9, rel=0.002)
    with FlopCounterMode(display=False) as counter:
        load_regressor()(torch.zeros(1, 15, 360, 640))
    exported_macs = json.loads(run_cli_checked("inspect", SHIPPED_BUNDLE, "--rules-only", "--json").stdout)["graphs"][
        "regressor"
    ]["macs"]
    assert exported_macs == pytest.approx(counter.get_total_flops() / 2, rel=0.001) and exported_macs < 1e9


def test_tiled_output_matches_untiled_output(shallow_weights, tmp_path, monkeypatch):
    bundle = export_rgb(tmp_path, weights=shallow_weights).bundle
    graph = bundle.load()
    input_sizes = set()

    def record_size(inputs):
        input_sizes.add(inputs["frames"].shape[2:])
        return graph(inputs)

    model = regressor.RgbRegressor(record_size, bundle.manifest.contract)
    input_frames = [
        YuvFrame((rgb[..., 0], rgb[::2, ::2, 1], rgb[::2, ::2, 2]))
        for rgb in render_frames(generate_tremor(3), size=(151, 95))
    ]
    untiled = list(model.run_pass(input_frames))[1]
    monkeypatch.setattr(regressor, "TILE_PX", 40)
    input_sizes.clear()
    tiled = list(model.run_pass(input_frames))[1]
    assert np.max(list(input_sizes)) <= 40 + 2 * 8
    assert cv2.PSNR(untiled.planes[0], input_frames[1].planes[0].copy()) < 40
    assert all(cv2.PSNR(*planes) > 70 for planes in zip(untiled.planes, tiled.planes, strict=True))


def test_parity_detects_modified_weight(tmp_path):
    bundle = shutil.copytree(SHIPPED_BUNDLE, tmp_path / "bundle")
    model = onnx.load(bundle / "regressor.onnx")
    manifest = bundle / "manifest.json"
    [bias] = [tensor for tensor in model.graph.initializer if tensor.name.endswith("judge.2.bias")]
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) - 9, bias.name))
    onnx.save(model, bundle / "regressor.onnx")
    manifest.write_text(
        manifest.read_text().replace(*(hash_file(path / "regressor.onnx") for path in (SHIPPED_BUNDLE, bundle)))
    )
    result = run_cli("parity", SHIPPED_BUNDLE, bundle, "--frames", 4, "--json")
    assert result.returncode == 1 and "PSNR" in result.stderr
    assert [row["passed"] for row in json.loads(result.stdout)["results"]] == [True, False]


def test_host_graph_computes_only_the_same_meshes():
    bundle = RgbBundle.open(SHIPPED_BUNDLE)
    inputs = generate_batch(1, (256, 144))
    outputs = bundle.load(for_host=True)(inputs)
    assert list(outputs) == ["meshes"]
    assert np.allclose(outputs["meshes"], bundle.load()(inputs)["meshes"], atol=1e-6)


def test_parity_rejects_static_clip(tmp_path):
    write_video(tmp_path / "static.mp4", [np.full((90, 160, 3), 80, np.uint8)] * 6, 30)
    assert "barely changes" in get_error_line(run_cli("parity", SHIPPED_BUNDLE, "--video", tmp_path / "static.mp4"))


def test_profile_accepts_rgb_and_mesh_bundles(tmp_path):
    options = ["--size", "320x180", "--frames", 2, "--report", tmp_path / "report.html"]
    rgb, mesh = json.loads(
        run_cli_checked("profile", SHIPPED_BUNDLE, SHIPPED_BUNDLES / "live", *options, "--json").stdout
    )["results"]
    assert list(rgb["latency"]) == ["regressor", "host", "frame"] and "estimator" in mesh["latency"]
    assert rgb["ran_on"] == "ONNX Runtime: CPU" and "Regressor" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rgb", "--precision", "w8"], "fp32, fp16 or int8"),
        (["rgb", "--lookahead", 7], "for the mesh models"),
        (["rgb", "--weights", SHIPPED_BUNDLE / "manifest.json"], "Cannot read"),
        (["onnx", "--weights", "file"], "--weights is for rgb"),
    ],
)
def test_rejects_invalid_options(tmp_path, arguments, message):
    assert message in get_error_line(run_cli("export", *arguments, "-o", tmp_path / "bundle"))
    assert not list(tmp_path.iterdir())
