"""Frames with a known camera path, and a motion measurement that is independent of the estimator."""

from functools import cache
from itertools import pairwise

import cv2
import numpy as np

from nndvs import Stabilizer
from nndvs.synthetic.images import generate_image

WIDTH = 640
HEIGHT = 360


@cache
def generate_landscape(seed=0, detail=0.95):
    """Return a 1600x1200 RGB image. It is cached, so do not modify it."""
    return generate_image(np.random.default_rng(seed), 1600, 1200, detail=detail)


def render_frames(path, image=None, size=(WIDTH, HEIGHT)):
    """Render an RGB view of `image` for each row of `path`: x and y in pixels, optionally roll in degrees and zoom."""
    image = generate_landscape() if image is None else image
    frames = []
    for row in path:
        x, y, roll, zoom = (*row, *(0, 1)[len(row) - 2 :])
        transform = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), roll, 1 / zoom)
        transform[:, 2] += (x + 480, y + 420)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        frames.append(cv2.warpAffine(image, transform, size, flags=flags, borderMode=cv2.BORDER_REFLECT))
    return frames


def generate_tremor(frame_count, fps=30, size_px=3.0):
    """Return a camera path, [frame_count, 2], that is the same function of time at every frame rate."""
    times_s = np.arange(frame_count)[:, None] / fps
    waves = ((1.3, 1.0), (2.9, 0.7), (4.7, 0.3))
    return size_px * sum(amplitude * np.sin(2 * np.pi * hz * times_s * (1, 1.13) + hz) for hz, amplitude in waves)


def run_stabilizer(frames, mode="live", fps=30, **options):
    """Run a `Stabilizer` over `frames`, and return all of its output frames."""
    stabilizer = Stabilizer(mode=mode, **options)
    outputs = [stabilizer.process(frame, index / fps) for index, frame in enumerate(frames)]
    return [output for output in outputs if output is not None] + stabilizer.flush()


def track_shifts(frames):
    """Return [frames - 1, 2]: the median motion of corners in pixels, from OpenCV's Lucas-Kanade tracker."""
    grays = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) if frame.ndim == 3 else frame for frame in frames]
    shifts = []
    for previous, current in pairwise(grays):
        corners = cv2.goodFeaturesToTrack(previous, 60, 0.01, 12)
        flow = cv2.calcOpticalFlowPyrLK(previous, current, corners, None)[0] - corners
        shifts.append(np.median(flow[:, 0], axis=0))
    return np.array(shifts)


def compute_jitter(shifts):
    """Return the mean acceleration of per-frame `shifts`."""
    return np.linalg.norm(np.diff(shifts, axis=0), axis=-1).mean()
