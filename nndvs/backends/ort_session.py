"""ONNX Runtime's sessions, as all its backends use them."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nndvs.backends.base import Graph, Placement
from nndvs.errors import BackendError

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"


def _create_options(threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors arrive as exceptions
    # Idle threads that spin would take cores from a video encoder.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def open_session(model: Path | bytes, threads: int, provider: str = CPU_PROVIDER) -> Any:
    """Return an `InferenceSession` for `model` on the built-in execution provider `provider`."""
    import onnxruntime

    # TF32 would round the geometry to 10 bits.
    settings = {"use_tf32": "0"} if provider == CUDA_PROVIDER else {}
    return onnxruntime.InferenceSession(model, _create_options(threads), [provider], [settings], enable_fallback=0)


def open_plugin_session(path: Path, threads: int, plugin: Any, settings: Mapping[str, str]) -> Any:
    """Return an `InferenceSession` on the provider of the package `plugin`, with the provider options `settings`.

    Call it once in a process. Raises `BackendError` if the provider finds no device.
    """
    import onnxruntime

    provider = plugin.get_ep_name()
    onnxruntime.register_execution_provider_library(provider, plugin.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider]
    if not devices:
        raise BackendError(f"{provider} finds no device")
    options = _create_options(threads)
    options.add_provider_for_devices(devices[:1], dict(settings))
    return onnxruntime.InferenceSession(path, options, enable_fallback=0)


def wrap_session(session: Any) -> Graph:
    """Return `session` as a graph. ONNX Runtime allows concurrent calls."""
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def list_assigned_ops(session: Any) -> list[tuple[str, list[str]]]:
    """Return each subgraph's provider and op types. `get_providers` also lists providers that take no node."""
    return [
        (subgraph.ep_name, [node.op_type for node in subgraph.get_nodes()])
        for subgraph in session.get_provider_graph_assignment_info()
    ]


def read_placement(session: Any, provider: str, *, fuses_partitions: bool) -> Placement:
    """Return what `provider` took of `session`. Unless it `fuses_partitions`, it reports one subgraph for each node."""
    subgraphs = list_assigned_ops(session)
    refused_ops = Counter(op_type for name, op_types in subgraphs if name != provider for op_type in op_types)
    partition_count: int | None = sum(name == provider for name, _ in subgraphs)
    if partition_count and not fuses_partitions:
        partition_count = None if refused_ops else 1
    return Placement(provider, partition_count, tuple(sorted(refused_ops)), refused_ops.total())
