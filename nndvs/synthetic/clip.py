"""A generated handheld clip: a walk past layers at several depths, with a ball that crosses the foreground."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from nndvs.synthetic.images import generate_image
from nndvs.synthetic.shake import generate_shake

# Each layer's top edge in frame heights, and its horizontal speed in frame widths per second.
LAYERS = ((0.0, 0.02), (0.62, 0.035), (0.84, 0.06))
TEXTURE_SIZE = (1600, 1000)
VIEW_WIDTH = 1000  # the texture pixels that the frame's long side spans


def generate_textures(rng: np.random.Generator) -> list[np.ndarray]:
    """Return a texture for each of `LAYERS`. This is most of the cost of a short clip."""
    return [generate_image(rng, *TEXTURE_SIZE, detail=0.95) for _ in LAYERS]


def generate_frames(
    frame_count: int,
    width: int = 640,
    height: int = 360,
    fps: float = 30,
    strength: float = 0.7,
    seed: int = 0,
    textures: Sequence[np.ndarray] = (),
) -> Iterator[np.ndarray]:
    """Yield HxWx3 uint8 RGB frames. `strength` scales the shake: 0 for a dolly, 0.3 for handheld, 3 for running.

    `textures` replaces the result of `generate_textures` for `seed`.
    """
    rng = np.random.default_rng(seed)
    textures = textures or generate_textures(rng)
    ball_radius = max(2, min(width, height) // 7)
    ball = cv2.resize(generate_image(rng, 256, 256, detail=0.6), (2 * ball_radius, 2 * ball_radius))
    ball_mask = np.zeros(ball.shape[:2], np.uint8)
    cv2.circle(ball_mask, (ball_radius, ball_radius), ball_radius - 1, 255, -1)
    long_side = max(width, height)
    center = np.array([width - 1, height - 1]) / 2
    scale = VIEW_WIDTH / long_side
    path = generate_shake(rng, max(frame_count, 2), fps, strength, walking=True)[:frame_count] / 100
    for index, (x, y, roll, zoom) in enumerate(path):
        time_s = index / fps
        # Maps the frame's pixels to those of a camera without shake.
        camera = np.eye(3)
        camera[:2] = cv2.getRotationMatrix2D(center.tolist(), np.degrees(2 * roll), 1 + 2 * zoom)
        camera[:2, 2] += np.array([x, y]) * long_side
        scene_y = camera[1, 0] * np.arange(width) + camera[1, 1] * np.arange(height)[:, None] + camera[1, 2]
        frame = np.empty((height, width, 3), np.uint8)
        for texture, (top, speed) in zip(textures, LAYERS, strict=True):
            offset_px = speed * time_s * VIEW_WIDTH % (2 * TEXTURE_SIZE[0])
            transform = np.array([[scale, 0, 100 + offset_px], [0, scale, 150]]) @ camera
            layer = _warp_image(texture, transform, width, height, cv2.BORDER_REFLECT)
            cv2.copyTo(layer, (scene_y >= (top * height if top else -np.inf)).view(np.uint8), frame)
        ball_left = (1.1 - time_s / 4 % 1.4) * width
        ball_top = (0.55 - 0.3 * abs(np.sin(2 * time_s))) * height
        transform = camera[:2] - np.array([[0, 0, ball_left], [0, 0, ball_top]])
        is_ball = _warp_image(ball_mask, transform, width, height) > 127
        cv2.copyTo(_warp_image(ball, transform, width, height), is_ball.view(np.uint8), frame)
        yield frame


def _warp_image(
    image: np.ndarray, transform: np.ndarray, width: int, height: int, border: int = cv2.BORDER_CONSTANT
) -> np.ndarray:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, transform, (width, height), flags=flags, borderMode=border)
