"""A camera app's two outputs from one estimator: a live preview, and a buffered recording."""

import threading
from collections import deque
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nndvs.arguments import convert_argument, validate_arguments
from nndvs.bundle.graphs import GraphPair, Graphs
from nndvs.bundle.signals import DEFAULT_SMOOTHNESS
from nndvs.errors import ArgumentError, NndvsError
from nndvs.runtime.fill.frame import SourceFrame
from nndvs.runtime.fill.renderer import Renderer, RenderTask
from nndvs.runtime.image import Image, Planes
from nndvs.runtime.loading import load_graphs
from nndvs.runtime.mesh import compute_view_mesh, get_path_crop
from nndvs.runtime.resize import OutputSize, Viewport, check_output_size, resize_task
from nndvs.runtime.stabilizer import StabilizedFrame, check_crop, check_interpolation
from nndvs.runtime.stream import Motion, MotionEstimator, MotionSmoother, check_smoothness
from nndvs.runtime.timestamps import TimestampChecker
from nndvs.runtime.warp import Interpolation


class CameraOutput(NamedTuple):
    preview: np.ndarray | Planes
    recorded: StabilizedFrame | None  # an earlier frame; None while not recording, or while the look-ahead fills


class _Branch:
    """The smoother and the queued frames of one output."""

    def __init__(self, graphs: GraphPair, size: OutputSize | None, interpolation: Interpolation, fill: bool) -> None:
        self._grid = (graphs.contract.mesh_rows, graphs.contract.mesh_columns)
        self._smooth_motion = MotionSmoother(graphs)
        self._size = size
        self._interpolation = interpolation
        self._renderer = Renderer(fill)
        self._is_first_frame = True
        self._pending_frames: deque[tuple[SourceFrame, float | None]] = deque()

    def push(
        self, image: Image, gray: np.ndarray, timestamp_s: float | None, motion: Motion, crop: float, smoothness: float
    ) -> StabilizedFrame | None:
        if self._is_first_frame:
            self._is_first_frame = False
            motion = replace(motion, mesh=np.zeros_like(motion.mesh), confidence=0.0)
        # Filling may replace an image's planes, and the other branch shares `image`.
        self._pending_frames.append((SourceFrame(copy(image), motion, self._grid, gray), timestamp_s))
        return self._render_next(motion, crop, smoothness)

    def drain(self, crop: float, smoothness: float) -> list[StabilizedFrame]:
        frames = []
        while self._pending_frames:
            if frame := self._render_next(None, crop, smoothness):
                frames.append(frame)
        return frames

    def _render_next(self, motion: Motion | None, crop: float, smoothness: float) -> StabilizedFrame | None:
        frame, timestamp_s = self._pending_frames[0]
        fill = self._renderer.fill
        warp = self._smooth_motion(motion, get_path_crop(crop, fill), frame.image.aspect, smoothness)
        if warp is None:
            return None
        self._pending_frames.popleft()
        mesh = frame.image.orient_mesh(compute_view_mesh(warp, self._grid, crop, fill))
        task = RenderTask(frame, mesh, [next_frame for next_frame, _ in self._pending_frames] if fill else ())
        if self._size:
            task = resize_task(task, partial(Viewport.from_size, self._size, crop=crop), crop, fill)
        planes = self._renderer.render_frame(task, self._interpolation)
        return StabilizedFrame(planes[0] if frame.image.is_packed else planes, timestamp_s)


class CameraStabilizer:
    """Stabilizes one camera's frames for a preview with no delay, and for a recording with look-ahead.

    The estimator runs once for each frame. One thread may start and stop recordings while another calls `process`.

    Args:
        preview_bundle: A live bundle of two graphs, whose estimator serves both outputs. Default: the shipped one.
        recording_bundle: A buffered bundle of two graphs. Default: the shipped one.
        crop: The fraction of each side that the outputs show, in [0.5, 1]. It may be assigned between frames.
        preview_size: The preview's size, as `output_size` of `Stabilizer`. Default: the frame's.
        recording_size: The same for the recording.
        smoothness: From 0, which follows the camera closely, to 1. It may be assigned between frames.
        interpolation: "linear" or "cubic".
        backend: A name from `nndvs backends`. Default: the default backend of each bundle's format.
        fill: Let both views leave the frame by up to 5% of a side, and fill that border from other frames.

    Raises:
        ArgumentError: An argument is invalid, or a bundle has the wrong mode or is a single graph.
        BundleError: A bundle is missing or corrupt.
        BackendError: The backend is unknown, is not installed or cannot run a bundle.
    """

    @validate_arguments
    def __init__(
        self,
        preview_bundle: Path | str | Graphs | None = None,
        recording_bundle: Path | str | Graphs | None = None,
        crop: float = 0.9,
        *,
        preview_size: OutputSize | None = None,
        recording_size: OutputSize | None = None,
        smoothness: float = DEFAULT_SMOOTHNESS,
        interpolation: Interpolation = "linear",
        backend: str | None = None,
        fill: bool = False,
    ) -> None:
        preview_size = None if preview_size is None else check_output_size("preview_size", preview_size)
        recording_size = None if recording_size is None else check_output_size("recording_size", recording_size)
        self.crop = crop
        self._preview_graphs = _load_pair("preview_bundle", preview_bundle, "live", backend)
        self._recording_graphs = _load_pair("recording_bundle", recording_bundle, "buffered", backend)
        self.smoothness = smoothness
        self._recording_size = recording_size
        self._interpolation = check_interpolation(interpolation)
        self._fill = fill
        self._lock = threading.Lock()
        self._timestamp_checker = TimestampChecker()
        self._estimate_motion = MotionEstimator(self._preview_graphs)
        self._preview = _Branch(self._preview_graphs, preview_size, interpolation, fill)
        self._recording: _Branch | None = None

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
        smoothness = check_smoothness(convert_argument("smoothness", smoothness, float), self._preview_graphs.contract)
        self._smoothness = check_smoothness(smoothness, self._recording_graphs.contract)

    def start_recording(self) -> None:
        """Record from the next frame on. Raises `NndvsError` during a recording."""
        with self._lock:
            if self._recording:
                raise NndvsError("A recording is in progress. Call `stop_recording` to get its last frames first.")
            self._recording = _Branch(self._recording_graphs, self._recording_size, self._interpolation, self._fill)

    def stop_recording(self) -> list[StabilizedFrame]:
        """End the recording, if any, and return its frames that still waited for their look-ahead."""
        with self._lock:
            recording = self._recording
            self._recording = None
        return recording.drain(self.crop, self.smoothness) if recording else []

    def process(
        self,
        frame: np.ndarray | Sequence[np.ndarray],
        timestamp_s: float | None = None,
        *,
        bit_depth: int | None = None,
        pixel_aspect: float = 1.0,
    ) -> CameraOutput:
        """Return the preview of `frame`, and the next recorded frame. Takes and raises as `Stabilizer.process` does."""
        timestamp_s = convert_argument("timestamp_s", timestamp_s, float | None)
        bit_depth = convert_argument("bit_depth", bit_depth, int | None)
        image = Image(frame, bit_depth, convert_argument("pixel_aspect", pixel_aspect, float))
        gray = image.downsample_gray(*self._preview_graphs.contract.frame_size)
        with self._lock:
            self._timestamp_checker.check(timestamp_s)
            motion = self._estimate_motion(gray, timestamp_s)
            arguments = (image, gray, timestamp_s, motion, self.crop, self.smoothness)
            preview = self._preview.push(*arguments)
            assert preview
            if not self._recording:
                return CameraOutput(preview.frame, None)
            image.copy_planes()
            return CameraOutput(preview.frame, self._recording.push(*arguments))


def _load_pair(name: str, bundle: Path | str | Graphs | None, mode: str, backend: str | None) -> GraphPair:
    graphs = load_graphs(bundle, None if bundle else mode, backend=backend)
    if not isinstance(graphs, GraphPair):
        raise ArgumentError(f"`{name}` must have a separate estimator and smoother. Export it without --single-graph.")
    lookahead = graphs.contract.lookahead
    if bool(lookahead) != (mode == "buffered"):
        raise ArgumentError(
            f"`{name}` must be a {mode} bundle, got one with lookahead {lookahead}. Export it with another --lookahead."
        )
    return graphs
