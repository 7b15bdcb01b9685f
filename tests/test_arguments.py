"""Argument validation in the documented Python API."""

import inspect
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import nndvs
from nndvs import NndvsError, Stabilizer, video
from nndvs.evaluation.testing import assert_parity
from nndvs.export.bundle import export_bundle
from nndvs.models.contract import torch_graphs
from nndvs.models.weights import load_estimator, load_smoother

FRAME = np.random.default_rng(0).integers(0, 256, (36, 64, 3), np.uint8)
VIDEO_FUNCTIONS = [value for name in video.__all__ if inspect.isfunction(value := getattr(video, name))]
INVALID_NUMBERS = ["auto", "0.9", b"1", [0.9], np.ones(2), 1j, True, float("nan"), 10**400]


@pytest.mark.parametrize(
    "function",
    [Stabilizer, export_bundle, assert_parity, torch_graphs, load_estimator, load_smoother, *VIDEO_FUNCTIONS],
)
def test_every_parameter_rejects_wrong_type(function):
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        required = [other for other in parameters if parameters[other].default is inspect.Parameter.empty]
        valid = {"transform": iter, "rgb_frames": [], "fps": 30}
        if function is torch_graphs:
            valid = {"estimator": load_estimator(), "smoother": load_smoother()}
        arguments = {other: valid.get(other, "name") for other in required} | {parameter.name: object()}
        with pytest.raises(NndvsError, match=f"for {name}, got object"):
            function(**arguments)


@pytest.mark.parametrize("value", INVALID_NUMBERS, ids=lambda value: type(value).__name__)
def test_invalid_number_leaves_stabilizer_unchanged(value):
    with pytest.raises(NndvsError, match="crop"):
        Stabilizer(crop=value)
    stabilizer = Stabilizer()
    for name in ("crop", "interpolation"):
        with pytest.raises(NndvsError, match=name):
            setattr(stabilizer, name, value)
    for name in ("timestamp_s", "bit_depth", "pixel_aspect"):
        with pytest.raises(NndvsError, match=name.removesuffix("_s")):
            stabilizer.process(FRAME, **{name: value})
    assert np.array_equal(stabilizer.process(FRAME), Stabilizer().process(FRAME))


@pytest.mark.parametrize("number_type", [np.float32, np.array, Fraction])
def test_numpy_scalars_and_fractions_equal_floats(number_type):
    actual = Stabilizer(crop=number_type(0.75))
    expected = Stabilizer(crop=0.75)
    for timestamp_s in (0.0, 0.03125):
        output = actual.process(FRAME, number_type(timestamp_s), bit_depth=np.int64(8), pixel_aspect=number_type(1.5))
        assert np.array_equal(output, expected.process(FRAME, timestamp_s, pixel_aspect=1.5))


def test_strings_convert_to_paths_only(tmp_path):
    path = str(tmp_path / "a.mp4")
    video.write_video(path, [FRAME], Fraction(30000, 1001), force=np.True_)
    assert video.probe(path).fps == pytest.approx(30000 / 1001)
    assert video.find_videos([path]) == [Path(path)]
    with pytest.raises(NndvsError, match="for force"):
        video.write_video(path, [FRAME], 30, force="no")
    with pytest.raises(NndvsError, match="for paths"):
        video.find_videos(path)


@pytest.mark.parametrize("fps", [0, -1, float("nan"), float("inf")])
def test_rejects_invalid_frame_rate(tmp_path, fps):
    with pytest.raises(NndvsError, match="fps"):
        video.write_video(tmp_path / "a.mp4", [FRAME], fps)


@pytest.mark.parametrize("valid_count", [0, 1])
@pytest.mark.parametrize("frame", [None, FRAME.tolist(), FRAME / 255, FRAME[..., 0], FRAME[:0]], ids=range(5))
def test_rejects_invalid_rgb_frame(tmp_path, frame, valid_count):
    with pytest.raises(nndvs.FrameError, match="HxWx3 uint8"):
        video.write_video(tmp_path / "a.mp4", [FRAME] * valid_count + [frame], 30)
    assert not list(tmp_path.iterdir())


def test_package_exports_every_error_class():
    error_classes = inspect.getmembers(nndvs.errors, inspect.isclass)
    names = {name for name, error_class in error_classes if issubclass(error_class, NndvsError)}
    assert {"NndvsError", "BackendError"} < names <= set(nndvs.__all__)
    assert all(getattr(nndvs, name) is getattr(nndvs.errors, name) for name in names)


def test_write_video_rejects_size_change(tmp_path):
    with pytest.raises(nndvs.FrameError, match="for all rgb_frames"):
        video.write_video(tmp_path / "a.mp4", [FRAME, np.concatenate([FRAME, FRAME])], 30)
    assert not list(tmp_path.iterdir())
