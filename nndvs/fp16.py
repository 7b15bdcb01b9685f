"""fp16 rounding as ARM's kernels and mobile GPUs do it: subnormal values are flushed to zero."""

import numpy as np

SMALLEST_NORMAL = np.float32(2.0**-14)
# The first power of two beyond fp16, and the factor that takes it beyond float32.
_OVERFLOW_THRESHOLD = np.float32(2.0**16)
_OVERFLOW_FACTOR = np.float32(2.0**112)


def to_fp16(values: np.ndarray) -> np.ndarray:
    """Round to fp16 and return float32. Magnitudes below `SMALLEST_NORMAL` become zero, and overflows infinite."""
    # NumPy's cast takes thirty times as long on the tiny values that a softmax gives.
    values = np.asarray(values, np.float32)
    power_of_two = (values.view(np.int32) & 0x7F800000).view(np.float32)
    # Adding a number 2**13 times as large discards the 13 mantissa bits that fp16 lacks.
    addend = np.minimum(power_of_two, _OVERFLOW_THRESHOLD) * np.float32(1.5 * 2**13)
    with np.errstate(over="ignore"):
        rounded = (values + addend - addend) * _OVERFLOW_FACTOR / _OVERFLOW_FACTOR
    return np.asarray(rounded * (power_of_two >= SMALLEST_NORMAL))
