"""ONNX Runtime's CPU provider."""

from pathlib import Path

from nndvs.backends.base import Backend, Graph, Requirement
from nndvs.backends.ort_session import open_session, wrap_session


class OrtCpu(Backend):
    name = "ort-cpu"
    label = "ONNX Runtime"
    format = "onnx"
    arithmetic = "file"
    is_default = True

    def find_missing(self) -> list[Requirement]:
        return []

    def load_graph(self, path: Path, threads: int) -> Graph:
        return wrap_session(open_session(path, threads))
