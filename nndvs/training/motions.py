"""Motion sequences for training smoothers: measured or generated, at any frame rate, with realistic capture faults."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from nndvs.bundle.graphs import Graphs
from nndvs.errors import NndvsError
from nndvs.jobs.measure import measure_motion
from nndvs.models.grid import MESH_COLUMNS, MESH_ROWS, VERTEX_COUNT
from nndvs.progress import create_progress_bar
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.synthetic.images import sample_log_uniform
from nndvs.synthetic.shake import generate_deliberate_motion
from nndvs.training.cameras import (
    build_rigid_basis,
    interpolate_catmull_rom,
    sample_handheld_path,
    sample_looped_indices,
    sample_smooth_fields,
    simulate_camera,
)
from nndvs.video import read_frames

MIN_FRAMES = 30
MAX_FRAMES = 20_000
# The mean speeds of a pan, tilt, roll and zoom, in percent of the frame's width per second.
MAX_FAST_MOVE_SPEEDS = (180, 90, 220, 100)


@dataclass
class Episode:
    """The inputs of one rollout. The smoother sees `motions`, and is scored on `true_motions` where `is_known`."""

    motions: np.ndarray
    confidences: np.ndarray
    intervals: np.ndarray
    true_motions: np.ndarray
    is_known: np.ndarray
    crop: float
    aspect: float
    smoothness: float  # as the smoother takes it, so 0 is the default


def measure_videos(videos: Sequence[Path], graphs: Graphs) -> list[MotionSequence]:
    """Measure up to `MAX_FRAMES` frames of each video. Raise NndvsError for one with fewer than `MIN_FRAMES`."""
    with create_progress_bar() as progress:
        return [_measure_video(video, graphs) for video in progress.track(videos, description="Measuring motion")]


def _measure_video(video: Path, graphs: Graphs) -> MotionSequence:
    sequence = measure_motion(islice(read_frames(video), MAX_FRAMES), graphs)
    if len(sequence.motions) < MIN_FRAMES:
        raise NndvsError(f"{video} has {len(sequence.motions)} frames. Train on clips of {MIN_FRAMES} frames or more.")
    return sequence[1:]


def sample_episode(
    rng: np.random.Generator,
    sequences: Sequence[MotionSequence],
    frame_count: int,
    fps: float,
    recordings: Sequence[np.ndarray] = (),
    *,
    is_fast_move: bool = False,
) -> Episode:
    """Sample motion, with random dropped and repeated frames, cuts and tracking losses.

    The motion is measured (`sequences`), from a gyroscope (`recordings`) or generated. With `is_fast_move`, it is one
    fast pan, tilt, roll or zoom with no shake.
    """
    frame_steps = np.ones(frame_count, int)
    if rng.random() < 0.12:  # dropped frames
        frame_steps += (rng.random(frame_count) < rng.uniform(0.01, 0.1)) * rng.integers(1, 3, frame_count)
    indices = np.concatenate([[0], np.cumsum(frame_steps)])
    if rng.random() < 0.04:  # repeated frames
        indices -= np.arange(frame_count + 1) % 5 == rng.integers(1, 5)

    if is_fast_move:
        path, confidences, aspect = _sample_fast_move(rng, indices[-1] + 1, fps)
    else:
        path, confidences, aspect = _sample_shot(rng, sequences, recordings, indices[-1] + 1, fps)
    true_motions = np.diff(path[indices], axis=0)
    confidences = confidences[indices[1:]]
    if rng.random() < 0.05:  # A cut that is not signaled. One that is would equal the start of an episode.
        cut_index = rng.integers(frame_count)
        path, next_confidences, _ = _sample_shot(rng, sequences, recordings, indices[-1] + 1, fps, aspect)
        next_indices = indices[cut_index:]
        next_path = path[next_indices]
        next_motions = np.diff(next_path, axis=0)
        true_motions[cut_index:] = next_motions
        confidences[cut_index:] = next_confidences[next_indices[1:]]
        confidences[cut_index] = 0
    is_known = confidences > 0.9
    if rng.random() < 0.1:  # tracking loss
        start = rng.integers(frame_count)
        confidence = rng.choice([0, rng.random()])
        confidences[start : start + int(sample_log_uniform(rng, 1, fps))] = confidence

    # The estimator's error: independent between frames, and largest at the frame's edges.
    jitter = np.median(np.abs(np.diff(true_motions.mean(2), axis=0)))
    noise_sigma = sample_log_uniform(rng, 0.0003, 0.002) + sample_log_uniform(rng, 0.005, 0.05) * jitter
    noise = np.tensordot(rng.standard_normal((frame_count, 4), np.float32), sample_smooth_fields(rng, 4), 1) * float(
        noise_sigma
    )
    motions = (true_motions + noise) * confidences[:, None, None].astype(np.float32)
    crop = 0.9 if rng.random() < 0.7 else rng.uniform(0.7, 0.97)
    smoothness = 0 if rng.random() < 0.7 else float(np.clip(rng.uniform(-0.6, 0.9), -0.5, 0.5))
    return Episode(motions, confidences, frame_steps / fps, true_motions, is_known, crop, aspect, smoothness)


def _sample_shot(
    rng: np.random.Generator,
    sequences: Sequence[MotionSequence],
    recordings: Sequence[np.ndarray],
    frame_count: int,
    fps: float,
    aspect: float | None = None,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the cumulative motion [frames, 2, vertices], the confidences and the aspect ratio."""
    if sequences and rng.random() < (0.45 if recordings else 0.6):
        weights = np.array([len(sequence.motions) for sequence in sequences]) ** 0.3
        first, second = (sequences[int(index)] for index in rng.choice(len(sequences), 2, p=weights / weights.sum()))
        path, confidences = resample_sequence(rng, first, frame_count, fps)
        aspect = aspect or first.aspect
        if rng.random() < 0.45:  # The network cannot memorize sums of two clips.
            second_path, second_confidences = resample_sequence(rng, second, frame_count, fps)
            path = path + second_path * rng.uniform(0.3, 1)
            confidences = np.minimum(confidences, second_confidences)
        if rng.random() < 0.15:
            path += simulate_camera(rng, generate_deliberate_motion(rng, frame_count, fps), fps, aspect)
        return path, confidences, aspect
    aspect = aspect or float(rng.choice([16 / 9, 16 / 9, 4 / 3, rng.uniform(1, 2.4)]))
    rigid_path = generate_deliberate_motion(rng, frame_count, fps)
    if rng.random() < 0.92:  # otherwise a tripod or a gimbal
        rigid_path = rigid_path * (rng.random() < 0.5) + sample_handheld_path(rng, recordings, frame_count, fps)
    return simulate_camera(rng, rigid_path, fps, aspect), np.ones(frame_count), aspect


def _sample_fast_move(rng: np.random.Generator, frame_count: int, fps: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the same values as `_sample_shot`, for a camera that rests before and after one smooth move."""
    duration_s = sample_log_uniform(rng, 0.35, 1.8)
    progress = np.clip((np.arange(frame_count) / fps - rng.uniform(0.1, 1)) / duration_s, 0, 1)
    axis = rng.choice(4, p=[0.4, 0.1, 0.2, 0.3])
    distance = MAX_FAST_MOVE_SPEEDS[axis] * duration_s * sample_log_uniform(rng, 0.2, 1) * rng.choice([-1, 1])
    aspect = float(rng.choice([16 / 9, 16 / 9, 4 / 3]))
    mesh = build_rigid_basis(aspect, rng.uniform(0, 0.6) ** 2)[axis] * distance
    return np.multiply.outer(progress * progress * (3 - 2 * progress), mesh), np.ones(frame_count), aspect


def resample_sequence(
    rng: np.random.Generator, sequence: MotionSequence, frame_count: int, fps: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cumulative motion [frames, 2, vertices] and the confidences of a random part of `sequence`.

    It is resampled to `fps` with a random speed and amplitude, and may be mirrored or reversed.
    """
    length = len(sequence.motions)
    stride: float = sequence.fps / fps * np.exp(rng.normal(0, 0.2))
    if abs(stride - 1) < 0.1:
        stride = 1.0  # Interpolation would attenuate the highest frequencies.
    # A short sequence plays forward and backward, which keeps its velocity continuous.
    source_count = int(frame_count * stride) + 5
    source_indices = sample_looped_indices(rng, length, source_count)
    confidences = sequence.confidences[source_indices]
    motions = sequence.motions[source_indices]
    if confidences.min() == 1 and rng.random() < 0.6:
        motions = _randomize_phases(rng, motions)
    path: np.ndarray = np.cumsum(motions, axis=0).reshape(source_count, MESH_ROWS * 2, MESH_COLUMNS)

    positions = 1 + np.arange(frame_count) * stride
    path = interpolate_catmull_rom(path, positions).reshape(frame_count, 2, MESH_ROWS, MESH_COLUMNS)
    gain = np.exp(rng.normal(0.1, 0.5)) * rng.choice([-1, 1])
    path = mirror_randomly(rng, path * gain)
    first_indices = np.ceil(positions - stride).astype(int).clip(-1) + 1
    last_indices = np.ceil(positions).astype(int)
    confidences = np.minimum(confidences[last_indices], confidences[first_indices])
    return path.reshape(frame_count, 2, VERTEX_COUNT).astype(np.float32), confidences.astype(float)


def mirror_randomly(rng: np.random.Generator, grid: np.ndarray) -> np.ndarray:
    """Mirror [frames, 2, rows, columns] along each axis with probability 0.5. It may overwrite `grid`."""
    for component, axis in ((0, 3), (1, 2)):
        if rng.random() < 0.5:
            grid = np.flip(grid, axis)
            grid[:, component] *= -1
    return grid


def _randomize_phases(rng: np.random.Generator, motions: np.ndarray) -> np.ndarray:
    """Keep the amplitude spectrum and change the phases, so that a smoother cannot memorize a clip's path."""
    spectrum = np.fft.rfft(np.concatenate([motions, motions[::-1]]), axis=0)
    # Low frequencies get independent phases. High frequencies get a common shift, which preserves impulses.
    phases = np.cumsum(rng.normal(size=len(spectrum)) * 4 / (3 + np.arange(len(spectrum))))
    spectrum[1:] *= np.exp(1j * phases[1:, None, None])
    return np.fft.irfft(spectrum, axis=0)[: len(motions)]
