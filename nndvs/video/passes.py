"""Several passes over a video's frames, which decode it only once if they fit in memory."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import av

from nndvs.errors import VideoError
from nndvs.threads import LARGE_FRAME_PX
from nndvs.video.read import AlphaPolicy, Reader, open_reader, release_freed_memory
from nndvs.video.time_range import TimeRange

MAX_CACHE_BYTES = 512 << 20
# A frame's structures and side data, and the decoder's padding of a small frame.
_FRAME_OVERHEAD_BYTES = 32 << 10


class FramePasses:
    """Takes the arguments of `open_reader`, and holds one decoder at a time. Call `close` when done."""

    reader: Reader
    first_frame: av.VideoFrame
    _cache: deque[av.VideoFrame] | None  # every frame that `reader` has decoded, or None if some were not kept

    def __init__(self, path: Path, alpha_policy: AlphaPolicy, time_range: TimeRange) -> None:
        self._path = path
        self._alpha_policy = alpha_policy
        self._time_range = time_range
        self._cleanup = ExitStack()
        self._open_reader()
        self._file_identity = self._read_file_identity()
        frame_bytes = sum(plane.buffer_size for plane in self.first_frame.planes) + _FRAME_OVERHEAD_BYTES
        is_large = self.first_frame.width * self.first_frame.height > LARGE_FRAME_PX  # The encoder needs the memory.
        capacity = 0 if is_large else MAX_CACHE_BYTES // frame_bytes
        self._capacity = capacity if (self.reader.estimate_frame_count() or 0) <= capacity else 0

    def close(self) -> None:
        self._cleanup.close()

    def read_frames(self) -> Iterator[av.VideoFrame]:
        """Yield the frames, and keep them for the next pass if they fit. A pass may stop early."""
        yield from list(self._rewind())
        for av_frame in self._remaining_frames:
            if self._cache is not None and len(self._cache) < self._capacity:
                self._cache.append(av_frame)
            else:
                self._cache = None
                self._capacity = 0
            yield av_frame

    def drain_frames(self) -> Iterator[av.VideoFrame]:
        """Yield the frames for the last time. `reader` then has the notes and the damage of a whole pass."""
        cache = self._rewind()
        while cache:
            yield cache.popleft()
        yield from self._remaining_frames

    def _open_reader(self) -> deque[av.VideoFrame]:
        self.reader, self.first_frame, self._remaining_frames = self._cleanup.enter_context(
            open_reader(self._path, self._alpha_policy, self._time_range)
        )
        self._cache = deque([self.first_frame])
        return self._cache

    def _rewind(self) -> deque[av.VideoFrame]:
        """Return the frames that precede `_remaining_frames`."""
        if self._cache is not None:
            return self._cache
        if self._read_file_identity() != self._file_identity:
            raise create_changed_error(self._path)
        del self.reader, self._remaining_frames
        self.close()
        release_freed_memory()
        return self._open_reader()

    def _read_file_identity(self) -> tuple[int, int]:
        try:
            stat = self._path.stat()
        except OSError as error:
            raise create_changed_error(self._path) from error
        return stat.st_ino, stat.st_size


def create_changed_error(path: Path) -> VideoError:
    """Return the error for a file that differs between two passes."""
    return VideoError(f"{path} changed while it was read. Try again when it is complete.")
