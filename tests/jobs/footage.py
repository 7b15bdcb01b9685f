"""Small inputs for whole-file jobs, and their frames as a player shows them."""

import av
import cv2
import numpy as np

from tests.scenes import generate_tremor, render_frames


def generate_input_frames(count, bar_px=0):
    """Return 256x144 RGB frames with shake, and black bars of `bar_px` above and below."""
    frames = render_frames(generate_tremor(count), size=(256, 144 - 2 * bar_px))
    frames = [cv2.GaussianBlur(frame, (0, 0), 1.5).clip(40, None) for frame in frames]
    return [np.pad(frame, [(bar_px, bar_px), (0, 0), (0, 0)]) for frame in frames]


def read_displayed_frames(path):
    """Return each frame's gray levels, with the display matrix applied."""
    with av.open(path) as file:
        frames = list(file.decode(video=0))
    side_data = frames[0].side_data.get("DISPLAYMATRIX")
    matrix = np.eye(2) if side_data is None else np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2].T / 65536
    corner = matrix @ (frames[0].width - 1, frames[0].height - 1)
    transform = np.c_[matrix, -np.minimum(corner, 0)]
    size = (np.abs(corner) + 1).astype(int).tolist()
    return [cv2.warpAffine(frame.to_ndarray(format="gray"), transform, size) for frame in frames]
