"""Learned video stabilization for phones."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from nndvs.errors import (
    ArgumentError,
    BackendError,
    BundleError,
    DependencyError,
    FrameError,
    MeshFileError,
    NndvsError,
    OutputError,
    ToleranceError,
    VideoError,
)

if TYPE_CHECKING:
    from nndvs.jobs.pipeline import Progress, StabilizeResult
    from nndvs.jobs.stabilize import stabilize_file
    from nndvs.runtime.stabilizer import Stabilizer

__all__ = [
    "ArgumentError",
    "BackendError",
    "BundleError",
    "DependencyError",
    "FrameError",
    "MeshFileError",
    "NndvsError",
    "OutputError",
    "Progress",
    "StabilizeResult",
    "Stabilizer",
    "ToleranceError",
    "VideoError",
    "stabilize_file",
]
# Imported on use, so that `nndvs --help` does not wait for OpenCV.
_MODULES_BY_NAME = {
    "Progress": "nndvs.jobs.pipeline",
    "StabilizeResult": "nndvs.jobs.pipeline",
    "Stabilizer": "nndvs.runtime.stabilizer",
    "stabilize_file": "nndvs.jobs.stabilize",
}

# These libraries read their telemetry opt-out when they load, and every nndvs process runs this module before that.
# The first also covers ONNX Runtime's plugin providers, and the second hf_xet, transformers and kernels.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> object:
    if name in _MODULES_BY_NAME:
        return getattr(import_module(_MODULES_BY_NAME[name]), name)
    raise AttributeError(f"module 'nndvs' has no attribute '{name}'")
