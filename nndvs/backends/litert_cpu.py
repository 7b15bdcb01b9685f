"""LiteRT's interpreter, on the CPU through XNNPACK."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Lock
from typing import Any

from nndvs.backends.base import Backend, Graph, Placement, Requirement, Tensors, find_missing_extra, serialize_calls
from nndvs.errors import require_extra

DELEGATE_OP = "DELEGATE"
_DELEGATE_NOTICE = b"INFO: Created TensorFlow Lite XNNPACK delegate for CPU."
_STDERR_DESCRIPTOR = 2
_MAX_PIPE_BYTES = 1 << 20
_stderr_lock = Lock()
_notice_filtered = Event()


class LiteRtCpu(Backend):
    name = "litert-cpu"
    label = "LiteRT"
    format = "tflite"
    arithmetic = "file"
    is_default = True

    def find_missing(self) -> list[Requirement]:
        return find_missing_extra("ai_edge_litert", "litert")

    def load_graph(self, path: Path, threads: int) -> Graph:
        return wrap_interpreter(open_interpreter(path, threads))

    def query_placement(self, path: Path) -> Placement:
        op_types = list_running_ops(open_interpreter(path, 1))
        refused_ops = [op_type for op_type in op_types if op_type != DELEGATE_OP]
        return Placement("XNNPACK", op_types.count(DELEGATE_OP), tuple(sorted(set(refused_ops))), len(refused_ops))


def open_interpreter(path: Path, threads: int, **options: Any) -> Any:
    """Return an `Interpreter` for the TFLite file at `path`. `options` are further arguments of its constructor."""
    with require_extra("litert"):
        from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=path.read_bytes(), num_threads=threads, **options)
    with _filter_delegate_notice():
        interpreter.allocate_tensors()
    return interpreter


@contextmanager
def _filter_delegate_notice() -> Iterator[None]:
    """Delay the process's stderr until the block ends, and remove a notice that LiteRT has no setting to disable.

    LiteRT prints it once per process. Later calls do nothing, because a subprocess that another thread starts in the
    block would inherit the pipe as its stderr, and get SIGPIPE.
    """
    # Without `sys.__stderr__`, the descriptor is closed, or belongs to another file.
    if sys.__stderr__ is None or _notice_filtered.is_set():
        yield
        return
    with _stderr_lock:
        read_descriptor, write_descriptor = os.pipe()
        os.set_blocking(read_descriptor, False)
        saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
        os.dup2(write_descriptor, _STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(saved_descriptor, _STDERR_DESCRIPTOR)
            with suppress(BlockingIOError):  # Nothing was written.
                lines = os.read(read_descriptor, _MAX_PIPE_BYTES).splitlines(keepends=True)
                other_lines = [line for line in lines if line.strip() != _DELEGATE_NOTICE]
                if other_lines != lines:
                    _notice_filtered.set()
                os.write(_STDERR_DESCRIPTOR, b"".join(other_lines))
            for descriptor in (saved_descriptor, read_descriptor, write_descriptor):
                os.close(descriptor)


def wrap_interpreter(interpreter: Any) -> Graph:
    """Allocate the tensors of `interpreter`, and return it as a graph."""
    interpreter.allocate_tensors()
    input_indices = {tensor["name"]: tensor["index"] for tensor in interpreter.get_input_details()}
    output_indices = {tensor["name"]: tensor["index"] for tensor in interpreter.get_output_details()}

    def run_graph(inputs: Tensors) -> Tensors:
        for name, index in input_indices.items():
            interpreter.set_tensor(index, inputs[name])
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in output_indices.items()}

    return serialize_calls(run_graph)


def list_running_ops(interpreter: Any) -> list[str]:
    """Return the type of each node that `interpreter` runs: `DELEGATE_OP` for a partition, or a builtin op."""
    interpreter.allocate_tensors()
    # The nodes that a delegate replaced are still listed, before the delegate's nodes.
    producers = {tensor: node for node in interpreter._get_ops_details() for tensor in node["outputs"]}
    pending_tensors = [output["index"] for output in interpreter.get_output_details()]
    op_types = {}
    while pending_tensors:
        if (node := producers.get(pending_tensors.pop())) and node["index"] not in op_types:
            op_types[node["index"]] = node["op_name"]
            pending_tensors.extend(node["inputs"])
    # A delegate unpacks constant weights itself, though it lists them as inputs.
    return [op_type for op_type in op_types.values() if op_type != "DEQUANTIZE"]
