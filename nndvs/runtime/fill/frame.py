"""An input frame with its motion, and what filling derives from it on demand."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import cv2
import numpy as np

from nndvs.runtime.downsample import halve_to_size
from nndvs.runtime.fill.alignment import Pyramid
from nndvs.runtime.fill.dark_lines import count_dark_lines, repair_dark_lines, replace_outer_lines
from nndvs.runtime.fill.motion import FrameMotion
from nndvs.runtime.image import Image, Planes
from nndvs.runtime.stream import MIN_TRACKED_CONFIDENCE, Motion

THUMBNAIL_SIZE = (256, 144)


def split_channels(plane: np.ndarray) -> np.ndarray:
    """Return a view of an HxW or HxWxC plane as [channels, height, width]."""
    return np.atleast_3d(plane).transpose(2, 0, 1)


@dataclass(eq=False)
class SourceFrame:
    """An input image, and the motion from the previous one on a mesh of `grid` rows and columns."""

    image: Image
    motion: Motion
    grid: tuple[int, int]
    gray: np.ndarray | None = None  # the estimator's input, if the caller has it
    _refined_motion: FrameMotion | None = None

    @property
    def layout(self) -> tuple[object, ...]:
        """Frames can fill each other only if their layouts are equal."""
        return self.image.max_level, self.image.is_portrait, *(plane.shape for plane in self.image.planes)

    def is_continuation_of(self, previous: "SourceFrame") -> bool:
        """Return whether this frame's motion relates it to `previous`. A cut is untracked, so it never does."""
        return self.motion.confidence >= MIN_TRACKED_CONFIDENCE and self.layout == previous.layout

    def refine_motion(self, previous: "SourceFrame") -> FrameMotion:
        """Return the motion from `previous`, the frame that this one continues. It is computed once."""
        if self._refined_motion is None:
            mesh = self.image.orient_mesh(self.motion.mesh.T.reshape(*self.grid, 2) / (100 * self.motion.confidence))
            self._refined_motion = FrameMotion(mesh, self.motion.interval_s, previous.pyramid, self.pyramid)
        return self._refined_motion

    @cached_property
    def planes(self) -> Planes:
        """The image's planes without dark outermost lines. They replace the image's own, to hold only one copy."""
        self.image.planes = repair_dark_lines(self.image)
        return self.image.planes

    def copy_planes(self, targets: Planes) -> None:
        """Write `planes` into `targets`, without another copy."""
        for target, plane in zip(targets, self.image.planes, strict=True):
            target[:] = plane
        replace_outer_lines(targets, self._dark_line_depth)

    @cached_property
    def thumbnail(self) -> np.ndarray:
        """[channels, height, width]: the channels of all planes, in their own levels."""
        image = self.image
        size = self._gray_thumbnail.shape[::-1]
        if image.is_packed:
            channels = split_channels(cv2.resize(halve_to_size(image.planes[0], *size), size))
            thumbnail = channels.astype(np.float32, order="C")
        else:
            # The colors are only used blurred, so the aliasing of chroma does not show.
            others = (split_channels(cv2.resize(plane, size)) for plane in image.planes[1:])
            thumbnail = np.concatenate([self._gray_thumbnail[None] * ((image.max_level + 1) // 256), *others])
        replace_outer_lines(thumbnail, self._dark_line_depth)
        return thumbnail

    @cached_property
    def pyramid(self) -> Pyramid:
        """The thumbnail's gray levels, from 0 to 255."""
        return Pyramid(self._gray_thumbnail)

    @cached_property
    def _gray_thumbnail(self) -> np.ndarray:
        is_reusable = self.gray is not None and self.gray.shape == THUMBNAIL_SIZE[::-1]
        gray = np.asarray(self.gray if is_reusable else self.image.downsample_gray(*THUMBNAIL_SIZE))
        gray = (gray.T if self.image.is_portrait else gray).copy()
        replace_outer_lines([gray], self._dark_line_depth)
        return gray

    @cached_property
    def _dark_line_depth(self) -> float:
        return count_dark_lines(self.image) / len(self.image.planes[0])

    def compute_level_transforms(self, gain: float) -> list[list[tuple[float, float]]]:
        """Return the scale and offset of each channel of each plane, for an exposure `gain`.

        Chroma scales about its neutral level, and alpha does not change.
        """
        chroma_offset = 0 if self.image.is_packed else (1 - gain) * (self.image.max_level + 1) / 2
        transforms = iter([(gain, 0), (gain, chroma_offset), (gain, chroma_offset), (1, 0)])
        return [list(islice(transforms, math.prod(plane.shape[2:]))) for plane in self.image.planes]
