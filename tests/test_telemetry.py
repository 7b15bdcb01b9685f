"""No entry point lets a dependency report usage."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.video.media import make_video

# Python runs this in each process, batch children included. It exits before a regression could contact any host.
SITECUSTOMIZE = """
import os, sys

def check_import(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        if os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
            os._exit(99)
        open(os.environ["IMPORT_MARKER"], "w").close()

sys.addaudithook(check_import)
"""


def run_python(directory, *arguments, **variables):
    """The environment is not inherited: ONNX Runtime also disables its telemetry when it finds a CI variable."""
    search_path = os.pathsep.join([str(directory), str(Path(__file__).parents[1])])
    environment = {"HOME": str(directory / "home"), "PYTHONPATH": search_path, **variables}
    return subprocess.check_output([sys.executable, *arguments], cwd=directory, env=environment, text=True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "from nndvs import Stabilizer; Stabilizer(backend='ort-cpu')"],
        ["-m", "nndvs", "batch", "in", "-o", "out", "--mode", "live", "--backend", "ort-cpu"],
        # A Dask worker imports this module alone, and starts the child with its own environment.
        ["-c", "import nndvs.jobs.batch.task, onnxruntime"],
    ],
)
def test_onnx_runtime_stores_no_device_id(tmp_path, arguments):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (tmp_path / "home").mkdir()
    (tmp_path / "in").mkdir()
    make_video(tmp_path / "in/a.mp4", count=2)
    run_python(tmp_path, *arguments, IMPORT_MARKER="imported")
    assert (tmp_path / "imported").exists()
    assert list((tmp_path / "home").rglob("*")) == []


def test_hugging_face_telemetry_is_disabled_and_user_settings_win(tmp_path):
    code = (
        "import nndvs, os; from huggingface_hub import constants; "
        "print(os.environ['ORT_DISABLE_TELEMETRY'], constants.HF_HUB_DISABLE_TELEMETRY)"
    )
    assert run_python(tmp_path, "-c", code) == "1 True\n"
    assert run_python(tmp_path, "-c", code, ORT_DISABLE_TELEMETRY="0", HF_HUB_DISABLE_TELEMETRY="0") == "0 False\n"
