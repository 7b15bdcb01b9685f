"""Motion pairs on disk, in the layout of the NNDVS paper's MotionStab dataset.

`N-fi.npy` is the unstable clip's motion into each frame and `N-bi.npy` each frame's true warp. Both are
[frames, 45, 80, 2]: x and y in pixels at 640x360.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from nndvs.errors import NndvsError
from nndvs.models.smoothers.field import (
    FIELD_COLUMNS,
    FIELD_ROWS,
    PX_PER_PERCENT,
    FieldFit,
    reshape_to_grid,
    upsample_field,
)
from nndvs.progress import create_progress_bar
from nndvs.training.dataset_files import find_input_files

MOTION_SUFFIX = "-fi.npy"
WARP_SUFFIX = "-bi.npy"
FIELD_SHAPE = (FIELD_ROWS, FIELD_COLUMNS, 2)
CHUNK_FRAME_COUNT = 256
_PX_PER_PERCENT = np.array(PX_PER_PERCENT, np.float32)
_FIELD_FIT = FieldFit()


@dataclass(frozen=True)
class MotionPair:
    """Both are meshes, [frames, 2, vertices] in percent of the frame."""

    motions: np.ndarray
    warps: np.ndarray


def write_pair(directory: Path, index: int, pair: MotionPair) -> None:
    """Write the two files of the pair numbered `index` to `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for suffix, meshes in ((MOTION_SUFFIX, pair.motions), (WARP_SUFFIX, pair.warps)):
        fields = upsample_field(reshape_to_grid(torch.tensor(meshes, dtype=torch.float32)[:, None]))
        np.save(
            directory / f"{index}{suffix}", np.ascontiguousarray(fields.permute(0, 2, 3, 1).numpy()) * _PX_PER_PERCENT
        )


def find_pairs(directories: Sequence[Path]) -> list[Path]:
    """Return the motion file of every pair in `directories`, at any depth. Raise NndvsError if one has none."""
    return find_input_files(directories, MOTION_SUFFIX, WARP_SUFFIX, "motion")


def read_pairs(motion_paths: Sequence[Path]) -> list[MotionPair]:
    """Read pairs as meshes, which a smoother takes and which need 1/60 of the memory of fields.

    Raise NndvsError for a malformed pair.
    """
    with create_progress_bar() as progress:
        pairs = [_read_pair(path) for path in progress.track(motion_paths, description="Reading motion")]
    # MotionStab does not specify the motion's sign. By equation 7, its acceleration correlates with the true warp's.
    correlation = sum(np.vdot(np.diff(pair.motions[1:], axis=0), np.diff(pair.warps, 2, axis=0)) for pair in pairs)
    return pairs if correlation >= 0 else [MotionPair(-pair.motions, pair.warps) for pair in pairs]


def _read_pair(motion_path: Path) -> MotionPair:
    warp_path = motion_path.with_name(motion_path.name.removesuffix(MOTION_SUFFIX) + WARP_SUFFIX)
    motions = _read_meshes(motion_path)
    warps = _read_meshes(warp_path)
    if len(warps) - len(motions) not in (0, 1):
        raise NndvsError(
            f"{motion_path} has {len(motions)} frames and {warp_path.name} has {len(warps)}. Fix or remove the pair."
        )
    # A clip's first frame has no motion, so the motion file may omit it.
    return MotionPair(motions, warps[-len(motions) :])


def _read_meshes(path: Path) -> np.ndarray:
    try:
        fields = np.lib.format.open_memmap(path, "r")
        if fields.shape[1:] != FIELD_SHAPE or not len(fields) or fields.dtype.kind != "f":
            raise ValueError(f"expected float[frames, 45, 80, 2], got {fields.dtype}{list(fields.shape)}")
        starts = range(0, len(fields), CHUNK_FRAME_COUNT)
        chunks = (fields[start : start + CHUNK_FRAME_COUNT] / _PX_PER_PERCENT for start in starts)
        meshes = torch.cat([_FIELD_FIT(torch.tensor(chunk).float().permute(0, 3, 1, 2)) for chunk in chunks])
        if not meshes.isfinite().all():
            raise ValueError("it holds values that are not finite")
    except (OSError, ValueError, EOFError) as error:
        raise NndvsError(f"Cannot read {path} as motion: {error}. Fix or remove the pair.") from error
    return meshes[:, 0].numpy()
