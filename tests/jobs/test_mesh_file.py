"""A saved mesh file describes the output, renders it again, and is validated on loading."""

import json
import shutil
from fractions import Fraction

import cv2
import numpy as np
import pytest

from nndvs import ArgumentError, MeshFileError, OutputError, stabilize_file
from nndvs.video import read_frames
from tests.jobs.footage import generate_input_frames, read_displayed_frames
from tests.video.media import make_video

LOSSLESS = {"crf": 0, "preset": "ultrafast"}


def read_pixels(path):
    return [(frame.timestamp_s, b"".join(plane.tobytes() for plane in frame.planes)) for frame in read_frames(path)]


@pytest.fixture(scope="module")
def saved_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    source = make_video(directory / "in.mp4", frames=generate_input_frames(6))
    options = {"mode": "live", "fill": True, "crop": 1, "start": 0.04}
    stabilize_file(source, directory / "saved.mp4", save_mesh=directory / "mesh.json", **options, **LOSSLESS)
    return directory


@pytest.fixture
def saved(saved_directory, tmp_path, monkeypatch):
    """The parsed mesh file. The current directory has a copy of its run."""
    monkeypatch.chdir(shutil.copytree(saved_directory, tmp_path / "saved"))
    return json.loads((saved_directory / "mesh.json").read_text())


@pytest.mark.parametrize(
    ("analysis", "rendering", "bar_px", "rotation"),
    [
        ({"mode": "live"}, {}, 0, (180, False)),
        ({"mode": "buffered", "fill": True, "crop": 1, "start": 0.05}, {"size": "80x96"}, 0, (90, False)),
        ({"fill": True, "crop": "auto", "end": 0.3}, {"size": "crop"}, 21, (90, True)),
        ({"tripod": True}, {"size": "100x100", "interpolation": "cubic"}, 20, (270, False)),
    ],
)
def test_describes_output_and_renders_same_pixels(tmp_path, monkeypatch, analysis, rendering, bar_px, rotation):
    monkeypatch.chdir(tmp_path)
    ticks = [0, 30, 70, 100, 133, 170, 230, 260, 290, 330, 360]
    frames = generate_input_frames(len(ticks), bar_px)
    make_video(tmp_path / "in.mp4", frames=frames, ticks=ticks, time_base=Fraction(1, 1000), rotation=rotation)
    expected = stabilize_file("in.mp4", "a.mp4", save_mesh="a.json", **analysis, **rendering, **LOSSLESS)
    monkeypatch.setattr("nndvs.jobs.pipeline.load_models", None)
    actual = stabilize_file("in.mp4", "b.mp4", load_mesh="a.json", save_mesh="b.json", **rendering, **LOSSLESS)
    assert read_pixels("a.mp4") == read_pixels("b.mp4")
    assert (actual.size, actual.crop) == (expected.size, expected.crop)
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()

    saved = json.loads((tmp_path / "a.json").read_text())
    assert (saved["analysis"]["bars"] is not None) == bool(bar_px)
    inputs = dict(zip(ticks, read_displayed_frames("in.mp4"), strict=True))
    outputs = read_displayed_frames("a.mp4")
    timestamps_s = [frame["timestamp_s"] - saved["output"]["offset_s"] for frame in saved["frames"]]
    assert timestamps_s == pytest.approx([frame.timestamp_s for frame in read_frames("a.mp4")])
    to_index = np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])
    for frame, output in zip(saved["frames"], outputs, strict=True):
        source = inputs[round(frame["timestamp_s"] * 1000)]
        transform = to_index @ frame["transform"] @ np.linalg.inv(to_index)
        predicted = cv2.warpPerspective(source, transform, saved["output"]["size"])
        height, width = output.shape
        center = np.s_[height // 4 : -height // 4, width // 4 : -width // 4]
        shift = cv2.findTransformECC(output[center], predicted[center], None, cv2.MOTION_TRANSLATION)[1][:, 2]
        assert np.abs(shift).max() < 0.25
        area = np.reshape(saved["source"]["area"], (2, 2))
        corner = cv2.perspectiveTransform(
            area[0] + np.array(frame["mesh"])[:1, :1] * area[1], np.array(frame["transform"])
        )
        assert corner.ravel() == pytest.approx(saved["output"]["view"][:2], abs=1.5)


def test_renders_part_at_other_size_with_repeated_options(saved, tmp_path):
    rewritten = json.loads(json.dumps(saved), parse_int=float)  # as another program may save it
    (tmp_path / "saved/mesh.json").write_text(json.dumps(rewritten, indent=1), "utf-8-sig", newline="\r\n")
    result = stabilize_file("in.mp4", "out.mp4", load_mesh="mesh.json", mode="live", fill=True, end=0.12, size="72p")
    assert (result.frames, result.size) == (2, (128, 72))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"crop": 0.8}, ArgumentError, "saved with crop 1.0, got 0.8"),
        ({"mode": "rgb"}, ArgumentError, "saved with mode 'live'"),
        ({"bundle": "bundle"}, ArgumentError, "runs no model"),
        ({"start": 0}, ArgumentError, "meshes from 0.04 s to the end"),
        ({"source": "saved.mp4"}, MeshFileError, "from another video"),
        ({"load_mesh": "."}, MeshFileError, "not a file"),
        ({"save_mesh": "mesh.json", "force": True}, OutputError, "also an input"),
        ({"load_mesh": None, "save_mesh": "in.mp4", "force": True}, OutputError, "also an input"),
        ({"load_mesh": None, "save_mesh": "out.mp4"}, OutputError, "conflicts with the output"),
        ({"load_mesh": None, "save_mesh": "mesh.json"}, OutputError, "already exists"),
        ({"load_mesh": None, "save_mesh": "in.mp4/mesh.json"}, OutputError, "Cannot write"),
        ({"load_mesh": None, "save_mesh": "new.json", "mode": "rgb"}, ArgumentError, "no mesh to save"),
    ],
)
def test_rejects_conflicts(saved, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        stabilize_file(**{"source": "in.mp4", "output": "out.mp4", "load_mesh": "mesh.json"} | options)
    assert len(list((tmp_path / "saved").iterdir())) == 3


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["format_version"], 2, "newer nndvs"),
        (["format"], "other", "format"),
        (["frame_count"], 4, "frame_count"),
        (["frames"], [], "frame_count"),
        (["analysis", "fill_lookahead"], 10**9, "fill_lookahead"),
        (["analysis", "selected_crop"], 0, "selected_crop"),
        (["analysis", "end_s"], 0.01, "damaged"),
        (["analysis", "bars"], [[0, 900, 0, 900], [0, 256, 0, 256]], "bars"),
        (["frames", 1, "timestamp_s"], 0, "does not increase"),
        (["frames", 4, "timestamp_s"], 9, "no mesh for the frame at 0.2"),
        (["frames", 2, "mesh", 3, 3], [0.9, 0.9], "in frame 2, `mesh` folds"),
        (["frames", 2, "mesh", 0, 0], [-1e300, 0], r"not in \[-0.05, 1.05\]"),
        (["frames", 2, "mesh", 0, 0, 0], float("nan"), "damaged"),
        (["frames", 2, "mesh", 0, 0, 0], "nan", "not in"),
        (["frames", 2, "timestamp_s"], "nan", "timestamp_s"),
        (["frames", 2, "mesh", 0], [], "not a grid"),
        (["frames", 2, "mesh"], [[[0, 0], [1, 0]], [[0, 1], [1, 1]]], "another shape"),
        (["frames", 2, "motion"], None, "in frame 2"),
        (["frames", 2, "motion", "mesh"], [[0]], "does not match"),
    ],
)
def test_rejects_invalid_field(saved, tmp_path, keys, value, message):
    parent = saved
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] = value
    (tmp_path / "saved/mesh.json").write_text(json.dumps(saved))
    with pytest.raises(MeshFileError, match=message):
        stabilize_file("in.mp4", "out.mp4", load_mesh="mesh.json")
    assert len(list((tmp_path / "saved").iterdir())) == 3


def test_rejects_truncated_or_foreign_data(saved, tmp_path):
    path = tmp_path / "saved/mesh.json"
    data = path.read_bytes()
    truncated = [data[:size] for size in np.random.default_rng(0).integers(0, len(data) - 1, 10)]
    for content in [*truncated, b"", b"[]", b"\xff\xfe", b'{"a":' + b"[" * 10**6, b"\x80\x04N."]:
        path.write_bytes(content)
        with pytest.raises(MeshFileError, match="damaged or not a mesh file"):
            stabilize_file("in.mp4", "out.mp4", load_mesh=path)


def test_renders_extreme_valid_motion(saved, tmp_path):
    rng = np.random.default_rng(0)
    for frame, scale in zip(saved["frames"], [0, 1000, 1000, 100, 10], strict=True):
        mesh = rng.uniform(-scale, scale, np.shape(frame["motion"]["mesh"]))
        frame["motion"] = {"mesh": mesh.tolist(), "confidence": 0.1, "interval_s": 1e-300}
    saved["analysis"]["fill_lookahead"] = 64
    (tmp_path / "saved/mesh.json").write_text(json.dumps(saved))
    assert stabilize_file("in.mp4", "out.mp4", load_mesh="mesh.json").frames == 5
