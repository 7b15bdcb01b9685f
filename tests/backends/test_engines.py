"""Each installed engine, on graphs of a few ops."""

import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from nndvs.errors import BackendError
from tests.backends.availability import require_backend
from tests.backends.graphs import SHAPE, write_onnx, write_tflite

WORKER_BACKENDS = ["litert-gpu", "litert-arm64", "qnn-htp", "ort-webgpu"]


def write_graph(backend, directory, *, onnx_ops, tflite_ops):
    if backend.format == "onnx":
        return write_onnx(directory / "graph.onnx", onnx_ops)
    return write_tflite(directory / "graph.tflite", tflite_ops)


def create_inputs(value):
    return {"x": np.full(SHAPE, value, np.float32)}


@pytest.mark.parametrize("name", ["ort-cpu", "litert-cpu", *WORKER_BACKENDS])
def test_graph_is_thread_safe_and_computes_in_declared_arithmetic(name, tmp_path, capfd):
    backend = require_backend(name)
    path = write_graph(backend, tmp_path, onnx_ops=["Abs", "Sqrt"], tflite_ops=["ABS", "SQRT"])
    with ThreadPoolExecutor(1) as pool:  # the graph outlives the thread that loaded it
        graph = pool.submit(backend.load_graph, path, 1).result()
    roots = np.arange(1, 13)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(graph, (create_inputs(-(root**2)) for root in roots)))
    assert [output["y"].mean() for output in outputs] == pytest.approx(roots, rel=2e-3)
    result = graph(create_inputs(2))["y"]
    assert (result.shape, result.dtype) == (SHAPE, np.float32)
    relative_error = abs(result / np.sqrt(2) - 1).max()
    assert 1e-5 < relative_error < 2e-3 if backend.arithmetic == "fp16" else relative_error < 1e-6
    if name in WORKER_BACKENDS:
        assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", WORKER_BACKENDS)
def test_refused_op_is_reported_and_never_runs_on_cpu(name, tmp_path):
    backend = require_backend(name)
    path = write_graph(
        backend, tmp_path, onnx_ops=["Abs", "Shrink", "Abs"], tflite_ops=["ABS", "L2_NORMALIZATION", "ABS"]
    )
    op_type = "Shrink" if backend.format == "onnx" else "L2_NORMALIZATION"
    placement = backend.query_placement(path)
    assert placement.refused_ops == (op_type,) and placement.fallback_op_count >= 1
    with pytest.raises(BackendError, match=f"'{name}' cannot run .* refuses {op_type}"):
        backend.load_graph(path, 1)


def test_arm64_kernels_flush_subnormal_results(tmp_path):
    graph = require_backend("litert-arm64").load_graph(write_tflite(tmp_path / "graph.tflite", ["SQUARE", "SQRT"]), 1)
    assert (graph(create_inputs(2.0**-6))["y"] == 2.0**-6).all()
    assert not graph(create_inputs(2.0**-8))["y"].any()  # its square is below 2**-14


def test_worker_that_dies_raises_backend_error(tmp_path):
    graph = require_backend("ort-webgpu").load_graph(write_onnx(tmp_path / "graph.onnx", ["Abs"]), 1)
    graph._process.kill()
    for _ in range(2):
        with pytest.raises(BackendError, match=r"worker process (has )?ended"):
            graph(create_inputs(1))


def test_worker_ends_with_its_graph(tmp_path):
    graph = require_backend("ort-webgpu").load_graph(write_onnx(tmp_path / "graph.onnx", ["Abs"]), 1)
    worker = psutil.Process(graph._process.pid)
    del graph
    assert not worker.is_running()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker ends with its stdin")
def test_worker_ends_when_its_parent_is_killed(tmp_path):
    require_backend("litert-arm64")
    code = (
        "import pathlib, sys; from nndvs.backends.registry import get_backend;"
        "graph = get_backend('litert-arm64').load_graph(pathlib.Path(sys.argv[1]), 1);"
        "print(graph._process.stdin.fileno(), graph._process.stdout.fileno(), flush=True); input()"
    )
    command = [sys.executable, "-c", code, write_tflite(tmp_path / "graph.tflite", ["ABS"])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        descriptors = map(int, parent.stdout.readline().split())
        stdin_path, stdout_path = (Path(f"/proc/{parent.pid}/fd/{descriptor}") for descriptor in descriptors)
        # Like a worker in a long computation, this one never sees the end of its stdin.
        with stdin_path.open("wb"), stdout_path.open("rb") as stdout:
            parent.kill()
            assert select.select([stdout], [], [], 60)[0] and stdout.read() == b""
