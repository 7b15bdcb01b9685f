"""A calibration: short segments of the estimator's input frames, and the file that stores them.

The inputs of both graphs are computed from these frames by the float pipeline, so one file serves any weights.
"""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from nndvs.errors import NndvsError
from nndvs.files import atomic_write
from nndvs.validation.closed_loop import Clip, MeshError, compute_mesh_error

CALIBRATION_SUFFIX = ".npz"
SEGMENT_FRAME_COUNT = 32
MAX_UNCOMPRESSED_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Calibration:
    """The field names are the array names in the file."""

    kinds: tuple[str, ...]  # the category of each segment
    frames: np.ndarray  # [segments, SEGMENT_FRAME_COUNT, height, width], uint8
    timestamps_s: np.ndarray  # [segments, SEGMENT_FRAME_COUNT]
    aspects: np.ndarray  # [segments]

    @classmethod
    def from_clips(cls, kinds: Sequence[str], clips: Sequence[Clip]) -> Self:
        """Return the calibration of `clips`, whose categories are `kinds`. Frames are rounded to 8 bits."""
        frames = np.array([clip.frames for clip in clips]).round().clip(0, 255).astype(np.uint8)
        timestamps_s = np.array([clip.timestamps_s for clip in clips], float)
        return cls(tuple(kinds), frames, timestamps_s, np.array([clip.aspect for clip in clips], float))

    def to_clips(self) -> list[Clip]:
        """Return the segments as clips of float32 frames."""
        return [
            Clip(list(frames.astype(np.float32)), timestamps_s.tolist(), float(aspect))
            for frames, timestamps_s, aspect in zip(self.frames, self.timestamps_s, self.aspects, strict=True)
        ]

    def save(self, path: Path, inputs: Sequence[Path] = ()) -> None:
        """Write the file `path`, with permissions no wider than those of the source videos `inputs`."""
        with atomic_write(path, inputs) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, **vars(self))

    @classmethod
    def load(cls, path: Path, frame_size: tuple[int, int]) -> Self:
        """Read the file `path`. Raises `NndvsError` unless it is valid for `frame_size` (width, height)."""
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
                    raise ValueError(f"its uncompressed size exceeds {MAX_UNCOMPRESSED_BYTES >> 20} MB")
            with np.load(path, allow_pickle=False) as arrays:
                kinds = tuple(map(str, arrays["kinds"]))
                calibration = cls(kinds, arrays["frames"], arrays["timestamps_s"], arrays["aspects"])
            calibration._validate(*frame_size)
        except (KeyError, TypeError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise NndvsError(
                f"{path} is not a calibration file ({error}). Write one with `nndvs calibrate`."
            ) from error
        return calibration

    def _validate(self, width: int, height: int) -> None:
        count = len(self.kinds)
        shapes = (self.frames.shape, self.timestamps_s.shape, self.aspects.shape)
        expected_shapes = ((count, SEGMENT_FRAME_COUNT, height, width), (count, SEGMENT_FRAME_COUNT), (count,))
        if not count or shapes != expected_shapes or self.frames.dtype != np.uint8:
            raise ValueError(f"expected segments of {SEGMENT_FRAME_COUNT} 8-bit frames at {width}x{height}")
        if not (np.isfinite(self.timestamps_s).all() and np.isfinite(self.aspects).all() and self.aspects.min() >= 1):
            raise ValueError("expected finite timestamps, and finite aspect ratios of at least 1")


def compute_pooled_error(actual: np.ndarray, expected: np.ndarray) -> MeshError:
    """Return the error between two arrays of warps, [segments, frames, 2, vertices], over all segments.

    Each segment is followed by its reverse, so that the segment boundaries add no jitter.
    """

    def concatenate_segments(warps: np.ndarray) -> np.ndarray:
        return np.concatenate(np.concatenate([warps, warps[:, ::-1]], 1))

    return compute_mesh_error(concatenate_segments(actual), concatenate_segments(expected))
