"""Filling from the frames ahead: aligning them with the current frame, and weighting them against the history.

All of it runs on the fine texels that the output needs, as one row of `texel_count` values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nndvs.runtime.fill.canvas import Layer
from nndvs.runtime.fill.fields import FINE_SIZE, compute_edge_distance, get_texel_positions, sample_thumbnail
from nndvs.runtime.fill.frame import SourceFrame
from nndvs.runtime.fill.guide import apply_gain, compute_opacity
from nndvs.runtime.image import Image

# The frames ahead that are used. Distant ones are sparser, since they are needed less often.
FRAME_OFFSETS = (1, 2, 3, 4, 5, 7, 10, 14, 19, 25, 32)
# Offline mode holds fewer frames ahead if they would exceed this size.
MAX_LOOKAHEAD_BYTES = 100 * 2**20
# A frame fades out over this distance toward its edge.
FEATHER = 0.005
# A layer's score is the square of this ratio: its relative sharpness over its accumulated loss plus `MIN_LOSS`.
MIN_LOSS = 0.04
# The history or the frames ahead are left out where their score is below this fraction of the other's.
MIN_SCORE_RATIO = 0.3


class _Candidate(NamedTuple):
    frame: SourceFrame
    gain: float  # the current frame's exposure over this one's
    positions: np.ndarray  # [2, 1, texel_count], in `frame`
    opacity: np.ndarray  # [1, texel_count], which ignores the other candidates
    score: np.ndarray


def get_lookahead_count(image: Image) -> int:
    """Return how many frames like `image` offline mode holds ahead of the one that it renders."""
    frame_bytes = sum(plane.nbytes for plane in image.planes)
    return min(max(MAX_LOOKAHEAD_BYTES // frame_bytes, 1), FRAME_OFFSETS[-1])


def blend_next_frames(
    frame: SourceFrame, next_frames: Sequence[SourceFrame], history: Layer, weight: np.ndarray, is_needed: np.ndarray
) -> tuple[list[Layer], np.ndarray]:
    """Divide the largest opacity at each texel of the fine mask `is_needed` among `history` and `next_frames`.

    `weight` is the history's. Return the layers that have a part, and a guide of the frames ahead around `frame`.
    """
    indices = np.flatnonzero(is_needed)[None]
    history_opacity = history.opacity.take(indices)
    history_loss = -np.log(np.maximum(weight.take(indices), 1e-6))
    history_score = _compute_score(history_opacity, history_loss, 1)
    candidates = list(_find_candidates(frame, next_frames, indices))
    # A frame counts only by as much as it beats all nearer ones, so each fills a narrow band.
    best_scores = np.maximum.accumulate([np.zeros_like(history_score), *(candidate.score for candidate in candidates)])
    next_scores = np.diff(best_scores, axis=0)
    threshold = MIN_SCORE_RATIO * np.maximum(history_score, best_scores[-1])
    next_scores *= np.maximum(1 - threshold / (best_scores[-1] + 1e-12), 0)
    scores = np.concatenate([np.maximum(history_score - threshold, 0)[None], next_scores])
    total_opacity = np.max([history_opacity, *(candidate.opacity for candidate in candidates)], 0)
    opacities = scores * (total_opacity / (scores.sum(0) + 1e-12))
    layers = [replace(history, opacity=_scatter_texels(opacities[:1], indices)[0])]
    guide = np.zeros((len(frame.thumbnail) + 1, *indices.shape), np.float32)
    for (next_frame, gain, positions, _, _), opacity in zip(candidates, opacities[1:], strict=True):
        if not opacity.any():
            continue
        fields = _scatter_texels(np.concatenate([positions, opacity[None]]), indices)
        layers.append(Layer(next_frame.planes, fields[:2], fields[2], gain))
        layer_guide = np.concatenate([sample_thumbnail(next_frame.thumbnail, positions) * opacity, opacity[None]])
        apply_gain(layer_guide, next_frame, gain)
        guide += layer_guide
    return layers, _scatter_texels(guide, indices)


def _find_candidates(
    frame: SourceFrame, next_frames: Sequence[SourceFrame], indices: np.ndarray
) -> Iterator[_Candidate]:
    """Yield the frames of `next_frames`, up to the end of the shot, that see one of the texels at `indices`."""
    positions = get_texel_positions(FINE_SIZE).reshape(2, -1).take(indices, 1)
    loss = np.zeros(indices.shape, np.float32)
    gain = 1.0
    previous_frame = frame
    for offset, next_frame in enumerate(next_frames, 1):
        if not next_frame.is_continuation_of(previous_frame):
            return
        motion = next_frame.refine_motion(previous_frame)
        loss += motion.sample_loss(positions)[0]
        positions = motion.move_forward(positions)
        gain /= motion.gain
        previous_frame = next_frame
        if offset not in FRAME_OFFSETS and offset != len(next_frames):
            continue
        opacity = compute_opacity(np.exp(-loss))
        if not opacity.any():
            return
        coverage = np.clip(compute_edge_distance(positions) * (-1 / FEATHER), 0, 1)
        if coverage.any():
            score = _compute_score(opacity, loss, next_frame.pyramid.sharpness / frame.pyramid.sharpness)
            yield _Candidate(next_frame, gain, positions, opacity * coverage, score * coverage)


def _compute_score(opacity: np.ndarray, loss: np.ndarray, sharpness: float) -> np.ndarray:
    """Return a layer's score. It falls to 0 with the last tenth of `opacity`."""
    return np.asarray(np.minimum(opacity * 10, 1) * np.square(sharpness / (loss + MIN_LOSS)))


def _scatter_texels(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return a fine field that has `values`, which are [channels, 1, texel_count], at `indices`, and 0 elsewhere."""
    field = np.zeros((len(values), FINE_SIZE, FINE_SIZE), np.float32)
    for channel, channel_values in zip(field, values, strict=True):
        channel.put(indices, channel_values)
    return field
