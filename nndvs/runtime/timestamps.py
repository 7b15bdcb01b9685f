"""Validation of a stream's timestamps, including their unit."""

import math

from nndvs.errors import FrameError

# The frame interval at 250 fps, in milliseconds.
_MIN_INVALID_INTERVAL = 4
# One long interval may be a pause.
_MAX_INVALID_INTERVAL_COUNT = 1
# In seconds, Unix time reaches this in the year 5138.
_MAX_TIMESTAMP_S = 1e11
# Each unit, with the largest frame interval in that unit and its count per second.
_UNITS = (("milliseconds", 1_000, "1e3"), ("microseconds", 1_000_000, "1e6"), ("nanoseconds", math.inf, "1e9"))


class TimestampChecker:
    """Rejects timestamps that are not in seconds. After one plausible interval, any later gap is a pause."""

    def __init__(self) -> None:
        self._previous: float | None = None
        self._invalid_interval_count = 0
        self._is_in_seconds = False

    def check(self, timestamp_s: float | None) -> None:
        """Record the next timestamp. Raises `FrameError`, and records nothing, if it is not a time in seconds."""
        if timestamp_s is None:
            return
        if not math.isfinite(timestamp_s):
            raise FrameError(f"Expected a timestamp in seconds or None, got {timestamp_s}.")
        interval = 0 if self._previous is None or self._is_in_seconds else timestamp_s - self._previous
        if interval >= _MIN_INVALID_INTERVAL:
            if self._invalid_interval_count == _MAX_INVALID_INTERVAL_COUNT or timestamp_s > _MAX_TIMESTAMP_S:
                unit, divisor = next((unit, divisor) for unit, limit, divisor in _UNITS if interval <= limit)
                raise FrameError(
                    f"`timestamp_s` must be in seconds, got frames {interval:.6g} apart, which suggests {unit}. "
                    f"Divide the timestamps by {divisor}. For a time-lapse, pass the playback time or None."
                )
            self._invalid_interval_count += 1
        elif interval > 0:
            self._is_in_seconds = True
        self._previous = timestamp_s
