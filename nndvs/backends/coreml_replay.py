"""The MIL interpreter, which replays a Core ML package's ops in NumPy where Core ML cannot run it."""

from pathlib import Path

from nndvs.backends.base import Backend, Graph, Requirement, find_missing_extra


class CoreMlReplay(Backend):
    name = "coreml-replay"
    label = "Core ML replay"
    format = "coreml"
    arithmetic = "file"
    is_default = True

    def is_emulated(self) -> bool:
        return True

    def find_missing(self) -> list[Requirement]:
        return find_missing_extra("coremltools", "coreml")

    def load_graph(self, path: Path, threads: int) -> Graph:
        from nndvs.backends.mil_interpreter import MilInterpreter, read_function

        return MilInterpreter(read_function(path))
