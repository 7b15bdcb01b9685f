"""The one implementation of estimate, buffer and smooth: downsampled gray frames in, mesh warps out."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

import numpy as np

from nndvs.bundle.graphs import Graph, GraphPair, Graphs, Tensors, make_zero_inputs
from nndvs.bundle.manifest import BUFFER_NAMES, SCALAR_SHAPE, Contract, GraphSpec
from nndvs.bundle.signals import DEFAULT_SMOOTHNESS, is_cut
from nndvs.errors import ArgumentError
from nndvs.runtime.mesh import compute_safe_mesh

DEFAULT_INTERVAL_S = 1 / 30
MAX_INTERVAL_S = 1.0
MIN_TRACKED_CONFIDENCE = 0.1


def check_smoothness(smoothness: float, contract: Contract | None = None) -> float:
    """Return `smoothness`. Raises `ArgumentError` unless it is in [0, 1] and the smoother of `contract` supports it."""
    if not 0 <= smoothness <= 1:
        raise ArgumentError(f"`smoothness` must be in [0, 1], got {smoothness}. The default is {DEFAULT_SMOOTHNESS}.")
    if contract and not contract.has_smoothness and smoothness != DEFAULT_SMOOTHNESS:
        raise ArgumentError(
            f"This {contract.smoother_name} smoother has no `smoothness` input, got {smoothness}. "
            "Omit the smoothness, or use a bundle of the mobile smoother that this version of nndvs exported."
        )
    return smoothness


class StatefulGraph:
    """Runs a graph, and feeds each state output back as the input that `spec.state` pairs it with."""

    def __init__(self, graph: Graph, spec: GraphSpec) -> None:
        self._graph = graph
        self._spec = spec
        self._inputs = make_zero_inputs(spec)

    def __call__(self, tensors: Tensors, scalars: Mapping[str, float]) -> Tensors:
        """Return the graph's outputs. If any value is not finite, reset the state and return zeros.

        Those of `scalars` that the graph has no input for are ignored.
        """
        inputs = self._inputs | tensors
        inputs |= {name: np.full(SCALAR_SHAPE, value, np.float32) for name, value in scalars.items() if name in inputs}
        outputs = self._graph(inputs)
        if np.isfinite(np.concatenate(list(outputs.values()), axis=None)).all():
            self._inputs |= {target: outputs[source] for source, target in self._spec.state.items()}
            return outputs
        # A NaN in the state would propagate to every later frame.
        self._inputs = make_zero_inputs(self._spec)
        return {name: np.zeros_like(output) for name, output in outputs.items()}


@dataclass(frozen=True)
class Motion:
    """The camera's motion since the previous frame."""

    mesh: np.ndarray  # [2, vertices], in percent of the frame. If `is_cut`, it is a signal and not a motion.
    confidence: float  # in [0, 1]
    interval_s: float

    @property
    def is_cut(self) -> bool:
        """Whether this frame starts a new shot."""
        return is_cut(self.mesh, self.confidence)


class MotionEstimator:
    """The first stage of `MotionStream`. Offline mode uses it alone. For a single graph, it is the only stage."""

    def __init__(self, graphs: Graphs) -> None:
        name, spec = next(iter(graphs.contract.graph_specs.items()))
        self._graph = StatefulGraph(graphs.by_name[name], spec)
        self._zero_frame = make_zero_inputs(spec)["frame"]
        self._is_first_frame = True
        self._timestamp_s: float | None = None
        self._interval_s = DEFAULT_INTERVAL_S

    def __call__(self, gray: np.ndarray, timestamp_s: float | None) -> Motion:
        """Return the motion from the previous frame to `gray`, a float32 frame of the contract's size.

        The first frame's motion is zero. A missing, repeated or decreasing `timestamp_s` keeps the last interval.
        """
        return self.run_graph(gray, timestamp_s, {})[0]

    def run_graph(
        self, gray: np.ndarray, timestamp_s: float | None, settings: Mapping[str, float]
    ) -> tuple[Motion, Tensors]:
        """Like a call, but also pass a single graph's `settings`, and return every output of the graph."""
        if timestamp_s is not None and self._timestamp_s is not None and timestamp_s > self._timestamp_s:
            self._interval_s = min(timestamp_s - self._timestamp_s, MAX_INTERVAL_S)
        self._timestamp_s = timestamp_s
        frame = np.rint(gray).clip(0, 255).astype(np.uint8) if self._zero_frame.dtype == np.uint8 else gray
        outputs = self._graph({"frame": frame[None, None]}, {"interval": self._interval_s, **settings})
        mesh = outputs["motion"][0, 0]
        if self._is_first_frame:
            self._is_first_frame = False
            return Motion(np.zeros_like(mesh), 0.0, self._interval_s), outputs
        return Motion(mesh, outputs["confidence"].item(), self._interval_s), outputs

    def flush_graph(self, settings: Mapping[str, float]) -> Tensors:
        """Return the outputs of a single graph with look-ahead for one call after the last frame."""
        return self._graph({"frame": self._zero_frame}, {"flush": 1, **settings})


class MotionSmoother:
    """The second stage of `MotionStream`: buffers the newest motions, oldest first, and runs the smoother on them."""

    def __init__(self, graphs: GraphPair, *, wait_for_lookahead: bool = True) -> None:
        self._graph = StatefulGraph(graphs.smoother, graphs.contract.smoother)
        zero_inputs = make_zero_inputs(graphs.contract.smoother)
        self._buffers = {name: zero_inputs[name] for name in BUFFER_NAMES}
        self._missing_motion_count = graphs.contract.lookahead if wait_for_lookahead else 0

    def __call__(
        self, motion: Motion | None, crop: float, aspect: float, smoothness: float = DEFAULT_SMOOTHNESS
    ) -> np.ndarray | None:
        """Return the [2, vertices] warp of the frame `lookahead` frames ago, or None until there is such a frame.

        After the last frame, pass None for `motion`.
        """
        newest_values = (0, 0, 0) if motion is None else (motion.mesh, motion.confidence, motion.interval_s)
        for name, value in zip(self._buffers, newest_values, strict=True):
            # A new array, because a caller that records graph inputs keeps the previous one.
            buffer = np.empty_like(self._buffers[name])
            buffer[0, :-1] = self._buffers[name][0, 1:]
            buffer[0, -1] = value
            self._buffers[name] = buffer
        if self._missing_motion_count:
            self._missing_motion_count -= 1
            return None
        scalars = {"crop": crop, "aspect": aspect, "smoothness": smoothness - DEFAULT_SMOOTHNESS}
        warp: np.ndarray = self._graph(self._buffers, scalars)["warp"][0, 0]
        return warp


class StreamStep(NamedTuple):
    """The result of `MotionStream.push`."""

    motion: Motion  # of the frame that was pushed
    warp: np.ndarray | None  # [2, vertices] in percent, of the frame `lookahead` frames earlier, if there is one
    times_ms: dict[str, float]  # the wall time of each graph's stage, by graph name


class _PairRunner:
    """Connects an estimator to a smoother."""

    def __init__(self, graphs: GraphPair, wait_for_lookahead: bool) -> None:
        self._estimate_motion = MotionEstimator(graphs)
        self._smooth_motion = MotionSmoother(graphs, wait_for_lookahead=wait_for_lookahead)

    def push(self, gray: np.ndarray, timestamp_s: float | None, **settings: float) -> StreamStep:
        start_s = perf_counter()
        motion = self._estimate_motion(gray, timestamp_s)
        estimated_s = perf_counter()
        warp = self._smooth_motion(motion, **settings)
        times_ms = {"estimator": 1000 * (estimated_s - start_s), "smoother": 1000 * (perf_counter() - estimated_s)}
        return StreamStep(motion, warp, times_ms)

    def flush(self, **settings: float) -> np.ndarray | None:
        return self._smooth_motion(None, **settings)


class _SingleGraphRunner:
    """Has the methods of `_PairRunner`, for a graph that contains the buffer and the smoother."""

    def __init__(self, graphs: Graphs, wait_for_lookahead: bool) -> None:
        self._estimator = MotionEstimator(graphs)
        self._missing_motion_count = graphs.contract.lookahead if wait_for_lookahead else 0

    def push(self, gray: np.ndarray, timestamp_s: float | None, **settings: float) -> StreamStep:
        start_s = perf_counter()
        motion, outputs = self._estimator.run_graph(gray, timestamp_s, settings)
        return StreamStep(motion, self._read_warp(outputs), {"stabilizer": 1000 * (perf_counter() - start_s)})

    def flush(self, **settings: float) -> np.ndarray | None:
        return self._read_warp(self._estimator.flush_graph(settings))

    def _read_warp(self, outputs: Tensors) -> np.ndarray | None:
        if self._missing_motion_count:
            self._missing_motion_count -= 1
            return None
        return np.asarray(outputs["offsets"][0, 0].T)


class MotionStream:
    """Estimates, buffers and smooths the motion of one stream of frames. It is not thread-safe.

    `push` and `drain` together return one warp for each frame, in order. With `wait_for_lookahead=False`, the smoother
    runs from the first frame on. That is for timing only: the first `lookahead` warps then belong to no frame.
    """

    def __init__(self, graphs: Graphs, *, wait_for_lookahead: bool = True) -> None:
        self._contract = graphs.contract
        self._runner = (
            _PairRunner(graphs, wait_for_lookahead)
            if isinstance(graphs, GraphPair)
            else _SingleGraphRunner(graphs, wait_for_lookahead)
        )
        self._pending_aspects: deque[float] = deque()  # of the frames that have no warp yet

    def push(
        self,
        gray: np.ndarray,
        timestamp_s: float | None,
        crop: float,
        aspect: float,
        smoothness: float = DEFAULT_SMOOTHNESS,
    ) -> StreamStep:
        """Advance by one frame.

        `gray` is a float32 landscape frame of the contract's size, in [0, 255]. `crop` is the fraction of each side
        that the output shows, and `aspect` is the source frame's longer side over its shorter side. `smoothness` must
        pass `check_smoothness`.
        """
        self._pending_aspects.append(aspect)
        step = self._runner.push(gray, timestamp_s, crop=crop, aspect=self._pending_aspects[0], smoothness=smoothness)
        if step.warp is not None:
            self._pending_aspects.popleft()
        return step

    def drain(self, crop: float, smoothness: float = DEFAULT_SMOOTHNESS) -> Iterator[np.ndarray]:
        """End the stream, and yield the warps of the frames that still wait for their look-ahead."""
        while self._pending_aspects:
            warp = self._runner.flush(crop=crop, aspect=self._pending_aspects[0], smoothness=smoothness)
            if warp is not None:
                self._pending_aspects.popleft()
                yield warp

    def compute_mesh(self, warp: np.ndarray, crop: float) -> np.ndarray:
        """Return `compute_safe_mesh` of `warp` on this stream's grid, for the landscape frame."""
        return compute_safe_mesh(warp, self._contract.mesh_rows, self._contract.mesh_columns, crop)
