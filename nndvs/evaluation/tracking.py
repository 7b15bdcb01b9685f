"""Measurement of a video's camera motion, by tracking corners with pyramidal Lucas-Kanade."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from nndvs.errors import VideoError
from nndvs.evaluation.frames import compute_normalization, read_upright_frames, transform_points

MAX_CORNER_COUNT = 150
MIN_POINT_COUNT = 12
DETECTION_INTERVAL_FRAMES = 4
CORNER_SPACING_PX = 18
MAX_FORWARD_BACKWARD_ERROR_PX = 0.7
# Wide enough to keep parallax and rolling-shutter wobble as inliers, while foreground objects are rejected.
BACKGROUND_THRESHOLD_PX = 2.5
# The stability score compares five frequencies with the rest.
MIN_FRAME_COUNT = 16


@dataclass(frozen=True)
class Track:
    """One row for each frame, in normalized pixels. A row is NaN where tracking failed, as at a cut or blank frame."""

    timestamps_s: np.ndarray  # starting at zero
    motions: np.ndarray  # of the image since the previous frame: x and y at the center, and roll in degrees
    accelerations: np.ndarray  # the background points' median, over this frame and the previous two

    @property
    def fps(self) -> float:
        return float((len(self.timestamps_s) - 1) / self.timestamps_s[-1])


def track_camera(video: Path) -> Track:
    """Measure the camera motion of `video`.

    Raises `VideoError` if it has fewer than `MIN_FRAME_COUNT` frames or no trackable texture.
    """
    timestamps_s = []
    motions = []
    accelerations = []
    previous_gray: np.ndarray | None = None
    # Each point's position and velocity. A new point's velocity is NaN.
    points = np.empty((0, 4), np.float32)
    for index, (timestamp_s, gray) in enumerate(read_upright_frames(video, "Tracking")):
        previous_points = points[:0]
        if previous_gray is not None:
            positions, is_found = _track_forward_backward(previous_gray, gray, points[:, :2])
            previous_points = points[is_found]
            positions = positions[is_found]
            # Points on a subject that the camera follows would outlive the others, so they are dropped.
            background = _select_background(previous_points[:, :2], positions)
            previous_points = previous_points[background]
            positions = positions[background]
            points = np.hstack([positions, positions - previous_points[:, :2]])
        motion, acceleration = _measure_motion(previous_points, points, compute_normalization(gray.shape))
        if index % DETECTION_INTERVAL_FRAMES == 0 or len(points) < 3 * MIN_POINT_COUNT:
            points = np.vstack([points, _detect_new_points(gray, points)])
        timestamps_s.append(timestamp_s)
        motions.append(motion)
        accelerations.append(acceleration)
        previous_gray = gray
    if len(timestamps_s) < MIN_FRAME_COUNT:
        raise VideoError(f"{video} has only {len(timestamps_s)} frames. Pass a clip with at least {MIN_FRAME_COUNT}.")
    if np.isnan(accelerations).all():
        raise VideoError(f"No point in {video} can be tracked. Pass a clip whose frames have some texture.")
    return Track(np.array(timestamps_s) - timestamps_s[0], np.array(motions), np.array(accelerations))


def track_points(
    gray: np.ndarray, next_gray: np.ndarray, points: np.ndarray, levels: int, min_eigenvalue: float = 1e-4
) -> tuple[np.ndarray, np.ndarray]:
    """Track [count, 2] pixel positions from `gray` to `next_gray`, over `levels` pyramid levels.

    Returns the new positions, and a mask of those found inside the frame. A patch whose structure tensor has an
    eigenvalue below `min_eigenvalue` counts as not found.
    """
    starts = np.array(points, np.float32)
    positions, status, _ = cv2.calcOpticalFlowPyrLK(
        gray,
        next_gray,
        starts,
        starts.copy(),
        winSize=(16, 16),
        maxLevel=levels - 1,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 0.01),
        minEigThreshold=min_eigenvalue,
    )
    positions = positions.reshape(-1, 2)
    is_inside = ((positions >= 0) & (positions <= np.array(next_gray.shape[::-1]) - 1)).all(1)
    return positions, (status.ravel() == 1) & is_inside


def _track_forward_backward(
    gray: np.ndarray, next_gray: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points' positions in `next_gray`, and a mask of those that track back to where they started."""
    if not len(points):
        return points, np.zeros(0, bool)
    forward, is_found_forward = track_points(gray, next_gray, points, levels=4)
    backward, is_found_backward = track_points(next_gray, gray, forward, levels=4)
    is_consistent = np.linalg.norm(backward - points, axis=1) < MAX_FORWARD_BACKWARD_ERROR_PX
    return forward, is_found_forward & is_found_backward & is_consistent


def _detect_new_points(gray: np.ndarray, points: np.ndarray) -> np.ndarray:
    mask = np.full(gray.shape, 255, np.uint8)
    for x, y in points[:, :2].astype(int).tolist():
        cv2.circle(mask, (x, y), CORNER_SPACING_PX, 0, -1)
    corner_count = max(1, MAX_CORNER_COUNT - len(points))
    corners = cv2.goodFeaturesToTrack(gray, corner_count, 0.005, CORNER_SPACING_PX, mask=mask, blockSize=5)
    positions = np.reshape([] if corners is None else corners, (-1, 2)).astype(np.float32)
    return np.hstack([positions, np.full_like(positions, np.nan)])


def _select_background(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the indices of the motion layer with the widest spread. A subject may have more points, but clustered."""
    layers: list[np.ndarray] = []
    remaining = np.arange(len(starts))
    while len(remaining) >= MIN_POINT_COUNT and len(layers) < 2:
        _, inlier_mask = cv2.estimateAffinePartial2D(
            starts[remaining], ends[remaining], ransacReprojThreshold=BACKGROUND_THRESHOLD_PX
        )
        if inlier_mask.sum() < MIN_POINT_COUNT:
            break
        layers.append(remaining[inlier_mask.ravel() == 1])
        remaining = remaining[inlier_mask.ravel() == 0]
    return max(layers, key=lambda layer: np.sqrt(len(layer)) * starts[layer].var(0).sum(), default=remaining[:0])


def _measure_motion(
    previous_points: np.ndarray, points: np.ndarray, normalization: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return one row of `Track.motions` and one value of `Track.accelerations`."""
    if not len(previous_points):
        return np.full(3, np.nan), np.nan
    # On complex coordinates a similarity transform is a polynomial of degree one.
    starts = transform_points(normalization, previous_points[:, :2]) @ [1, 1j]
    ends = transform_points(normalization, points[:, :2]) @ [1, 1j]
    rotation, translation = np.polyfit(starts, ends, 1)
    point_changes = points - previous_points
    velocity_differences = point_changes[:, 2:]
    velocity_changes = np.linalg.norm(velocity_differences, axis=1)
    velocity_changes = velocity_changes[np.isfinite(velocity_changes)]
    acceleration = np.nan
    if len(velocity_changes) >= MIN_POINT_COUNT // 2:
        acceleration = float(normalization[0, 0] * np.median(velocity_changes))
    return np.array([translation.real, translation.imag, np.angle(rotation, deg=True)]), acceleration
