"""ONNX Runtime's CUDA provider."""

from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from nndvs.backends.base import Backend, Graph, Placement, Requirement
from nndvs.backends.ort_session import CUDA_PROVIDER, open_session, read_placement, wrap_session
from nndvs.errors import BackendError

_INSTALL_COMMAND = 'pip uninstall onnxruntime && pip install "onnxruntime-gpu[cuda,cudnn]"'


class OrtCuda(Backend):
    name = "ort-cuda"
    label = "ONNX Runtime on CUDA"
    format = "onnx"
    arithmetic = "file"

    def find_missing(self) -> list[Requirement]:
        if any(distributions(name="onnxruntime-gpu")):
            return []
        return [Requirement("ONNX Runtime's CUDA provider, for an NVIDIA GPU", _INSTALL_COMMAND)]

    def load_graph(self, path: Path, threads: int) -> Graph:
        return wrap_session(_open_cuda_session(path, threads))

    def query_placement(self, path: Path) -> Placement:
        return read_placement(_open_cuda_session(path, 1), CUDA_PROVIDER, fuses_partitions=False)


def has_cuda() -> bool:
    """Return whether the ONNX Runtime that is imported has the CUDA provider."""
    import onnxruntime

    return CUDA_PROVIDER in onnxruntime.get_available_providers()


def _open_cuda_session(path: Path, threads: int) -> Any:
    import onnxruntime

    if not has_cuda():
        raise BackendError(f"This ONNX Runtime has no CUDA provider. Pass --device cpu, or run: {_INSTALL_COMMAND}")
    onnxruntime.preload_dlls()
    failure = "ONNX Runtime cannot start CUDA{}. Check the driver, CUDA and cuDNN, or pass --device cpu."
    try:
        session = open_session(path, threads, CUDA_PROVIDER)
    except Exception as error:  # its error types share no base
        raise BackendError(failure.format(f" ({' '.join(str(error).split())})")) from error
    if CUDA_PROVIDER not in session.get_providers():
        raise BackendError(failure.format(""))
    return session
