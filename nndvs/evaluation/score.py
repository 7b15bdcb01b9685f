"""The scores of one stabilized video against its source, and their aggregate over many."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from statistics import fmean, geometric_mean

import numpy as np

from nndvs.errors import VideoError
from nndvs.evaluation.alignment import align_videos
from nndvs.evaluation.metrics import compute_stability, compute_sway, integrate_camera_path
from nndvs.evaluation.tracking import Track, track_camera

# Approximately the tracker's noise. It keeps the ratios of a static clip finite and near 1.
NOISE_FLOOR_PX = 0.05
MAX_DURATION_CHANGE_FRACTION = 0.25
MIN_ALIGNED_FRACTION = 0.25
RATIO_METRICS = ("jitter", "jolt", "sway")


@dataclass(frozen=True)
class VideoMetrics:
    """The fields in `RATIO_METRICS` are the output's value divided by the source's."""

    jitter: float  # mean acceleration
    jolt: float  # 99th percentile of acceleration
    sway: float
    cropping: float
    distortion: float
    stability: float
    source_stability: float
    border: float
    unmeasured: float  # fraction of the frames


@dataclass(frozen=True)
class Score:
    metrics: VideoMetrics
    frames: int
    source_jitter_px: float
    output_jitter_px: float
    notes: list[str]
    # [frames, 3] for the plots: x and y in normalized pixels at the source's scale, and roll in degrees.
    source_path: np.ndarray = field(repr=False)
    output_path: np.ndarray = field(repr=False)


def score_pair(source: Path, output: Path, source_track: Track | None = None) -> Score:
    """Score the stabilized video `output` against `source`.

    Pass `track_camera(source)` as `source_track` to score several outputs without tracking the source again.
    Raises `VideoError` if a video cannot be tracked, or `output` was not made from `source`.
    """
    source_track = source_track or track_camera(source)
    output_track = track_camera(output)
    candidates = [
        (align_videos(source, output, indices), indices, notes)
        for indices, notes in _list_frame_pairings(source_track, output_track, source, output)
    ]
    alignment, indices, notes = min(candidates, key=lambda candidate: candidate[0].median_residual)
    frame_count = len(indices)
    is_aligned = np.isfinite(alignment.scales)
    source_accelerations = source_track.accelerations[indices]
    output_accelerations = output_track.accelerations[:frame_count]
    is_tracked = np.isfinite(source_accelerations) & np.isfinite(output_accelerations)
    if is_aligned.mean() < MIN_ALIGNED_FRACTION or not is_tracked.any():
        raise VideoError(
            f"Only {is_aligned.mean():.0%} of the frames of {output} align with those of {source}. "
            "Pass the video that it was made from. The output must not be mirrored, trimmed or side by side."
        )
    # Cropping magnifies the residual motion, so the output's motion is converted to the source's scale.
    scales = np.interp(np.arange(len(output_track.motions)), np.flatnonzero(is_aligned), alignment.scales[is_aligned])
    output_motions = output_track.motions * np.stack([scales, scales, np.ones_like(scales)], 1)
    source_path = integrate_camera_path(source_track.motions[indices[0] : indices[-1] + 1])
    output_path = integrate_camera_path(output_motions)[:frame_count]
    accelerations = np.array([output_accelerations * scales[:frame_count], source_accelerations])[:, is_tracked]
    output_jitter_px, source_jitter_px = accelerations.mean(1).tolist()
    metrics = VideoMetrics(
        jitter=_compute_ratio(output_jitter_px, source_jitter_px),
        jolt=_compute_ratio(*np.percentile(accelerations, 99, axis=1).tolist()),
        sway=_compute_ratio(compute_sway(output_path, output_track.fps), compute_sway(source_path, source_track.fps)),
        cropping=float(np.minimum(alignment.scales[is_aligned], 1).mean()),
        distortion=float(alignment.anisotropies[is_aligned].min()),
        stability=compute_stability(output_path),
        source_stability=compute_stability(source_path),
        border=float(alignment.border_fractions[is_aligned].mean()),
        unmeasured=float(1 - (is_aligned & is_tracked)[2:].mean()),  # an acceleration needs three frames
    )
    return Score(metrics, frame_count, source_jitter_px, output_jitter_px, notes, source_path, output_path)


def aggregate_scores(scores: Iterable[VideoMetrics]) -> VideoMetrics:
    """Return the geometric mean of each of the `RATIO_METRICS`, and the arithmetic mean of each other metric."""
    scores = list(scores)
    means = {}
    for metric in fields(VideoMetrics):
        values = [getattr(score, metric.name) for score in scores]
        means[metric.name] = geometric_mean(values) if metric.name in RATIO_METRICS else fmean(values)
    return VideoMetrics(**means)


def _list_frame_pairings(
    source_track: Track, output_track: Track, source: Path, output: Path
) -> Iterator[tuple[np.ndarray, list[str]]]:
    """Yield each candidate array of the output frames' source indices, with its notes for the user."""
    source_times_s = source_track.timestamps_s
    output_times_s = output_track.timestamps_s
    dropped_count = len(source_times_s) - len(output_times_s)
    if not dropped_count:
        yield np.arange(len(source_times_s)), []  # many tools rewrite timestamps, so they are ignored
        return
    if abs(output_times_s[-1] - source_times_s[-1]) > MAX_DURATION_CHANGE_FRACTION * source_times_s[-1]:
        raise VideoError(
            f"{output} lasts {output_times_s[-1]:.1f} s, and {source} lasts {source_times_s[-1]:.1f} s. "
            "Pass the video that it was made from, or trim both to the same range."
        )
    note = f"The output has {len(output_times_s)} frames and the source has {len(source_times_s)}."
    overlapping_times_s = output_times_s[output_times_s <= source_times_s[-1] + 0.5 / source_track.fps]
    midpoints_s = (source_times_s[1:] + source_times_s[:-1]) / 2
    yield np.searchsorted(midpoints_s, overlapping_times_s), [f"{note} They were paired by time, from the start."]
    if dropped_count > 0:
        yield np.arange(dropped_count, len(source_times_s)), [f"{note} They were paired from the end."]


def _compute_ratio(output_px: float, source_px: float) -> float:
    return max(output_px, NOISE_FLOOR_PX) / max(source_px, NOISE_FLOOR_PX)
