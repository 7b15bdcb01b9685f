"""A whole clip's estimated camera motion."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

# A lost motion between two motions this large is a pan beyond the estimator's range, not a cut.
FAST_PAN_PERCENT = 6
MAX_FLASH_FRAMES = 4
MAX_OCCLUSION_FRAMES = 30


@dataclass(frozen=True)
class MotionSequence:
    """The estimator's outputs for each frame. The first frame's motion and confidence are zero, as a cut's are."""

    motions: np.ndarray  # [frames, 2, vertices], percent of the frame, times the confidence
    confidences: np.ndarray
    intervals_s: np.ndarray
    aspect: float
    grid: tuple[int, int]  # the mesh's rows and columns
    signaled_cuts: tuple[int, ...] = ()  # the indices of the frames at which the estimator signaled a cut
    overscan_percent: float = 0  # what border filling adds to the crop's margin
    # [frames, 2, corners], in percent: by how much each corner must stay inside that margin, in x and in y.
    margin_reductions: np.ndarray | None = None

    @property
    def fps(self) -> float:
        return 1 / float(np.median(self.intervals_s))

    def __getitem__(self, indices: slice) -> "MotionSequence":
        kept = range(len(self.motions))[indices]
        return replace(
            self,
            motions=self.motions[indices],
            confidences=self.confidences[indices],
            intervals_s=self.intervals_s[indices],
            signaled_cuts=tuple(kept.index(index) for index in self.signaled_cuts if index in kept),
            margin_reductions=None if self.margin_reductions is None else self.margin_reductions[indices],
        )

    def find_cuts(self) -> list[int]:
        """Return the index of the first frame of each shot after the first.

        Older estimator weights signal no cut, so one lost motion also counts. Two signals within `MAX_FLASH_FRAMES`,
        or two losses within `MAX_OCCLUSION_FRAMES`, are the start and end of a flash or a covered lens.
        """
        lost_indices = 1 + np.flatnonzero(self.confidences[1:] == 0)
        is_fast = np.abs(self.motions.mean(2)).max(1) > FAST_PAN_PERCENT
        inside_fast_pans = 1 + np.flatnonzero(is_fast[:-2] & is_fast[2:])
        candidates = _select_isolated(np.array(self.signaled_cuts, int), MAX_FLASH_FRAMES)
        candidates |= _select_isolated(lost_indices, MAX_OCCLUSION_FRAMES)
        return sorted(candidates - {0, *inside_fast_pans.tolist()})

    def split_shots(self) -> Iterator["MotionSequence"]:
        """Yield the shots between cuts."""
        return (self[start:end] for start, end in pairwise([0, *self.find_cuts(), len(self.motions)]))


def _select_isolated(indices: np.ndarray, distance: int) -> set[int]:
    """Return those of the sorted `indices` that have no other within `distance`."""
    is_wide_gap = np.diff(indices.astype(float), prepend=-np.inf, append=np.inf) > distance
    return set(indices[is_wide_gap[:-1] & is_wide_gap[1:]].tolist())
