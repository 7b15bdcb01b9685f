"""The reference host: camera frames in, stabilized frames out."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args, overload

import numpy as np

from nndvs.arguments import convert_argument, validate_arguments
from nndvs.bundle.graphs import Graphs
from nndvs.bundle.signals import DEFAULT_SMOOTHNESS
from nndvs.errors import ArgumentError, NndvsError
from nndvs.runtime.fill.frame import SourceFrame
from nndvs.runtime.fill.renderer import Renderer, RenderTask
from nndvs.runtime.image import Image, Planes
from nndvs.runtime.loading import load_graphs
from nndvs.runtime.mesh import MIN_CROP, compute_view_mesh, get_path_crop
from nndvs.runtime.resize import OutputSize, Viewport, check_output_size, resize_task
from nndvs.runtime.stream import MotionStream, check_smoothness
from nndvs.runtime.timestamps import TimestampChecker
from nndvs.runtime.warp import Interpolation


def check_crop(crop: float, min_crop: float = MIN_CROP) -> float:
    """Return `crop`. Raises `ArgumentError` unless it is in [min_crop, 1]."""
    if not min_crop <= crop <= 1:
        raise ArgumentError(
            f"`crop` must be in [{min_crop}, 1.0], got {crop}. It is the fraction of each side to keep."
        )
    return crop


def check_interpolation(interpolation: Interpolation) -> Interpolation:
    """Return `interpolation`. Raises `ArgumentError` unless it is one of the choices."""
    if convert_argument("interpolation", interpolation, str) not in get_args(Interpolation):
        raise ArgumentError(f"Unknown interpolation '{interpolation}'. Choose linear or cubic.")
    return interpolation


class StabilizedFrame(NamedTuple):
    frame: np.ndarray | Planes  # in the layout of the input
    timestamp_s: float | None  # of the input that it shows


class Stabilizer:
    """Stabilizes one stream of frames. Any thread may call it, but only one at a time.

    Args:
        bundle: A directory from `nndvs-export`, or loaded `Graphs`. Default: the shipped models.
        crop: The fraction of each side that the output shows, in [0.5, 1]. It may be assigned between frames.
        mode: "live" or "buffered". Default: the bundle's mode, or live.
        smoother: The shipped smoother to run: "mobile" (the default) or "unet".
        interpolation: "linear" or "cubic".
        backend: A name from `nndvs backends`. Default: the default backend of the bundle's format.
        smoothness: From 0, which follows the camera closely, to 1, the slowest path. It may be assigned between frames.
        fill: Let the view leave the frame by up to 5% of a side, and fill that border from other frames.
        output_size: (width, height) in square pixels, which shows the center of a frame with another aspect ratio;
            the shorter side, such as "1080p"; or "crop", for no scaling. Default: the frame's size.

    Raises:
        ArgumentError: An argument is invalid, or conflicts with the bundle.
        BundleError: The bundle is missing or corrupt.
        BackendError: The backend is unknown, is not installed or cannot run the bundle.
    """

    @validate_arguments
    def __init__(
        self,
        bundle: Path | str | Graphs | None = None,
        crop: float = 0.9,
        *,
        mode: str | None = None,
        smoother: str | None = None,
        interpolation: Interpolation = "linear",
        backend: str | None = None,
        smoothness: float = DEFAULT_SMOOTHNESS,
        fill: bool = False,
        output_size: OutputSize | None = None,
    ) -> None:
        self._output_size = None if output_size is None else check_output_size("output_size", output_size)
        self._lock = threading.Lock()
        self._fill = fill
        self.crop = crop
        self.interpolation = interpolation
        self.graphs = load_graphs(bundle, mode, smoother, backend)
        self.smoothness = smoothness
        self._start_stream()

    @property
    def crop(self) -> float:
        return self._crop

    @crop.setter
    def crop(self, crop: float) -> None:
        self._crop = check_crop(convert_argument("crop", crop, float))

    @property
    def smoothness(self) -> float:
        return self._smoothness

    @smoothness.setter
    def smoothness(self, smoothness: float) -> None:
        self._smoothness = check_smoothness(convert_argument("smoothness", smoothness, float), self.graphs.contract)

    @property
    def fill(self) -> bool:
        return self._fill

    @property
    def output_size(self) -> OutputSize | None:
        return self._output_size

    @property
    def interpolation(self) -> Interpolation:
        return self._interpolation

    @interpolation.setter
    def interpolation(self, interpolation: Interpolation) -> None:
        self._interpolation = check_interpolation(interpolation)

    def reset(self) -> None:
        """Discard the stream's state, with any frames that wait for their look-ahead."""
        with self._reject_concurrent_calls():
            self._start_stream()

    @contextmanager
    def _reject_concurrent_calls(self) -> Iterator[None]:
        # Blocking would interleave the threads' frames in one stream, and return each to the wrong caller.
        if not self._lock.acquire(blocking=False):
            raise NndvsError(
                "Another thread is using this Stabilizer. Create one Stabilizer for each stream, "
                "and call it from one thread at a time."
            )
        try:
            yield
        finally:
            self._lock.release()

    def _start_stream(self) -> None:
        self._stream = MotionStream(self.graphs)
        self._renderer = Renderer(self.fill)
        self._pending_frames: deque[SourceFrame] = deque()
        self._pending_timestamps_s: deque[float | None] = deque()
        self._timestamp_checker = TimestampChecker()
        #: The `timestamp_s` of the input that the last output of `process` shows.
        self.output_timestamp_s: float | None = None
        #: [rows, columns, 2]: where the last output's regular grid sampled its source, as x and y in [0, 1].
        #: With `fill`, they are in [-0.05, 1.05].
        self.mesh: np.ndarray | None = None
        #: The estimator's confidence in the newest frame's motion, in [0, 1].
        self.confidence = 0.0

    @overload
    def process(
        self, frame: np.ndarray, timestamp_s: float | None = None, *, pixel_aspect: float = 1.0
    ) -> np.ndarray | None: ...

    @overload
    def process(
        self,
        frame: Sequence[np.ndarray],
        timestamp_s: float | None = None,
        *,
        bit_depth: int | None = None,
        pixel_aspect: float = 1.0,
    ) -> Planes | None: ...

    def process(
        self,
        frame: np.ndarray | Sequence[np.ndarray],
        timestamp_s: float | None = None,
        *,
        bit_depth: int | None = None,
        pixel_aspect: float = 1.0,
    ) -> np.ndarray | Planes | None:
        """Return the stabilized frame, in the layout of `frame`, and its size unless `output_size` is set.

        With look-ahead, the result belongs to an earlier frame, and is None for the first `lookahead` calls.
        `output_timestamp_s` then has that frame's timestamp.

        Args:
            frame: An HxWx3 or HxWx4 uint8 array in RGB(A) or BGR(A) order, or the planes (Y, U, V) or (Y, UV).
            timestamp_s: The capture time in seconds. Without timestamps, frames are 1/30 s apart.
            bit_depth: From 9 to 16, for uint16 planes.
            pixel_aspect: A pixel's width over its height.

        Raises:
            FrameError: The frame or its timestamp is invalid. The stream's state is unchanged.
            ArgumentError: An argument has the wrong type.
        """
        with self._reject_concurrent_calls():
            if timestamp_s is not None:
                timestamp_s = convert_argument("timestamp_s", timestamp_s, float | None)
            if bit_depth is not None:
                bit_depth = convert_argument("bit_depth", bit_depth, int | None)
            pixel_aspect = convert_argument("pixel_aspect", pixel_aspect, float)
            image = Image(frame, bit_depth, pixel_aspect)
            self._timestamp_checker.check(timestamp_s)
            if self.graphs.contract.lookahead:
                image.copy_planes()
            task = self.compute_mesh(image, timestamp_s)
            return None if task is None else self._render_output(task)

    def flush(self) -> list[np.ndarray | Planes]:
        """End the stream, and return the stabilized frames that still waited for their look-ahead."""
        return [output.frame for output in self.flush_with_timestamps()]

    def flush_with_timestamps(self) -> list[StabilizedFrame]:
        """Like `flush`, but return each frame with the `timestamp_s` of its input."""
        with self._reject_concurrent_calls():
            return [StabilizedFrame(self._render_output(task), self.output_timestamp_s) for task in self.drain_meshes()]

    def compute_mesh(self, image: Image, timestamp_s: float | None) -> RenderTask | None:
        """Like `process`, but return the next frame and its mesh, for a caller that renders on another thread."""
        crop = self.crop  # Read once: another thread may assign it.
        gray = image.downsample_gray(*self.graphs.contract.frame_size)
        step = self._stream.push(gray, timestamp_s, get_path_crop(crop, self.fill), image.aspect, self.smoothness)
        self.confidence = step.motion.confidence
        grid = (self.graphs.contract.mesh_rows, self.graphs.contract.mesh_columns)
        self._pending_frames.append(SourceFrame(image, step.motion, grid, gray))
        self._pending_timestamps_s.append(timestamp_s)
        return None if step.warp is None else self._pop_task(step.warp, crop)

    def drain_meshes(self) -> Iterator[RenderTask]:
        """Like `flush`, but yield the remaining frames and their meshes."""
        crop = self.crop
        for warp in self._stream.drain(get_path_crop(crop, self.fill), self.smoothness):
            yield self._pop_task(warp, crop)
        self._start_stream()

    def _pop_task(self, warp: np.ndarray, crop: float) -> RenderTask:
        frame = self._pending_frames.popleft()
        self.output_timestamp_s = self._pending_timestamps_s.popleft()
        self.mesh = frame.image.orient_mesh(compute_view_mesh(warp, frame.grid, crop, self.fill))
        return RenderTask(frame, self.mesh, tuple(self._pending_frames) if self.fill else ())

    def _render_output(self, task: RenderTask) -> np.ndarray | Planes:
        if self._output_size:
            crop = self.crop
            task = resize_task(task, partial(Viewport.from_size, self._output_size, crop=crop), crop, self.fill)
            self.mesh = task.mesh
        planes = self._renderer.render_frame(task, self.interpolation)
        return planes[0] if task.frame.image.is_packed else planes
