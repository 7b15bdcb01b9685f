"""Video frames as NumPy planes, and conversion to and from PyAV frames."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorRange, Interpolation

from nndvs.arguments import validate_arguments

Planes = tuple[np.ndarray, ...]
SideDataByType = Mapping[SideData, bytes]

# Matrix coefficient codes from ITU-T H.273.
MATRIX_BT709 = 1
MATRIX_UNSPECIFIED = 2
MATRIX_BT601 = 6

# Without these flags, swscale's fast paths add errors of up to three levels.
EXACT_CONVERSION = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@dataclass(frozen=True)
class Frame:
    """One decoded frame.

    `planes` are Y, U and V as stored: not rotated, and in the file's subsampling and range. `matrix` is an H.273 code.
    `alpha` has the shape and bit depth of Y. It is None unless `rewrite_video` preserves the video's transparency.
    """

    planes: Planes
    bit_depth: int
    timestamp_s: float
    pixel_aspect: float
    matrix: int = MATRIX_UNSPECIFIED
    full_range: bool = False
    alpha: np.ndarray | None = None

    @property
    def all_planes(self) -> Planes:
        """`planes`, and then `alpha` if there is one."""
        return self.planes if self.alpha is None else (*self.planes, self.alpha)


@dataclass(frozen=True)
class Sampling:
    """A planar YUV pixel format: chroma subsampling ("420", "422" or "444"), bit depth and alpha."""

    chroma: str
    bit_depth: int
    has_alpha: bool = False

    @classmethod
    def from_format(cls, source: av.VideoFormat, *, has_alpha: bool = False) -> "Sampling":
        """Return the smallest format that represents `source`, up to 12 bits."""
        bits = max(component.bits for component in source.components)
        if len(source.components) < 3 and not source.has_palette:
            chroma = "420"
        elif source.chroma_width(4) == 4:
            chroma = "444"
        else:
            chroma = "420" if source.chroma_height(4) < 4 else "422"
        if has_alpha and chroma == "420" and bits > 10:
            chroma = "422"  # FFmpeg has no yuva420p12.
        return cls(chroma, 8 if bits <= 8 else 10 if bits <= 10 else 12, has_alpha)

    @property
    def pixel_format(self) -> str:
        return f"{'yuva' if self.has_alpha else 'yuv'}{self.chroma}p" + (
            f"{self.bit_depth}le" if self.bit_depth > 8 else ""
        )

    @property
    def chroma_block(self) -> tuple[int, int]:
        """The (rows, columns) of luma samples per chroma sample."""
        return {"420": (2, 2), "422": (1, 2), "444": (1, 1)}[self.chroma]

    def get_plane_shapes(self, width: int, height: int) -> Sequence[tuple[int, ...]]:
        rows, columns = self.chroma_block
        chroma_shape = (math.ceil(height / rows), math.ceil(width / columns))
        return [(height, width), chroma_shape, chroma_shape, (height, width)][: 3 + self.has_alpha]

    def crop(self, planes: Planes, height: int, width: int) -> Planes:
        shapes = self.get_plane_shapes(width, height)
        return tuple(plane[:rows, :columns] for plane, (rows, columns) in zip(planes, shapes, strict=True))

    def __str__(self) -> str:
        return f"{self.bit_depth}-bit {':'.join(self.chroma)}"


def view_planes(av_frame: av.VideoFrame) -> Planes:
    """Return views of a planar frame without row padding. They are read-only: the decoder may reference them."""
    dtype = np.dtype(np.uint8 if av_frame.format.components[0].bits <= 8 else np.uint16)
    views = []
    for plane in av_frame.planes:
        memory = memoryview(plane).toreadonly()
        rows = np.ndarray((plane.height, plane.width), dtype, memory, strides=(abs(plane.line_size), dtype.itemsize))
        views.append(rows if plane.line_size > 0 else rows[::-1].copy())
    return tuple(views)


def copy_side_data(av_frame: av.VideoFrame) -> dict[SideData, bytes]:
    """Return the side data of `av_frame`, without the reference cycle that `av_frame.side_data` creates."""
    return {kind: bytes(data) for kind, data in SideDataContainer(av_frame).items()}  # type: ignore[call-arg]


def to_av_frame(planes: Planes, sampling: Sampling) -> av.VideoFrame:
    """Return a PyAV frame of `planes`, with no copy where PyAV supports that."""
    height, width = planes[0].shape
    if height % 2 == width % 2 == 0 and all(plane.flags.writeable and plane.flags.c_contiguous for plane in planes):
        return av.VideoFrame.from_dlpack(planes, sampling.pixel_format)
    av_frame = av.VideoFrame(width, height, sampling.pixel_format)
    for target, plane in zip(av_frame.planes, planes, strict=True):
        np.ndarray(plane.shape, plane.dtype, memoryview(target), strides=(target.line_size, plane.itemsize))[:] = plane
    return av_frame


@validate_arguments
def to_rgb(frame: Frame) -> np.ndarray:
    """Convert `frame` to HxWx3 uint8 RGB with its matrix and range. It is not rotated or tone-mapped."""
    (height, width) = frame.planes[0].shape
    (chroma_height, chroma_width) = frame.planes[1].shape
    chroma = "420" if chroma_height < height else "422" if chroma_width < width else "444"
    av_frame = to_av_frame(frame.planes, Sampling(chroma, frame.bit_depth))
    av_frame.colorspace = frame.matrix
    av_frame.color_range = ColorRange.JPEG if frame.full_range else ColorRange.MPEG
    return np.ascontiguousarray(av_frame.to_ndarray(format="rgb24", interpolation=EXACT_CONVERSION))
