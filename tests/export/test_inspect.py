"""`nndvs inspect`."""

import json
import shutil

import numpy as np
import pytest

from nndvs.backends.base import Requirement
from nndvs.backends.litert_arm64 import LiteRtArm64
from nndvs.backends.litert_cpu import LiteRtCpu
from nndvs.backends.litert_gpu import LiteRtGpu
from nndvs.bundle.reader import Bundle, hash_file
from nndvs.errors import BackendError, BundleError
from nndvs.export.inspection import inspect_bundle
from nndvs.export.tflite.rules import GPU, XNNPACK
from nndvs.runtime.loading import SHIPPED_BUNDLES
from tests.backends.availability import require_backend
from tests.cli.commands import run_cli, run_cli_checked
from tests.export.commands import get_error_line, run_nndvs
from tests.export.markers import LINUX_ONLY

LIVE_BUNDLE = SHIPPED_BUNDLES / "live"


def replace_graph(bundle_path, name, content):
    (bundle_path / name).write_bytes(content)
    manifest = json.loads((bundle_path / "manifest.json").read_text())
    manifest["sha256"][name] = hash_file(bundle_path / name)
    (bundle_path / "manifest.json").write_text(json.dumps(manifest))


def summarize_placements(graph):
    return [(item["accelerator"], item["origin"], item["fallback_op_count"]) for item in graph["placements"]]


@LINUX_ONLY
@pytest.mark.parametrize(("precision", "lookahead"), [("fp16", 0), ("fp16", 7), ("fp32", 0), ("w8", 0), ("int8", 0)])
def test_tflite_bundle_is_fully_delegated(bundles, precision, lookahead):
    for graph in inspect_bundle(bundles("tflite", precision, lookahead), ["litert-cpu"])["graphs"].values():
        assert sum(graph["ops"].values()) > 100
        assert graph["misplaced"] == []
        assert summarize_placements(graph) == [(XNNPACK, "compiler", 0), (GPU, "rules", 0)]


@LINUX_ONLY
def test_reports_unsupported_ops_from_compiler_and_rules(bundles, tmp_path):
    from nndvs.bundle.flatbuffer import Flatbuffer, schema

    bundle_path = shutil.copytree(bundles("tflite"), tmp_path / "bundle")
    flatbuffer = Flatbuffer((bundle_path / "smoother.tflite").read_bytes())
    warp = flatbuffer.graph.outputs[0]
    shape = list(flatbuffer.get_shape(warp))
    gathered = flatbuffer.add_tensor(shape)
    sliced = flatbuffer.add_tensor((1, 1, 1, shape[3]))
    indices, *slice_parameters = (
        flatbuffer.add_constant(np.array(values, np.int32)) for values in ([[0]], [0] * 4, shape, [1, 1, 2, 1])
    )
    flatbuffer.graph.operators += [
        flatbuffer.make_op("GATHER_ND", [warp, indices], gathered),
        flatbuffer.make_op("STRIDED_SLICE", [gathered, *slice_parameters], sliced, schema.StridedSliceOptionsT()),
    ]
    flatbuffer.graph.outputs.append(sliced)
    gather_name = flatbuffer.get_name(gathered)
    slice_name = flatbuffer.get_name(sliced)
    replace_graph(bundle_path, "smoother.tflite", flatbuffer.to_bytes())

    arguments = ("inspect", bundle_path, "--backend", "litert-cpu")
    graph = json.loads(run_cli_checked(*arguments, "--json").stdout)["graphs"]["smoother"]
    assert [(item["accelerator"], item["origin"], item["op"], item["name"]) for item in graph["misplaced"]] == [
        (GPU, "rules", "GATHER_ND", gather_name),
        (XNNPACK, "rules", "GATHER_ND", gather_name),
        (XNNPACK, "rules", "STRIDED_SLICE", slice_name),
    ]
    assert summarize_placements(graph) == [(XNNPACK, "compiler", 2), (GPU, "rules", 1)]
    text = run_cli_checked(*arguments).stdout
    assert "smoother on XNNPACK [compiler, litert-cpu]: ops that leave it: 2 (GATHER_ND, STRIDED_SLICE)" in text
    assert f"smoother on {GPU} [rules]: ops that leave it: 1 (GATHER_ND)" in text
    assert f"smoother/{gather_name}: GATHER_ND(float32{shape}" in text
    assert "shrinkAxisMask=0" in text
    assert "gpu_compatibility.cc" in text


@LINUX_ONLY
def test_falls_back_to_rules_without_working_compiler(bundles, monkeypatch):
    def fail_to_compile(self, path):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(LiteRtCpu, "query_placement", fail_to_compile)
    for backend_class in (LiteRtGpu, LiteRtArm64):
        monkeypatch.setattr(backend_class, "find_missing", lambda self: [Requirement("a driver")])
    report = inspect_bundle(bundles("tflite"))
    assert summarize_placements(report["graphs"]["smoother"]) == [(GPU, "rules", 0), (XNNPACK, "rules", 0)]
    assert "no kernel" in report["skipped_backends"]["litert-cpu"]
    assert "needs a driver" in report["skipped_backends"]["litert-gpu"]
    with pytest.raises(BackendError, match="no kernel"):
        inspect_bundle(bundles("tflite"), ["litert-cpu"])


def test_queries_compiler_in_worker_process(bundles):
    require_backend("ort-webgpu")
    for graph in inspect_bundle(bundles("onnx", "fp16"), ["ort-webgpu"])["graphs"].values():
        assert summarize_placements(graph) == [("WebGpuExecutionProvider", "compiler", 0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backend", "ort-cpu"], "cannot report a placement"),
        (["--backend", "litert-cpu"], "runs tflite bundles"),
        (["--backend", "qnn-htp", "--rules-only"], "conflicts"),
    ],
)
def test_rejects_invalid_backend(options, message):
    assert message in get_error_line(run_cli("inspect", LIVE_BUNDLE, *options))


def test_float32_ops_leave_neural_engine(bundles):
    graph = inspect_bundle(bundles("coreml", "fp32"), [])["graphs"]["smoother"]
    assert sum("float32" in item["problem"] for item in graph["misplaced"]) == sum(graph["ops"].values())


def test_fp16_coreml_bundle_stays_on_neural_engine_despite_casts(bundles):
    for graph in inspect_bundle(bundles("coreml"), [])["graphs"].values():
        assert graph["ops"]["cast"] > 0
        assert graph["misplaced"] == []


def test_float_graph_of_int8_bundle_is_not_labeled_int8(bundles):
    text = run_cli_checked("inspect", bundles("onnx", "int8"), "--rules-only").stdout
    assert "estimator (onnx int8," in text
    assert "smoother (onnx float," in text


def test_lists_every_tensor():
    text = run_cli_checked("inspect", LIVE_BUNDLE, "--rules-only").stdout
    for spec in Bundle.open(LIVE_BUNDLE).manifest.contract.graph_specs.values():
        assert all(name in text and str(list(shape)) in text for name, shape in spec.get_shapes().items())


def test_missing_extra_reports_install_command():
    assert '".[onnx]"' in get_error_line(run_nndvs("inspect", LIVE_BUNDLE, without=["onnx"]))


def test_rejects_unparsable_graph(tmp_path):
    bundle_path = shutil.copytree(LIVE_BUNDLE, tmp_path / "bundle")
    replace_graph(bundle_path, "smoother.onnx", b"not a graph")
    with pytest.raises(BundleError, match="Cannot read the graphs"):
        inspect_bundle(bundle_path)
