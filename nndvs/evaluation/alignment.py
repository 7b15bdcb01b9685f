"""Estimation of the homography from each output frame to its source frame."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from nndvs.evaluation.frames import compute_normalization, read_upright_frames, transform_points
from nndvs.evaluation.tracking import track_points

GRID_SPACING_PX = 24
MIN_POINT_COUNT = 16
# A patch with a lower minimum eigenvalue tracks compression noise.
MIN_EIGENVALUE = 2e-3
# A mesh warp deviates from a homography by less than this, and inpainted borders by more.
INLIER_THRESHOLD_PX = 1.5
# Distortion is the worst frame's, so a frame counts only if the standard error of its scale is below this.
MAX_SCALE_STANDARD_ERROR = 0.0015
# One homography locates the edge of a mesh warp only to this fraction of the frame's long side.
BORDER_MARGIN_FRACTION = 0.005
MAX_REFINEMENT_ITERATIONS = 3


@dataclass(frozen=True)
class Alignment:
    """One value for each pair of frames, NaN where alignment failed."""

    scales: np.ndarray  # the fraction of the source's width and height that the output spans
    anisotropies: np.ndarray  # the ratio of the smaller singular value to the larger
    border_fractions: np.ndarray  # the fraction of the output's area that lies outside the source
    residuals: np.ndarray  # the mean absolute difference of the aligned high-pass frames, in gray levels

    @property
    def median_residual(self) -> float:
        """Lowest when each output frame is paired with the source frame that it was rendered from."""
        return float(np.median(np.nan_to_num(self.residuals, nan=255)))


def align_videos(source: Path, output: Path, source_indices: np.ndarray) -> Alignment:
    """Align frame `i` of `output` with frame `source_indices[i]` of `source`. The indices must not decrease."""
    rows = []
    previous_homography = None
    pairs = zip(read_upright_frames(output, "Aligning"), _read_frames_at(source, source_indices), strict=False)
    for (_, output_gray), source_gray in pairs:
        output_detail = _apply_high_pass(output_gray)
        source_detail = _apply_high_pass(source_gray)
        homography = None
        if previous_homography is not None:
            homography = _refine_homography(output_detail, source_detail, previous_homography)
        if homography is None and (initial := _match_features(output_gray, source_gray)) is not None:
            homography = _refine_homography(output_detail, source_detail, initial)
        if homography is None:
            rows.append((np.nan,) * 4)
            continue
        residual = cv2.mean(cv2.absdiff(output_detail, _warp_source(source_detail, homography, output_gray.shape)))[0]
        rows.append((*_measure_homography(homography, output_gray.shape, source_gray.shape), residual))
        previous_homography = homography
    return Alignment(*np.array(rows).T)


def _read_frames_at(video: Path, indices: np.ndarray) -> Iterator[np.ndarray]:
    for repeat_count, (_, gray) in zip(np.bincount(indices), read_upright_frames(video), strict=False):
        yield from [gray] * repeat_count


def _apply_high_pass(gray: np.ndarray) -> np.ndarray:
    """Subtract the local mean, so that a change of luma range or color grading does not affect the alignment."""
    return cv2.addWeighted(gray, 2, cv2.blur(gray, (25, 25)), -2, 128)


def _match_features(output_gray: np.ndarray, source_gray: np.ndarray) -> np.ndarray | None:
    """Return an initial homography from SIFT matches, which tolerate any rotation and scale."""
    sift = cv2.SIFT.create(600, contrastThreshold=0.01)
    output_keypoints, output_descriptors = sift.detectAndCompute(output_gray, None)
    source_keypoints, source_descriptors = sift.detectAndCompute(source_gray, None)
    if min(len(output_keypoints), len(source_keypoints)) < MIN_POINT_COUNT:
        return None
    matches = cv2.BFMatcher(crossCheck=True).match(output_descriptors, source_descriptors)
    if len(matches) < MIN_POINT_COUNT:
        return None
    output_points = np.array([output_keypoints[match.queryIdx].pt for match in matches])
    source_points = np.array([source_keypoints[match.trainIdx].pt for match in matches])
    affine = cv2.estimateAffine2D(output_points, source_points)[0]
    return None if affine is None else np.vstack([affine, [0, 0, 1]])


def _refine_homography(
    output_detail: np.ndarray, source_detail: np.ndarray, homography: np.ndarray
) -> np.ndarray | None:
    """Warp the source by `homography`, track a grid of output points into it, and apply the fitted correction."""
    grid = _create_point_grid(output_detail.shape)
    for _ in range(MAX_REFINEMENT_ITERATIONS):
        warped = _warp_source(source_detail, homography, output_detail.shape)
        tracked, is_found = track_points(output_detail, warped, grid, levels=3, min_eigenvalue=MIN_EIGENVALUE)
        starts = grid[is_found]
        ends = tracked[is_found]
        if len(starts) < MIN_POINT_COUNT:
            return None
        correction, inlier_mask = cv2.findHomography(starts, ends, cv2.RANSAC, INLIER_THRESHOLD_PX, maxIters=200)
        if correction is None or inlier_mask.sum() < max(MIN_POINT_COUNT, len(starts) / 2):
            return None
        homography = homography @ correction
        # Lucas-Kanade only translates its patches, so it is accurate once little rotation or scale remains.
        if np.abs(correction[:2, :2] - np.eye(2)).max() < 0.02:
            is_inlier = inlier_mask.ravel() == 1
            residuals = transform_points(correction, starts[is_inlier]) - ends[is_inlier]
            standard_error = _compute_scale_standard_error(starts[is_inlier], residuals, output_detail.shape[::-1])
            return homography if standard_error < MAX_SCALE_STANDARD_ERROR else None
    return None


def _warp_source(source_detail: np.ndarray, homography: np.ndarray, output_shape: tuple[int, ...]) -> np.ndarray:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(source_detail, homography, output_shape[::-1], flags=flags, borderValue=(128,))


@lru_cache(maxsize=2)
def _create_point_grid(shape: tuple[int, int]) -> np.ndarray:
    ys, xs = (np.linspace(10, side - 11, side // GRID_SPACING_PX) for side in shape)
    return np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2).astype(np.float32)


def _compute_scale_standard_error(points: np.ndarray, residuals: np.ndarray, size: tuple[int, ...]) -> float:
    """Return the largest standard error of a fitted homography's linear terms at the frame's center."""
    x, y = ((points - np.array(size) / 2) / max(size)).T
    one = np.ones_like(x)
    zero = np.zeros_like(x)
    jacobian = np.hstack([[x, y, zero, zero, one, zero, x * x, x * y], [zero, zero, x, y, zero, one, x * y, y * y]])
    variances = np.diag(np.linalg.inv(jacobian @ jacobian.T + 1e-12 * np.eye(8)))[:4] * np.mean(residuals**2)
    return float(np.sqrt(variances.max()) / max(size))


def _measure_homography(
    homography: np.ndarray, output_shape: tuple[int, ...], source_shape: tuple[int, ...]
) -> tuple[float, float, float]:
    """Return the scale, anisotropy and border fraction of `homography`, as `Alignment` defines them."""
    centered = compute_normalization(source_shape) @ homography @ np.linalg.inv(compute_normalization(output_shape))
    centered /= centered[2, 2]
    # Singular values, because a roll makes the eigenvalues complex and equal in magnitude, which hides anisotropy.
    major, minor = np.linalg.svd(centered[:2, :2] - np.outer(centered[:2, 2], centered[2, :2]), compute_uv=False)
    output_polygon = transform_points(homography, _get_corners(output_shape, 0)).astype(np.float32)
    overlap_area, _ = cv2.intersectConvexConvex(output_polygon, _get_corners(source_shape, BORDER_MARGIN_FRACTION))
    border_fraction = max(0.0, round(1 - overlap_area / cv2.contourArea(output_polygon), 5))
    return np.sqrt(major * minor), minor / major, border_fraction


def _get_corners(shape: tuple[int, ...], margin_fraction: float) -> np.ndarray:
    size = np.array(shape[::-1])
    margin = margin_fraction * max(shape)
    return np.array(np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (size + 2 * margin) - margin - 0.5, np.float32)
