"""Motion transfer (section 3.3 of the NNDVS paper), which adds one clip's shake to another clip's stable path."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d

from nndvs.bundle.graphs import Graphs
from nndvs.files import atomic_write, check_directory_output, check_free_space
from nndvs.progress import create_progress_bar
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.synthetic.images import sample_log_uniform
from nndvs.synthetic.shake import generate_deliberate_motion
from nndvs.training.cameras import build_rigid_basis
from nndvs.training.motions import measure_videos
from nndvs.training.motionstab import FIELD_SHAPE, MOTION_SUFFIX, WARP_SUFFIX, MotionPair, write_pair
from nndvs.validation.closed_loop import get_ping_pong_indices

# Pairs cycle through these kinds of stable path, which are also the dataset's subdirectory names.
PATH_KINDS = ("Stable", "Generated", "Smoothed", "Generated", "Smoothed", "Smoothed")
FPS = 30
ASPECT = 16 / 9
SMOOTHING_SIGMA_FRAMES = 40


def transfer_motion(stable: np.ndarray, unstable: np.ndarray) -> MotionPair:
    """Equations 5 to 7: return the motion of stable frames warped by unstable motions, and the inverse warps."""
    return MotionPair(stable[1:] + unstable[:-1] - unstable[1:], -unstable[1:])


def write_dataset(
    output: Path,
    stable_videos: Sequence[Path],
    unstable_videos: Sequence[Path],
    graphs: Graphs,
    pair_count: int,
    frame_count: int,
    seed: int,
) -> None:
    """Measure the videos, and write `pair_count` pairs of `frame_count` frames. Call `check_dataset_output` first."""
    stable = measure_videos(stable_videos, graphs)
    unstable = measure_videos(unstable_videos, graphs)
    with atomic_write(output, [*stable_videos, *unstable_videos]) as temporary_path, create_progress_bar() as progress:
        for index in progress.track(range(pair_count), description="Writing pairs"):
            kind = PATH_KINDS[index % len(PATH_KINDS)]
            rng = np.random.default_rng([seed, index])
            write_pair(temporary_path / kind, index, sample_pair(rng, kind, stable, unstable, frame_count))


def sample_pair(
    rng: np.random.Generator,
    kind: str,
    stable: Sequence[MotionSequence],
    unstable: Sequence[MotionSequence],
    frame_count: int,
) -> MotionPair:
    """Add a random segment of `unstable` to a stable path of `kind`, one of `PATH_KINDS`."""
    if kind == "Stable":
        stable_motions = _sample_segment(rng, stable, frame_count + 1)
    elif kind == "Generated":
        path = generate_deliberate_motion(rng, frame_count + 2, FPS)
        velocities = np.diff(path, axis=0) * sample_log_uniform(rng, 0.15, 0.6)
        stable_motions = np.tensordot(velocities, build_rigid_basis(ASPECT), 1)
    else:  # Simulate a gimbal, which keeps the parallax of a walk.
        segment = _sample_segment(rng, unstable, frame_count + 1)
        stable_motions = gaussian_filter1d(segment, SMOOTHING_SIGMA_FRAMES, axis=0)
    return transfer_motion(stable_motions, _sample_segment(rng, unstable, frame_count + 1))


def _sample_segment(rng: np.random.Generator, sequences: Sequence[MotionSequence], frame_count: int) -> np.ndarray:
    motions = sequences[int(rng.integers(len(sequences)))].motions
    start = int(rng.integers(max(1, len(motions) - frame_count)))
    return motions[get_ping_pong_indices(len(motions), start + frame_count)[start:]]


def check_dataset_output(output: Path, total_frame_count: int, *, force: bool) -> None:
    """Raise NndvsError if the directory `output` may not be replaced, or has no space for the frames."""

    def is_dataset_file(path: Path) -> bool:
        return path.parent.name in PATH_KINDS and path.name.endswith((MOTION_SUFFIX, WARP_SUFFIX))

    check_directory_output(output, "a dataset", is_dataset_file, force=force)
    size_bytes = 2 * total_frame_count * np.empty(FIELD_SHAPE, np.float32).nbytes
    check_free_space(output, size_bytes, "Lower --pairs or --frames.")
