"""Qualcomm's NPU (HTP) through ONNX Runtime's QNN provider. On x86-64 it is the real compiler and a simulator."""

import sys
from pathlib import Path

from nndvs.backends.base import Graph, Placement, Requirement, find_missing_extra, is_arm64_host
from nndvs.backends.ort_session import open_plugin_session, read_placement, wrap_session
from nndvs.backends.worker import WorkerBackend, serve_requests

_SIMULATED_SOC = {"soc_model": "57", "htp_arch": "75"}  # Snapdragon 8 Gen 3


class QnnHtp(WorkerBackend):
    name = "qnn-htp"
    label = "Qualcomm HTP, fp16"
    format = "onnx"
    arithmetic = "fp16"

    def is_emulated(self) -> bool:
        return not is_arm64_host()

    def find_missing(self) -> list[Requirement]:
        if sys.platform == "darwin":
            return [Requirement("Linux or Windows")]
        return find_missing_extra("onnxruntime_qnn", "qnn")


def _compile_graph(path: Path, threads: int) -> tuple[Graph, Placement]:
    import onnxruntime_qnn as plugin

    settings = {
        "backend_path": plugin.get_qnn_htp_path(),
        "enable_htp_fp16_precision": "1",
        "offload_graph_io_quantization": "0",  # the default leaves those ops to the CPU
        **({} if is_arm64_host() else _SIMULATED_SOC),
    }
    session = open_plugin_session(path, threads, plugin, settings)
    return wrap_session(session), read_placement(session, plugin.get_ep_name(), fuses_partitions=True)


if __name__ == "__main__":
    serve_requests(_compile_graph)
