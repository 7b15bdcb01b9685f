"""Encoding of RGB arrays to a video file."""

from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

from nndvs.arguments import validate_arguments
from nndvs.errors import ArgumentError, FrameError
from nndvs.files import check_output
from nndvs.video.containers import get_container_format
from nndvs.video.encoders import EncoderSettings, VideoTrack, get_encodable_size, select_codec
from nndvs.video.frame import EXACT_CONVERSION, Sampling
from nndvs.video.write import open_writer

_SAMPLING = Sampling("420", 8)
_MIN_FPS = 0.001
_MAX_FPS = 1_000_000


@validate_arguments
def write_video(
    path: Path, rgb_frames: Iterable[np.ndarray], fps: float | Fraction, *, force: bool = False, crf: int = 18
) -> None:
    """Encode RGB frames as BT.709 4:2:0 at a constant frame rate.

    Args:
        path: The output file. Its suffix selects the container.
        rgb_frames: At least one HxWx3 uint8 array, all of one size.
        fps: Frames per second.
        force: Replace `path` if it exists.
        crf: The constant rate factor, from 0 (best quality) to 51.

    Raises:
        NndvsError: An argument is invalid, or `path` cannot be written.
    """
    container_format = get_container_format(path)
    encoder_settings = EncoderSettings(crf, "veryfast")
    encoder_settings.check(container_format)
    if not _MIN_FPS <= fps <= _MAX_FPS:
        raise ArgumentError(f"fps must be from {_MIN_FPS} to {_MAX_FPS}, got {fps}.")
    check_output(path, force=force)
    frames = map(_check_rgb_frame, rgb_frames)
    first_frame = next(frames, None)
    if first_frame is None:
        raise ArgumentError(f"Cannot write {path}: rgb_frames has no frames. Pass at least one.")
    codec = select_codec("rawvideo", _SAMPLING, container_format)
    width, height = get_encodable_size(codec, _SAMPLING, first_frame.shape[1], first_frame.shape[0])
    interval_s = 1 / Fraction(fps).limit_denominator(1001)
    track = VideoTrack(_to_yuv(first_frame), width, height, codec, 1 / interval_s, interval_s)
    with open_writer(path, track, encoder_settings) as writer:
        for index, rgb in enumerate(chain([first_frame], frames)):
            if rgb.shape != first_frame.shape:
                raise FrameError(f"Expected shape {first_frame.shape} for all rgb_frames, got {rgb.shape} at {index}.")
            av_frame = _to_yuv(rgb[:height, :width])
            av_frame.time_base = interval_s
            av_frame.pts = index
            av_frame.duration = 1
            writer.write(av_frame)


def _check_rgb_frame(rgb: object) -> np.ndarray:
    if not isinstance(rgb, np.ndarray):
        raise FrameError(f"Expected HxWx3 uint8 arrays in rgb_frames, got {type(rgb).__name__}.")
    if rgb.shape[2:] != (3,) or rgb.dtype != np.uint8 or not rgb.size:
        raise FrameError(f"Expected HxWx3 uint8 arrays in rgb_frames, got shape {rgb.shape} and dtype {rgb.dtype}.")
    return rgb


def _to_yuv(rgb: np.ndarray) -> av.VideoFrame:
    av_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24").reformat(
        format=_SAMPLING.pixel_format,
        dst_colorspace=Colorspace.ITU709,
        dst_color_range=ColorRange.MPEG,
        interpolation=EXACT_CONVERSION,
    )
    av_frame.color_primaries = ColorPrimaries.BT709
    av_frame.color_trc = ColorTrc.BT709
    return av_frame
