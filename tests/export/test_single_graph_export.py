"""Single-graph bundles, through the engines and the commands that take any bundle."""

import json

import numpy as np
import onnxruntime
import pytest

from nndvs import Stabilizer
from nndvs.bundle.graphs import make_zero_inputs
from nndvs.bundle.manifest import CONTRACT_METADATA_KEY
from nndvs.bundle.reader import Bundle
from nndvs.demo.app import load_resources
from nndvs.errors import BundleError
from nndvs.export.destination import check_destination
from nndvs.runtime.stream import MotionEstimator
from nndvs.validation.dump import describe_first_failure, score_dump, score_stages
from nndvs.validation.golden import read_golden
from nndvs.validation.golden_outputs import compute_stage_outputs

OPTIONS = {"onnx": {"lookahead": 7}, "tflite": {}, "coreml": {"min_ios": 18}}


@pytest.fixture(scope="module")
def onnx_bundle(bundles):
    return bundles("onnx", single_graph=True, **OPTIONS["onnx"])


@pytest.fixture(scope="module", params=OPTIONS)
def bundle(request, bundles):
    return Bundle.open(bundles(request.param, single_graph=True, **OPTIONS[request.param]))


def read_metadata(format, path):
    """Read a graph file's contract with its format's own library."""
    if format == "onnx":
        return onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map[CONTRACT_METADATA_KEY]
    if format == "coreml":
        import coremltools

        return coremltools.utils.load_spec(str(path)).description.metadata.userDefined[CONTRACT_METADATA_KEY]
    from ai_edge_litert.schema_py_generated import Model

    model = Model.GetRootAs(path.read_bytes())
    entries = {entry.Name().decode(): entry for entry in map(model.Metadata, range(model.MetadataLength()))}
    return model.Buffers(entries[CONTRACT_METADATA_KEY].Buffer()).DataAsNumpy().tobytes()


def test_each_graph_file_carries_its_contract(bundle, bundles):
    for path in (bundle.path, bundles("onnx")):
        manifest = json.loads((path / "manifest.json").read_text())
        for name, file in manifest["graph_files"].items():
            expected = {key: manifest[key] for key in ("format_version", "precision", "minimum_runtime", "contract")}
            assert json.loads(read_metadata(manifest["format"], path / file)) == expected | {"graph": name}


def test_only_single_graph_needs_format_version_2(onnx_bundle, bundles):
    assert [Bundle.open(path).manifest.format_version for path in (bundles("onnx"), onnx_bundle)] == [1, 2]


def test_passes_golden_vectors(bundle):
    golden = read_golden(bundle.path)
    run_scenarios = not bundle.select_backend().is_emulated()
    outputs = compute_stage_outputs(bundle.load(), golden.index, golden.inputs, run_scenarios=run_scenarios)
    assert describe_first_failure(score_stages(golden, outputs)) is None


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_state_resets_inside_graph(bundle, value):
    graph = bundle.load().stabilizer
    inputs = make_zero_inputs(bundle.manifest.contract.stabilizer)
    inputs["frame"][:] = read_golden(bundle.path).inputs["frames"][0]
    inputs["crop"][:] = 0.9
    inputs["aspect"][:] = 1.5
    inputs["previous_state"] = graph(inputs)["next_state"]
    assert inputs["previous_state"].any()
    inputs["previous_state"][:, :, -4:] = value  # the buffers, which come last
    assert [name for name, output in graph(inputs).items() if output.any()] == []


def test_core_ml_takes_image_and_holds_state(bundles):
    import coremltools

    path = bundles("coreml", single_graph=True, **OPTIONS["coreml"]) / "stabilizer.mlpackage"
    description = coremltools.utils.load_spec(str(path)).description
    image = description.input[0].type.imageType
    assert (image.width, image.height, image.colorSpace) == (256, 144, image.GRAYSCALE)
    assert [feature.name for feature in description.input] == ["frame", "interval", "crop", "aspect", "smoothness"]
    assert [feature.name for feature in description.output] == ["offsets", "confidence", "motion"]
    assert [feature.name for feature in description.state] == ["previous_state"]


def test_documented_host_passes_dump_without_manifest(onnx_bundle, tmp_path):
    """The host of docs/porting.md, which passes raw differences of timestamps."""
    session = onnxruntime.InferenceSession(onnx_bundle / "stabilizer.onnx")
    contract = json.loads(session.get_modelmeta().custom_metadata_map[CONTRACT_METADATA_KEY])["contract"]
    lookahead = contract["lookahead"]
    grid = np.stack(np.meshgrid(*(np.linspace(0, 1, contract[key]) for key in ("mesh_columns", "mesh_rows"))), -1)
    golden = read_golden(onnx_bundle)

    def run_stream(steps, aspect):
        state = np.zeros(contract["stabilizer"]["inputs"][-1]["shape"], np.float32)
        previous_s = 0
        for index, (frame, time_s, crop, smoothness) in enumerate([*steps, *steps[-1:] * lookahead]):
            scalars = {"interval": time_s - previous_s, "crop": crop, "aspect": aspect, "smoothness": smoothness}
            scalars["flush"] = index >= len(steps)
            inputs = {name: np.full((1, 1, 1, 1), value, np.float32) for name, value in scalars.items()}
            inputs |= {"frame": golden.inputs["frames"][frame, None, None], "previous_state": state}
            offsets, state = session.run(["offsets", "next_state"], inputs)
            previous_s = time_s
            if index >= lookahead:
                yield 0.5 + crop * (grid - 0.5) + offsets.reshape(grid.shape) / 100

    index = golden.index
    streams = {"mesh": [(*step, index.crop, 0.5) for step in zip(index.order, index.timestamps_s, strict=True)]}
    streams["fps60"] = [tuple(step.to_dict().values()) for step in index.scenarios["fps60"].steps]
    for name, steps in streams.items():
        np.array([*run_stream(steps, index.aspect)], "<f4").tofile(tmp_path / f"{name}.f32")
    scores = score_dump(onnx_bundle, tmp_path)
    assert {score.stage: score.passed for score in scores if score.error is not None} == dict.fromkeys(streams, True)


def test_stabilizer_and_estimator_match_pair(onnx_bundle, bundles):
    frames = read_golden(onnx_bundle).inputs["frames"]
    results = []
    for path in (onnx_bundle, bundles("onnx", lookahead=7)):
        stabilizer = Stabilizer(path, 0.8)
        outputs = [*filter(None, (stabilizer.process((frame.T,)) for frame in frames)), *stabilizer.flush()]
        estimator = MotionEstimator(stabilizer.graphs)
        results.append((np.array(outputs, int), [estimator(np.float32(frame), None).mesh for frame in frames]))
    (actual_frames, actual_motions), (expected_frames, expected_motions) = results
    assert actual_frames.shape == (len(frames), 1, 256, 144)
    assert np.abs(actual_frames - expected_frames).mean() < 0.01
    np.testing.assert_allclose(actual_motions, expected_motions, atol=1e-3)


def test_commands_take_single_graph(onnx_bundle, cli_json):
    (result,) = cli_json("parity", onnx_bundle, "--frames", 20, "--no-simulate")["results"]
    assert result["passed"] and result["closed_loop"]["p99_px"] < 0.01 < result["input_rounding"]["p99_px"]
    assert list(cli_json("inspect", onnx_bundle, "--rules-only")["graphs"]) == ["stabilizer"]
    (profile,) = cli_json("profile", onnx_bundle, "--size", "64x36", "--frames", 1)["results"]
    assert list(profile["latency"]) == ["resize", "stabilizer", "warp", "frame"]
    check_destination(onnx_bundle, force=True)
    assert "without --single-graph" in load_resources(onnx_bundle, None).wasm_error


def test_rejects_manifest_with_missing_input(onnx_bundle, copy_of):
    path = copy_of(onnx_bundle) / "manifest.json"
    path.write_text(path.read_text().replace('"flush"', '"drain"'))
    with pytest.raises(BundleError, match=r"expected inputs .*flush"):
        Bundle.open(path.parent)
