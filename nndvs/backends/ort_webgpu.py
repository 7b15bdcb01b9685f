"""ONNX Runtime's WebGPU provider, on a GPU or on software Vulkan."""

from pathlib import Path

from nndvs.backends.base import Graph, Placement, Requirement, find_missing_extra
from nndvs.backends.ort_session import open_plugin_session, read_placement, wrap_session
from nndvs.backends.vulkan import GpuBackend
from nndvs.backends.worker import serve_requests


class OrtWebGpu(GpuBackend):
    name = "ort-webgpu"
    label = "ONNX Runtime on WebGPU"
    format = "onnx"
    arithmetic = "file"

    def find_missing(self) -> list[Requirement]:
        return [*find_missing_extra("onnxruntime_ep_webgpu", "webgpu"), *super().find_missing()]

    def get_environment(self) -> dict[str, str]:
        return {**super().get_environment(), "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": str(int(self.is_emulated()))}


def _compile_graph(path: Path, threads: int) -> tuple[Graph, Placement]:
    import onnxruntime_ep_webgpu as plugin

    session = open_plugin_session(path, threads, plugin, {})
    return wrap_session(session), read_placement(session, plugin.get_ep_name(), fuses_partitions=False)


if __name__ == "__main__":
    serve_requests(_compile_graph)
