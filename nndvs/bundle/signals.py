"""How the graphs' tensors encode a scene cut and the smoothness setting."""

import numpy as np

# At a cut, the estimator's confidence is 0 and every value of its motion is this, in percent of the frame.
# Any other motion with confidence 0 is exactly 0.
CUT_MOTION = 1.0
# The smoother's `smoothness` input is the setting minus this, so a host that leaves it at zero gets the default.
DEFAULT_SMOOTHNESS = 0.5


def is_cut(motion: np.ndarray, confidence: float) -> bool:
    """Return whether the estimator's [2, vertices] `motion` and `confidence` signal a scene cut."""
    return bool(confidence == 0 and motion[0, 0] > CUT_MOTION / 2)
