"""The gray images that the estimator's training sequences are rendered from."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from nndvs.progress import create_progress_bar
from nndvs.runtime.downsample import downsample_frame
from nndvs.synthetic.images import generate_image
from nndvs.video import Frame, count_frames, read_frames

TEXTURE_WIDTH = 832
TEXTURE_HEIGHT = 480
MAX_VIDEO_TEXTURES = 360
MAX_TEXTURES_PER_VIDEO = 32
RUN_FRAME_COUNT = 6

# One image, or RUN_FRAME_COUNT consecutive frames of a camera at rest, with their real noise and moving objects.
Texture = Sequence[np.ndarray]


def generate_textures(rng: np.random.Generator, count: int) -> list[Texture]:
    """Return `count` generated images."""
    images = (generate_image(rng, TEXTURE_WIDTH, TEXTURE_HEIGHT) for _ in range(count))
    return [[cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)] for image in images]


def read_textures(videos: Sequence[Path]) -> list[Texture]:
    """Return textures from up to MAX_VIDEO_TEXTURES evenly spaced frames of `videos`.

    Raise VideoError for a bad file.
    """
    videos = videos[:: 1 + len(videos) // MAX_VIDEO_TEXTURES]
    count = min(MAX_TEXTURES_PER_VIDEO, MAX_VIDEO_TEXTURES // max(len(videos), 1))
    with create_progress_bar() as progress:
        tracked_videos = progress.track(videos, description="Reading")
        return [texture for video in tracked_videos for texture in _read_video_textures(video, count)]


def _read_video_textures(video: Path, count: int) -> Iterator[Texture]:
    stride = max(RUN_FRAME_COUNT, (count_frames(video) or 10 * count) // count)
    frames = iter(read_frames(video))
    for _ in range(count):
        run = [
            _convert_to_texture(frame) for index, frame in enumerate(islice(frames, stride)) if index < RUN_FRAME_COUNT
        ]
        if run:
            yield run[:1]
        if len(run) == RUN_FRAME_COUNT and _is_camera_static(run[0], run[-1]):
            yield run


def _convert_to_texture(frame: Frame) -> np.ndarray:
    return downsample_frame(frame.planes[0], TEXTURE_WIDTH, TEXTURE_HEIGHT, 2 ** (frame.bit_depth - 8)).astype(np.uint8)


def _is_camera_static(first: np.ndarray, second: np.ndarray) -> bool:
    corners = cv2.goodFeaturesToTrack(first, 150, 0.005, 24)
    if corners is None or len(corners) < 30:
        return False
    flow = cv2.calcOpticalFlowPyrLK(first, second, corners, corners.copy())[0] - corners
    return bool(np.median(np.linalg.norm(flow, axis=-1)) < 0.1)
