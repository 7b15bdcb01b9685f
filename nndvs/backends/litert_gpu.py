"""LiteRT's GPU accelerator in fp16, on a GPU or on software Vulkan."""

import re
from pathlib import Path

from nndvs.backends.base import Graph, Placement, Requirement, Tensors, find_missing_extra
from nndvs.backends.litert_compiled import wrap_compiled_model
from nndvs.backends.vulkan import GpuBackend
from nndvs.backends.worker import read_worker_log, serve_requests
from nndvs.errors import BackendError

_ACCELERATOR = "LiteRT GPU"
# LiteRT names the refused ops only in its log.
_UNSUPPORTED_OPS_LOG = re.compile(
    r"not supported by GPU delegate:\n(?P<reasons>.*?)"
    r"^(?P<gpu_op_count>\d+|No) operations will run on the GPU, and \D*(?P<cpu_op_count>\d+) operations",
    re.DOTALL | re.MULTILINE,
)


class LiteRtGpu(GpuBackend):
    name = "litert-gpu"
    label = "LiteRT GPU, fp16"
    format = "tflite"
    arithmetic = "fp16"

    def find_missing(self) -> list[Requirement]:
        return [*find_missing_extra("ai_edge_litert", "litert"), *super().find_missing()]


def _compile_graph(path: Path, threads: int) -> tuple[Graph | None, Placement]:
    from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

    # Without the CPU accelerator, compilation fails unless the GPU takes every op. With it, `is_fully_accelerated`
    # would also count the ops that XNNPACK takes.
    options = Options(hardware_accelerators=HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=False))
    try:
        model = CompiledModel.from_file(str(path), options=options)
    except RuntimeError:
        if not (match := _UNSUPPORTED_OPS_LOG.search(read_worker_log())):
            raise
        op_types = tuple(sorted(set(re.findall(r"^([^:\n]+):", match["reasons"], re.MULTILINE))))
        # The accelerator keeps only the largest partition.
        partition_count = int(match["gpu_op_count"] != "No")
        return None, Placement(_ACCELERATOR, partition_count, op_types, int(match["cpu_op_count"]))
    graph = wrap_compiled_model(model)

    def run_graph(inputs: Tensors) -> Tensors:
        try:
            return graph(inputs)
        except RuntimeError as error:
            if "Failed to lock" not in str(error):
                raise
            # LiteRT logs nothing about this timeout, and the buffer stays unreadable after it.
            raise BackendError(
                "the GPU returned no output, which LiteRT waits 120 s for. On a busy machine software Vulkan can take "
                "longer to compile the shaders; it caches them, so run the command again"
            ) from error

    return run_graph, Placement(_ACCELERATOR, 1)


if __name__ == "__main__":
    serve_requests(_compile_graph)
