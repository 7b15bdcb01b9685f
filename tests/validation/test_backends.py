"""Exported bundles on the vendors' engines. tests/backends covers the engines themselves, on graphs of a few ops."""

import json
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from nndvs.backends.registry import list_backends
from nndvs.bundle.flatbuffer import Flatbuffer, schema
from nndvs.bundle.reader import Bundle
from nndvs.errors import BackendError
from nndvs.validation.closed_loop import Clip, compute_mesh_error, convert_to_pixels
from nndvs.validation.comparison import Baseline
from nndvs.validation.dump import describe_first_failure, score_stages
from nndvs.validation.footage import MIN_FRAME_COUNT, MIN_WARP_PX, load_footage
from nndvs.validation.golden import Golden, read_golden
from nndvs.validation.golden_outputs import compute_stage_outputs
from nndvs.validation.metrics import measure_on_golden
from nndvs.validation.parity import EMULATED_FRAME_COUNT, ParityOptions
from nndvs.validation.reference import ReferenceOptions, load_reference
from nndvs.validation.targets import select_backends
from nndvs.validation.tolerances import TOLERANCE_PX
from tests.backends.availability import require_backend
from tests.validation.faults import add_op_without_accelerator_kernel, inject_fault

# The two CPU emulators take seconds for each frame, so they run only the first frames of the real clip.
MAX_FRAME_COUNTS = {"litert-gpu": 24, "ort-webgpu": 24, "litert-arm64": 10, "qnn-htp": 8}


def truncate_golden(golden, step_count):
    """Return the first `step_count` steps, which do not depend on later ones if there is no look-ahead."""
    index = golden.index
    index = structs.replace(
        index, order=index.order[:step_count], timestamps_s=index.timestamps_s[:step_count], scenarios={}
    )
    sequences = {stage: golden.expected[stage][:step_count] for stage in ("motion", "confidence", "warp", "mesh")}
    return Golden(index, golden.inputs, golden.expected | sequences)


@pytest.fixture(scope="module")
def reference():
    return load_reference(ReferenceOptions(device="cpu"), 0)


@pytest.fixture(scope="module")
def real_clip(clips, reference):
    return load_footage(clips / "train/nus_regular_03.m4v", reference.contract.frame_size, MIN_FRAME_COUNT).clip


@pytest.mark.engines
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", MAX_FRAME_COUNTS)
def test_bundle_passes_golden_vectors_and_real_clip(bundles, reference, real_clip, name, precision):
    backend = require_backend(name)
    frame_count = MAX_FRAME_COUNTS[name]
    clip = Clip(real_clip.frames[:frame_count], real_clip.timestamps_s[:frame_count], real_clip.aspect)
    baseline = Baseline(reference, clip, "a real clip")
    assert np.percentile(np.abs(convert_to_pixels(baseline.run.warps)), 99) > MIN_WARP_PX
    bundle = Bundle.open(bundles(backend.format, precision))
    graphs = bundle.load(backend=name)  # fails if an op would fall back to the CPU
    tolerance = ParityOptions().get_tolerance(precision, forces_fp16=backend.arithmetic == "fp16")
    golden_metrics = measure_on_golden(graphs, read_golden(bundle.path), tolerance.p99_px, run_scenarios=False)
    check, _ = baseline.compare(graphs, tolerance)
    assert (golden_metrics.describe_failure(), check.failure) == (None, None)
    if (name, precision) == ("litert-arm64", "fp16"):  # the default Android bundle on a phone's CPU
        assert golden_metrics.get_stage("warp").error < 0.2


@pytest.mark.engines
@pytest.mark.parametrize("name", MAX_FRAME_COUNTS)
def test_single_graph_passes_golden_vectors(bundles, name):
    backend = require_backend(name)
    bundle = Bundle.open(bundles(backend.format, single_graph=True))
    golden = truncate_golden(read_golden(bundle.path), MAX_FRAME_COUNTS[name])
    tolerance = ParityOptions().get_tolerance(bundle.manifest.precision, forces_fp16=backend.arithmetic == "fp16")
    graphs = bundle.load(backend=name)
    outputs = compute_stage_outputs(graphs, golden.index, golden.inputs)
    assert describe_first_failure(score_stages(golden, outputs, tolerance.p99_px)) is None
    if backend.arithmetic == "fp16":  # shows that the engine, and no float32 fallback, computed the result
        float_outputs = compute_stage_outputs(bundle.load(), golden.index, golden.inputs)
        assert compute_mesh_error(outputs["warp"], float_outputs["warp"]).p99_px > 1e-3


def write_subnormal_smoother(source, destination):
    """Copy a TFLite smoother, scaling its warp by 2**-16 and back. The intermediate values are subnormal in fp16."""
    file = Flatbuffer(source.read_bytes())
    warp = next(output.tensorIndex for output in file.model.signatureDefs[0].outputs if output.name == b"warp")
    tensors = [*(file.add_tensor(file.get_shape(warp)) for _ in range(4)), warp]
    for op in file.graph.operators:
        op.inputs = [tensors[0] if tensor == warp else tensor for tensor in op.inputs]
        op.outputs = [tensors[0] if tensor == warp else tensor for tensor in op.outputs]
    for index, exponent in enumerate([-8, -8, 8, 8]):
        factor = file.add_constant(np.array([2.0**exponent], np.float32))
        op = file.make_op("MUL", [tensors[index], factor], tensors[index + 1], schema.MulOptionsT())
        file.graph.operators.append(op)
    destination.write_bytes(file.to_bytes())
    return destination


def test_arm64_detects_dependence_on_subnormals(bundles, tmp_path):
    bundle = Bundle.open(bundles("tflite", "fp16"))
    path = write_subnormal_smoother(bundle.graph_paths["smoother"], tmp_path / "smoother.tflite")
    golden = truncate_golden(read_golden(bundle.path), MAX_FRAME_COUNTS["litert-arm64"])
    failures = {}
    for name in ("litert-cpu", "litert-arm64"):
        graphs = replace(bundle.load(), smoother=require_backend(name).load_graph(path, 1))
        failures[name] = measure_on_golden(graphs, golden, TOLERANCE_PX["fp16"]).describe_failure()
    assert failures["litert-cpu"] is None
    assert "in the stage 'warp'" in failures["litert-arm64"]


def test_command_reports_emulation_placement_and_refusal(bundles, copy_of, cli):
    backend = require_backend("ort-webgpu")
    bundle = bundles("onnx", "fp32")
    refused_bundle = inject_fault(copy_of(bundle), "estimator", add_op_without_accelerator_kernel)
    result = cli("parity", refused_bundle, bundle, "--backend", "ort-webgpu", "--no-simulate", "--json")
    refused, accepted = json.loads(result.stdout)["results"]
    assert not refused["passed"] and "refuses Shrink" in refused["failure"] in str(result.exception)
    assert (accepted["passed"], accepted["budget_px"]) == (True, TOLERANCE_PX["fp32"])
    assert accepted["emulated"] == backend.is_emulated()
    assert (accepted["frames"] == EMULATED_FRAME_COUNT) == backend.is_emulated()
    fallback_counts = {name: placement["fallback_op_count"] for name, placement in accepted["placement"].items()}
    assert fallback_counts == {"estimator": 0, "smoother": 0}


def test_selects_backends_by_format(bundles):
    opened = [Bundle.open(bundles(format)) for format in ("onnx", "tflite")]

    def select_names(*names):
        return [[backend.name for backend in backends] for backends in select_backends(opened, names)]

    installed = [
        [backend.name for backend in list_backends(format) if not backend.find_missing()]
        for format in ("onnx", "tflite")
    ]
    assert select_names("all", "ort-cpu") == installed
    assert select_names() == select_names("litert-cpu", "ort-cpu") == [["ort-cpu"], ["litert-cpu"]]
    with pytest.raises(BackendError, match="No requested backend can run"):
        select_names("ort-cpu")


@pytest.mark.parametrize(("precision", "expected_px"), [("fp32", 0.5), ("fp16", 0.5), ("int8", 1)])
def test_fp16_backend_widens_only_tighter_default_tolerance(precision, expected_px):
    assert ParityOptions().get_tolerance(precision, forces_fp16=True).p99_px == expected_px
    assert ParityOptions(max_error_px=0.1).get_tolerance(precision, forces_fp16=True).p99_px == 0.1
