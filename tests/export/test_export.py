"""The export command: its summary, its option and output checks, and its verification."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch

from nndvs.bundle.reader import Bundle
from nndvs.errors import NndvsError, OutputError, ToleranceError
from nndvs.export.bundle import export_bundle
from nndvs.export.destination import check_destination
from nndvs.export.onnx import convert as onnx_converter
from nndvs.models.smoothers.base import Smoother
from nndvs.models.trace import hash_network
from nndvs.models.weights import load_smoother, save_weights
from nndvs.reporting.bundle import build_export_tables
from nndvs.runtime.loading import SHIPPED_BUNDLES
from tests.cli.commands import run_cli
from tests.evaluation.phone_results import write_bundled_result
from tests.export.commands import get_error_line, run_nndvs


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def inject_converter_fault(monkeypatch, transform):
    """Make the ONNX converter write the network and config that `transform` returns for its arguments."""
    write_graph = onnx_converter.write_graph

    def write_faulty_graph(network, path, config):
        network, config = transform(network, config)
        write_graph(network, path, config)

    monkeypatch.setattr(onnx_converter, "write_graph", write_faulty_graph)


@pytest.fixture
def existing_bundle(tmp_path):
    return shutil.copytree(SHIPPED_BUNDLES / "live", tmp_path / "bundle", ignore=shutil.ignore_patterns("phones"))


def test_command_replaces_bundle_and_prints_only_summary(existing_bundle, data_directory):
    stored_result = write_bundled_result(existing_bundle).read_bytes()
    result = run_nndvs("onnx", "-o", existing_bundle, "--lookahead", "7", "--force", entry="export_main")
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) < 15
    assert re.search(r"ONNX Runtime .* 0\.000 of 0\.05", result.stdout)
    assert Bundle.open(existing_bundle).manifest.contract.lookahead == 7
    assert [path.read_bytes() for path in data_directory.rglob("*.json")] == [stored_result]
    assert list(existing_bundle.parent.iterdir()) == [existing_bundle]
    check_destination(existing_bundle, force=True)  # a new bundle, with its reference weights, can be replaced too


def test_failed_verification_leaves_output_unchanged(existing_bundle, monkeypatch):
    modified_smoother = load_smoother()
    with torch.no_grad():
        modified_smoother.mode_gains[..., -1] += 0.2
    inject_converter_fault(
        monkeypatch, lambda network, config: (modified_smoother if isinstance(network, Smoother) else network, config)
    )
    original_files = read_files(existing_bundle.parent)
    with pytest.raises(ToleranceError, match=r"differ from PyTorch: p99 .*ONNX Runtime"):
        export_bundle("onnx", existing_bundle, force=True)
    assert read_files(existing_bundle.parent) == original_files

    # The same graph passes against the modified weights, and the bundle then carries those, as private as their file.
    weights_path = existing_bundle.parent / "modified.safetensors"
    save_weights(modified_smoother, weights_path, {})
    weights_path.chmod(0o600)
    modified_smoother = load_smoother(weights_path)
    bundle = export_bundle("onnx", existing_bundle, smoother_weights=weights_path, force=True).bundle
    assert hash_network(load_smoother(bundle.reference_paths["smoother"])) == hash_network(modified_smoother)
    assert not any(path.stat().st_mode & 0o077 for path in [existing_bundle, *existing_bundle.rglob("*")])


def test_rejects_quantizer_that_ignores_plan(tmp_path, monkeypatch):
    inject_converter_fault(monkeypatch, lambda network, config: (network, replace(config, quantized_layers=())))
    with pytest.raises(NndvsError, match="made 0 weights and 0 MACs int8"):
        export_bundle("onnx", tmp_path / "bundle", precision="int8")
    assert not list(tmp_path.iterdir())


def test_rejects_unreachable_tolerance(tmp_path):
    with pytest.raises(ToleranceError, match=r"No layer .* Raise --max-error-px"):
        export_bundle("onnx", tmp_path / "bundle", precision="int8", max_error_px=1e-7)
    assert not list(tmp_path.iterdir())


def test_tighter_tolerance_quantizes_fewer_layers_and_summary_shows_baseline(bundles, tmp_path):
    result = export_bundle("onnx", tmp_path / "bundle", precision="int8", max_error_px=0.15)
    default_layers = json.loads((bundles("onnx", "int8") / "quantization.json").read_text())["layers"]
    assert 0 < len(result.plan.int8_names) < sum(layer["int8"] for layer in default_layers)
    assert all(check.error.p99_px <= 0.15 for check in result.checks if check.backend == "ONNX Runtime")
    cost_table, check_table = build_export_tables(result)
    assert [row[:2] for row in cost_table.rows] == [["estimator", "int8"], ["estimator", "fp32"], ["smoother", "float"]]
    assert all(float(row[-1]) > 0 for row in cost_table.rows)
    assert "The smoother stays float, so int8 gains nothing for it." in cost_table.notes
    assert [row[0] for row in check_table.rows] == ["ONNX Runtime", "fp16 simulation", "ONNX Runtime"]


def test_existing_bundle_requires_force(existing_bundle):
    assert "--force" in get_error_line(run_cli("export", "onnx", "-o", existing_bundle))


@pytest.mark.parametrize(
    "names",
    [["notes.txt"], ["manifest.json"], ["manifest.json", "index.html"], ["estimator.onnx"], ["golden/golden.json"]],
)
def test_force_preserves_non_bundle_directory(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    with pytest.raises(OutputError, match="is not a bundle"):
        export_bundle("onnx", tmp_path, force=True)
    assert len(read_files(tmp_path)) == len(names)


@pytest.mark.parametrize("name", ["estimator.safetensors", ".git", "golden/notes.txt", "reference/tuned.safetensors"])
def test_force_preserves_bundle_with_unexpected_entry(existing_bundle, name):
    (existing_bundle / name).parent.mkdir(exist_ok=True)
    (existing_bundle / name).write_text("user data")
    with pytest.raises(OutputError, match=f"unexpected entry '{name}'"):
        export_bundle("onnx", existing_bundle, force=True)
    assert (existing_bundle / name).read_text() == "user data"


def test_force_preserves_file_and_current_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OutputError, match="the current directory"):
        export_bundle("onnx", ".", force=True)
    (tmp_path / "file").write_text("user data")
    with pytest.raises(OutputError, match="not a directory"):
        export_bundle("onnx", "file", force=True)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("bundle", {}, "Unknown format 'bundle'. Choose coreml, tflite or onnx"),
        ("onnx", {"precision": "int4"}, "Unknown precision"),
        ("onnx", {"min_ios": 17}, "is for Core ML"),
        ("coreml", {"min_ios": 15}, "must be 16, 17, 18 or 26"),
        ("coreml", {"min_ios": 16, "precision": "int8"}, "must be 17, 18 or 26"),
        ("onnx", {"max_error_px": 2}, "Add --precision w8 or int8"),
        ("onnx", {"precision": "int8", "max_error_px": float("nan")}, "above 0"),
        ("onnx", {"precision": "w8", "max_error_px": 0}, "above 0"),
        ("onnx", {"lookahead": 3}, "Choose 0 or 7"),
        ("onnx", {"estimator_weights": SHIPPED_BUNDLES / "live/manifest.json"}, "Cannot read"),
    ],
)
def test_rejects_invalid_options(tmp_path, format, options, message):
    with pytest.raises(NndvsError, match=message):
        export_bundle(format, tmp_path / "bundle", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("format", "missing_packages"),
    [
        ("onnx", ["torch", "onnx", "onnxscript"]),
        ("coreml", ["torch", "coremltools"]),
        ("tflite", ["torch", "litert_torch", "ai_edge_litert"]),
    ],
)
def test_missing_extra_reports_install_command(tmp_path, format, missing_packages):
    line = get_error_line(run_nndvs(format, "-o", tmp_path / "bundle", entry="export_main", without=missing_packages))
    assert line.endswith(f'pip install -c constraints.txt ".[{format}]"') or "Linux only" in line
