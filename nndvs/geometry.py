"""Linear maps on a mesh of offsets, shared by the learned smoothers and the offline solver."""

import numpy as np

MODES = ("shift x", "shift y", "roll", "zoom", "skew", "stretch", "keystone x", "keystone y")
# The maximum distance of a vertex from its homography, in percent of the frame.
LOCAL_LIMIT = 0.45
# Roll and skew are the difference and the sum of the two shear terms, once those are in square pixels:
# modes = MODE_MATRIX @ (terms * aspect ** ASPECT_POWERS).
ASPECT_POWERS = np.array([0, 0, -1, 0, 1, 0, 0, 0])
MODE_MATRIX = np.eye(len(MODES))
MODE_MATRIX[2:5:2, 2:5:2] = [[0.5, -0.5], [0.5, 0.5]]


def get_vertex_positions(rows: int, columns: int) -> np.ndarray:
    """Return [2, vertices]: x and y in frame widths and heights from the center, in row-major order."""
    return np.reshape(np.meshgrid(np.linspace(-0.5, 0.5, columns), np.linspace(-0.5, 0.5, rows)), (2, -1))


def build_term_meshes(rows: int, columns: int) -> np.ndarray:
    """Return [2 * vertices, 8]: the offsets of a homography's linearized terms, about 1 at the frame's edge."""
    x, y = get_vertex_positions(rows, columns) * 2
    one = np.ones_like(x)
    zero = np.zeros_like(x)
    xx = x * x - (x * x).mean()
    yy = y * y - (y * y).mean()
    terms = [(one, zero), (zero, one), (zero, x), (x, y), (y, zero), (x, -y), (xx, x * y), (x * y, yy)]
    return np.stack([np.concatenate(term) for term in terms], 1)


def build_gradient_matrices(rows: int, columns: int) -> np.ndarray:
    """Return [2, vertices, vertices]: `values @ result[axis]` is the derivative per percent of the frame."""
    impulses = np.eye(rows * columns).reshape(-1, rows, columns)
    gradients = np.gradient(impulses, 100 / (columns - 1), 100 / (rows - 1), axis=(2, 1))
    return np.reshape(gradients, (2, rows * columns, -1))


def build_interpolation_matrix(point_count: int, sample_count: int) -> np.ndarray:
    """Return [sample_count, point_count]: linear interpolation at even steps from the first point to the last."""
    return _compute_linear_weights(np.linspace(0, point_count - 1, sample_count), point_count)


def compute_vertex_weights(points: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """Return [points, vertices]: the bilinear weights of [points, 2] x and y in [0, 1], on `grid` rows and columns."""
    rows, columns = grid
    x, y = points.clip(0, 1).T
    weights = _compute_linear_weights(y * (rows - 1), rows)[:, :, None]
    return np.reshape(weights * _compute_linear_weights(x * (columns - 1), columns)[:, None], (-1, rows * columns))


def _compute_linear_weights(positions: np.ndarray, point_count: int) -> np.ndarray:
    return np.asarray(np.maximum(1 - np.abs(positions[:, None] - np.arange(point_count)), 0))


def build_extrapolation_matrix(point_count: int, indices: np.ndarray) -> np.ndarray:
    """Return [len(indices), point_count]: linear interpolation at fractional `indices`, extrapolated at both ends."""
    cells = np.clip(np.floor(indices), 0, point_count - 2).astype(int)
    fractions = (indices - cells)[:, None]
    identity = np.eye(point_count)
    return np.asarray(identity[cells] * (1 - fractions) + identity[cells + 1] * fractions)
