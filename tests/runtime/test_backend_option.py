"""`Stabilizer(backend=...)` and `nndvs stabilize --backend`."""

import subprocess
import sys

import numpy as np
import pytest

from nndvs import ArgumentError, BackendError, Stabilizer
from nndvs.backends.ort_cpu import OrtCpu
from nndvs.backends.registry import BACKENDS
from nndvs.runtime.loading import load_graphs
from nndvs.synthetic.clip import generate_frames
from nndvs.video import count_frames, write_video
from tests.backends.availability import require_backend

FRAMES = list(generate_frames(3, 128, 72))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "input.mp4"
    write_video(path, FRAMES, 30)
    return path


class RecordingBackend(OrtCpu):
    """ONNX Runtime under another name. It records the files whose graphs it runs."""

    name = "recording"
    is_default = False

    def __init__(self):
        self.calls = []

    def load_graph(self, path, threads):
        graph = super().load_graph(path, threads)

        def run_graph(inputs):
            self.calls.append(path.stem)
            return graph(inputs)

        return run_graph


@pytest.mark.parametrize(
    ("mode", "graph_name"),
    [("live", "smoother"), ("buffered", "smoother"), ("offline", "estimator"), ("rgb", "regressor")],
)
def test_every_mode_runs_on_named_backend(cli, video, tmp_path, monkeypatch, mode, graph_name):
    backend = RecordingBackend()
    monkeypatch.setattr("nndvs.backends.registry.BACKENDS", (*BACKENDS, backend))
    result = cli("stabilize", video, "-o", tmp_path / "output.mp4", "--mode", mode, "--backend", backend.name)
    assert result.exit_code == 0, repr(result.exception)
    assert backend.calls.count(graph_name) > len(FRAMES)  # Loading makes one more call.
    assert count_frames(tmp_path / "output.mp4") == len(FRAMES)


def test_stabilizer_runs_on_worker_backend():
    backend = require_backend("ort-webgpu")
    actual = Stabilizer(backend=backend.name)
    expected = Stabilizer()
    for frame in FRAMES:
        actual.process(frame)
        expected.process(frame)
    assert actual.graphs.backend == backend.label
    assert np.abs(actual.mesh - expected.mesh).max() * 1920 < 0.05


@pytest.mark.parametrize("mode", ["live", "buffered"])
def test_default_engine_is_litert_and_agrees_with_onnx_runtime(mode):
    actual = Stabilizer(mode=mode)
    expected = Stabilizer(mode=mode, backend="ort-cpu")
    for frame in generate_frames(12, 256, 144):
        actual.process(frame)
        expected.process(frame)
    assert (actual.graphs.backend, expected.graphs.backend) == ("LiteRT", "ONNX Runtime")
    assert np.abs(actual.mesh - expected.mesh).max() * 1920 < 0.05


def test_unet_ships_only_for_onnx_runtime():
    assert Stabilizer(smoother="unet").graphs.backend == "ONNX Runtime"
    with pytest.raises(BackendError, match="nndvs-export tflite -o tflite-bundle --smoother unet"):
        Stabilizer(smoother="unet", backend="litert-cpu")


def test_loading_litert_prints_nothing_and_keeps_other_output():
    code = (
        "import os, nndvs; from nndvs.backends.litert_cpu import _filter_delegate_notice; nndvs.Stabilizer()\n"
        "with _filter_delegate_notice(): os.write(2, b'during ')\n"
        "os.write(2, b'after')"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b"during after"


@pytest.mark.parametrize(
    ("options", "export_options"),
    [({}, ""), ({"mode": "buffered"}, " --lookahead 7"), ({"smoother": "unet"}, " --smoother unet")],
)
def test_backend_without_shipped_bundle_gives_export_command(cli, video, tmp_path, options, export_options):
    command = f"`nndvs-export coreml -o coreml-bundle{export_options}`"
    with pytest.raises(BackendError, match=command):
        Stabilizer(backend="coreml-replay", **options)
    arguments = [f"--{name}={value}" for name, value in options.items()]
    error = cli("stabilize", video, "-o", tmp_path / "output.mp4", "--backend", "coreml-replay", *arguments).exception
    assert command in str(error)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backend", "quantum"], "Unknown backend 'quantum'"),
        (["--backend", "litert-cpu", "--mode", "rgb"], "runs tflite bundles, not onnx"),
        (["--backend", "ort-cpu", "--mode", "rgb", "--device", "cuda"], "selects backend 'ort-cuda', not 'ort-cpu'"),
    ],
)
def test_rejects_unusable_backend(cli, video, tmp_path, options, message):
    assert message in str(cli("stabilize", video, "-o", tmp_path / "output.mp4", *options).exception)
    assert not any(tmp_path.iterdir())


def test_rejects_backend_for_loaded_graphs():
    with pytest.raises(ArgumentError, match="needs a bundle directory"):
        Stabilizer(load_graphs(None), backend="ort-cpu")
