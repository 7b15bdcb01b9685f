"""Simulated hand-held cameras: their rotation, recorded by a gyroscope or generated, and the meshes that it causes."""

from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from scipy.ndimage import gaussian_filter1d

from nndvs.errors import NndvsError
from nndvs.models.grid import VERTEX_COUNT, get_vertex_positions
from nndvs.synthetic.images import sample_log_uniform
from nndvs.synthetic.shake import generate_band_noise, generate_shake

GYRO_RATE_HZ = 50
MIN_GYRO_SAMPLES = 100
# A phone that is held flat pans about its z axis, tilts about x and rolls about y.
GYRO_AXES = (2, 0, 1)
# Percent of the frame's width per radian. Tilt is reduced, because a flat phone pitches more than one that records.
GYRO_GAINS = (42.0, 18.0, 24.0)
RUNNING_PROBABILITY = 0.2
VIBRATION_PROBABILITY = 0.08  # of a vehicle
AXIS_COUPLING_SIGMA = 0.2  # the fraction of each axis's motion that is added to another
_X, _Y = get_vertex_positions().numpy() * 2
_POLYNOMIALS = np.stack([_X**0, _X, _Y, _X * _Y, _X**2 - 0.4, _Y**2 - 0.4, _X * _Y**2, _Y * _X**2])


def read_gyro_recordings(path: Path) -> list[np.ndarray]:
    """Return the arrays in the .npz file `path`: [samples, 3] in rad/s. Raise NndvsError if it holds anything else."""
    remedy = f"Pass an .npz file of finite arrays in rad/s, each with 3 columns and {MIN_GYRO_SAMPLES} or more rows."
    try:
        with path.open("rb") as file:
            recordings = [values.astype(np.float32) for values in np.lib.npyio.NpzFile(file).values()]
    except (OSError, ValueError, BadZipFile, AttributeError) as error:
        raise NndvsError(f"Cannot read {path} ({error}). {remedy}") from error
    if not recordings or not all(
        values.shape[1:] == (3,) and len(values) >= MIN_GYRO_SAMPLES and np.isfinite(values).all()
        for values in recordings
    ):
        raise NndvsError(f"{path} holds no valid gyroscope recordings. {remedy}")
    return recordings


def sample_looped_indices(rng: np.random.Generator, length: int, count: int) -> np.ndarray:
    """Return `count` indices below `length`, from a random start, that run forward and backward in turn."""
    indices = (rng.integers(2 * length) + np.arange(count)) % (2 * length)
    return np.asarray(np.minimum(indices, 2 * length - 1 - indices))


def interpolate_catmull_rom(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate `values` along its first axis. `positions` must be in [1, len(values) - 2)."""
    t = (positions % 1).astype(np.float32).reshape(-1, *[1] * (values.ndim - 1))
    a, b, c, d = (values[positions.astype(int) + offset] for offset in (-1, 0, 1, 2))
    return np.asarray(b + t / 2 * (c - a + t * (2 * a - 5 * b + 4 * c - d + t * (3 * (b - c) + d - a))))


def sample_handheld_path(
    rng: np.random.Generator, recordings: Sequence[np.ndarray], frame_count: int, fps: float
) -> np.ndarray:
    """Return a path, [frame_count, 4], as `generate_shake` does. Most are from `recordings`, if there are any."""
    is_running = rng.random() < RUNNING_PROBABILITY
    speed = rng.uniform(1.2, 1.9) if is_running else sample_log_uniform(rng, 0.7, 1.4)
    strength = np.exp(rng.normal(0.6, 0.4) if is_running else rng.normal(-0.3, 0.6))
    # A person who aims a camera makes slow corrections that are not periodic.
    path = generate_band_noise(rng, frame_count, fps, sample_log_uniform(rng, 0.3, 1.2), 4) * (1, 0.7, 0.25, 0.1)
    path *= sample_log_uniform(rng, 0.3, 2)
    if recordings and rng.random() < 0.6:
        recording = recordings[int(rng.integers(len(recordings)))]
        path[:, :3] += _sample_gyro_rotation(rng, recording, frame_count, fps, speed)
        shake = generate_shake(rng, frame_count, fps, sample_log_uniform(rng, 0.2, 1.2), walking=False)
    else:
        shake = generate_shake(rng, frame_count, fps / speed**0.5, 1.4, walking=is_running or rng.random() < 0.6)
    # Real shake is not stationary: its amplitude varies within seconds, and it has impulses.
    log_envelope = _limit_bandwidth(generate_band_noise(rng, frame_count, fps, 0.3, 1), fps / 6) * rng.uniform(0, 0.5)
    path += (shake + _generate_impulse_responses(rng, frame_count, fps)) * np.exp(log_envelope)
    path = _limit_bandwidth(path, fps * sample_log_uniform(rng, 0.004, 0.02 if is_running else 0.035))
    if rng.random() < VIBRATION_PROBABILITY:
        vibration = generate_band_noise(rng, frame_count, fps, rng.uniform(4, 14), 4) * (0.7, 1, 0.5, 0.1)
        path += vibration * sample_log_uniform(rng, 0.1, 0.6)
    coupling = np.eye(4) + rng.normal(0, AXIS_COUPLING_SIGMA, (4, 4)) * (1, 1, 0.7, 0.4)
    return np.asarray(path @ coupling * strength)


def _limit_bandwidth(path: np.ndarray, sigma_frames: float) -> np.ndarray:
    return np.asarray(gaussian_filter1d(path, sigma_frames, axis=0, mode="nearest"))


def _generate_impulse_responses(rng: np.random.Generator, frame_count: int, fps: float) -> np.ndarray:
    """Return a path, [frame_count, 4]: a damped oscillation after each of several impulses, such as heel strikes."""
    impulse_count = rng.poisson(rng.uniform(0, 3) * frame_count / fps)
    ages_s = ((np.arange(frame_count)[:, None] - rng.uniform(0, frame_count, impulse_count)) / fps).clip(0)
    angles = 2 * np.pi * sample_log_uniform(rng, 1.5, 6) * np.exp(rng.normal(0, 0.25, impulse_count)) * ages_s
    responses = np.sin(angles) * np.exp(-rng.uniform(0.2, 0.7) * angles)
    amplitudes = rng.laplace(0, sample_log_uniform(rng, 0.2, 1.5), (impulse_count, 4)) * (1, 1, 0.5, 0.15)
    return np.asarray(responses @ amplitudes)


def _sample_gyro_rotation(
    rng: np.random.Generator, recording: np.ndarray, frame_count: int, fps: float, speed: float
) -> np.ndarray:
    """Return [frame_count, 3]: the pan, tilt and roll of a random part of `recording`, played at `speed`."""
    stride = speed * GYRO_RATE_HZ / fps
    rates = recording[sample_looped_indices(rng, len(recording), int(frame_count * stride) + 5)]
    angles = interpolate_catmull_rom(rates.cumsum(0) / GYRO_RATE_HZ, 1 + np.arange(frame_count) * stride)
    rotation = angles[:, GYRO_AXES] * GYRO_GAINS * np.exp(rng.normal(0, 0.35, 3)) * rng.choice([-1, 1], 3)
    is_portrait = rng.random() < 0.2  # The networks see such a frame transposed.
    return np.asarray(rotation[:, (1, 0, 2)] if is_portrait else rotation)


def build_rigid_basis(aspect: float, perspective: float = 0) -> np.ndarray:
    """Return [4, 2, vertices]: the meshes of a unit pan, tilt, roll and zoom, through a lens with `perspective`."""
    pan = [1 + perspective * _X * _X, perspective * _X * _Y]
    tilt = [perspective * _X * _Y / aspect, aspect + perspective * _Y * _Y / aspect]
    return np.array([pan, tilt, [-_Y / aspect, _X * aspect], [_X, _Y]], np.float32)


def sample_smooth_fields(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return [count, 2, vertices]: random meshes with an RMS of about 1, mostly of low spatial frequency."""
    polynomials = rng.normal(0, 0.55, (count, 2, len(_POLYNOMIALS))) @ _POLYNOMIALS
    return np.asarray(polynomials + rng.normal(0, 0.1, (count, 2, VERTEX_COUNT)), np.float32)


def simulate_camera(rng: np.random.Generator, rigid_path: np.ndarray, fps: float, aspect: float) -> np.ndarray:
    """Convert `rigid_path`, [frames, 4], to meshes with random perspective, rolling shutter and parallax."""
    frame_count = len(rigid_path)
    rigid_basis = build_rigid_basis(aspect, rng.uniform(0.1, 0.8) ** 2)
    readout_frames = rng.uniform(0, min(0.03, 1 / fps)) * fps * rng.choice([-1, 1])
    readout_motion = np.gradient(rigid_path, axis=0) * readout_frames / 2
    # Translation and the flexing of the image grow with the shake. This is its velocity change in 1/15 s, per second.
    lag = max(1, round(fps / 15))
    velocities = np.diff(rigid_path[:, :2], axis=0) * fps
    shake_speed = np.median(np.abs(velocities[lag:] - velocities[:-lag]))
    inverse_depth = 0.3 + np.maximum(_Y + rng.normal(0, 0.3) + rng.normal() * _X * _X, 0)
    translation_speeds = generate_band_noise(rng, frame_count, fps, rng.uniform(1, 4), 4) * (1, 1, 0, 1)
    translation_speeds += rng.normal(size=4) * (1, 0.2, 0, 2)
    flex_speeds = generate_band_noise(rng, frame_count, fps, rng.uniform(3, 12), 4)
    speeds = (
        np.hstack([translation_speeds, flex_speeds]) * np.exp(rng.normal((-1.5, -1.9), 0.6)).repeat(4) * shake_speed
    )
    coefficients = np.hstack([rigid_path, readout_motion, speeds.cumsum(0) / fps]).astype(np.float32)
    scan_position = _Y if rng.random() < 0.8 else _X
    bases = [rigid_basis, rigid_basis * scan_position, rigid_basis * inverse_depth, sample_smooth_fields(rng, 4)]
    return np.asarray(np.tensordot(coefficients, np.concatenate(bases, dtype=np.float32), 1))
