"""The input of a parity check: a user's video or a generated clip."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from nndvs.errors import ArgumentError, VideoError
from nndvs.runtime.image import DecodedFrame, Image
from nndvs.synthetic.clip import generate_frames
from nndvs.validation.closed_loop import (
    GENERATED_CLIP_NAME,
    GENERATED_FRAME_COUNT,
    SIZE_1080P,
    Clip,
    convert_to_pixels,
    generate_clip,
)
from nndvs.validation.tolerances import TOLERANCE_PX
from nndvs.video import read_frames

DEFAULT_VIDEO_FRAME_COUNT = 300
MIN_FRAME_COUNT = 20
MAX_FRAME_COUNT = 20_000
# Full-resolution frames are large, so PSNR is measured on only ten of them.
PSNR_FRAME_INDICES = range(11, 120, 12)
# On a clip with less motion the warp stays near zero, and even swapped axes would pass.
MIN_WARP_PX = 2 * max(TOLERANCE_PX.values())


@dataclass(frozen=True)
class Footage:
    name: str
    clip: Clip
    psnr_frames: dict[int, Image]  # 8-bit luma at full resolution, by frame index


def load_footage(video: Path | None, frame_size: tuple[int, int], frame_count: int | None = None) -> Footage:
    """Read `video`, or generate a clip if it is None, downsampled to `frame_size` (width, height).

    A clip shorter than `frame_count` is played forward and backward to that length. Raises `ArgumentError` if
    `frame_count` is out of range, and `VideoError` if the video is unreadable or too short.
    """
    if frame_count is not None and not MIN_FRAME_COUNT <= frame_count <= MAX_FRAME_COUNT:
        raise ArgumentError(f"--frames must be in [{MIN_FRAME_COUNT}, {MAX_FRAME_COUNT}], got {frame_count}.")
    if video is None:
        footage = _generate_footage(frame_size)
    else:
        footage = _read_footage(video, frame_size, frame_count or DEFAULT_VIDEO_FRAME_COUNT)
    if frame_count is None:
        return footage
    psnr_frames = {index: image for index, image in footage.psnr_frames.items() if index < frame_count}
    return Footage(footage.name, footage.clip.loop_to_length(frame_count), psnr_frames)


def check_motion(footage: Footage, warps: np.ndarray) -> None:
    """Raise `VideoError` if `warps`, the float models' result for `footage`, are too small to expose an error."""
    if np.percentile(np.abs(convert_to_pixels(warps)), 99) < MIN_WARP_PX:
        raise VideoError(
            f"{footage.name} barely moves in {len(footage.clip.frames)} frames, so any bundle would pass. "
            "Pass a clip with camera shake, or more --frames."
        )


def get_luma_uint8(frame: DecodedFrame) -> np.ndarray:
    """Return the luma plane of `frame`, reduced to 8 bits."""
    return np.asarray(frame.planes[0] >> (frame.bit_depth - 8), np.uint8)


@lru_cache(maxsize=1)
def _generate_footage(frame_size: tuple[int, int]) -> Footage:
    # One image serves every index: PSNR depends on the two meshes and the texture, not on the frame's camera pose.
    image = Image((next(generate_frames(1, *SIZE_1080P))[..., 1].copy(),))
    psnr_frames = {index: image for index in PSNR_FRAME_INDICES if index < GENERATED_FRAME_COUNT}
    return Footage(GENERATED_CLIP_NAME, generate_clip(frame_size), psnr_frames)


def _read_footage(video: Path, frame_size: tuple[int, int], max_frame_count: int) -> Footage:
    grays = []
    timestamps_s = []
    psnr_frames = {}
    for index, frame in enumerate(islice(read_frames(video), max_frame_count)):
        image = Image.from_frame(frame)
        grays.append(image.downsample_gray(*frame_size))
        timestamps_s.append(frame.timestamp_s)
        if index in PSNR_FRAME_INDICES:
            psnr_frames[index] = Image((get_luma_uint8(frame),), pixel_aspect=frame.pixel_aspect)
    if len(grays) < MIN_FRAME_COUNT:
        raise VideoError(f"{video} has only {len(grays)} frames. Pass a clip with at least {MIN_FRAME_COUNT}.")
    return Footage(video.name, Clip(grays, timestamps_s, image.aspect), psnr_frames)
