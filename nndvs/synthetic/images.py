"""Generated images with the statistics of photographs: objects of every size, fine grain and flat areas."""

import cv2
import numpy as np


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Return a value in [low, high) whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate_fractal_noise(rng: np.random.Generator, width: int, height: int, roughness: float) -> np.ndarray:
    """Return HxW noise of zero mean and unit variance. Each octave's amplitude is `roughness` times the previous."""
    noise: np.ndarray = np.zeros((2, 2), np.float32)
    octave_count = int(np.log2(min(width, height)))
    for octave in range(octave_count):
        downsampling = 2 ** (octave_count - 1 - octave)
        size = (width // downsampling, height // downsampling)
        noise = cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC)
        noise += rng.standard_normal(size[::-1], np.float32) * roughness**octave
    return np.asarray((noise - noise.mean()) / noise.std())


def generate_image(rng: np.random.Generator, width: int, height: int, detail: float | None = None) -> np.ndarray:
    """Return an HxWx3 uint8 RGB image. `detail` is in [0, 1], from almost flat to cluttered, and random by default."""
    detail = rng.uniform(0, 1) ** 0.6 if detail is None else detail
    base_color = rng.uniform(60, 190, 3)
    image = np.full((height, width, 3), base_color, np.uint8)
    object_count = int(3 * 300**detail)
    max_size = 0.3 * max(width, height)
    for size in sorted(max_size * rng.uniform(0.02, 1, object_count) ** (1 + 2 * detail) + 2, reverse=True):
        color = base_color + rng.normal(0, 20 + 30 * detail) + rng.normal(0, 18, 3)
        _draw_object(rng, image, size, np.clip(color, 0, 255).tolist())
    grain = generate_fractal_noise(rng, width, height, rng.uniform(0.6, 1.2))
    grain_strength = np.clip(generate_fractal_noise(rng, width, height, 0.4) + 0.6, 0.05, 1.5)
    shading = 1 + 0.12 * generate_fractal_noise(rng, width, height, 0.45) + grain * grain_strength * rng.uniform(0, 0.2)
    return np.asarray(np.clip(image * shading[..., None], 0, 255), np.uint8)


def _draw_object(rng: np.random.Generator, image: np.ndarray, size: float, color: list[float]) -> None:
    center = rng.uniform(0, 1, 2) * image.shape[1::-1]
    angle_degrees = rng.choice([0, 90, rng.uniform(0, 180)]) + rng.normal(0, 3)
    kind = rng.choice(["disc", "box", "pole", "fence"], p=[0.45, 0.37, 0.13, 0.05])
    if kind == "disc":
        cv2.ellipse(image, (tuple(center), (size, size * rng.uniform(0.3, 1)), angle_degrees), color, -1, cv2.LINE_AA)
        return
    sides = (size, size * rng.uniform(0.3, 1)) if kind == "box" else (size * 3, rng.uniform(1.5, 7))
    angle = np.radians(angle_degrees)
    step = np.array([-np.sin(angle), np.cos(angle)]) * sides[1] * rng.uniform(2, 5)
    for index in range(rng.integers(4, 16) if kind == "fence" else 1):
        corners = cv2.boxPoints((tuple(center + index * step), sides, angle_degrees))
        cv2.fillConvexPoly(image, corners.round().astype(np.int32), color, cv2.LINE_AA)
