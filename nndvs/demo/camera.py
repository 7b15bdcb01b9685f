"""The server's camera: a webcam or a looped video file, open only while it has subscribers."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from nndvs.errors import NndvsError, VideoError
from nndvs.video import probe

REQUESTED_PROPERTIES = {cv2.CAP_PROP_FRAME_WIDTH: 1280, cv2.CAP_PROP_FRAME_HEIGHT: 720}


@dataclass(frozen=True)
class CameraFrame:
    """When a file loops, `timestamp_s` restarts at zero and `sequence_number` keeps increasing."""

    bgr: np.ndarray
    timestamp_s: float
    sequence_number: int


class Camera:
    """One capture of `source`, a webcam index or a video file, shared by all subscribers.

    The constructor reads one frame, and raises `VideoError` if `source` delivers none.
    """

    def __init__(self, source: int | Path) -> None:
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # Failures raise `VideoError` instead.
        self._source = source
        # `probe` also rejects playlists and URLs, which OpenCV would follow.
        self._file_fps = probe(source).fps if isinstance(source, Path) else None
        with closing(self._capture_frames()) as frames:
            next(frames)
        # A single thread guarantees that one capture is released before the next one opens.
        self._executor = ThreadPoolExecutor(1)
        self._subscriber_count = 0
        self._reader_task: asyncio.Task[None] | None = None
        self._latest: CameraFrame | NndvsError | None = None
        self._latest_changed = asyncio.Condition()

    @asynccontextmanager
    async def subscribe(self) -> AsyncIterator[None]:
        """Keep the capture open for the duration of the context."""
        self._subscriber_count += 1
        if self._reader_task is None or self._reader_task.done():
            self._latest = None
            self._reader_task = asyncio.create_task(self._publish_frames())
        try:
            yield
        finally:
            self._subscriber_count -= 1

    async def wait_for_frame(self, previous_frame: CameraFrame | None) -> CameraFrame:
        """Return the latest frame once it differs from `previous_frame`. Frames between the two are dropped.

        Call it inside `subscribe`. Raise `VideoError` if the capture has failed.
        """
        async with self._latest_changed:
            while self._latest is None or self._latest is previous_frame:
                await self._latest_changed.wait()
            if isinstance(self._latest, NndvsError):
                raise self._latest
            return self._latest

    async def _publish_frames(self) -> None:
        frames = self._capture_frames()
        try:
            while self._subscriber_count and not isinstance(self._latest, NndvsError):
                try:
                    self._latest = await asyncio.wrap_future(self._executor.submit(next, frames))
                except NndvsError as error:
                    self._latest = error
                async with self._latest_changed:
                    self._latest_changed.notify_all()
        finally:
            self._executor.submit(frames.close)
            if not self._subscriber_count:
                self._latest = None

    def _capture_frames(self) -> Generator[CameraFrame]:
        """Yield frames until closed. A file is paced at its frame rate, and reopened at its end."""
        sequence_numbers = itertools.count()
        while True:
            capture = self._open_capture()
            try:
                start_s = time.monotonic()
                for index in itertools.count():
                    has_frame, bgr = capture.read()
                    if not has_frame:
                        break
                    timestamp_s = time.monotonic() - start_s
                    if self._file_fps:
                        time.sleep(max(0, index / self._file_fps - timestamp_s))
                        timestamp_s = index / self._file_fps
                    yield CameraFrame(bgr, timestamp_s, next(sequence_numbers))
            finally:
                capture.release()
            if not self._file_fps:
                raise VideoError(
                    f"Cannot read a frame from camera {self._source}. Check its index, and that no other app uses it."
                )
            if index == 0:
                raise VideoError("Cannot decode the --camera file. Use an H.264 video.")

    def _open_capture(self) -> cv2.VideoCapture:
        if isinstance(self._source, Path):
            return cv2.VideoCapture(str(self._source.absolute()), cv2.CAP_FFMPEG)
        capture = cv2.VideoCapture(self._source)
        for property_id, value in REQUESTED_PROPERTIES.items():
            capture.set(property_id, value)
        return capture
