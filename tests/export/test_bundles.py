"""The exported files of every format and precision, on their default backends and in simulated fp16."""

import json
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

import nndvs
from nndvs.bundle.flatbuffer import Flatbuffer
from nndvs.bundle.graphs import make_zero_inputs
from nndvs.bundle.precisions import PRECISIONS
from nndvs.bundle.reader import Bundle
from nndvs.export.statistics import compute_bundle_statistics
from nndvs.models.estimator.windows import GatheredWindows
from nndvs.models.trace import hash_network
from nndvs.models.weights import load_estimator, load_smoother
from nndvs.runtime.loading import SHIPPED_BUNDLES, load_graphs
from nndvs.validation.closed_loop import Clip, compute_mesh_error, generate_clip, run_closed_loop
from nndvs.validation.dump import describe_first_failure, score_stages
from nndvs.validation.footage import load_footage
from nndvs.validation.golden import read_golden
from nndvs.validation.golden_outputs import compute_stage_outputs
from nndvs.validation.simulation import load_fp16_simulation
from nndvs.validation.tolerances import TOLERANCE_PX
from tests.export.markers import ALL_FORMATS, LINUX_ONLY
from tests.requirements import require


def find_golden_failure(bundle, graphs):
    golden = read_golden(bundle.path)
    return describe_first_failure(score_stages(golden, compute_stage_outputs(graphs, golden.index, golden.inputs)))


def read_planned_layers(bundle_path):
    return json.loads((bundle_path / "quantization.json").read_text())["layers"]


@pytest.fixture(scope="module")
def high_motion_clip(load_float_graphs):
    return generate_clip(load_float_graphs().contract.frame_size, 50, 2.5, 7)


@pytest.fixture(scope="module")
def get_high_motion_warps(load_float_graphs, high_motion_clip):
    """A function that returns the float models' warps on `high_motion_clip` for a lookahead."""
    return cache(lambda lookahead: run_closed_loop(load_float_graphs(lookahead), high_motion_clip).warps)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_bundle_passes_golden_vectors_and_contains_no_local_path(bundles, format, precision):
    bundle = Bundle.open(bundles(format, precision))
    assert (bundle.manifest.format, bundle.manifest.precision) == (format, precision)
    assert find_golden_failure(bundle, bundle.load()) is None
    files = [path for path in bundle.path.rglob("*") if path.is_file()]
    assert len(files) == len(bundle.manifest.sha256) + 1
    local_paths = [Path(nndvs.__file__).parent, Path(np.__file__).parent.parent, bundle.path.parent]
    for file in files:
        assert not [path for path in local_paths if bytes(path) in file.read_bytes()], file


@pytest.mark.parametrize(("precision", "lookahead"), [("fp16", 7), ("int8", 0)])
def test_reference_weights_load_as_exported_networks(bundles, precision, lookahead):
    paths = Bundle.open(bundles("onnx", precision, lookahead)).reference_paths
    assert hash_network(load_estimator(paths["estimator"])) == hash_network(load_estimator())
    assert hash_network(load_smoother(paths["smoother"])) == hash_network(load_smoother(lookahead=lookahead))


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_fp16_bundle_without_reference_weights_is_at_most_2_mb(bundles, format):
    bundle = Bundle.open(bundles(format, "fp16"))
    files = {path for path in bundle.path.rglob("*") if path.is_file()} - set(bundle.reference_paths.values())
    assert sum(file.stat().st_size for file in files) <= 2_000_000


@pytest.mark.parametrize("lookahead", [0, 7])
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_fp16_simulation_within_tolerance_on_high_motion(
    bundles, high_motion_clip, get_high_motion_warps, format, lookahead
):
    graphs = load_fp16_simulation(Bundle.open(bundles(format, "fp16", lookahead)))
    error = compute_mesh_error(run_closed_loop(graphs, high_motion_clip).warps, get_high_motion_warps(lookahead))
    assert error.is_within(TOLERANCE_PX["fp16"]), error
    assert error.jitter_px > 0.002, "float32 arithmetic would add almost no jitter"


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_fp16_simulation_accurate_on_dark_low_motion_at_60_fps(bundles, load_float_graphs, format):
    graphs = load_fp16_simulation(Bundle.open(bundles(format, "fp16")))
    frames = generate_clip(graphs.contract.frame_size, 20, 0.1, 3).frames
    clip = Clip([np.round(frame * 0.1) for frame in frames], np.arange(len(frames)) / 60)
    error = compute_mesh_error(run_closed_loop(graphs, clip).warps, run_closed_loop(load_float_graphs(), clip).warps)
    assert error.p99_px < 0.1, error


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_fp16_simulation_stays_finite_on_extreme_inputs(bundles, format):
    graphs = load_fp16_simulation(Bundle.open(bundles(format, "fp16")))
    rng = np.random.default_rng(0)
    width, height = graphs.contract.frame_size
    y, x = np.mgrid[:height, :width]
    patterns = [x * 0, x * 0 + 1, x > width / 2, (x == 99) & (y == 77), rng.random(x.shape) > 0.5]
    patterns += [pattern % 2 for size in (1, 2, 4, 16) for pattern in (x // size, x // size + y // size)]
    frames = [np.roll(pattern, shift, 1).astype(np.float32) * 255 for pattern in patterns for shift in (0, 3)]
    clip = Clip(frames, np.cumsum(rng.choice([1e-4, 1 / 240, 1 / 30, 1], len(frames))).tolist(), aspect=4)
    for calls in run_closed_loop(graphs, clip, crop=1, record=True).calls.values():
        assert all(np.isfinite(output).all() for call in calls for output in call.outputs.values())

    spec = graphs.contract.smoother
    for crop, interval_s in [(0.5, 1 / 240), (1, 1 / 240), (0.9, 1)]:
        inputs = make_zero_inputs(spec)
        for name, value in {"crop": crop, "aspect": 16 / 9, "intervals": interval_s, "confidences": 1}.items():
            inputs[name] += value
        for _ in range(30):
            inputs["motions"] = np.roll(inputs["motions"], -1, 1)
            inputs["motions"][0, -1] = rng.choice([-25, 25], (2, 1))
            outputs = graphs.smoother(inputs)
            assert all(np.isfinite(output).all() for output in outputs.values()), (crop, interval_s)
            inputs |= {input_name: outputs[output_name] for output_name, input_name in spec.state.items()}


def test_tflite_estimator_has_at_most_500_ops(bundles):
    graph = Flatbuffer((bundles("tflite", "fp32") / "estimator.tflite").read_bytes()).graph
    assert len(graph.operators) <= 500


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_fp16_simulation_reveals_overflow(bundles, format):
    bundle = Bundle.open(bundles(format, "fp32"))
    inputs = make_zero_inputs(bundle.manifest.contract.estimator)
    inputs["frame"] += np.random.default_rng(0).uniform(0, 60_000, inputs["frame"].shape).astype(np.float32)
    inputs["previous_frame"] += bundle.load().estimator(inputs)["next_frame"]
    fp32_outputs = bundle.load().estimator(inputs)
    fp16_outputs = load_fp16_simulation(bundle).estimator(inputs)
    assert np.isfinite(fp32_outputs["motion"]).all()
    assert not all(np.allclose(fp16_outputs[name], fp32_outputs[name], rtol=0.1, atol=0.1) for name in fp32_outputs)


@pytest.mark.parametrize("precision", ["w8", "int8"])
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_every_format_applies_same_plan(bundles, format, precision):
    bundle = Bundle.open(bundles(format, precision))
    layers = read_planned_layers(bundle.path)
    assert layers == read_planned_layers(bundles("onnx", precision))
    int8_layers = [layer for layer in layers if layer["int8"]]
    expected_macs = sum(layer["macs"] for layer in int8_layers) if precision == "int8" else 0
    statistics = compute_bundle_statistics(bundle)
    assert statistics["estimator"].int8_weights == sum(layer["weights"] for layer in int8_layers)
    assert statistics["estimator"].int8_weights > (10_000 if precision == "w8" else 1_000)
    assert statistics["estimator"].int8_macs == expected_macs
    assert statistics["smoother"].int8_weights == 0


@pytest.mark.parametrize("name", ["indoor_corridor_walk", "selfie_10", "snowboard_follow"])
def test_int8_within_tolerance_on_real_clips(bundles, clips, name):
    clip = load_footage(clips / f"train/{name}.mp4", load_graphs(None).contract.frame_size, 100).clip
    actual, expected = (run_closed_loop(load_graphs(path), clip).warps for path in (bundles("onnx", "int8"), None))
    error = compute_mesh_error(actual, expected)
    assert error.is_within(TOLERANCE_PX["int8"]), error


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_int8_detects_scene_cut(bundles, format):
    graphs = Bundle.open(bundles(format, "int8")).load()
    first, second = (generate_clip(graphs.contract.frame_size, 4, 1.0, seed) for seed in (7, 8))
    confidences = run_closed_loop(graphs, Clip([*first.frames, *second.frames], np.arange(8) / 30)).confidences
    assert confidences[4] < 0.1
    assert min(*confidences[1:4], *confidences[5:]) > 0.9


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_mac_count_matches_torch(bundles, format):
    networks = {"estimator": load_estimator(), "smoother": load_smoother()}
    if format == "onnx":
        networks["estimator"].windows = GatheredWindows(networks["estimator"].windows.patch_size)
    statistics = compute_bundle_statistics(Bundle.open(bundles(format, "fp32")))
    for name, network in networks.items():
        with FlopCounterMode(display=False) as counter:
            network(*network.make_example_inputs())
        assert statistics[name].macs == pytest.approx(counter.get_total_flops() / 2, rel=0.04)
        assert statistics[name].int8_weights == statistics[name].int8_macs == 0


def test_onnx_runtime_uses_integer_kernels(bundles, tmp_path):
    import onnx
    import onnxruntime

    bundle_path = bundles("onnx", "int8")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(bundle_path / "estimator.onnx", options, ["CPUExecutionProvider"])
    op_types = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert op_types.count("QLinearConv") == sum(layer["int8"] for layer in read_planned_layers(bundle_path))


@pytest.mark.parametrize(("precision", "min_ios", "spec_version"), [("fp16", 16, 7), ("w8", 16, 7), ("int8", 17, 8)])
def test_coreml_package_is_ml_program_with_metadata(bundles, precision, min_ios, spec_version):
    import coremltools

    bundle = Bundle.open(bundles("coreml", precision))
    assert bundle.manifest.minimum_runtime == f"iOS {min_ios}"
    for name, path in bundle.graph_paths.items():
        spec = coremltools.utils.load_spec(str(path))
        assert (spec.WhichOneof("Type"), spec.specificationVersion) == ("mlProgram", spec_version)
        inputs = [(feature.name, tuple(feature.type.multiArrayType.shape)) for feature in spec.description.input]
        assert inputs == [(tensor.name, tensor.shape) for tensor in bundle.manifest.contract.graph_specs[name].inputs]
        assert all(feature.shortDescription for feature in [*spec.description.input, *spec.description.output])
        assert f"stabilizer's {name}." in spec.description.metadata.shortDescription
        assert spec.description.metadata.userDefined["nndvs.precision"] == precision


@pytest.mark.parametrize(("format", "suffix"), [("onnx", ""), ("tflite", "-tflite")])
@pytest.mark.parametrize(("mode", "lookahead"), [("live", 0), ("buffered", 7)])
def test_shipped_bundle_matches_shipped_weights(
    load_float_graphs, high_motion_clip, get_high_motion_warps, format, suffix, mode, lookahead
):
    options = f"--lookahead {lookahead} --precision fp32 --force"
    remedy = f"Run: nndvs-export {format} -o nndvs/runtime/bundles/{mode}{suffix} {options}"
    bundle = Bundle.open(SHIPPED_BUNDLES / f"{mode}{suffix}")
    float_graphs = load_float_graphs(lookahead)
    assert bundle.manifest.contract == float_graphs.contract, remedy
    assert find_golden_failure(bundle, float_graphs) is None, remedy
    error = compute_mesh_error(run_closed_loop(bundle.load(), high_motion_clip).warps, get_high_motion_warps(lookahead))
    assert error.p99_px < 0.01, remedy
    assert max(file.stat().st_size for file in bundle.path.rglob("*")) < 3_000_000


LEGACY_HOST_SCRIPT = """
import sys, numpy, tflite_runtime
from tflite_runtime.interpreter import Interpreter
print(tflite_runtime.__version__, numpy.__version__)
model_path, input_path, output_path = sys.argv[1:]
run_graph = Interpreter(model_path).get_signature_runner()
inputs = dict(numpy.load(input_path))
results = [run_graph(**dict(zip(inputs, row))) for row in zip(*inputs.values())]
numpy.savez(output_path, **{name: [result[name] for result in results] for name in results[0]})
"""


@LINUX_ONLY
@pytest.mark.parametrize(("precision", "lookahead"), [("fp16", 0), ("fp16", 7), ("fp32", 0), ("w8", 0), ("int8", 0)])
def test_tflite_runtime_2_14_matches_litert(bundles, high_motion_clip, precision, lookahead, tmp_path):
    python = os.environ.get("NNDVS_LEGACY_TFLITE_PYTHON")
    require(python, "NNDVS_LEGACY_TFLITE_PYTHON must name a Python with tflite-runtime 2.14")
    bundle = Bundle.open(bundles("tflite", precision, lookahead))
    clip = Clip(high_motion_clip.frames[:20], high_motion_clip.timestamps_s[:20])
    calls_by_graph = run_closed_loop(bundle.load(), clip, record=True).calls
    input_path = tmp_path / "inputs.npz"
    output_path = tmp_path / "outputs.npz"
    for graph_name, output_name in (("estimator", "motion"), ("smoother", "warp")):
        calls = calls_by_graph[graph_name][1:]
        np.savez(input_path, **{name: [call.inputs[name] for call in calls] for name in calls[0].inputs})
        command = [python, "-c", LEGACY_HOST_SCRIPT, bundle.graph_paths[graph_name], input_path, output_path]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert re.match(r"2\.14\.\d+ 1\.", result.stdout)
        outputs = np.load(output_path)
        assert set(outputs) == set(calls[0].outputs)
        expected = np.array([call.outputs[output_name][0, 0] for call in calls])
        # The two versions' integer kernels occasionally differ by one quantization level.
        assert compute_mesh_error(outputs[output_name][:, 0, 0], expected).max_px < (
            0.2 if precision == "int8" else 0.01
        )
