"""The RGB dataset: input frames and their stabilized targets. This is a stored format, which docs/rgb.md specifies."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path

import numpy as np

from nndvs.errors import NndvsError
from nndvs.files import atomic_write, check_directory_output, check_free_space
from nndvs.progress import create_progress_bar
from nndvs.runtime.rgb.window import MIDDLE_INDEX, WINDOW_FRAME_COUNT
from nndvs.training.dataset_files import find_input_files
from nndvs.training.rgb.footage import Footage
from nndvs.training.rgb.interpolation import (
    TRIMMED_FRAME_COUNT,
    FlowInterpolator,
    Interpolator,
    RefineFunction,
    stabilize_frames,
)

INPUT_SUFFIX = "-shaky.npy"
TARGET_SUFFIX = "-steady.npy"
MAX_FRAMES_PER_PAIR = 100
MIN_SIDE_PX = 32


@dataclass(frozen=True)
class FramePair:
    """Both are [frames, H, W, 3] uint8. `inputs` has two more frames at each end."""

    inputs: np.ndarray
    targets: np.ndarray


def write_dataset(
    output: Path,
    footage: Footage,
    refine: RefineFunction,
    interpolate: Interpolator | None = None,
    *,
    force: bool = False,
    inputs: Iterable[Path] = (),
) -> None:
    """Stabilize `footage` by iterative interpolation, and write the pairs to the directory `output`.

    Args:
        refine: Restores an interpolated frame from the five original frames around it.
        interpolate: Returns the frame halfway between two frames. Default: `FlowInterpolator`.
        force: Replace `output` if it holds a dataset.
        inputs: The source files. The dataset gets no wider read permissions than they have.

    Raises:
        NndvsError: `output` is unusable, a frame is smaller than `MIN_SIDE_PX`, or every shot is too short.
    """
    name_pattern = re.compile(rf"\d+({INPUT_SUFFIX}|{TARGET_SUFFIX})")
    check_directory_output(output, "a dataset", lambda path: bool(name_pattern.fullmatch(path.name)), force=force)
    check_free_space(output, footage.frame_count * footage.max_width**2 * 4, "Lower --width, or use less footage.")
    with atomic_write(output, inputs) as temporary_path:
        temporary_path.mkdir()
        for index, pair in enumerate(_generate_pairs(footage, interpolate or FlowInterpolator(), refine)):
            np.save(temporary_path / f"{index}{INPUT_SUFFIX}", pair.inputs)
            np.save(temporary_path / f"{index}{TARGET_SUFFIX}", pair.targets)
        if not any(temporary_path.iterdir()):
            raise NndvsError(
                f"No shot has {2 * TRIMMED_FRAME_COUNT + 1} frames of detail without a cut. Use longer videos."
            )


def _generate_pairs(footage: Footage, interpolate: Interpolator, refine: RefineFunction) -> Iterator[FramePair]:
    def check_and_count(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for frame in frames:
            height, width = frame.shape[:2]
            if min(height, width) < MIN_SIDE_PX:
                raise NndvsError(f"Frames of {width}x{height} are too small. Use sides of {MIN_SIDE_PX} px or more.")
            progress.advance(task)
            yield frame

    with create_progress_bar() as progress:
        task = progress.add_task("Interpolating", total=footage.frame_count or None)
        for shot in footage.shots:
            frames, originals = tee(check_and_count(shot.frames))
            if shot.is_stable:
                target_frames = iter(list(frames)[MIDDLE_INDEX:-MIDDLE_INDEX])
                trimmed_count = MIDDLE_INDEX
            else:
                target_frames = stabilize_frames(frames, interpolate, refine)
                trimmed_count = TRIMMED_FRAME_COUNT
            input_frames = islice(originals, trimmed_count - MIDDLE_INDEX, None)
            inputs = list(islice(input_frames, WINDOW_FRAME_COUNT - 1))
            while targets := list(islice(target_frames, MAX_FRAMES_PER_PAIR)):
                inputs = [*inputs[1 - WINDOW_FRAME_COUNT :], *islice(input_frames, len(targets))]
                yield FramePair(np.array(inputs), np.array(targets))


def find_pairs(directories: Sequence[Path]) -> list[Path]:
    """Return the input file of every pair in `directories`, at any depth. Raise NndvsError if one has none."""
    return find_input_files(directories, INPUT_SUFFIX, TARGET_SUFFIX, "rgb")


def open_pair(input_path: Path) -> FramePair:
    """Memory-map a pair, so that a dataset may be larger than memory. Raise NndvsError if it is malformed."""
    target_path = input_path.with_name(input_path.name.removesuffix(INPUT_SUFFIX) + TARGET_SUFFIX)
    try:
        inputs, targets = (np.lib.format.open_memmap(path, "r") for path in (input_path, target_path))
        is_valid = (
            targets.ndim == 4
            and targets.shape[3] == 3
            and targets.size
            and targets.dtype == inputs.dtype == np.uint8
            and inputs.shape == (len(targets) + WINDOW_FRAME_COUNT - 1, *targets.shape[1:])
        )
        if not is_valid:
            actual = " and ".join(f"{array.dtype}{list(array.shape)}" for array in (inputs, targets))
            raise ValueError(f"expected uint8[N + 4, H, W, 3] and uint8[N, H, W, 3], got {actual}")
    except (OSError, ValueError, EOFError) as error:
        raise NndvsError(f"Cannot read the pair of {input_path}: {error}. Fix or remove it.") from error
    return FramePair(inputs, targets)
