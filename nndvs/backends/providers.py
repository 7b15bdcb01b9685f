"""The engine configurations that `nndvs profile` times: a backend, or one provider or delegate of its engine."""

import ctypes
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nndvs.backends.base import Backend, Graph
from nndvs.backends.coreml import CoreMl
from nndvs.backends.litert_cpu import DELEGATE_OP, LiteRtCpu, list_running_ops, open_interpreter, wrap_interpreter
from nndvs.backends.ort_cpu import OrtCpu
from nndvs.backends.ort_cuda import OrtCuda
from nndvs.backends.ort_session import list_assigned_ops, open_session, wrap_session
from nndvs.backends.registry import get_backend
from nndvs.errors import BackendError, require_extra

ALL = "all"
_ONNX_SUFFIX = "ExecutionProvider"
_XNNPACK = "XNNPACK"
_BUILTIN = "builtin"
_LIBRARY_SUFFIXES = (".so", ".dylib")


@dataclass(frozen=True)
class Provider:
    """Runs `backend` unchanged. The subclasses run the provider `name` of its engine, and may leave ops to the CPU."""

    backend: Backend
    name: str

    def import_engine(self) -> None:
        """Import the engine if it runs in this process, so that the time of `load_graph` excludes the import."""

    def load_graph(self, path: Path, threads: int) -> Graph:
        """Load the graph file at `path`. Raises `BackendError` if the provider cannot start."""
        return self.backend.load_graph(path, threads)

    def describe_placement(self, graph_paths: Iterable[Path]) -> str:
        """Return the engine and the providers that run the nodes of the files `graph_paths`."""
        return self.backend.label


class OnnxProvider(Provider):
    """An execution provider that is built into ONNX Runtime."""

    def import_engine(self) -> None:
        import onnxruntime  # noqa: F401

    def load_graph(self, path: Path, threads: int) -> Graph:
        if self.name == get_provider(self.backend).name:
            return self.backend.load_graph(path, threads)
        return wrap_session(open_session(path, threads, self.name + _ONNX_SUFFIX))

    def describe_placement(self, graph_paths: Iterable[Path]) -> str:
        node_counts: Counter[str] = Counter()
        for path in graph_paths:
            for provider, op_types in list_assigned_ops(open_session(path, 1, self.name + _ONNX_SUFFIX)):
                node_counts[provider.removesuffix(_ONNX_SUFFIX)] += len(op_types)
        return _format_node_counts(OrtCpu.label, node_counts)


class LiteRtProvider(Provider):
    """XNNPACK, the builtin kernels, or the path of an external delegate's library."""

    def import_engine(self) -> None:
        with require_extra("litert"):
            import ai_edge_litert.interpreter  # noqa: F401

    def load_graph(self, path: Path, threads: int) -> Graph:
        return wrap_interpreter(self._open_interpreter(path, threads))

    def describe_placement(self, graph_paths: Iterable[Path]) -> str:
        node_counts = Counter(
            Path(self.name).name if op_type == DELEGATE_OP else _BUILTIN
            for path in graph_paths
            for op_type in list_running_ops(self._open_interpreter(path, 1))
        )
        return _format_node_counts(LiteRtCpu.label, node_counts)

    def _open_interpreter(self, path: Path, threads: int) -> Any:
        from ai_edge_litert.interpreter import OpResolverType, load_delegate

        resolver = OpResolverType.AUTO if self.name == _XNNPACK else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        try:
            delegates = []
            if _is_library(self.name):
                library = str(Path(self.name).resolve())
                # If LiteRT itself fails to find this symbol, its destructor prints a traceback.
                ctypes.CDLL(library)["tflite_plugin_create_delegate"]
                delegates.append(load_delegate(library))
            return open_interpreter(
                path, threads, experimental_op_resolver_type=resolver, experimental_delegates=delegates
            )
        except (OSError, ValueError, AttributeError, RuntimeError) as error:
            raise BackendError(f"LiteRT cannot run {path} on {self.name}: {error}. Choose another provider.") from error


class CoreMlProvider(Provider):
    """Core ML, which has no provider to select."""

    def import_engine(self) -> None:
        import nndvs.backends.mil_interpreter  # noqa: F401

    def describe_placement(self, graph_paths: Iterable[Path]) -> str:
        return f"{CoreMl.label}, on compute units of its choice"


_ORT_CPU = OnnxProvider(get_backend(OrtCpu.name), "CPU")
_ORT_CUDA = OnnxProvider(get_backend(OrtCuda.name), "CUDA")
_LITERT_XNNPACK = LiteRtProvider(get_backend(LiteRtCpu.name), _XNNPACK)
_CORE_ML = CoreMlProvider(get_backend(CoreMl.name), CoreMl.label)


def get_provider(backend: Backend) -> Provider:
    """Return the provider that runs `backend`. It equals the one that `--provider` selects for the same engine."""
    for provider in (_ORT_CPU, _ORT_CUDA, _LITERT_XNNPACK, _CORE_ML):
        if provider.backend.name == backend.name:
            return provider
    return Provider(backend, backend.name)


def list_providers(format: str) -> list[Provider]:
    """Return the providers that `--provider` can name for `format` on this machine, with the default first."""
    if format == OrtCpu.format:
        import onnxruntime

        names = [name.removesuffix(_ONNX_SUFFIX) for name in onnxruntime.get_available_providers()]
        # The Azure provider calls remote endpoints, and runs none of these graphs' ops.
        names = [name for name in names if name not in (_ORT_CPU.name, "Azure")]
        others = [_ORT_CUDA if name == _ORT_CUDA.name else OnnxProvider(_ORT_CPU.backend, name) for name in names]
        return [_ORT_CPU, *others]
    if format == LiteRtCpu.format:
        return [_LITERT_XNNPACK, LiteRtProvider(_LITERT_XNNPACK.backend, _BUILTIN)]
    return [_CORE_ML] if format == CoreMl.format and not _CORE_ML.backend.find_missing() else []


def select_providers(formats: Iterable[str], name: str) -> list[Provider]:
    """Return the providers of `formats` that the case-insensitive `name` selects, or for `ALL` every one.

    Raises `BackendError` if `name` is neither such a provider nor, for TFLite, the path of a library.
    """
    formats = list(formats)
    installed = [provider for format in formats for provider in list_providers(format)]
    if name.lower() == ALL:
        return installed
    if LiteRtCpu.format in formats and _is_library(name):
        return [LiteRtProvider(_LITERT_XNNPACK.backend, name)]
    if selected := [provider for provider in installed if provider.name.lower() == name.lower()]:
        return selected
    choices = ", ".join([*(provider.name for provider in installed), ALL])
    raise BackendError(
        f"No provider '{name}' runs these bundles on this machine. "
        f"Choose from {choices}, or for a TFLite bundle name a delegate's library file."
    )


def _is_library(name: str) -> bool:
    return name.endswith(_LIBRARY_SUFFIXES) and Path(name).is_file()


def _format_node_counts(engine: str, node_counts: Mapping[str, int]) -> str:
    if len(node_counts) == 1:
        return f"{engine}: {next(iter(node_counts))}"
    return f"{engine}: {' + '.join(f'{name} ({count} nodes)' for name, count in sorted(node_counts.items()))}"
