"""Footage from integer arithmetic alone, so that the tests regenerate the fixtures' inputs byte for byte."""

import random

import numpy as np

WIDTH = 256
HEIGHT = 144
MARGIN = 8


def generate_frames(frame_count, shaky_indices=None):
    """Return gray HxW frames of rectangles. The camera moves at `shaky_indices`, by default at every frame."""
    generator = random.Random(0)

    def draw_integer(limit):  # Of the generator's methods, only `random` is stable across Python versions.
        return int(generator.random() * limit)

    scene = np.full((HEIGHT + MARGIN, WIDTH + MARGIN), 120, np.uint8)
    for _ in range(300):
        top = draw_integer(HEIGHT + MARGIN)
        left = draw_integer(WIDTH + MARGIN)
        scene[top : top + 4 + draw_integer(20), left : left + 4 + draw_integer(20)] = 20 + draw_integer(210)
    frames = []
    for index in range(frame_count):
        if index == 0 or shaky_indices is None or index in shaky_indices:
            top = draw_integer(MARGIN // 2)
            left = draw_integer(MARGIN // 2)
        frames.append(scene[top : top + HEIGHT, left : left + WIDTH])
    return frames


def write_y4m(path, frames):
    """Write gray `frames` to `path` as uncompressed 4:2:0 video at 30 fps."""
    header = f"YUV4MPEG2 W{WIDTH} H{HEIGHT} F30:1 Ip A1:1 C420jpeg\n".encode()
    chroma = bytes([128]) * (WIDTH * HEIGHT // 2)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header + b"".join(b"FRAME\n" + frame.tobytes() + chroma for frame in frames))
