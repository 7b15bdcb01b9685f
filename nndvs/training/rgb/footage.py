"""Input footage for the RGB dataset: recorded videos, or stable scenes with measured camera shake applied."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from nndvs.models.grid import MESH_COLUMNS, MESH_ROWS
from nndvs.models.rgb.frames import read_rgb
from nndvs.runtime.downsample import downsample_frame
from nndvs.runtime.loading import load_training_graphs
from nndvs.runtime.mesh import get_identity_mesh
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.runtime.rgb.cuts import THUMBNAIL_SIZE, split_shots
from nndvs.runtime.warp import warp_plane
from nndvs.synthetic.clip import generate_frames
from nndvs.synthetic.images import sample_log_uniform
from nndvs.training.motions import measure_videos, resample_sequence
from nndvs.validation.closed_loop import get_ping_pong_indices
from nndvs.video import count_frames

FPS = 30
SHOT_FRAME_COUNT = 60
# Synthesized shots cycle through these kinds. The paper attributes its worst results to having no still camera.
SHOT_KINDS = ("recorded", "generated", "still", "recorded")
LOW_PASS_SIGMA_FRAMES = 6
# In fractions of the frame.
MAX_SHAKE = 0.12
MAX_PAN = 0.35
MAX_BLUR_SAMPLES = 4


@dataclass(frozen=True)
class Shot:
    """RGB frames without a cut. If `is_stable`, they are their own targets."""

    frames: Iterable[np.ndarray]
    is_stable: bool = False


@dataclass(frozen=True)
class Footage:
    """A lazy sequence of shots. `frame_count` is an estimate, for the progress bar and the free-space check."""

    shots: Iterable[Shot]
    frame_count: int
    max_width: int


def read_recorded_footage(videos: Sequence[Path], max_width: int) -> Footage:
    """Split `videos` at their cuts, with frames of at most `max_width` pixels."""
    shots = (
        Shot(frames)
        for video in videos
        for frames in split_shots(read_rgb(video, max_width), lambda rgb: downsample_frame(rgb, *THUMBNAIL_SIZE))
    )
    return Footage(shots, sum(count_frames(video) or 0 for video in videos), max_width)


def synthesize_footage(
    stable_videos: Sequence[Path], unstable_videos: Sequence[Path], shot_count: int, max_width: int, seed: int
) -> Footage:
    """Apply the camera motion of `unstable_videos` to segments of `stable_videos` and to generated scenes."""

    def generate_shots() -> Iterator[Shot]:
        sequences = measure_videos(unstable_videos, load_training_graphs())
        for index in range(shot_count):
            kind = SHOT_KINDS[index % len(SHOT_KINDS)]
            rng = np.random.default_rng([seed, index])
            if kind == "generated":
                fps = sample_log_uniform(rng, 8, 30)
                scene_seed = int(rng.integers(1 << 30))
                size = (2 * max_width, max_width * 9 // 8)
                scene = generate_frames(SHOT_FRAME_COUNT, *size, fps, strength=0, seed=scene_seed)
            else:
                scene = _sample_segment(rng, stable_videos[index % len(stable_videos)], 3 * max_width)
            meshes = _sample_view_meshes(rng, [] if kind == "still" else sequences)
            yield Shot(_render_views(scene, meshes, max_width, rng.uniform(0, 0.6)), is_stable=kind == "still")

    return Footage(generate_shots(), shot_count * SHOT_FRAME_COUNT, max_width)


def _sample_segment(rng: np.random.Generator, video: Path, max_width: int) -> Iterator[np.ndarray]:
    start = int(rng.integers(max(1, (count_frames(video) or 0) - SHOT_FRAME_COUNT)))
    frames = list(islice(read_rgb(video, max_width, start), SHOT_FRAME_COUNT))
    return (frames[index] for index in get_ping_pong_indices(len(frames), SHOT_FRAME_COUNT))


def _sample_view_meshes(rng: np.random.Generator, sequences: Sequence[MotionSequence]) -> np.ndarray:
    """Return [frames + 1, rows, columns, 2]: where each frame samples the scene. With no `sequences`, it is still."""
    offsets = np.zeros((SHOT_FRAME_COUNT + 1, MESH_ROWS, MESH_COLUMNS, 2))
    if sequences:
        sequence = sequences[int(rng.integers(len(sequences)))]
        path_percent, _ = resample_sequence(rng, sequence, SHOT_FRAME_COUNT + 1, FPS)
        path = (path_percent / 100).reshape(-1, 2, MESH_ROWS, MESH_COLUMNS).transpose(0, 2, 3, 1)
        low_pass = gaussian_filter1d(path, LOW_PASS_SIGMA_FRAMES, axis=0, mode="nearest")
        # Parallax accumulates without bound, so keep only the pan of the low frequencies, limited to fit the scene.
        pan = (low_pass - low_pass.mean(0)).mean((1, 2), keepdims=True)
        offsets = _limit_amplitude(path - low_pass, MAX_SHAKE) + _limit_amplitude(pan, MAX_PAN)
    crop = rng.uniform(0.6, 1) / (1 + 2 * np.abs(offsets).max())
    meshes = get_identity_mesh(MESH_ROWS, MESH_COLUMNS, crop) - offsets * crop
    return np.asarray(meshes + rng.uniform(-meshes.min((0, 1, 2)), 1 - meshes.max((0, 1, 2))))


def _limit_amplitude(offsets: np.ndarray, limit: float) -> np.ndarray:
    return np.asarray(offsets / max(1, np.abs(offsets).max() / limit))


def _render_views(
    scene: Iterable[np.ndarray], meshes: np.ndarray, max_width: int, exposure: float
) -> Iterator[np.ndarray]:
    """Warp each frame of `scene` by its mesh, with motion blur over the fraction `exposure` of the frame interval."""
    for image, mesh, velocity in zip(scene, meshes[:-1], np.diff(meshes, axis=0), strict=True):
        sample_count = int(np.clip(np.abs(velocity).max() * exposure * max_width, 1, MAX_BLUR_SAMPLES))
        times = ((np.arange(sample_count) + 0.5) / sample_count - 0.5) * exposure
        size = [2 * round(side * min(1, max_width / image.shape[1]) / 2) for side in image.shape[1::-1]]
        views = (warp_plane(image, mesh + time * velocity) for time in times)
        downsampled = [cv2.resize(view, size, interpolation=cv2.INTER_AREA) for view in views]
        yield np.asarray(np.mean(downsampled, axis=0, dtype=np.float32).round(), np.uint8)
