"""SMPTE timecode arithmetic, for an output that starts later than its source."""

import re
from fractions import Fraction

from nndvs.video.source import Source

_TIMECODE = re.compile(r"(\d\d):(\d\d):(\d\d)([:;.])(\d{2,3})", re.ASCII)


def advance_timecode_tags(source: Source, fps: Fraction, start_s: Fraction) -> None:
    """Change the timecode tags of `source` in memory, to the timecode of the frame at the timestamp `start_s`."""
    video_start_s = max(source.start_s, source.get_stream_start_s(source.video))
    frame_count = max(0, round((start_s - video_start_s) * fps))
    for tags in (source.container.metadata, *(stream.metadata for stream in source.container.streams)):
        tags.update(
            {key: advance_timecode(value, fps, frame_count) for key, value in tags.items() if key.lower() == "timecode"}
        )


def advance_timecode(timecode: str, fps: Fraction, frame_count: int) -> str:
    """Return the timecode `frame_count` frames after `timecode`. Text that is not a timecode is unchanged."""
    if not (match := _TIMECODE.fullmatch(timecode)):
        return timecode
    hours, minutes, seconds, frames = map(int, match.group(1, 2, 3, 5))
    rate = max(1, round(fps))
    # Drop-frame timecode skips this many frame numbers at the start of each minute, except every tenth.
    skipped = 0 if match[4] == ":" else rate // 30 * 2
    minutes += 60 * hours
    index = (60 * minutes + seconds) * rate + frames - skipped * (minutes - minutes // 10) + frame_count
    block_count, remainder = divmod(index, 600 * rate - 9 * skipped)
    index += skipped * (9 * block_count + max(0, remainder - skipped) // (60 * rate - skipped))
    seconds, frames = divmod(index, rate)
    return f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{match[4]}{frames:02}"
