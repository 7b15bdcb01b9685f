"""Generated camera motion: tremor, walking, vibration and deliberate moves."""

import numpy as np

from nndvs.synthetic.images import sample_log_uniform

# Columns of a path, each in percent of the frame's width (roll and zoom: the offset at the frame's left or right edge).
AXES = ("x", "y", "roll", "zoom")


def generate_band_noise(
    rng: np.random.Generator, frame_count: int, fps: float, corner_hz: float, column_count: int
) -> np.ndarray:
    """Return [frame_count, column_count] noise with unit variance and little energy above `corner_hz`."""
    frequencies_hz = np.fft.rfftfreq(2 * frame_count, 1 / fps)[:, None]
    response = 1 / np.abs(1 - (frequencies_hz / corner_hz) ** 2 + 1j * rng.uniform(0.3, 2) * frequencies_hz / corner_hz)
    spectrum = np.fft.rfft(rng.normal(size=(2 * frame_count, column_count)), axis=0) * response
    return np.asarray(np.fft.irfft(spectrum, axis=0)[:frame_count] / np.sqrt(np.mean(response**2)))


def generate_shake(
    rng: np.random.Generator, frame_count: int, fps: float, strength: float, walking: bool
) -> np.ndarray:
    """Return a handheld camera's path, [frame_count, AXES]. `strength` is about 0.3 standing and 3 running."""
    path = generate_band_noise(rng, frame_count, fps, rng.uniform(0.2, 0.8), 4) * sample_log_uniform(rng, 0.4, 2)
    path += generate_band_noise(rng, frame_count, fps, rng.uniform(1, 3), 4) * sample_log_uniform(rng, 0.15, 0.7)
    path += generate_band_noise(rng, frame_count, fps, rng.uniform(4, 14), 4) * sample_log_uniform(rng, 0.015, 0.15)
    if walking:
        steps_hz = rng.uniform(1.4, 3.1) * (1 + 0.05 * generate_band_noise(rng, frame_count, fps, 0.3, 1))
        phase = np.cumsum(steps_hz, axis=0) / fps * np.pi
        envelope = 1 + 0.2 * generate_band_noise(rng, frame_count, fps, 0.5, 4)
        # The body sways once in two steps and bounces on each.
        for harmonic, amplitudes in ((1, (1, 0.2, 1, 0.2)), (2, (0.3, 1, 0.4, 1)), (3, 0.12), (4, 0.2), (6, 0.06)):
            path += np.sin(harmonic * phase + rng.uniform(0, 7, 4)) * amplitudes * rng.uniform(0.2, 1.2, 4) * envelope
    return np.asarray(path * strength * np.array([1, 0.8, 0.5, 0.08]) * np.exp(rng.normal(0, 0.3, 4)))


def generate_deliberate_motion(rng: np.random.Generator, frame_count: int, fps: float) -> np.ndarray:
    """Return the path, [frame_count, AXES], of a camera that pans, turns and zooms smoothly."""
    times_s = np.arange(frame_count) / fps
    velocity = np.zeros((frame_count, 4))
    if rng.random() < 0.5:
        velocity += rng.normal(size=4) * sample_log_uniform(rng, 1, 30) * np.array([1, 0.2, 0.03, 0.2])
    for _ in range(rng.choice(4, p=[0.4, 0.3, 0.2, 0.1])):
        axis = rng.choice(4, p=[0.6, 0.2, 0.1, 0.1])
        start_s = rng.uniform(-1, frame_count / fps)
        ramp_s = sample_log_uniform(rng, 0.15, 1.5)
        hold_s = sample_log_uniform(rng, 0.1, 4)
        end_s = start_s + 2 * ramp_s + hold_s
        ramp_fraction = np.clip(np.minimum(times_s - start_s, end_s - times_s) / ramp_s, 0, 1)
        peak = sample_log_uniform(rng, 4, (220, 80, 180, 60)[axis]) * rng.choice([-1, 1])
        velocity[:, axis] += peak * ramp_fraction * ramp_fraction * (3 - 2 * ramp_fraction)
    return np.cumsum(velocity, axis=0) / fps
