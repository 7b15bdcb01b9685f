"""Export of the UNet smoother. `benchmarks/bundles.py --smoother` covers every format and precision."""

import json

import numpy as np
import pytest

from nndvs.backends.registry import select_backend
from nndvs.bundle.formats import FORMATS
from nndvs.bundle.precisions import PRECISIONS
from nndvs.bundle.reader import Bundle
from nndvs.calibration.generated import generate_calibration
from nndvs.calibration.plan import get_analyzer
from nndvs.errors import NndvsError
from nndvs.export.base import get_exporter
from nndvs.export.bundle import export_bundle
from nndvs.export.config import ConversionConfig
from nndvs.export.rules import find_violations
from nndvs.export.statistics import compute_bundle_statistics, compute_graph_statistics
from nndvs.models.contract import torch_graphs
from nndvs.models.trace import hash_network
from nndvs.models.weights import SHIPPED_WEIGHTS, load_estimator, load_smoother
from nndvs.runtime.loading import SHIPPED_BUNDLES, load_graphs
from nndvs.runtime.stabilizer import Stabilizer
from nndvs.synthetic.clip import generate_frames
from nndvs.validation.closed_loop import compute_mesh_error, generate_clip, run_closed_loop
from nndvs.validation.parity import ParityOptions, check_parity
from nndvs.validation.tolerances import TOLERANCE_PX
from nndvs.video import read_frames, write_video
from tests.cli.commands import run_cli
from tests.export.commands import get_error_line, run_nndvs
from tests.export.markers import LINUX_ONLY

FP32_SIZE_BYTES = (SHIPPED_BUNDLES / "unet/smoother.onnx").stat().st_size


@pytest.fixture(scope="module")
def networks():
    return load_estimator(), load_smoother(name="unet")


@pytest.fixture(scope="module")
def high_motion_clip():
    """A clip that is not part of the calibration."""
    return generate_clip((256, 144), 50, 2.5, 7)


@pytest.fixture(scope="module")
def float_result(networks, high_motion_clip):
    return run_closed_loop(torch_graphs(*networks), high_motion_clip, record=True)


def test_shipped_bundle_matches_shipped_weights(networks, high_motion_clip, float_result):
    remedy = "Run: nndvs-export onnx -o nndvs/runtime/bundles/unet --smoother unet --force"
    graphs = load_graphs(None, smoother="unet")
    assert graphs.contract == torch_graphs(*networks).contract, remedy
    assert compute_mesh_error(run_closed_loop(graphs, high_motion_clip).warps, float_result.warps).p99_px < 0.01, remedy
    assert FP32_SIZE_BYTES < 3_000_000
    assert (SHIPPED_WEIGHTS / "unet.safetensors").stat().st_size < 1_100_000


def test_int8_onnx_export_is_small_and_passes_parity(bundles, networks):
    bundle = Bundle.open(bundles("onnx", "int8", smoother="unet"))
    contract = bundle.manifest.contract
    assert (contract.smoother_name, contract.window) == ("unet", 15)
    assert json.loads((bundle.path / "quantization.json").read_text())["graph"] == "smoother"
    assert hash_network(load_smoother(bundle.reference_paths["smoother"])) == hash_network(networks[1])
    statistics = compute_bundle_statistics(bundle)["smoother"]
    assert statistics.int8_mac_fraction > 0.8
    assert statistics.size_bytes < FP32_SIZE_BYTES / 3
    [parity] = check_parity([bundle.path], ParityOptions(frames=30, simulate=False))
    assert parity.passed
    assert parity.metrics.smoother.p99_px > 0.005, "the error of float32 would be far smaller"


@pytest.mark.parametrize("format", [pytest.param("tflite", marks=LINUX_ONLY), "coreml"])
def test_int8_mobile_formats_match_float_model(networks, float_result, format, tmp_path):
    exporter = get_exporter(format)
    analyzer = get_analyzer(*networks, generate_calibration((256, 144)))
    path = tmp_path / f"smoother{FORMATS[format].suffix}"
    config = ConversionConfig(PRECISIONS["int8"], 17, analyzer.layers, analyzer.samples)
    exporter.load_converter().write_graph(networks[1], path, config)
    ops = exporter.read_ops(path)
    statistics = compute_graph_statistics(ops, path)
    assert statistics.int8_mac_fraction > 0.8
    assert statistics.size_bytes < FP32_SIZE_BYTES / 3
    assert find_violations(ops, exporter.placement_rules) == []

    calls = float_result.calls["smoother"]
    graph = select_backend(format, [path]).load_graph(path, 1)
    warps = np.array([graph(call.inputs)["warp"][0, 0] for call in calls])
    assert compute_mesh_error(warps, float_result.warps).is_within(TOLERANCE_PX["int8"])
    simulation = FORMATS[format].load_simulator()(path)
    warps = np.array([simulation(call.inputs)["warp"][0, 0] for call in calls[-10:]])
    assert compute_mesh_error(warps, float_result.warps[-10:]).is_within(TOLERANCE_PX["int8"])
    static_inputs = calls[-1].inputs | {"motions": 0 * calls[-1].inputs["motions"]}
    assert not graph(static_inputs)["warp"].any()


def test_paper_preset_requires_its_weights(tmp_path):
    with pytest.raises(NndvsError, match="nndvs train smoother --arch paper"):
        export_bundle("onnx", tmp_path / "bundle", smoother="paper")
    with pytest.raises(NndvsError, match="holds the unet smoother, not paper"):
        export_bundle(
            "onnx", tmp_path / "bundle", smoother="paper", smoother_weights=SHIPPED_WEIGHTS / "unet.safetensors"
        )
    assert not list(tmp_path.iterdir())


def test_stabilize_runs_unet_without_torch(tmp_path):
    input_path = tmp_path / "input.mp4"
    output_path = tmp_path / "output.mp4"
    write_video(input_path, generate_frames(12, 320, 180, strength=2), 30)
    arguments = ("stabilize", input_path, "-o", output_path, "--crf", 0, "--smoother", "unet")
    assert run_nndvs(*arguments, without=["torch"]).returncode == 0
    actual = [frame.planes[0] for frame in read_frames(output_path)]
    errors = {}
    for smoother in ("unet", "mobile"):
        stabilizer = Stabilizer(smoother=smoother)
        expected = [stabilizer.process(frame.planes, frame.timestamp_s)[0] for frame in read_frames(input_path)]
        errors[smoother] = np.abs(np.array(expected, float) - actual).mean()
    assert errors["unet"] < 0.1 < errors["mobile"]
    assert "uses no smoother" in get_error_line(run_cli(*arguments, "--force", "--mode", "offline"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "buffered", "smoother": "unet"}, "no buffered mode"),
        ({"bundle": SHIPPED_BUNDLES / "live", "smoother": "unet"}, "holds the mobile smoother"),
        ({"smoother": "paper"}, "a bundle of your own"),
    ],
)
def test_stabilizer_rejects_unavailable_smoother(options, message):
    with pytest.raises(NndvsError, match=message):
        Stabilizer(**options)
