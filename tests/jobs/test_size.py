"""`size` gives the displayed size in every mode, and the same view as scaling the full-size output."""

import av
import cv2
import numpy as np
import pytest

from nndvs import ArgumentError, stabilize_file
from nndvs.video import read_frames
from tests.jobs.footage import generate_input_frames, read_displayed_frames
from tests.video.media import make_video

LOSSLESS = {"crf": 0, "preset": "ultrafast", "force": True}


@pytest.mark.parametrize(
    ("options", "bar_px", "rotation"),
    [
        ({"mode": "live", "fill": True, "crop": 1}, 0, (90, False)),
        ({"mode": "buffered"}, 21, (270, True)),
        ({"mode": "offline", "fill": True}, 20, None),
        ({"mode": "rgb", "passes": 1}, 20, None),
    ],
)
def test_equals_center_of_scaled_output(tmp_path, options, bar_px, rotation):
    source = make_video(tmp_path / "in.mp4", frames=generate_input_frames(4, bar_px), rotation=rotation)
    stabilize_file(source, tmp_path / "full.mp4", **options, **LOSSLESS)
    result = stabilize_file(source, tmp_path / "out.mp4", size=(72, 72), **options, **LOSSLESS)
    assert result.size == (72, 72)
    assert any("44% of the view was cut" in note for note in result.notes)
    assert any("Found bars" in note for note in result.notes) == bool(bar_px)
    center = np.s_[56:200] if rotation else np.s_[:, 56:200]
    for full, actual in zip(*(read_displayed_frames(tmp_path / name) for name in ("full.mp4", "out.mp4")), strict=True):
        expected = cv2.resize(full[center], (72, 72), interpolation=cv2.INTER_AREA)
        if bar_px % 2:  # A bar ends in the middle of these columns. They show the image, and no blend with the bar.
            actual, expected = (np.delete(frame, [10, 61], 1) for frame in (actual, expected))
        assert cv2.PSNR(actual, expected) > 36


@pytest.mark.parametrize(
    ("video_options", "options", "expected_size", "expected_pixel_aspect"),
    [
        ({"rotation": (90, False)}, {"size": "72x128"}, (72, 128), 1),
        ({"rotation": (90, False)}, {"size": "72p", "compare": True}, (144, 128), 1),
        ({"sample_aspect_ratio": 2}, {"size": "36p"}, (128, 36), 1),
        ({"sample_aspect_ratio": 2}, {"size": "crop", "crop": 0.8}, (204, 114), 2),
        ({}, {"size": "129x73"}, (128, 72), 1),
        ({}, {"size": "129x73", "codec": "vp9"}, (129, 73), 1),
    ],
)
def test_displayed_size(tmp_path, video_options, options, expected_size, expected_pixel_aspect):
    source = make_video(tmp_path / "in.mp4", frames=generate_input_frames(2), **video_options)
    result = stabilize_file(source, tmp_path / "out.mp4", mode="live", **options, **LOSSLESS)
    assert read_displayed_frames(tmp_path / "out.mp4")[0].shape[::-1] == result.size == expected_size
    assert next(read_frames(tmp_path / "out.mp4")).pixel_aspect == expected_pixel_aspect
    assert not any("was cut" in note for note in result.notes)


def test_crop_size_follows_automatic_crop(tmp_path):
    source = make_video(tmp_path / "in.mp4", frames=generate_input_frames(10))
    result = stabilize_file(source, tmp_path / "out.mp4", size="crop", crop="auto", **LOSSLESS)
    assert result.crop < 1
    assert result.size == (256 * result.crop // 2 * 2, 144 * result.crop // 2 * 2)


def test_scales_ten_bit_alpha(tmp_path):
    alpha = np.tile(np.where(np.arange(256) < 128, 0, 255).astype(np.uint8), (144, 1))
    frames = [av.VideoFrame.from_ndarray(np.dstack([rgb, alpha]), "rgba") for rgb in generate_input_frames(2)]
    source = make_video(tmp_path / "in.mkv", frames=frames, codec="ffv1", pix_fmt="yuva420p10le")
    stabilize_file(source, tmp_path / "out.mkv", mode="live", size="72p", compare=True, start=0.04)
    with av.open(tmp_path / "out.mkv") as file:
        [frame] = file.decode()
    assert (frame.format.name, frame.width, frame.height) == ("yuva420p10le", 256, 72)
    assert frame.to_ndarray(format="rgba")[36, 32::64, 3].tolist() == [0, 255, 0, 255]


@pytest.mark.parametrize("size", ["8x8", "9000x100", "8000p", "1920", "hd"])
def test_rejects_invalid_size(tmp_path, size):
    source = make_video(tmp_path / "in.mp4", count=1)
    with pytest.raises(ArgumentError, match=r"size.*8192"):
        stabilize_file(source, tmp_path / "out.mp4", size=size)


@pytest.mark.parametrize(
    ("input_width", "output_width", "tag", "expected_tag"),
    [(1280, 320, 2, 1), (320, 1280, 2, 6), (320, 160, 2, 2), (1280, 320, 6, 6)],
)
def test_keeps_color_matrix_that_players_assume(tmp_path, input_width, output_width, tag, expected_tag):
    yuv = np.vstack([np.full((64, input_width), 120, np.uint8), np.full((32, input_width), 170, np.uint8)])
    frames = [av.VideoFrame.from_ndarray(yuv, "yuv420p") for _ in range(3)]
    source = make_video(tmp_path / "in.mp4", frames=frames, colorspace=tag)
    stabilize_file(source, tmp_path / "out.mp4", mode="live", size=(output_width, 64), **LOSSLESS)
    input_frame, output_frame = (next(iter(read_frames(path))) for path in (source, tmp_path / "out.mp4"))
    assert (input_frame.matrix, output_frame.matrix) == (tag, expected_tag)
    assert [plane[8, 8] for plane in output_frame.planes] == [plane[8, 8] for plane in input_frame.planes]
