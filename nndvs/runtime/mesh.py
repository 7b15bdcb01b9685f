"""Converting any smoother output to a mesh that stays inside the source frame and does not fold."""

from functools import lru_cache

import numpy as np

from nndvs.geometry import build_extrapolation_matrix

# A quad stays convex, and so cannot fold, while its edges differ from the identity mesh's by under half a side.
MAX_EDGE_CHANGE = 0.45
MIN_CROP = 0.5
# With border filling, a mesh may leave the source by this fraction of a side.
OVERSCAN = 0.05
# An overshoot of the margin this small, such as fp16 rounding, is clipped without scaling the whole warp.
MARGIN_TOLERANCE = 2e-4


@lru_cache(maxsize=16)
def get_identity_mesh(rows: int, columns: int, crop: float) -> np.ndarray:
    """Return [rows, columns, 2]: the centered crop, as source x and y in [0, 1]. The array is cached; do not modify."""
    grid = np.stack(np.meshgrid(np.linspace(-0.5, 0.5, columns), np.linspace(-0.5, 0.5, rows)), -1)
    return np.asarray(0.5 + crop * grid)


def compute_safe_mesh(warp: np.ndarray, rows: int, columns: int, crop: float, overscan: float = 0) -> np.ndarray:
    """Return [rows, columns, 2]: where each vertex of the output's regular grid samples the source, in [0, 1].

    `warp` is [2, vertices] in percent. It is scaled down until the mesh has no fold, and leaves the source by at most
    `overscan`. A warp that is not finite gives the identity mesh.
    """
    offsets = warp.T.reshape(rows, columns, 2).astype(np.float64) / 100
    if not np.isfinite(offsets).all():
        return get_identity_mesh(rows, columns, crop).copy()
    return _limit_offsets(offsets, crop, overscan)


def get_path_crop(crop: float, fill: bool) -> float:
    """Return the crop to pass to a smoother. With `fill`, its margin includes `OVERSCAN`."""
    return crop - 2 * OVERSCAN if fill else crop


def compute_view_mesh(warp: np.ndarray, grid: tuple[int, int], crop: float, fill: bool) -> np.ndarray:
    """Return the safe mesh that shows `crop`, given a smoother's `warp` for `get_path_crop(crop, fill)`."""
    mesh = compute_safe_mesh(warp, *grid, get_path_crop(crop, fill))
    return widen_mesh(mesh, crop) if fill else mesh


def widen_mesh(mesh: np.ndarray, crop: float) -> np.ndarray:
    """Zoom the view of `mesh`, a safe mesh for `get_path_crop(crop, fill=True)`, out to `crop`.

    The offsets are scaled down if the result would leave the source by more than `OVERSCAN`.
    """
    rows, columns = mesh.shape[:2]
    widened = _get_widening_matrix(columns, crop) @ np.tensordot(_get_widening_matrix(rows, crop), mesh, 1)
    offsets = widened - get_identity_mesh(rows, columns, crop)
    return _limit_offsets(offsets, crop, OVERSCAN)


@lru_cache(maxsize=16)
def _get_widening_matrix(vertex_count: int, crop: float) -> np.ndarray:
    positions = 0.5 + crop / get_path_crop(crop, fill=True) * np.linspace(-0.5, 0.5, vertex_count)
    return build_extrapolation_matrix(vertex_count, positions * (vertex_count - 1))


def _limit_offsets(offsets: np.ndarray, crop: float, overscan: float) -> np.ndarray:
    """Return the mesh of `offsets`, scaled down until it has no fold and leaves the source by at most `overscan`."""
    identity_mesh = get_identity_mesh(*offsets.shape[:2], crop)
    margins = np.where(offsets > 0, 1 - identity_mesh, identity_mesh) + overscan
    margin_ratio = (np.abs(offsets) / (margins + MARGIN_TOLERANCE)).max()
    divisor = max(1, margin_ratio, compute_bend_ratio(offsets, crop))
    return np.asarray(np.clip(identity_mesh + offsets / divisor, -overscan, 1 + overscan))


def compute_bend_ratio(offsets: np.ndarray, crop: float) -> float:
    """Return the largest edge change of [rows, columns, 2] `offsets` over `MAX_EDGE_CHANGE`. Below 1, nothing folds."""
    offsets_in_cells = offsets * (offsets.shape[1] - 1, offsets.shape[0] - 1) / crop
    return float(max(np.abs(np.diff(offsets_in_cells, axis=axis)).max() for axis in (0, 1)) / MAX_EDGE_CHANGE)


def transpose_mesh(mesh: np.ndarray) -> np.ndarray:
    """Return the equivalent of `mesh` for the transposed image."""
    return mesh.transpose(1, 0, 2)[..., ::-1]
