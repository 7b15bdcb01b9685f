"""The motion between two consecutive frames: the estimator's mesh, refined near the frame's edge."""

from functools import cache

import cv2
import numpy as np

from nndvs.geometry import build_extrapolation_matrix
from nndvs.runtime.fill.alignment import NODE_SPACING_PX, Pyramid, align_pyramids
from nndvs.runtime.fill.fields import compute_edge_distance, sample_texels

# The refinement fades out toward the center, where it would only deform the history. It is zero at this depth.
REFINED_DEPTH = 0.25
# The fraction of the refinement that counts as error, since an object may move otherwise beyond the edge.
RESIDUAL_ERROR_RATIO = 0.5
# The weight of content falls by a factor of e with this much accumulated error, and in this much time.
ERROR_SCALE_PX = 5.0
LIFETIME_S = 30.0
# Resampling and noise cause this much error in a static scene, where it does not accumulate.
STATIC_ERROR_PX = 0.2
_PADDING_NODES = 6


class FrameMotion:
    """`mesh` is the estimator's displacement of each vertex, [rows, columns, 2], in frame widths and heights."""

    def __init__(self, mesh: np.ndarray, interval_s: float, previous: Pyramid, current: Pyramid) -> None:
        nodes = previous.node_positions
        self._cell_counts = np.array(nodes.shape[:0:-1], np.float32)[:, None, None] - 1
        row_matrix, column_matrix = map(_get_resampling_matrix, mesh.shape[:2], nodes.shape[1:])
        self._motion = (row_matrix @ mesh.transpose(2, 0, 1) @ column_matrix.T).astype(np.float32)
        inner = slice(_PADDING_NODES, -_PADDING_NODES)
        alignment = align_pyramids(previous, current, nodes + self._motion[:, inner, inner])
        fade = np.clip(1.5 + 1.5 * compute_edge_distance(nodes) / REFINED_DEPTH, 0, 1)
        padding = _PADDING_NODES
        for channel, residual in zip(self._motion, alignment.residual * fade, strict=True):
            channel += cv2.copyMakeBorder(residual, padding, padding, padding, padding, cv2.BORDER_REPLICATE)
        residual_px = np.hypot(*(alignment.residual * self._cell_counts * NODE_SPACING_PX))
        error_px = np.maximum(alignment.error_px + RESIDUAL_ERROR_RATIO * residual_px - STATIC_ERROR_PX, 0)
        self._loss = (error_px / ERROR_SCALE_PX + interval_s / LIFETIME_S).astype(np.float32)[None]
        #: The current frame's exposure over the previous one's.
        self.gain = alignment.gain

    def move_forward(self, positions: np.ndarray) -> np.ndarray:
        """Map `positions` in the previous frame to the current one."""
        return np.asarray(positions + sample_texels(self._motion, positions * self._cell_counts + _PADDING_NODES))

    def sample_loss(self, positions: np.ndarray) -> np.ndarray:
        """Return how much the log weight of content falls in this step, at `positions` in the previous frame."""
        return sample_texels(self._loss, positions * self._cell_counts)


@cache
def _get_resampling_matrix(vertex_count: int, node_count: int) -> np.ndarray:
    """Return the map from a line of vertices to the padded nodes. Beyond its ends, it has its least-squares slope."""
    indices = np.arange(-_PADDING_NODES, node_count + _PADDING_NODES) * (vertex_count - 1) / (node_count - 1)
    clamped_indices = np.clip(indices, 0, vertex_count - 1)
    offsets = np.arange(vertex_count) - (vertex_count - 1) / 2
    slopes = np.outer(indices - clamped_indices, offsets / (offsets @ offsets))
    return np.asarray(build_extrapolation_matrix(vertex_count, clamped_indices) + slopes)
