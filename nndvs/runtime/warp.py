"""Warping a plane by a mesh.

A small plane takes one remap, which interpolates the mesh bilinearly. A large one takes a homography for each cell,
which needs no per-pixel map but has a fixed cost for each call.
"""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import pairwise, product
from typing import Literal

import cv2
import numpy as np

from nndvs.geometry import build_extrapolation_matrix

Interpolation = Literal["linear", "cubic"]
INTERPOLATION_FLAGS = {"linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}
# It affects only samples within half a pixel of the edge, like a GPU's clamp-to-edge.
_BORDER_MODE = cv2.BORDER_REPLICATE
MAX_REMAP_PX = 600_000
# More threads would mostly wait for the interpreter lock between cells.
_MAX_CELL_THREADS = 4
_thread_buffers = threading.local()


def warp_plane(
    plane: np.ndarray,
    mesh: np.ndarray,
    interpolation: Interpolation = "linear",
    padding: tuple[int, int] = (0, 0),
    output_size: tuple[int, int] | None = None,
) -> np.ndarray:
    """Return a new array like `plane` (HxW or HxWxC), sampled at `mesh`: [rows, columns, 2] positions in [0, 1].

    `padding` is the rows and the columns on each side of `plane` that lie outside the frame. The result has none.
    `output_size` is the result's width and height, if they differ from the frame's.
    """
    if plane.shape[2:] == (2,):  # OpenCV has fast kernels for 1, 3 and 4 channels only
        options = (mesh, interpolation, padding, output_size)
        return cv2.merge([warp_plane(channel, *options) for channel in cv2.split(plane)])
    height = plane.shape[0] - 2 * padding[0]
    width = plane.shape[1] - 2 * padding[1]
    output_shape = output_size[::-1] if output_size else (height, width)
    output = np.empty((*output_shape, *plane.shape[2:]), plane.dtype)
    mesh_px = mesh * (width, height) + (padding[1] - 0.5, padding[0] - 0.5)
    warp = _remap_plane if math.prod(output_shape) <= MAX_REMAP_PX else _warp_cells
    warp(plane, mesh_px, output, INTERPOLATION_FLAGS[interpolation])
    return output


def _remap_plane(plane: np.ndarray, mesh_px: np.ndarray, output: np.ndarray, flags: int) -> None:
    height, width = output.shape[:2]
    row_bands = _build_row_bands(height, mesh_px.shape[0])
    mesh_rows = (_build_weights(width, mesh_px.shape[1]) @ mesh_px).astype(np.float32).reshape(len(mesh_px), -1)
    positions = _get_buffer("positions", (height, 2 * width), np.dtype(np.float32))
    # One product for the whole map would be slower, and large enough to start the threads of BLAS.
    for index, (rows, weights) in enumerate(row_bands):
        np.matmul(weights, mesh_rows[index : index + 2], out=positions[rows])
    positions = positions.reshape(height, width, 2)
    if plane.shape[2:] != (3,) or flags != cv2.INTER_LINEAR:
        cv2.remap(plane, positions, None, flags, output, _BORDER_MODE)
        return
    # The linear kernel is three times as fast on four channels as on three.
    source = cv2.cvtColor(plane, cv2.COLOR_BGR2BGRA, _get_buffer("source", (*plane.shape[:2], 4), plane.dtype))
    warped = _get_buffer("warped", (height, width, 4), plane.dtype)
    cv2.cvtColor(cv2.remap(source, positions, None, flags, warped, _BORDER_MODE), cv2.COLOR_BGRA2BGR, output)


def _get_buffer(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return this thread's scratch array `name`. The page faults of a new array would cost as much as the warp."""
    buffers = vars(_thread_buffers)
    byte_count = math.prod(shape) * dtype.itemsize
    if len(buffers.get(name, ())) < byte_count:
        buffers[name] = np.empty(byte_count, np.uint8)
    return np.ndarray(shape, dtype, buffers[name])


@lru_cache(maxsize=16)
def _build_weights(side: int, vertex_count: int) -> np.ndarray:
    """Return [side, vertex_count]: the linear interpolation of the vertices at each pixel's center."""
    return build_extrapolation_matrix(vertex_count, (np.arange(side) + 0.5) * (vertex_count - 1) / side)


@lru_cache(maxsize=16)
def _build_row_bands(height: int, vertex_count: int) -> list[tuple[slice, np.ndarray]]:
    """Return the pixel rows between each two rows of vertices, and their weights for those two."""
    weights = _build_weights(height, vertex_count).astype(np.float32)
    bands = enumerate(_split_side(height, vertex_count - 1))
    return [(rows, weights[rows, index : index + 2].copy()) for index, rows in bands]


def _split_side(side: int, cell_count: int) -> list[slice]:
    return [slice(*limits) for limits in pairwise(np.linspace(0, side, cell_count + 1).round().astype(int).tolist())]


def _warp_cells(plane: np.ndarray, mesh_px: np.ndarray, output: np.ndarray, flags: int) -> None:
    homographies = _compute_cell_homographies(mesh_px)
    regions, to_unit_square = _build_cells(*output.shape[:2], *homographies.shape[:2])
    pending_cells = iter(list(zip(regions, (homographies @ to_unit_square).reshape(-1, 3, 3), strict=True)))

    def warp_pending_cells() -> None:
        for region, matrix in pending_cells:
            cell = output[region]
            if cell.size:
                cv2.warpPerspective(plane, matrix, cell.shape[1::-1], cell, flags | cv2.WARP_INVERSE_MAP, _BORDER_MODE)

    # OpenCV runs a cell on one thread, unless it is very large.
    thread_count = min(cv2.getNumThreads(), _MAX_CELL_THREADS)
    with ThreadPoolExecutor(thread_count, "nndvs-warp") as executor:
        futures = [executor.submit(warp_pending_cells) for _ in range(thread_count - 1)]
        warp_pending_cells()
        for future in futures:
            future.result()


def _compute_cell_homographies(mesh: np.ndarray) -> np.ndarray:
    """Return [rows - 1, columns - 1, 3, 3]: the homography from the unit square to each quad of `mesh`."""
    top_left = mesh[:-1, :-1]
    top_right = mesh[:-1, 1:]
    bottom_left = mesh[1:, :-1]
    bottom_right = mesh[1:, 1:]
    edges = np.stack([top_right - bottom_right, bottom_left - bottom_right], -1)
    perspective = np.linalg.solve(edges, (top_left - top_right - bottom_left + bottom_right)[..., None])[..., 0]
    matrices = np.ones((*top_left.shape[:2], 3, 3))
    matrices[..., :2, 0] = top_right * (1 + perspective[..., :1]) - top_left
    matrices[..., :2, 1] = bottom_left * (1 + perspective[..., 1:]) - top_left
    matrices[..., :2, 2] = top_left
    matrices[..., 2, :2] = perspective
    return matrices


@lru_cache(maxsize=16)
def _build_cells(height: int, width: int, rows: int, columns: int) -> tuple[list[tuple[slice, slice]], np.ndarray]:
    """Return each cell's pixel region, and the matrix from pixel indices in that region to the unit square."""
    row_slices = _split_side(height, rows)
    column_slices = _split_side(width, columns)
    tops, lefts = (np.array([pixels.start for pixels in slices]) for slices in (row_slices, column_slices))
    to_unit_square = np.tile(np.diag([columns / width, rows / height, 1]), (rows, columns, 1, 1))
    to_unit_square[..., 0, 2] = (lefts + 0.5) * columns / width - np.arange(columns)
    to_unit_square[..., 1, 2] = ((tops + 0.5) * rows / height - np.arange(rows))[:, None]
    return list(product(row_slices, column_slices)), to_unit_square
