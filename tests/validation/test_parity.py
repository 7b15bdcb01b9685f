import json
from base64 import b64decode
from dataclasses import replace

import numpy as np
import pytest
import torch

from nndvs.bundle.reader import Bundle
from nndvs.errors import NndvsError, ToleranceError
from nndvs.evaluation.testing import assert_parity
from nndvs.validation.closed_loop import compute_mesh_error, run_closed_loop
from nndvs.validation.comparison import Baseline
from nndvs.validation.footage import load_footage
from nndvs.validation.metrics import measure_on_clip
from nndvs.validation.parity import ParityOptions, check_parity
from nndvs.validation.reference import ReferenceOptions, load_reference
from nndvs.validation.tolerances import TOLERANCE_PX, MeshTolerance
from tests.evaluation.videos import render_shake, save_video
from tests.validation.faults import add_fp16_overflow, change_weight, create_layout_fault, inject_fault

FRAME_COUNT = 40
FP32_TOLERANCE = MeshTolerance(TOLERANCE_PX["fp32"])
RELEASED_JSON_FIELDS = {
    *("bundle", "format", "precision", "backend", "simulated", "size_bytes", "reference", "clip", "frames"),
    *("budget_px", "estimator", "smoother", "closed_loop", "psnr_db", "failed_stage", "passed"),
}


@pytest.fixture(scope="module")
def reference():
    return load_reference(ReferenceOptions(device="cpu"), 0)


@pytest.fixture(scope="module")
def footage(reference):
    return load_footage(None, reference.contract.frame_size, FRAME_COUNT)


@pytest.fixture(scope="module")
def baseline(reference, footage):
    return Baseline(reference, footage.clip, footage.name)


def test_formats_pass_on_default_backend_and_in_simulation(bundles):
    paths = [bundles(format) for format in ("onnx", "tflite", "coreml")]
    results = list(check_parity(paths, ParityOptions(frames=FRAME_COUNT)))
    assert [result.simulated for result in results] == [False, True] * 3
    for result in results:
        metrics = result.metrics
        assert result.is_within_tolerance, result.describe_failure()
        assert metrics.check.tolerance_px == TOLERANCE_PX["fp16" if result.simulated else result.precision]
        if result.simulated:
            assert result.backend == "fp16 simulation"
            assert metrics.closed_loop.p99_px > 1e-3
            assert 35 < metrics.psnr_db < 99
    # Bundles with the same weights share one baseline.
    assert len({id(result.metrics.input_rounding) for result in results}) == 1


@pytest.mark.parametrize(
    ("graph_name", "fault"),
    [
        pytest.param("smoother", change_weight, id="changed weight"),
        pytest.param("estimator", create_layout_fault("motion", lambda x: x[:, :, ::-1]), id="swapped x and y"),
        pytest.param("smoother", create_layout_fault("motions", lambda x: np.roll(x, 1, 1)), id="delayed buffer"),
        pytest.param("smoother", create_layout_fault("warp", lambda x: x.swapaxes(2, 3)), id="channels last"),
        pytest.param("estimator", create_layout_fault("frame", lambda x: x.swapaxes(2, 3)), id="column major"),
    ],
)
def test_attributes_fault_to_its_graph(bundles, copy_of, baseline, footage, graph_name, fault):
    graphs = Bundle.open(inject_fault(copy_of(bundles("onnx", "fp32")), graph_name, fault)).load()
    metrics = measure_on_clip(graphs, baseline, footage, FP32_TOLERANCE)
    assert metrics.failed_stage == graph_name
    other_graph_error = metrics.smoother if graph_name == "estimator" else metrics.estimator
    assert other_graph_error.p99_px < TOLERANCE_PX["fp32"] < metrics.closed_loop.p99_px


def test_failure_names_first_frame_and_runs_each_graph_once(bundles, baseline, footage):
    graphs = Bundle.open(bundles("onnx", "fp32")).load()
    calls = []

    def run_estimator(inputs):
        calls.append("estimator")
        return graphs.estimator(inputs)

    def run_faulty_smoother(inputs):
        outputs = graphs.smoother(inputs)
        outputs["warp"] += 0.1 * (calls.count("smoother") >= 17)
        calls.append("smoother")
        return outputs

    faulty_graphs = replace(graphs, estimator=run_estimator, smoother=run_faulty_smoother)
    metrics = measure_on_clip(faulty_graphs, baseline, footage, FP32_TOLERANCE)
    assert "starts at frame 17, in the smoother" in metrics.describe_failure()
    assert calls == ["estimator", "smoother"] * FRAME_COUNT


def test_input_rounding_error_is_measured_on_integer_frames(baseline):
    clip = replace(baseline.clip, frames=[np.rint(frame) for frame in baseline.clip.frames])
    integer_baseline = Baseline(baseline.reference, clip, "integers")
    expected = compute_mesh_error(integer_baseline.run.warps, baseline.run.warps)
    assert baseline.input_rounding_error.p99_px == pytest.approx(expected.p99_px, rel=1e-3)
    assert 0.2 < integer_baseline.input_rounding_error.p99_px / expected.p99_px < 5


def test_fp16_overflow_is_advisory_for_fp32_bundle(bundles, copy_of, cli):
    bundle = inject_fault(copy_of(bundles("onnx", "fp32")), "estimator", add_fp16_overflow)
    native, simulation = assert_parity(bundle, frames=24)
    assert native.is_within_tolerance
    assert (simulation.advisory, simulation.metrics.failed_stage) == (True, "estimator")
    result = cli("parity", bundle, "--golden")
    assert result.exit_code == 0
    assert "advisory" in result.stdout and "stage 'motion'" in result.stdout


def test_command_and_assertion_fail_on_faulty_bundle(bundles, copy_of, cli):
    bundle = inject_fault(copy_of(bundles("onnx", "fp32")), "smoother", change_weight)
    result = cli("parity", bundle, "--frames", 24, "--no-simulate", "--json")
    assert isinstance(result.exception, ToleranceError)
    report = json.loads(result.stdout)
    (row,) = report["results"]
    assert (report["passed"], row["passed"], row["failed_stage"]) == (False, False, "smoother")
    assert f"starts at frame {row['failed_frame']}, in the smoother" in str(result.exception)
    with pytest.raises(AssertionError, match=r"exceeds its tolerance .*: p99 .* in the smoother\. .*Export again"):
        assert_parity(bundle, frames=24, simulate=False)
    with pytest.raises(AssertionError, match=r"starts at frame \d+, in the stage 'warp'"):
        assert_parity(bundle, golden=True, simulate=False)
    assert_parity(bundle, frames=24, simulate=False, max_error_px=1000, max_jitter_px=1000)


def test_tighter_tolerances_fail_backend_and_simulation(bundles, cli):
    bundle = bundles("onnx", "fp16")
    result = cli("parity", bundle, "--frames", 24, "--max-jitter-px", 1e-7, "--json")
    assert [row["passed"] for row in json.loads(result.stdout)["results"]] == [False, False]
    assert "added jitter" in str(result.exception) and "p99" not in str(result.exception)
    with pytest.raises(AssertionError, match=r"\(tolerance 1e-06\)"):
        assert_parity(bundle, frames=24, simulate=False, max_error_px=1e-6)


def test_buffered_bundle_passes_on_portrait_video(bundles, tmp_path):
    video = save_video(tmp_path / "portrait.mp4", map(np.rot90, render_shake()[:24]))
    (result,) = assert_parity(bundles("onnx", lookahead=7), video, simulate=False)
    assert (result.clip, result.metrics.frames) == ("portrait.mp4", 24)


@pytest.mark.parametrize("name", ["train/nus_regular_03.m4v", "eval/selfie_running.mp4"])
def test_real_clip_passes(bundles, clips, name):
    results = assert_parity(bundles("tflite"), clips / name, frames=FRAME_COUNT)
    assert [result.simulated for result in results] == [False, True]


def test_report_has_all_plots_and_draws_tolerances(bundles, cli_json, tmp_path, open_report):
    report = tmp_path / "parity.html"
    native, simulation = cli_json("parity", bundles("onnx", "fp32"), "--frames", 24, "--report", report)["results"]
    assert native.keys() >= RELEASED_JSON_FIELDS
    assert native["closed_loop"].keys() == {"mean_px", "p99_px", "max_px", "jitter_px", "drift_px"}
    page = open_report(report)
    images = page.evaluate("[...document.images].map((image) => [image.alt, image.src])")
    svgs = {title: b64decode(url.partition(",")[2]).decode() for title, url in images}
    assert list(svgs) == ["Camera path before and after", "Error over time", "Error against size", "Latency by stage"]
    assert not any("mathdefault" in svg for svg in svgs.values())
    assert all(f"p99 tolerance, {tolerance} px" in svgs["Error over time"] for tolerance in (0.05, 0.5))
    row_text = page.locator("tr", has_text="fp16 simulation").inner_text()
    assert all(f"{simulation[name]['p99_px']:.4f}" in row_text for name in ("closed_loop", "input_rounding"))


@pytest.mark.parametrize(("amplitude", "frame_count", "message"), [(0, 24, "barely moves"), (1, 5, "only 5")])
def test_rejects_static_or_short_clip(bundles, tmp_path, amplitude, frame_count, message):
    video = save_video(tmp_path / "clip.mp4", render_shake(amplitude)[:frame_count])
    with pytest.raises(NndvsError, match=message):
        assert_parity(bundles("onnx", "fp32"), video)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--frames", 10**9], "--frames must be in"),
        (["--video", "none.mp4"], "does not exist"),
        (["--dump", ".", "--frames", 30], "--dump"),
        (["--dump", ".", "--backend", "all"], "--dump"),
        (["--golden", "--frames", 30], "--golden"),
        (["--backend", "tpu"], "Unknown backend"),
        (["--backend", "ort-cpu", "--backend", "litert-cpu"], "runs tflite bundles"),
        *((["--max-error-px", value], "--max-error-px must be") for value in (0, -1, "nan", "inf")),
        (["--max-jitter-px", "nan"], "--max-jitter-px must be"),
    ],
)
def test_rejects_invalid_options(bundles, cli, options, message):
    error = cli("parity", bundles("onnx", "fp32"), *options).exception
    assert isinstance(error, NndvsError)
    assert message in str(error)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_gpu_gives_remedy(bundles, cli):
    assert "--device cpu" in str(cli("parity", bundles("onnx", "fp32"), "--device", "cuda").exception)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_gpu_is_default_reference_and_matches_cpu(baseline):
    reference = load_reference(ReferenceOptions(), 0)
    assert reference.backend == "PyTorch (cuda)"
    error = compute_mesh_error(run_closed_loop(reference, baseline.clip).warps, baseline.run.warps)
    assert error.is_within(TOLERANCE_PX["fp32"])
