"""XNNPACK's ARM64 kernels in forced fp16, which flush subnormals to zero: natively, or under qemu."""

from pathlib import Path

from nndvs.backends.base import Graph, Placement, Requirement, find_missing_extra, is_arm64_host
from nndvs.backends.installation import get_component_directory, is_installed, require_setup
from nndvs.backends.litert_compiled import wrap_compiled_model
from nndvs.backends.litert_cpu import LiteRtCpu
from nndvs.backends.worker import WorkerBackend, serve_requests
from nndvs.errors import BackendError

# TFLITE_XNNPACK_DELEGATE_FLAG_QS8 | TFLITE_XNNPACK_DELEGATE_FLAG_QU8 | TFLITE_XNNPACK_DELEGATE_FLAG_FORCE_FP16
_XNNPACK_FLAGS = 1 | 2 | 4
_EMULATED_CPU = "cortex-a76"  # has fp16 arithmetic and int8 dot products


class LiteRtArm64(WorkerBackend):
    name = "litert-arm64"
    label = "LiteRT on ARM64, forced fp16"
    format = "tflite"
    arithmetic = "fp16"

    def is_emulated(self) -> bool:
        return not is_arm64_host()

    def find_missing(self) -> list[Requirement]:
        if not self.is_emulated():
            return find_missing_extra("ai_edge_litert", "litert")
        if is_installed("qemu") and is_installed("arm64"):
            return []
        return [require_setup("an ARM64 processor, or qemu and an ARM64 Python on Linux")]

    def get_python_command(self) -> list[str]:
        if not self.is_emulated():
            return super().get_python_command()
        qemu = get_component_directory("qemu") / "bin/qemu-execve-aarch64"
        prefix = get_component_directory("arm64")
        sysroot = prefix / "aarch64-conda-linux-gnu/sysroot"
        # -I keeps this machine's own packages out of the ARM64 interpreter.
        return [str(qemu), "-cpu", _EMULATED_CPU, "-L", str(sysroot), str(prefix / "bin/python"), "-I"]


def _compile_graph(path: Path, threads: int) -> tuple[Graph | None, Placement]:
    from ai_edge_litert.compiled_model import CompiledModel, CpuOptions, Options

    options = Options(cpu_options=CpuOptions(num_threads=threads, xnnpack_flags=_XNNPACK_FLAGS))
    model = CompiledModel.from_file(str(path), options=options)
    if model.is_fully_accelerated():
        return wrap_compiled_model(model), Placement("XNNPACK", 1)
    # Only the interpreter names the refused ops, and it cannot force fp16.
    placement = LiteRtCpu().query_placement(path)
    if not placement.fallback_op_count:
        raise BackendError("XNNPACK takes every op in fp32, but not in forced fp16")
    return wrap_compiled_model(model), placement


if __name__ == "__main__":
    serve_requests(_compile_graph)
