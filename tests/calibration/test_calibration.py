"""Segment selection, calibration files, the sensitivity analysis and the quantization plan."""

import numpy as np
import pytest

from nndvs.calibration.collect import build_calibration, select_segments
from nndvs.calibration.generated import generate_calibration
from nndvs.calibration.plan import PLANNED_TOLERANCE_FRACTIONS, get_analyzer, plan_quantization
from nndvs.calibration.segments import SEGMENT_FRAME_COUNT, Calibration, compute_pooled_error
from nndvs.errors import NndvsError
from nndvs.export.bundle import export_bundle
from nndvs.models.contract import torch_graphs
from nndvs.models.weights import load_estimator, load_smoother
from nndvs.runtime.loading import load_graphs
from nndvs.synthetic.clip import generate_frames
from nndvs.validation.closed_loop import run_closed_loop
from nndvs.video import write_video
from tests.cli.commands import run_cli
from tests.export.commands import get_error_line, run_nndvs

WIDTH = 320
HEIGHT = 180
FIRST_LAYER = "descriptors.stem"


@pytest.fixture(scope="module")
def graphs():
    return load_graphs(None)


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    walk_frames = list(generate_frames(2 * SEGMENT_FRAME_COUNT, WIDTH, HEIGHT, strength=1))
    write_video(directory / "walk.mp4", walk_frames, 30)
    write_video(directory / "dusk.mp4", (frame // 4 for frame in walk_frames[:SEGMENT_FRAME_COUNT]), 30)
    write_video(directory / "run.mp4", generate_frames(2 * SEGMENT_FRAME_COUNT, WIDTH, HEIGHT, strength=3), 30)
    write_video(directory / "stroll.mp4", generate_frames(SEGMENT_FRAME_COUNT, HEIGHT, WIDTH, strength=0.2), 60)
    write_video(directory / "tripod.mp4", [walk_frames[0]] * 2 * SEGMENT_FRAME_COUNT, 30)
    return directory


@pytest.fixture(scope="module")
def analyzer(graphs):
    return get_analyzer(load_estimator(), load_smoother(), generate_calibration(graphs.contract.frame_size))


def test_selection_covers_every_kind_and_skips_static_video(video_directory, graphs, tmp_path):
    selection = select_segments([video_directory], graphs)
    assert [(kind, segment.video.stem) for kind, segment in selection[:4]] == [
        ("high motion", "run"),
        ("near the margin", "run"),
        ("dark", "dusk"),
        ("low motion", "stroll"),
    ]
    assert len(selection) == 6
    assert "tripod" not in {segment.video.stem for _, segment in selection}
    calibration = build_calibration(selection)
    calibration.save(tmp_path / "calibration.npz")
    loaded = Calibration.load(tmp_path / "calibration.npz", graphs.contract.frame_size)
    assert all(np.array_equal(vars(loaded)[name], values) for name, values in vars(calibration).items())


def test_real_hand_held_clip_yields_segments(clips, graphs):
    assert len(select_segments([clips / "train/bookshelf_roll.mp4"], graphs)) >= 4


def test_calibrate_runs_without_torch_and_export_uses_its_file(video_directory, tmp_path, monkeypatch):
    calibration_path = tmp_path / "walk.npz"
    arguments = ("calibrate", video_directory / "walk.mp4", "-o", calibration_path)
    (video_directory / "walk.mp4").chmod(0o600)
    result = run_nndvs(*arguments, without=["torch"])
    assert result.returncode == 0
    assert "walk.mp4" in result.stdout
    assert calibration_path.stat().st_mode & 0o777 == 0o600
    assert "--force" in get_error_line(run_cli(*arguments))
    # Two layers are quicker to plan. Another test of this module covers all of them.
    monkeypatch.setattr(
        "nndvs.calibration.sensitivity.list_convolution_layers",
        lambda network: {name: network.get_submodule(name) for name in (FIRST_LAYER, "masks.2.local_conv")},
    )
    export = export_bundle("onnx", tmp_path / "bundle", precision="int8", calibration=[calibration_path])
    assert export.plan.calibration == ("high motion", "near the margin", "dark (generated)")
    assert FIRST_LAYER not in export.plan.int8_names
    assert export.costs[0].statistics["estimator"].int8_macs > 0


def test_rejects_empty_short_or_static_video(video_directory, tmp_path):
    (tmp_path / "no_videos").mkdir()
    (tmp_path / "empty.mp4").touch()
    write_video(tmp_path / "short.mp4", generate_frames(SEGMENT_FRAME_COUNT - 1, WIDTH, HEIGHT), 30)
    write_video(tmp_path / "black.mp4", np.zeros((SEGMENT_FRAME_COUNT, HEIGHT, WIDTH, 3), np.uint8), 30)
    tripod_path = video_directory / "tripod.mp4"
    messages = {
        tmp_path / "no_videos": "no video",
        tmp_path / "empty.mp4": "empty.mp4",
        tmp_path / "short.mp4": "Too short",
        tmp_path / "black.mp4": "does not move",
        tripod_path: "does not move",
    }
    for path, message in messages.items():
        with pytest.raises(NndvsError, match=message):
            export_bundle("onnx", tmp_path / "out", precision="int8", calibration=[path])
    assert "does not move" in get_error_line(run_cli("calibrate", tripod_path, "-o", tmp_path / "out.npz"))
    assert not list(tmp_path.glob("out*"))


def test_uncertain_motion_is_not_reported_as_static(video_directory, graphs, monkeypatch):
    monkeypatch.setattr("nndvs.calibration.collect.MAX_NOISE_RESPONSE_PX", 0)
    with pytest.raises(NndvsError, match=r"so uncertain in .*walk.mp4.* more or longer videos"):
        select_segments([video_directory / "walk.mp4"], graphs)


def test_rejects_corrupt_or_static_calibration_file(graphs, tmp_path):
    frame_size = graphs.contract.frame_size
    path = tmp_path / "calibration.npz"
    arrays = {name: values[:1] for name, values in vars(generate_calibration(frame_size)).items()}
    faults = [
        {name: values[:0] for name, values in arrays.items()},
        {"frames": arrays["frames"][:, :5]},
        {"frames": arrays["frames"].astype(object)},
        {"aspects": [np.nan]},
        {"timestamps_s": np.full((1, SEGMENT_FRAME_COUNT), "now")},
    ]
    for fault in faults:
        np.savez(path, **arrays | fault)
        with pytest.raises(NndvsError, match="not a calibration file"):
            Calibration.load(path, frame_size)
    for content in (b"", path.read_bytes()[:1000]):
        path.write_bytes(content)
        with pytest.raises(NndvsError, match="not a calibration file"):
            Calibration.load(path, frame_size)
    np.savez(path, **arrays | {"frames": arrays["frames"][:, [0] * SEGMENT_FRAME_COUNT]})
    with pytest.raises(NndvsError, match="no camera motion"):
        export_bundle("onnx", tmp_path / "out", precision="int8", calibration=[path])


def test_batched_analyzer_matches_closed_loop(analyzer):
    float_graphs = torch_graphs(load_estimator(), load_smoother())
    warps = np.array([run_closed_loop(float_graphs, clip).warps for clip in analyzer.calibration.to_clips()[-2:]])
    assert compute_pooled_error(warps, analyzer.warps[-2:]).max_px < 0.01


def test_plan_covers_every_layer_and_meets_tolerance(analyzer):
    plan = plan_quantization(analyzer, "int8", 1.0)
    weight_names = {name for name, weight in load_estimator().named_parameters() if weight.ndim == 4}
    weight_names.remove("position_embedding")
    assert {f"{layer.name}.weight" for layer in plan.layers} == weight_names
    tolerance_px = PLANNED_TOLERANCE_FRACTIONS["estimator"]
    assert 0 < analyzer.measure_error(plan.int8_names, quantize_activations=True).p99_px <= tolerance_px
    assert not [name for name in plan.int8_names if "classifier" in name or "head" in name]
    # One input scale cannot cover both bright and dark scenes, so the first layer must stay in float.
    first_layer = next(layer for layer in plan.layers if layer.name == FIRST_LAYER)
    assert first_layer.error_px > tolerance_px
    assert not first_layer.int8


def test_output_range_excludes_what_a_fused_relu_removes(analyzer):
    assert analyzer.layers["masks.2.local_conv"].output_range.minimum == 0
    assert analyzer.layers["classifier.0"].output_range.minimum == 0
    assert analyzer.layers["masks.2.head"].output_range.minimum < 0
