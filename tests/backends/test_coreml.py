"""The Core ML backend against fakes of the macOS-only classes. These tests show nothing about a real Mac."""

from types import SimpleNamespace

import numpy as np
import pytest

from nndvs.backends.base import Placement
from nndvs.backends.coreml import CoreMl
from nndvs.backends.mil_interpreter import coremltools, mil
from nndvs.backends.registry import select_backend
from nndvs.errors import BackendError


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    @mil.Builder.program([mil.Builder.TensorSpec((4,))], opset_version=coremltools.target.iOS18)
    def program(x):
        return mil.Builder.abs(x=x, name="y")

    path = tmp_path_factory.mktemp("coreml") / "graph.mlpackage"
    coremltools.convert(program, minimum_deployment_target=coremltools.target.iOS18, skip_model_load=True).save(path)
    return path


def make_cast(input_name, output_name):
    inputs = {"x": SimpleNamespace(bindings=[SimpleNamespace(name=input_name)])}
    return SimpleNamespace(operator_name="ios17.cast", inputs=inputs, outputs=[SimpleNamespace(name=output_name)])


def fake_mac(monkeypatch, target):
    runtime = SimpleNamespace(maximum_supported_specification_version=lambda: int(target))
    monkeypatch.setattr(coremltools.models.model, "_MLModelProxy", runtime)
    monkeypatch.setattr(CoreMl, "find_missing", lambda self: [])


def test_recent_mac_uses_core_ml(package, monkeypatch):
    fake_mac(monkeypatch, coremltools.target.iOS18)
    assert select_backend("coreml", [package]).name == "coreml"


def test_old_mac_uses_replay_and_says_why(package, monkeypatch, caplog):
    fake_mac(monkeypatch, coremltools.target.iOS17)
    backend = select_backend("coreml", [package])
    assert "--min-ios" in caplog.text and "Using Core ML replay" in caplog.text
    assert backend.load_graph(package, 1)({"x": np.full(4, -2, np.float32)})["y"].tolist() == [2] * 4
    with pytest.raises(BackendError, match="update macOS"):
        select_backend("coreml", [package], "coreml")


def test_placement_is_read_from_compute_plan(package, monkeypatch):
    from coremltools.models.compute_device import MLCPUComputeDevice, MLNeuralEngineComputeDevice
    from coremltools.models.compute_plan import MLComputePlan, MLComputePlanDeviceUsage

    neural_engine = MLComputePlanDeviceUsage(object.__new__(MLNeuralEngineComputeDevice), [])
    cpu = MLComputePlanDeviceUsage(object.__new__(MLCPUComputeDevice), [])
    usages = {"ios17.conv": neural_engine, "const": None, "ios17.abs": neural_engine, "ios17.topk": cpu}
    ops = [SimpleNamespace(operator_name=name) for name in [*usages, "ios17.conv"]]
    usages["ios17.cast"] = cpu
    ops = [make_cast("x", "x_fp16"), *ops, make_cast("hidden", "hidden_fp32"), make_cast("y_fp16", "y")]
    block = SimpleNamespace(operations=ops, output_names=["y"])
    program = SimpleNamespace(functions={"main": SimpleNamespace(inputs=[SimpleNamespace(name="x")], block=block)})
    plan = SimpleNamespace(
        model_structure=SimpleNamespace(program=program),
        get_compute_device_usage_for_mlprogram_operation=lambda op: usages[op.operator_name],
    )
    monkeypatch.setattr(coremltools.models.MLModel, "get_compiled_model_path", lambda self: "graph.mlmodelc")
    monkeypatch.setattr(MLComputePlan, "load_from_path", lambda path, compute_units: plan)
    assert CoreMl().query_placement(package) == Placement("Neural Engine", 2, ("cast", "topk"), 2)


def test_passes_image_and_loads_state_for_each_call(monkeypatch):
    class FakeModel:
        def __init__(self, path):
            pass

        def get_spec(self):
            return SimpleNamespace(description=SimpleNamespace(state=[SimpleNamespace(name="previous_state")]))

        def make_state(self):
            buffers = {}
            return SimpleNamespace(write_state=buffers.__setitem__, read_state=buffers.__getitem__)

        def predict(self, features, state):
            (image,) = features.values()
            assert (image.mode, image.size) == ("L", (3, 2))
            state.write_state("previous_state", state.read_state("previous_state") + np.sum(image))
            return {}

    monkeypatch.setattr(coremltools.models, "MLModel", FakeModel)
    graph = CoreMl().load_graph("stabilizer.mlpackage", 1)
    frame = np.ones((1, 1, 2, 3), np.uint8)
    outputs = [graph({"frame": frame, "previous_state": np.float32([value])}) for value in (10, 0)]
    assert [output["next_state"].item() for output in outputs] == [16, 6]
