"""Runs one graph in a child process, which isolates the engine's environment variables, log output and crashes.

The child runs the backend's module as a script. Each message on its stdin and stdout is one line of JSON, followed
by the bytes of the tensors that the line lists.
"""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from threading import Lock
from typing import IO, Any

from nndvs.backends.base import Backend, Graph, Placement, Tensors
from nndvs.errors import BackendError

_PACKAGE_PARENT = Path(__file__).parents[2]
# The package's parent goes last in sys.path: it may be a site-packages directory for another processor.
_BOOTSTRAP = "import runpy, sys; sys.path.append(sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), None, '__main__')"
# A single graph ends with these ops, which XNNPACK lacks. They round nothing, so other kernels give the same result.
RESET_OPS = frozenset(["LESS", "SELECT_V2"])
_LOG_TAIL_LENGTH = 400
_LOGGED_ERROR = re.compile(r"^(?:ERROR:|E\d{4} .*?\]) (.*)", re.MULTILINE)


def _write_message(stream: IO[bytes], fields: Mapping[str, Any], tensors: Tensors) -> None:
    specs = {name: (tensor.dtype.str, tensor.shape) for name, tensor in tensors.items()}
    stream.write(json.dumps({**fields, "tensors": specs}).encode() + b"\n")
    for tensor in tensors.values():
        stream.write(tensor.tobytes())
    stream.flush()


def _read_message(stream: IO[bytes]) -> tuple[dict[str, Any], Tensors]:
    import numpy as np

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    fields = json.loads(line)
    tensors: Tensors = {}
    for name, (dtype, shape) in fields.pop("tensors").items():
        byte_count = np.dtype(dtype).itemsize * math.prod(shape)
        content = stream.read(byte_count)
        if len(content) != byte_count:
            raise EOFError
        tensors[name] = np.frombuffer(content, dtype).reshape(shape).copy()
    return fields, tensors


def _read_text(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace")


def get_module_arguments(module_name: str) -> list[str]:
    """Return the Python arguments that run this package's module `module_name` as a script."""
    return ["-P", "-c", _BOOTSTRAP, str(_PACKAGE_PARENT), module_name]


def _start_python(
    module_name: str, python_command: Sequence[str], environment: Mapping[str, str], log: IO[bytes], stack: ExitStack
) -> subprocess.Popen[bytes]:
    """Run the module `module_name` with piped stdin and stdout. Closing `stack` kills the process.

    `environment` is added to this process's variables, and `log` receives stderr. On Linux the kernel ends the child
    when this process ends, even by SIGKILL; elsewhere a worker exits at the end of its stdin.
    """
    read_descriptor, write_descriptor = os.pipe()
    stack.callback(os.close, write_descriptor)
    try:
        process = subprocess.Popen(
            [*python_command, *get_module_arguments(module_name)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, **environment},
            pass_fds=[read_descriptor] if sys.platform == "linux" else [],
        )
        stack.enter_context(suppress(BrokenPipeError))  # closing stdin flushes it
        stack.enter_context(process)
        stack.callback(process.kill)
        if sys.platform == "linux":
            import fcntl

            # The kernel sends the child SIGIO, which is fatal, when the pipe's write end closes. PR_SET_PDEATHSIG
            # would also fire when the thread that loaded the graph exits.
            fcntl.fcntl(read_descriptor, fcntl.F_SETOWN, process.pid)
            fcntl.fcntl(read_descriptor, fcntl.F_SETFL, os.O_ASYNC)
    finally:
        os.close(read_descriptor)
    return process


class Worker:
    """The parent's handle on a child process. The process ends when the handle is closed or garbage-collected."""

    placement: Placement  # of its graph, once that is loaded

    def __init__(self, backend: "WorkerBackend", path: Path) -> None:
        self._failure_prefix = f"Backend '{backend.name}' cannot run {path}"
        self._lock = Lock()
        stack = ExitStack()
        self.close = weakref.finalize(self, stack.close)
        self._log = stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        try:
            self._process = _start_python(
                type(backend).__module__, backend.get_python_command(), backend.get_environment(), self._log, stack
            )
        except OSError as error:
            raise self._create_error(f"its worker process does not start: {error}") from error

    def __call__(self, inputs: Tensors) -> Tensors:
        return self.send_request({"action": "run"}, inputs)[1]

    def send_request(self, fields: Mapping[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
        """Send one message and return the reply. Raises `BackendError` if the engine fails or its process ends."""
        assert self._process.stdin and self._process.stdout
        with self._lock:
            if not self.close.alive:
                raise self._create_error("its worker process has ended")
            try:
                _write_message(self._process.stdin, fields, tensors)
                reply, outputs = _read_message(self._process.stdout)
            except (EOFError, BrokenPipeError) as error:
                status = self._process.wait()
                cause = f"its worker process ended with status {status}. {_read_text(self._log)[-_LOG_TAIL_LENGTH:]}"
                self.close()
                raise self._create_error(cause) from error
            except BaseException:
                self.close()  # the unread reply would answer the next request
                raise
        if "error" in reply:
            raise self._create_error(reply["error"])
        return reply, outputs

    def _create_error(self, cause: str) -> BackendError:
        cause = " ".join(cause.split()).rstrip(".")
        return BackendError(f"{self._failure_prefix}: {cause}. `nndvs backends` lists the other backends.")


class WorkerBackend(Backend):
    """A backend whose engine runs in a child process. Its module calls `serve_requests` when run as a script."""

    def get_python_command(self) -> list[str]:
        """Return the command that starts the child's Python interpreter."""
        return [sys.executable]

    def get_environment(self) -> dict[str, str]:
        """Return the environment variables to set in the child."""
        return {}

    def load_graph(self, path: Path, threads: int) -> Graph:
        worker = Worker(self, path)
        try:
            reply, _ = worker.send_request({"action": "load", "path": str(path), "threads": threads}, {})
        except BackendError:
            worker.close()
            raise
        worker.placement = _parse_placement(reply)
        return worker

    def query_placement(self, path: Path) -> Placement:
        worker = Worker(self, path)
        try:
            reply, _ = worker.send_request({"action": "place", "path": str(path), "threads": 1}, {})
        finally:
            worker.close()
        return _parse_placement(reply)


def _parse_placement(reply: Mapping[str, Any]) -> Placement:
    fields = reply["placement"]
    return Placement(**fields | {"refused_ops": tuple(fields["refused_ops"])})


def read_worker_log() -> str:
    """In a worker process, return all that it has written to stderr."""
    with os.fdopen(os.dup(2), "rb") as log:
        return _read_text(log)


def serve_requests(compile_graph: Callable[[Path, int], tuple[Graph | None, Placement]]) -> None:
    """Answer the parent's requests until stdin ends.

    `compile_graph` takes a graph's path and a thread count. It may return no graph if the placement has refused ops.
    """
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # engines also log to stdout
    graph = None
    with suppress(EOFError):
        while True:
            request, inputs = _read_message(sys.stdin.buffer)
            reply: dict[str, Any] = {}
            outputs: Tensors = {}
            try:
                if request["action"] == "run":
                    assert graph
                    outputs = graph(inputs)
                else:
                    graph, placement = compile_graph(Path(request["path"]), request["threads"])
                    reply = {"placement": asdict(placement)}
                    if request["action"] == "load":
                        _refuse_fallback(graph, placement)
            except BackendError as error:
                reply = {"error": str(error)}
            except Exception as error:  # each engine has error types of its own, and some only log the cause
                reply = {"error": "; ".join([str(error), *_LOGGED_ERROR.findall(read_worker_log())[-2:]])}
            _write_message(replies, reply, outputs)


def _refuse_fallback(graph: Graph | None, placement: Placement) -> None:
    if placement.fallback_op_count and not (graph and RESET_OPS.issuperset(placement.refused_ops)):
        raise BackendError(
            f"{placement.accelerator} refuses {', '.join(placement.refused_ops)}, "
            f"so {placement.fallback_op_count} ops would fall back to the default CPU kernels"
        )
