"""The output size, four-channel frames and timestamps of `Stabilizer`."""

import cv2
import numpy as np
import pytest

from nndvs import ArgumentError, FrameError, Stabilizer
from nndvs.runtime.camera import CameraStabilizer
from tests.scenes import generate_tremor, render_frames, run_stabilizer

BLANK_FRAME = np.zeros((18, 32, 3), np.uint8)


@pytest.fixture(scope="module")
def frames():
    return [cv2.GaussianBlur(frame, (0, 0), 1.5) for frame in render_frames(generate_tremor(9), size=(320, 180))]


@pytest.mark.parametrize(("mode", "fill"), [("live", False), ("live", True), ("buffered", True)])
@pytest.mark.parametrize(("size", "columns"), [((160, 90), np.s_[:]), ((46, 46), np.s_[70:250])])
def test_output_size_shows_center_of_same_view(frames, mode, fill, size, columns):
    options = {"mode": mode, "fill": fill, "crop": 1 if fill else 0.9}
    expected = [
        cv2.resize(frame[:, columns], size, interpolation=cv2.INTER_AREA) for frame in run_stabilizer(frames, **options)
    ]
    actual = run_stabilizer(frames, output_size=size, **options)
    assert min(map(cv2.PSNR, actual, expected)) > 34


@pytest.mark.parametrize(
    ("shape", "pixel_aspect", "size", "expected_shape"),
    [
        ((180, 320), 1, "crop", (162, 288)),
        ((180, 320), 1, "90p", (90, 160)),
        ((320, 180), 1, "90p", (160, 90)),
        ((180, 160), 2, "90p", (90, 160)),
        ((180, 320), 1, (33, 17), (17, 33)),
        ((1, 1), 1, "crop", (1, 1)),
        ((2, 700), 1, (1, 1), (1, 1)),
    ],
)
def test_output_shape(shape, pixel_aspect, size, expected_shape):
    frame = np.full((*shape, 3), 77, np.uint8)
    output = Stabilizer(output_size=size).process(frame, pixel_aspect=pixel_aspect)
    np.testing.assert_array_equal(output, np.full((*expected_shape, 3), 77))


@pytest.mark.parametrize("ratio", [1.8, 2.7, 3.6, 7.2])
def test_downscaling_removes_aliases_and_keeps_detail(ratio):
    stabilizer = Stabilizer(output_size=(round(0.9 * 1440 / ratio), round(0.9 * 80 / ratio)))

    def measure_gain(cycles_per_output_px):
        wave = 128 + 100 * np.cos(2 * np.pi * cycles_per_output_px / ratio * np.arange(1440))
        stabilizer.reset()
        (output,) = stabilizer.process((np.tile(wave.round().astype(np.uint8), (80, 1)),))
        return output.std() / wave.std()

    assert measure_gain(0.2) > 0.85
    assert max(map(measure_gain, np.linspace(0.8, ratio / 2, 7))) < 0.08


def test_filter_does_not_exceed_bit_depth():
    plane = np.repeat(np.array([[0, 1023] * 8], np.uint16), 8, 1).repeat(72, 0)
    plane.flags.writeable = False
    (output,) = Stabilizer(output_size=(64, 36)).process((plane,), bit_depth=10)
    assert output.max() == 1023


@pytest.mark.parametrize("size", [(0, 4), (4,), (4.5, 4), (16385, 4), "4k", "0p", "", [4, 4], 1080])
def test_rejects_invalid_output_size(size):
    with pytest.raises(ArgumentError, match="output_size"):
        Stabilizer(output_size=size)


@pytest.mark.parametrize("options", [{}, {"mode": "buffered", "fill": True, "crop": 1}, {"output_size": "90p"}])
def test_fourth_channel_is_warped_and_does_not_affect_motion(frames, options):
    outputs = np.array(run_stabilizer([np.dstack([frame, frame[..., 0]]) for frame in frames], **options), int)
    assert np.abs(outputs[..., :3] - run_stabilizer(frames, **options)).max() <= 1
    assert np.abs(outputs[..., 3] - outputs[..., 0]).mean() < 0.1


@pytest.mark.parametrize("mode", ["live", "buffered"])
def test_each_output_has_timestamp_of_its_input(mode):
    stabilizer = Stabilizer(mode=mode)
    timestamps_s = [100 + index**1.1 / 30 for index in range(10)]
    outputs = []
    for index, timestamp_s in enumerate(timestamps_s):
        if (frame := stabilizer.process(BLANK_FRAME + index, timestamp_s)) is not None:
            outputs.append((frame, stabilizer.output_timestamp_s))
    outputs += stabilizer.flush_with_timestamps()
    assert [(frame.max(), timestamp_s) for frame, timestamp_s in outputs] == list(enumerate(timestamps_s))


@pytest.mark.parametrize("create", [Stabilizer, CameraStabilizer])
@pytest.mark.parametrize(
    ("unit", "timestamps"),
    [
        ("milliseconds", [0, 33, 67]),
        ("milliseconds", [0, 0, 4, 8]),
        ("milliseconds", [1.8e12, 1.8e12 + 17]),
        ("microseconds", [0, 33_333, 66_667]),
        ("nanoseconds", [5 * 10**13, 5 * 10**13 + 4_166_667]),
    ],
)
def test_error_names_timestamp_unit(create, unit, timestamps):
    stabilizer = create()
    for timestamp in timestamps[:-1]:
        stabilizer.process(BLANK_FRAME, timestamp)
    with pytest.raises(FrameError, match=f"must be in seconds.*{unit}"):
        stabilizer.process(BLANK_FRAME, timestamps[-1])


@pytest.mark.parametrize("timestamps_s", [[0, 60, 60.03, 120, 180, 240], [0, 1.8e9, 1.8e9 + 0.03], [0, 2, 4, 6]])
def test_accepts_pauses_and_low_frame_rates(timestamps_s):
    stabilizer = Stabilizer()
    for timestamp_s in timestamps_s:
        stabilizer.process(BLANK_FRAME, timestamp_s)
        assert stabilizer.output_timestamp_s == timestamp_s
