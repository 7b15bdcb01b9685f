"""Downsampled gray frames in display orientation, and a coordinate system that is independent of resolution."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from nndvs.errors import VideoError
from nndvs.progress import create_progress_bar
from nndvs.video.damage import get_declared_frame_count
from nndvs.video.frame import copy_side_data
from nndvs.video.orientation import get_display_matrix
from nndvs.video.read import Reader
from nndvs.video.source import open_source

ANALYSIS_PIXEL_COUNT = 480 * 270
# Results are in normalized pixels: those of a frame with the same aspect ratio and the area of 1920x1080.
NORMALIZED_PIXEL_COUNT = 1920 * 1080
MAX_ASPECT = 8
_IDENTITY_DISPLAY_MATRIX = (1, 0, 0, 0, 1)


def read_upright_frames(path: Path, progress_label: str | None = None) -> Iterator[tuple[float, np.ndarray]]:
    """Yield each frame's timestamp in seconds and its uint8 luma, with square pixels and its rotation applied.

    Shows a progress bar if `progress_label` is set. Raises `VideoError` if the aspect ratio exceeds `MAX_ASPECT`.
    """
    with open_source(path) as source, create_progress_bar(transient=True) as bar:
        reader = Reader(source)
        display_matrix = None
        bar.disable = bar.disable or progress_label is None
        description = f"{progress_label} {path.name}"
        for decoded in bar.track(reader.decode_frames(), get_declared_frame_count(source), description=description):
            frame = reader.to_frame(decoded)
            display_matrix = display_matrix or get_display_matrix(copy_side_data(decoded)) or _IDENTITY_DISPLAY_MATRIX
            aspect = decoded.width * frame.pixel_aspect / decoded.height
            if not 1 / MAX_ASPECT <= aspect <= MAX_ASPECT:
                raise VideoError(
                    f"{path} is too narrow to track: its aspect ratio is {aspect:.3g}. "
                    f"Pass a video with a ratio in [1/{MAX_ASPECT}, {MAX_ASPECT}]."
                )
            width = round(np.sqrt(ANALYSIS_PIXEL_COUNT * aspect))
            height = round(np.sqrt(ANALYSIS_PIXEL_COUNT / aspect))
            gray = _resize_luma(frame.planes[0], width, height) >> (frame.bit_depth - 8)
            yield frame.timestamp_s, _apply_display_matrix(gray.astype(np.uint8), display_matrix)


def _resize_luma(luma: np.ndarray, width: int, height: int) -> np.ndarray:
    interpolation = cv2.INTER_AREA if luma.shape[1] > width else cv2.INTER_LINEAR
    return cv2.resize(luma, (width, height), interpolation=interpolation)


def _apply_display_matrix(gray: np.ndarray, matrix: tuple[int, ...]) -> np.ndarray:
    # The stored pixel (x, y) is displayed at (a * x + c * y, b * x + d * y).
    a, b, _, c, d, *_ = matrix
    gray, x_sign, y_sign = (gray, a, d) if abs(a) >= abs(c) else (gray.T, c, b)
    return np.ascontiguousarray(gray[:: -1 if y_sign < 0 else 1, :: -1 if x_sign < 0 else 1])


def compute_normalization(shape: tuple[int, ...]) -> np.ndarray:
    """Return the 3x3 transform from a frame of `shape` (height, width) to normalized pixels about its center."""
    height, width = shape
    scale = np.sqrt(NORMALIZED_PIXEL_COUNT / (width * height))
    return np.array([[scale, 0, scale * (1 - width) / 2], [0, scale, scale * (1 - height) / 2], [0, 0, 1]])


def transform_points(homography: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply a 3x3 `homography` to [count, 2] `points`."""
    projected = points @ homography[:, :2].T + homography[:, 2]
    return np.asarray(projected[:, :2] / projected[:, 2:])
