"""A second alignment at a higher resolution, which removes the jitter of the estimator's own error.

Corners are tracked from frame to frame, starting from the estimated motion. Parallax and moving objects
leave a residual velocity, but little residual acceleration. So a mesh is fitted to the acceleration alone.
"""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from nndvs.geometry import compute_vertex_weights
from nndvs.runtime.image import Image
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.runtime.stream import Motion

MAX_WIDTH_PX = 640
MIN_SIDE_PX = 32
MAX_CORNER_COUNT = 200
MIN_CORNER_COUNT = 16
CORNER_SPACING_PX = 20
# Corners are detected again after this many frames, or when only this fraction of them remains.
DETECTION_PERIOD = 5
MIN_REMAINING_FRACTION = 0.85
WINDOW_PX = 16  # OpenCV vectorizes rows in multiples of 8
FIT_ITERATION_COUNT = 3
RESIDUAL_SCALE_OVER_MEDIAN = 2
# About the tracker's noise on clean video.
MIN_MEDIAN_RESIDUAL_PX = 0.05
# The weights of the mesh's curvature and magnitude, in units of one corner's weight.
CURVATURE_WEIGHT = 0.1
MAGNITUDE_WEIGHT = 0.05
# The correction of an error decays by this factor per frame, before and after it, so errors cannot accumulate.
CORRECTION_DECAY = 0.8
# A corner is fixed to the camera if it moves by less than this fraction of the estimated motion, minus a tolerance.
MIN_MOTION_FRACTION = 0.25
FIXED_CORNER_TOLERANCE_PX2 = 0.1


class _Sample(NamedTuple):
    gray: np.ndarray  # uint8, landscape
    motion: Motion  # into this frame


class _Tracks(NamedTuple):
    """Each field is [corners, 2], in pixels."""

    positions: np.ndarray
    displacements: np.ndarray  # since the previous frame
    expected_displacements: np.ndarray  # by the estimated motion


class MotionRefiner:
    """Measures a clip's frames one at a time, and then corrects its motions. `grid` is the mesh's rows and columns."""

    def __init__(self, grid: tuple[int, int]) -> None:
        self._grid = grid
        self._size = (0, 0)
        self._samples: deque[_Sample] = deque(maxlen=3)
        self._errors: list[np.ndarray] = []  # for each frame, the error in its motion's change from the previous frame
        self._tracks: _Tracks | None = None  # in the middle frame of the next measurement
        self._detection_index = 0
        self._detected_count = 0
        self._regularizer = _build_regularizer(grid)

    def push(self, image: Image, motion: Motion) -> None:
        """Measure the next frame. `motion` is the estimator's result for it."""
        if not self._samples:
            width = int(np.clip(max(image.planes[0].shape[:2]), MIN_SIDE_PX, MAX_WIDTH_PX))
            self._size = (width, max(round(width / image.aspect), MIN_SIDE_PX))
        self._samples.append(_Sample(cv2.convertScaleAbs(image.downsample_gray(*self._size)), motion))
        self._errors.append(self._measure_error().astype(np.float32))

    def correct(self, sequence: MotionSequence) -> MotionSequence:
        """Return `sequence`, which holds the pushed motions, with their errors removed."""
        # This is the least-squares integral of the errors, with a penalty on the integral's magnitude.
        corrections = np.reshape(self._errors, sequence.motions.shape)
        future_sum = np.zeros(corrections.shape[1:], np.float32)
        for index in range(1, len(corrections)):
            corrections[index] += CORRECTION_DECAY * corrections[index - 1]
        for index in reversed(range(len(corrections))):
            corrections[index] -= future_sum
            future_sum = CORRECTION_DECAY * future_sum + self._errors[index]
        corrections *= ((sequence.confidences == 1) & sequence.motions.any((1, 2)))[:, None, None]
        return replace(sequence, motions=sequence.motions + corrections / (1 + CORRECTION_DECAY))

    def _measure_error(self) -> np.ndarray:
        """Return [2, vertices] in percent: the acceleration at the middle frame that the motions do not explain."""
        no_error = np.zeros_like(self._samples[-1].motion.mesh)
        motions = [sample.motion for sample in self._samples][1:]
        tracks = self._tracks
        self._tracks = None
        # The motion of a camera at rest is exactly zero, and must stay so.
        if len(motions) < 2 or not all(motion.confidence == 1 and motion.mesh.any() for motion in motions):
            return no_error
        previous, current, following = (sample.gray for sample in self._samples)
        px_per_percent = np.array(self._size, np.float32) / 100
        into_px, out_px = (motion.mesh.T * px_per_percent for motion in motions)
        if tracks is None:
            tracks = self._start_tracks(previous, current, into_px)
        weights = self._compute_vertex_weights(tracks.positions)
        expected_px = weights @ out_px
        positions = _track_corners(current, following, tracks.positions, tracks.positions + expected_px)
        displacements_px = positions - tracks.positions
        residuals_px = (displacements_px - expected_px) - (tracks.displacements - tracks.expected_displacements)
        is_found = ((positions >= 0) & (positions < self._size)).all(1)
        is_recent = len(self._errors) - self._detection_index + 1 < DETECTION_PERIOD
        if is_recent and is_found.sum() > MIN_REMAINING_FRACTION * self._detected_count:
            self._tracks = _Tracks(positions[is_found], displacements_px[is_found], expected_px[is_found])
        is_usable = np.isfinite(residuals_px).all(1) & ~_is_fixed_to_camera(
            np.hstack([tracks.displacements, displacements_px]), np.hstack([tracks.expected_displacements, expected_px])
        )
        if is_usable.sum() < MIN_CORNER_COUNT:
            return no_error
        mesh_px = _fit_mesh(weights[is_usable], residuals_px[is_usable], self._regularizer)
        return np.asarray((mesh_px / px_per_percent).T)

    def _start_tracks(self, previous: np.ndarray, current: np.ndarray, motion_px: np.ndarray) -> _Tracks:
        """Detect corners in `current`, and track them back. `motion_px` is [vertices, 2], from `previous`."""
        corners = _detect_corners(current)
        self._detection_index = len(self._errors)
        self._detected_count = len(corners)

        def interpolate_motion(points_px: np.ndarray) -> np.ndarray:
            return np.asarray(self._compute_vertex_weights(points_px) @ motion_px)

        # A motion is defined at the positions in its first frame.
        initial = corners - interpolate_motion(corners - interpolate_motion(corners))
        origins = _track_corners(current, previous, corners, initial)
        return _Tracks(corners, corners - origins, interpolate_motion(origins))

    def _compute_vertex_weights(self, points_px: np.ndarray) -> np.ndarray:
        return compute_vertex_weights((points_px + 0.5) / self._size, self._grid)


def _detect_corners(gray: np.ndarray) -> np.ndarray:
    """Return [corners, 2] in pixels. They are detected at half the resolution, which takes a quarter of the time."""
    corners = cv2.goodFeaturesToTrack(cv2.pyrDown(gray), MAX_CORNER_COUNT, 0.003, CORNER_SPACING_PX / 2)
    return np.zeros((0, 2), np.float32) if corners is None else 2 * corners[:, 0]


def _track_corners(source: np.ndarray, target: np.ndarray, corners: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """Return the positions of `corners` in `target`, searched from `initial`, with NaN for those that are lost."""
    if not len(corners):
        return corners
    positions, status, _ = cv2.calcOpticalFlowPyrLK(
        source,
        target,
        corners,
        initial.astype(np.float32),
        winSize=(WINDOW_PX, WINDOW_PX),
        maxLevel=0,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.01),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    return np.where(status == 1, positions, np.nan)


def _is_fixed_to_camera(displacements_px: np.ndarray, expected_px: np.ndarray) -> np.ndarray:
    """Return which corners lie on a dashboard or on a mask's edge. Both arguments are [corners, components]."""
    return np.asarray(
        np.vecdot(displacements_px - MIN_MOTION_FRACTION * expected_px, expected_px) < -FIXED_CORNER_TOLERANCE_PX2
    )


def _build_regularizer(grid: tuple[int, int]) -> np.ndarray:
    """Return [vertices, vertices]: the quadratic form of a mesh's thin-plate energy and magnitude."""
    identity = np.eye(grid[0] * grid[1])
    impulses = identity.reshape(-1, *grid)
    twist = np.diff(np.diff(impulses, axis=1), axis=2) * np.sqrt(2)
    curvatures = [np.diff(impulses, 2, axis=1), np.diff(impulses, 2, axis=2), twist]
    operator = np.hstack([curvature.reshape(len(identity), -1) for curvature in curvatures])
    return np.asarray(CURVATURE_WEIGHT * operator @ operator.T + MAGNITUDE_WEIGHT * identity)


def _fit_mesh(vertex_weights: np.ndarray, residuals_px: np.ndarray, regularizer: np.ndarray) -> np.ndarray:
    """Return the [vertices, 2] mesh that fits `residuals_px`, by least squares with Geman-McClure weights."""
    system = np.hstack([vertex_weights, residuals_px], dtype=np.float32)
    errors_px = residuals_px
    for _ in range(FIT_ITERATION_COUNT):
        squared_errors = np.vecdot(errors_px, errors_px)
        squared_scale = max(np.median(squared_errors), MIN_MEDIAN_RESIDUAL_PX**2) * RESIDUAL_SCALE_OVER_MEDIAN**2
        weighted = system * (squared_scale / (squared_scale + squared_errors)).astype(np.float32)[:, None]
        gram = weighted.T @ weighted  # One symmetric product gives both sides of the normal equations.
        mesh = np.linalg.solve(gram[:-2, :-2] + regularizer, gram[:-2, -2:])
        errors_px = residuals_px - vertex_weights @ mesh
    return np.asarray(mesh)
