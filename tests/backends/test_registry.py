import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from nndvs.backends import vulkan
from nndvs.backends.base import is_arm64_host
from nndvs.backends.installation import SETUP_SCRIPT
from nndvs.backends.registry import BACKENDS, select_backend
from nndvs.bundle.reader import Bundle
from nndvs.cli.main import app
from nndvs.errors import BackendError
from nndvs.runtime.loading import SHIPPED_BUNDLES

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the setup script is for Linux")


@pytest.fixture
def empty_installation(tmp_path, monkeypatch):
    monkeypatch.setenv("NNDVS_ENGINES", str(tmp_path))
    monkeypatch.setattr(vulkan, "has_hardware_gpu", lambda: False)


def test_listing_backends_imports_no_engine():
    code = (
        "import sys; from nndvs.backends.registry import BACKENDS; [backend.find_missing() for backend in BACKENDS];"
        "print(*{'numpy', 'onnxruntime', 'ai_edge_litert', 'coremltools'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@linux_only
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tpu", "Unknown backend 'tpu'. Choose from ort-cpu, .*coreml-replay"),
        ("litert-gpu", "runs tflite bundles, not onnx. Choose from ort-cpu, ort-cuda, ort-webgpu, qnn-htp"),
        ("ort-webgpu", "needs a GPU .*run: bash .*setup_engines.sh"),
        ("qnn-htp", rf"run: '?{re.escape(sys.executable)}'? -m pip install 'nndvs\[qnn\]'"),
    ],
)
def test_unusable_backend_is_named_with_its_remedy(name, expected, empty_installation, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    with pytest.raises(BackendError, match=expected):
        Bundle.open(SHIPPED_BUNDLES / "live").load(backend=name)


def test_engine_that_fails_to_import_is_not_damaged_bundle(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(BackendError, match="does not load"):
        Bundle.open(SHIPPED_BUNDLES / "live").load()


@linux_only
def test_each_format_has_default_backend():
    names = [select_backend(format, []).name for format in ("onnx", "tflite", "coreml")]
    assert names == ["ort-cpu", "litert-cpu", "coreml-replay"]


@linux_only
def test_command_lists_every_backend_and_setup_command(empty_installation):
    records = json.loads(CliRunner().invoke(app, ["backends", "--json"]).stdout)["backends"]
    records = {record["name"]: record for record in records}
    assert list(records) == [backend.name for backend in BACKENDS]
    assert records["ort-cpu"]["available"] and not records["ort-cpu"]["emulated"]
    assert records["litert-gpu"]["emulated"] and not records["litert-gpu"]["available"]
    assert records["litert-arm64"]["available"] == is_arm64_host()
    [requirement] = records["litert-gpu"]["missing"]
    assert shlex.split(requirement["command"]) == ["bash", str(SETUP_SCRIPT)]
    assert requirement["command"] in CliRunner().invoke(app, ["backends"]).stdout


def run_setup_script(directory):
    """Run it with only the system tools on PATH, so that it can download nothing."""
    (tool_directory := directory / "bin").mkdir()
    for tool in ("bash", "cat", "flock", "mkdir", "realpath", "rm", "touch", "uname"):
        (tool_directory / tool).symlink_to(shutil.which(tool))
    environment = {"PATH": str(tool_directory), "NNDVS_ENGINES": str(directory)}
    return subprocess.run(["bash", SETUP_SCRIPT], env=environment, capture_output=True, text=True)


@linux_only
def test_setup_script_keeps_directory_that_it_did_not_create(tmp_path):
    (tmp_path / "vulkan").mkdir()
    (tmp_path / "vulkan/notes.txt").write_text("content")
    result = run_setup_script(tmp_path)
    assert result.returncode == 1 and "Set NNDVS_ENGINES" in result.stderr
    assert (tmp_path / "vulkan/notes.txt").read_text() == "content"


@linux_only
def test_setup_script_names_micromamba_if_it_is_missing(tmp_path):
    result = run_setup_script(tmp_path)
    assert result.returncode == 1
    assert result.stderr == "Error: micromamba is not on PATH. Install micromamba, then run this again.\n"
