"""Apple's Core ML runtime, on macOS."""

import sys
from itertools import groupby
from pathlib import Path
from typing import Any

from nndvs.backends.base import (
    Backend,
    Graph,
    Placement,
    Requirement,
    Tensors,
    find_missing_extra,
    get_state_output_name,
    serialize_calls,
)
from nndvs.errors import BackendError


class CoreMl(Backend):
    """Core ML selects its own threads and compute units."""

    name = "coreml"
    label = "Core ML"
    format = "coreml"
    arithmetic = "file"
    is_default = True

    def find_missing(self) -> list[Requirement]:
        return find_missing_extra("coremltools", "coreml") if sys.platform == "darwin" else [Requirement("macOS")]

    def find_incompatibility(self, path: Path) -> str | None:
        coremltools = _import_coremltools()
        runtime = coremltools.models.model._MLModelProxy
        if runtime is None:
            return "this build of coremltools cannot load the Core ML framework"
        required_version = coremltools.utils.load_spec(str(path)).specificationVersion
        supported_version = runtime.maximum_supported_specification_version()
        if required_version <= supported_version:
            return None
        return (
            f"{path.name} needs Core ML specification {required_version}, and this macOS supports up to "
            f"{supported_version}; update macOS, or export with a lower --min-ios"
        )

    def load_graph(self, path: Path, threads: int) -> Graph:
        import numpy as np

        model = _import_coremltools().models.MLModel(str(path))
        state_names = [feature.name for feature in model.get_spec().description.state]
        state = model.make_state() if state_names else None

        def run_graph(inputs: Tensors) -> Tensors:
            features = {name: _create_feature(value) for name, value in inputs.items() if name not in state_names}
            if state is None:
                outputs = model.predict(features)
            else:
                # Streams share the graph, so each call loads its own stream's state.
                for name in state_names:
                    state.write_state(name, inputs[name])
                outputs = model.predict(features, state)
                outputs |= {get_state_output_name(name): state.read_state(name) for name in state_names}
            return {name: np.array(value, np.float32) for name, value in outputs.items()}

        return serialize_calls(run_graph)

    def query_placement(self, path: Path) -> Placement:
        """Ask `MLComputePlan` which ops this Mac would run on its Neural Engine."""
        coremltools = _import_coremltools()
        from coremltools.models.compute_device import MLNeuralEngineComputeDevice
        from coremltools.models.compute_plan import MLComputePlan

        compute_units = coremltools.ComputeUnit.CPU_AND_NE
        try:
            # The compiled files exist only as long as `model` does.
            model = coremltools.models.MLModel(str(path), compute_units=compute_units)
            plan = MLComputePlan.load_from_path(model.get_compiled_model_path(), compute_units)
        except Exception as error:  # coremltools raises the base class
            raise BackendError(f"Core ML has no compute plan for {path}, which needs macOS 14.4: {error}") from error
        accelerated_flags = []
        refused_ops = []
        function = plan.model_structure.program.functions["main"]
        for op in function.block.operations:
            if _is_boundary_cast(op, function):
                continue
            if usage := plan.get_compute_device_usage_for_mlprogram_operation(op):  # constants have no device
                accelerated_flags.append(isinstance(usage.preferred_compute_device, MLNeuralEngineComputeDevice))
                if not accelerated_flags[-1]:
                    refused_ops.append(op.operator_name.rpartition(".")[2])  # "ios17.conv" is "conv"
        partition_count = sum(is_accelerated for is_accelerated, _ in groupby(accelerated_flags))
        return Placement("Neural Engine", partition_count, tuple(sorted(set(refused_ops))), len(refused_ops))


def _create_feature(values: Any) -> Any:
    """coremltools takes an image input only as a Pillow image."""
    if values.dtype != "uint8":
        return values
    from PIL import Image

    return Image.fromarray(values[0, 0])


def _is_boundary_cast(op: Any, function: Any) -> bool:
    """A cast of an input or output runs before or after the accelerator, and splits no partition."""
    if op.operator_name.rpartition(".")[2] != "cast":
        return False
    reads_input = op.inputs["x"].bindings[0].name in {tensor.name for tensor in function.inputs}
    return reads_input or op.outputs[0].name in function.block.output_names


def _import_coremltools() -> Any:
    from nndvs.backends.mil_interpreter import coremltools  # imported there without its warnings

    return coremltools
