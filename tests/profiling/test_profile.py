"""Times are compared with each other, never with absolute bounds."""

import json
import subprocess
import sys

import msgspec
import pytest
from pytest import approx

from nndvs.backends.providers import OnnxProvider
from nndvs.backends.registry import BACKENDS, get_backend
from nndvs.bundle.any_bundle import open_bundle
from nndvs.bundle.reader import Bundle
from nndvs.errors import NndvsError
from nndvs.export.statistics import compute_bundle_statistics
from nndvs.profiling.phones import PhoneMeasurement, load_phone_results, save_phone_result
from nndvs.profiling.selection import assign_providers
from nndvs.runtime.loading import SHIPPED_BUNDLES
from tests.backends.availability import require_backend
from tests.export.commands import run_nndvs
from tests.validation.faults import change_weight, inject_fault

SMALL_WORKLOAD = ("--size", "320x180", "--frames", 10)
PHONE = PhoneMeasurement(
    device="<script>phone</script> [red]\x1b[2J",
    engine="WebAssembly",
    size=(1280, 720),
    load_ms=300.0,
    first_frame_ms=50.0,
    stages_ms=dict.fromkeys(("resize", "estimator", "smoother", "warp"), tuple(map(float, range(101)))),
)


def test_times_every_provider(bundles, cli_json):
    profile = cli_json("profile", bundles("onnx"), bundles("tflite"), *SMALL_WORKLOAD, "--provider", "all")
    results = profile["results"]
    assert {"ONNX Runtime: CPU", "LiteRT: builtin"} < {result["ran_on"] for result in results}
    assert sum("XNNPACK" in result["ran_on"] for result in results) == 1
    assert "cores" in profile["hardware"]
    for result in results:
        latency = result["latency"]
        assert list(latency) == ["resize", "estimator", "smoother", "warp", "frame"]
        assert all(0 < stage["p50_ms"] <= stage["p95_ms"] <= stage["p99_ms"] for stage in latency.values())
        assert result["budget_share"]["60"] == approx(latency["frame"]["p95_ms"] / (1000 / 60))
        # The formats' counts are not comparable: ONNX gathers its windows, and TFLite multiplies.
        assert result["macs"] == sum(
            graph.macs for graph in compute_bundle_statistics(Bundle.open(result["bundle"])).values()
        )
        assert min(result["load_ms"], result["first_frame_ms"], result["macs"], result["size_bytes"]) > 0
        # This process holds torch and the converters, and is far larger.
        assert 30e6 < result["peak_memory_bytes"] < 300e6


def test_backend_all_lists_installed_backends_and_times_no_emulator(bundles, cli, tmp_path):
    for name in ("ort-webgpu", "qnn-htp", "litert-gpu", "litert-arm64"):
        require_backend(name)
    report = tmp_path / "profile.html"
    options = ("--backend", "all", "--backend", "ort-cpu", "--provider", "cpu", "--json", "--report", report)
    output = cli("profile", bundles("onnx"), bundles("tflite"), *SMALL_WORKLOAD, *options).stdout
    results = json.loads(output)["results"]
    expected = [backend for backend in BACKENDS if backend.format != "coreml" and not backend.find_missing()]
    assert [result["backend"] for result in results] == [backend.name for backend in expected]
    for result, backend in zip(results, expected, strict=True):
        assert result["emulated"] == backend.is_emulated()
        times = [result[key] for key in ("latency", "budget_share", "load_ms", "first_frame_ms")]
        assert not any(times) if result["emulated"] else all(times)
    emulator_count = sum(result["emulated"] for result in results)
    assert report.read_text().count("not timed") == emulator_count


def test_bundle_that_no_named_backend_runs_uses_its_default(bundles):
    opened = [Bundle.open(bundles(format)) for format in ("onnx", "tflite")]
    providers = assign_providers(opened, ["litert-cpu"], ["builtin"])
    assert [[provider.name for provider in group] for group in providers] == [["CPU"], ["XNNPACK", "builtin"]]


def test_backend_all_omits_accelerator_that_refuses_ops(monkeypatch):
    """The regressor has dynamic shapes. The simulator stands in for a real NPU, with the same compiler."""
    monkeypatch.setattr(type(require_backend("qnn-htp")), "is_emulated", lambda self: False)
    monkeypatch.setattr("nndvs.backends.registry.BACKENDS", (get_backend("ort-cpu"), get_backend("qnn-htp")))
    (providers,) = assign_providers([open_bundle(SHIPPED_BUNDLES / "rgb")], ["all"], [])
    assert [provider.backend.name for provider in providers] == ["ort-cpu"]


def test_placement_omits_provider_with_no_nodes(bundles):
    graph_paths = Bundle.open(bundles("onnx")).graph_paths.values()
    assert OnnxProvider(get_backend("ort-cpu"), "Azure").describe_placement(graph_paths) == "ONNX Runtime: CPU"


@pytest.mark.skipif(sys.platform == "darwin", reason="Core ML itself runs here")
def test_core_ml_replay_is_not_timed(bundles, cli_json, cli, tmp_path):
    (result,) = cli_json("profile", bundles("coreml"), *SMALL_WORKLOAD)["results"]
    assert (result["latency"], result["load_ms"]) == ({}, None)
    assert result["macs"] > 0
    assert (
        "not timed" in cli("profile", bundles("coreml"), *SMALL_WORKLOAD, "--report", tmp_path / "profile.html").stdout
    )


@pytest.mark.usefixtures("data_directory")
def test_phone_result_is_listed_and_escaped(cli, tmp_path, open_report):
    bundle = SHIPPED_BUNDLES / "buffered"
    report = tmp_path / "profile.html"
    for passed in (True, False):
        save_phone_result(Bundle.open(bundle), PHONE, golden_passed=passed)
    desktop, phone = json.loads(cli("profile", bundle, *SMALL_WORKLOAD, "--json", "--report", report).stdout)["results"]
    assert (desktop["phone"], phone["phone"], phone["golden_passed"]) == (None, PHONE.device, False)
    assert phone["latency"]["warp"] == {"p50_ms": 50, "p95_ms": 95, "p99_ms": 99}
    assert phone["budget_share"]["30"] == approx(4 * 95 * 30 / 1000)
    page = open_report(report)
    assert "golden vectors FAILED" in page.locator("tr", has_text="<script>phone</script>").inner_text()
    assert page.locator("script").count() == 0
    assert "<script>phone</script> [red]?[2J" in cli("profile", bundle, *SMALL_WORKLOAD).stdout


@pytest.mark.usefixtures("data_directory")
def test_phone_result_is_bound_to_its_graphs(bundles, copy_of):
    bundle = copy_of(bundles("onnx", "fp32"))
    original = Bundle.open(bundle)
    saved = save_phone_result(original, PHONE, golden_passed=True)
    assert load_phone_results(Bundle.open(inject_fault(bundle, "smoother", change_weight))) == []
    saved.write_text("{}")
    with pytest.raises(NndvsError, match="not a phone's result"):
        load_phone_results(original)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", "1080p"], "such as 1920x1080"),
        (["--size", "90000x90000"], "must be in [16, 8192], got 90000x90000"),
        (["--provider", "Quantum"], "Choose from XNNPACK, builtin"),
        (["--backend", "quantum"], "Unknown backend 'quantum'"),
        (["--backend", "ort-cpu"], "runs onnx bundles, not tflite"),
    ],
)
def test_rejects_invalid_options(bundles, cli, options, message):
    error = cli("profile", bundles("tflite"), *options).exception
    assert isinstance(error, NndvsError)
    assert message in str(error)


def test_invalid_delegate_library_has_no_traceback(bundles, tmp_path):
    text_file = tmp_path / "delegate.so"
    text_file.write_text("not a library")
    for library in (text_file, msgspec._core.__file__):
        result = run_nndvs("profile", bundles("tflite"), "--provider", library)
        assert result.returncode == 1 and "Choose another" in result.stderr
        assert "Traceback" not in result.stderr


def test_profiles_with_base_install(bundles):
    code = "import sys; sys.modules.update(torch=None, onnx=None); from nndvs.cli.main import main; main()"
    table = subprocess.check_output(
        [sys.executable, "-c", code, "profile", bundles("onnx"), *map(str, SMALL_WORKLOAD)], text=True
    )
    assert "ONNX Runtime: CPU" in table
    assert "MACs needs its extra" in table
