"""The list of backends, and the selection of one for a bundle."""

import logging
from collections.abc import Collection
from pathlib import Path

from nndvs.backends.base import Backend
from nndvs.backends.coreml import CoreMl
from nndvs.backends.coreml_replay import CoreMlReplay
from nndvs.backends.litert_arm64 import LiteRtArm64
from nndvs.backends.litert_cpu import LiteRtCpu
from nndvs.backends.litert_gpu import LiteRtGpu
from nndvs.backends.ort_cpu import OrtCpu
from nndvs.backends.ort_cuda import OrtCuda
from nndvs.backends.ort_webgpu import OrtWebGpu
from nndvs.backends.qnn_htp import QnnHtp
from nndvs.errors import BackendError

# A format's default backends are tried in this order.
BACKENDS: tuple[Backend, ...] = (
    OrtCpu(),
    OrtCuda(),
    OrtWebGpu(),
    QnnHtp(),
    LiteRtCpu(),
    LiteRtGpu(),
    LiteRtArm64(),
    CoreMl(),
    CoreMlReplay(),
)


def get_backend(name: str) -> Backend:
    """Return the backend `name`, whether or not it is installed. Raises `BackendError` if there is none."""
    for backend in BACKENDS:
        if backend.name == name:
            return backend
    raise BackendError(f"Unknown backend {name!r}. Choose from {', '.join(backend.name for backend in BACKENDS)}.")


def list_backends(format: str) -> list[Backend]:
    """Return the backends that run bundles of `format`, whether or not they are installed."""
    return [backend for backend in BACKENDS if backend.format == format]


def select_backend(format: str, graph_paths: Collection[Path], name: str | None = None) -> Backend:
    """Return the backend `name`, or else the first default backend that can run the `format` files `graph_paths`.

    Raises `BackendError` if `name` is unknown, runs another format, is not installed or cannot run those files.
    """
    if name is None:
        *preferred_backends, backend = (backend for backend in list_backends(format) if backend.is_default)
        for preferred in preferred_backends:
            if preferred.find_missing():
                continue
            if not (reason := _find_incompatibility(preferred, graph_paths)):
                return preferred
            logging.getLogger(__name__).warning("Not using %s: %s. Using %s.", preferred.label, reason, backend.label)
    else:
        backend = get_backend(name)
    if backend.format != format:
        choices = ", ".join(choice.name for choice in list_backends(format))
        raise BackendError(
            f"Backend '{backend.name}' runs {backend.format} bundles, not {format}. Choose from {choices}."
        )
    if requirements := backend.find_missing():
        raise BackendError(f"Backend '{backend.name}' needs {' and '.join(map(str, requirements))}.")
    if reason := _find_incompatibility(backend, graph_paths):
        raise BackendError(f"Backend '{backend.name}' cannot run this bundle: {reason}.")
    return backend


def _find_incompatibility(backend: Backend, graph_paths: Collection[Path]) -> str | None:
    return next(filter(None, map(backend.find_incompatibility, graph_paths)), None)
