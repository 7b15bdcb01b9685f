"""How far beyond each frame's edge other frames see, so that a filled path stays on content that exists."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from nndvs.runtime.mesh import OVERSCAN
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.runtime.offline.span_solver import get_outward_signs

# How long the history holds content, roughly.
HISTORY_S = 1.0
# The path may always leave the frame by this much: so narrow a smooth extension is hard to see.
MIN_OVERSCAN_PERCENT = 0.1


def allow_overscan(sequence: MotionSequence, lookahead: int) -> MotionSequence:
    """Return `sequence` with a margin that includes the overscan that the history or `lookahead` frames see."""
    outward_signs = get_outward_signs(sequence.grid)
    is_corner = outward_signs.all(0)
    past_count = round(HISTORY_S * sequence.fps)
    window_size = past_count + 1 + lookahead
    reductions = []
    for shot in sequence.split_shots():
        # Content that is outside a frame by the difference of two of these offsets is on the other frame's edge.
        offsets = np.cumsum(shot.motions[..., is_corner] * outward_signs[:, is_corner], 0, float)
        innermost = ndimage.minimum_filter1d(
            offsets, window_size, 0, mode="nearest", origin=past_count - window_size // 2
        )
        reductions.append(np.maximum(100 * OVERSCAN - MIN_OVERSCAN_PERCENT - (offsets - innermost), 0))
    return replace(sequence, overscan_percent=100 * OVERSCAN, margin_reductions=np.concatenate(reductions))
