"""The rotation and mirroring with which a video is displayed."""

import struct
from dataclasses import dataclass

import numpy as np
from av.sidedata.sidedata import Type as SideData

from nndvs.video.frame import SideDataByType

_IDENTITY_MATRIX = (1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)


def get_display_matrix(side_data: SideDataByType) -> tuple[int, ...] | None:
    """Return a frame's 3x3 fixed-point display matrix in row-major order, or None for the identity."""
    data = side_data.get(SideData.DISPLAYMATRIX)
    matrix = _IDENTITY_MATRIX if data is None else struct.unpack("9i", data)
    return None if matrix == _IDENTITY_MATRIX else matrix


@dataclass(frozen=True)
class Orientation:
    """Maps a stored frame to the displayed one: a transposition, and then a flip of the displayed x and y."""

    is_transposed: bool
    flips_x: bool
    flips_y: bool

    @classmethod
    def from_display_matrix(cls, matrix: tuple[int, ...] | None) -> "Orientation":
        """Return the orientation that is nearest to `matrix`."""
        # A stored pixel is displayed at a * x + c * y and b * x + d * y.
        a, b, _, c, d, *_ = matrix or _IDENTITY_MATRIX
        return cls(False, a < 0, d < 0) if abs(a) >= abs(c) else cls(True, c < 0, b < 0)

    @property
    def inverse(self) -> "Orientation":
        return Orientation(True, self.flips_y, self.flips_x) if self.is_transposed else self

    def orient_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Convert a stored (width, height) to the displayed one, or the reverse."""
        return (size[1], size[0]) if self.is_transposed else size

    def orient_points(self, points: np.ndarray, size: tuple[int, int] = (1, 1)) -> np.ndarray:
        """Return the displayed x and y of [..., 2] `points` in a stored frame of `size`."""
        points = points[..., ::-1] if self.is_transposed else points
        return np.where((self.flips_x, self.flips_y), self.orient_size(size) - points, points)

    def orient_mesh(self, mesh: np.ndarray) -> np.ndarray:
        """Return the equivalent of `mesh`, [rows, columns, 2] positions in [0, 1], for displayed frames."""
        mesh = mesh.transpose(1, 0, 2) if self.is_transposed else mesh
        return self.orient_points(mesh[:: -1 if self.flips_y else 1, :: -1 if self.flips_x else 1])
