"""Generated videos with known camera paths, and therefore known scores."""

import cv2
import numpy as np

from tests.scenes import generate_tremor, render_frames
from tests.video.media import make_video

FRAME_COUNT = 40
SIZE = (480, 270)
SHAKE = generate_tremor(FRAME_COUNT, 25, 4)
PX_AT_1080P = 4


def render_shake(shake=1.0, *, zoom=1.0, roll=0.0):
    return render_frames([(x, y, roll, zoom) for x, y in SHAKE * shake], size=SIZE)


def save_video(path, frames, **options):
    return make_video(path, frames=list(frames), options={"crf": "12"}, **options)


def scale_frame(frame, x, y, roll=0.0):
    center = (np.array(SIZE) - 1) / 2
    linear = cv2.getRotationMatrix2D((0, 0), roll, 1)[:, :2] @ np.diag([x, y])
    return cv2.warpAffine(frame, np.column_stack([linear, center - linear @ center]), SIZE)
