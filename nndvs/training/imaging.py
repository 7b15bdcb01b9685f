"""Rendering a texture under a flow, and what a lens, a sensor and a codec do to the frames [frames, H, W]."""

from collections.abc import Sequence

import cv2
import numpy as np

from nndvs.models.grid import FRAME_HEIGHT, FRAME_WIDTH
from nndvs.synthetic.images import sample_log_uniform
from nndvs.training.flows import NODES, interpolate_field, sample_smooth_field, split_complex
from nndvs.training.textures import TEXTURE_HEIGHT, TEXTURE_WIDTH, Texture

FRAME_SIZE = (FRAME_WIDTH, FRAME_HEIGHT)
CODEC_BLOCK_PX = 8


def render_layer(rng: np.random.Generator, textures: Sequence[Texture], positions: np.ndarray) -> np.ndarray:
    """Return frames, around zero, that show one of `textures` at the `positions` that `trace_nodes` gives.

    They are rendered at twice the size, so that they alias as video does.
    """
    texture = textures[int(rng.integers(len(textures)))]
    # A view of a video must be wide, or a moving person could fill it.
    scale = rng.uniform(1.2 if len(texture) == 1 else 2.4, 3.2)
    view = scale * np.exp(1j * (rng.normal(0, 0.1) if rng.random() < 0.7 else rng.uniform(0, 7)))
    margin = np.array([TEXTURE_WIDTH, TEXTURE_HEIGHT]) - scale * np.array(FRAME_SIZE)
    center = complex(TEXTURE_WIDTH, TEXTURE_HEIGHT) / 2 + complex(*(margin * rng.uniform(-0.5, 0.5, 2)))
    coordinates = split_complex((positions.conj() if rng.random() < 0.5 else positions) * view + center)
    frames = []
    for index, node_coordinates in enumerate(coordinates):
        pixel_coordinates = cv2.resize(node_coordinates, (2 * FRAME_WIDTH, 2 * FRAME_HEIGHT))
        image = texture[index % len(texture)]
        supersampled = cv2.remap(image, pixel_coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        frames.append(cv2.resize(supersampled.astype(np.float32), FRAME_SIZE))
    contrast = rng.uniform(0.4, 1.2) * (1 if rng.random() < 0.75 else -1)
    return np.asarray((np.stack(frames) - 120) * contrast)


def render_opacity(outline: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the opacity, in each frame, of an `outline` in the last frame."""
    distances = np.ascontiguousarray(interpolate_field(outline, positions))
    return np.asarray((np.stack([cv2.resize(distance, FRAME_SIZE) for distance in distances]) + 0.5).clip(0, 1))


def apply_motion_blur(frame: np.ndarray, displacement: complex) -> np.ndarray:
    """Blur `frame` along a line of `displacement` pixels."""
    length = abs(displacement)
    if length < 0.7:
        return frame
    radius = min(int(length / 2) + 1, 8)
    steps = np.arange(-radius, radius + 1)
    taps = (steps + 1j * steps[:, None]) * length / displacement
    kernel = np.clip(1 - abs(taps.imag), 0, 1) * np.clip(length / 2 + 0.5 - abs(taps.real), 0, 1)
    return cv2.filter2D(frame, -1, (kernel / kernel.sum()).astype(np.float32))


def sample_noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return uniform noise of unit variance."""
    return (rng.random(shape, np.float32) - 0.5) * 12**0.5


def simulate_camera(rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
    """Return `frames` with defocus, shading, changes of exposure, noise, and a codec's skipped blocks."""
    if rng.random() < 0.25:
        sigma = rng.uniform(0.4, 1.3)
        frames = np.stack([cv2.GaussianBlur(frame, (0, 0), sigma) for frame in frames])
    gain = sample_log_uniform(rng, 0.08, 1) if rng.random() < 0.2 else rng.uniform(0.8, 1.3)
    if rng.random() < 0.6:
        # Vignetting and smudges are fixed to the lens, and resemble a static scene wherever the image has no texture.
        shading = 1 - np.abs(NODES / 147) ** rng.uniform(2, 5) * rng.uniform(0, 0.5)
        shading += sample_smooth_field(rng, 9, 16) * sample_log_uniform(rng, 0.001, 0.012)
        frames = frames * cv2.resize(shading.astype(np.float32), FRAME_SIZE, interpolation=cv2.INTER_CUBIC)
    deviations = np.where(rng.random((len(frames), 1, 1)) < 0.03, 0.3, 0.02 * rng.random())
    log_gains, offsets = (deviations * rng.normal(size=(2, *deviations.shape))).astype(np.float32)
    frames = frames * (gain * np.exp(log_gains)) + 30 * offsets
    frames += sample_noise(rng, frames.shape) * sample_log_uniform(rng, 0.08, 2)
    if rng.random() < 0.15:
        frames += sample_noise(rng, frames.shape[1:]) * rng.uniform(0, 0.5)  # fixed-pattern noise
    if rng.random() < 0.4:
        _repeat_similar_blocks(frames, sample_log_uniform(rng, 0.3, 1.5) * float(np.clip(gain, 0.4, 1)))
    return np.asarray(frames.clip(0, 255))


def _repeat_similar_blocks(frames: np.ndarray, threshold: float) -> None:
    block_counts = (FRAME_WIDTH // CODEC_BLOCK_PX, FRAME_HEIGHT // CODEC_BLOCK_PX)
    for index in range(1, len(frames)):
        change = cv2.resize(np.abs(frames[index] - frames[index - 1]), block_counts, interpolation=cv2.INTER_AREA)
        is_skipped = cv2.resize(change, FRAME_SIZE, interpolation=cv2.INTER_NEAREST) < threshold
        np.copyto(frames[index], frames[index - 1], where=is_skipped)
