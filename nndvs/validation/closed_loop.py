"""Closed-loop runs of graphs over a clip, and the error between two runs in pixels at 1080p."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from nndvs.bundle.graphs import Graph, GraphPair, Graphs, Tensors, create_graphs
from nndvs.runtime.downsample import downsample_frame
from nndvs.runtime.mesh import get_identity_mesh
from nndvs.runtime.stream import DEFAULT_INTERVAL_S, MotionStream
from nndvs.synthetic.clip import generate_frames
from nndvs.validation.tolerances import DRIFT_TOLERANCE_FRACTION, JITTER_TOLERANCE_PX, MIN_DRIFT_FRAME_COUNT

SIZE_1080P = (1920, 1080)
CROP = 0.9
GENERATED_CLIP_NAME = "a generated clip"
GENERATED_FRAME_COUNT = 120


@dataclass(frozen=True)
class Clip:
    """The estimator's inputs: float32 gray frames of the contract's size, in [0, 255]."""

    frames: Sequence[np.ndarray]
    timestamps_s: Sequence[float]
    aspect: float = 16 / 9

    def loop_to_length(self, length: int) -> "Clip":
        """Return `length` frames, played forward and backward in turn. Unlike repetition, that adds no scene cut."""
        indices = get_ping_pong_indices(len(self.frames), length)
        intervals_s = np.abs(np.diff(np.asarray(self.timestamps_s)[indices], prepend=self.timestamps_s[0]))
        return Clip([self.frames[index] for index in indices], np.cumsum(intervals_s).tolist(), self.aspect)


def get_ping_pong_indices(count: int, length: int) -> list[int]:
    """Return `length` indices that run from 0 to `count - 1` and back, repeatedly."""
    cycle = [*range(count), *range(count - 2, 0, -1)]
    return [cycle[index % len(cycle)] for index in range(length)]


@lru_cache(maxsize=4)
def generate_clip(
    frame_size: tuple[int, int], length: int = GENERATED_FRAME_COUNT, strength: float = 1.0, seed: int = 0
) -> Clip:
    """Return `length` frames of a walk at 30 fps. `frame_size` is (width, height), and `strength` scales the shake."""
    width, height = frame_size
    rgb_frames = generate_frames(length, 2 * width, 2 * height, strength=strength, seed=seed)
    frames = [downsample_frame(rgb, width, height) for rgb in rgb_frames]
    return Clip(frames, [index * DEFAULT_INTERVAL_S for index in range(length)], width / height)


class SingleGraphReference(GraphPair):
    """The float pair as the reference of a single graph: `run_closed_loop` rounds its frames and limits its warps.

    A comparison with it checks the graph's buffer, first-frame rule and safe mesh against the host's own.
    """


def adapt_reference(reference: GraphPair, is_single_graph: bool) -> GraphPair:
    """Return the float `reference` in the form that a bundle of that kind is compared with."""
    return SingleGraphReference(**vars(reference)) if is_single_graph else reference


@dataclass(frozen=True)
class GraphCall:
    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class ClosedLoopResult:
    """One row for each frame of the clip, whatever the look-ahead."""

    motions: np.ndarray  # [frames, 2, vertices], in percent of the frame
    confidences: np.ndarray  # [frames]
    warps: np.ndarray  # [frames, 2, vertices], in percent of the frame
    calls: dict[str, list[GraphCall]] = field(default_factory=dict)  # by graph name, if recorded


def run_closed_loop(
    graphs: Graphs, clip: Clip, crop: float = CROP, *, record: bool = False, on_frame: Callable[[], None] = lambda: None
) -> ClosedLoopResult:
    """Run `graphs` over `clip` in a `MotionStream`, calling `on_frame` after each frame.

    `crop` is the fraction of each side that the output shows. `record` keeps every graph call, at 0.2 MB a frame.
    """
    mimics_single_graph = isinstance(graphs, SingleGraphReference)
    calls: dict[str, list[GraphCall]] = {}
    if record:
        calls = {name: [] for name in graphs.by_name}
        recorders = {name: _record_calls(graph, calls[name]) for name, graph in graphs.by_name.items()}
        graphs = create_graphs(graphs.contract, recorders, graphs.backend)
    stream = MotionStream(graphs)
    steps = []
    for frame, timestamp_s in zip(clip.frames, clip.timestamps_s, strict=True):
        steps.append(stream.push(np.rint(frame) if mimics_single_graph else frame, timestamp_s, crop, clip.aspect))
        on_frame()
    warps = [*(step.warp for step in steps if step.warp is not None), *stream.drain(crop)]
    if mimics_single_graph:
        identity_mesh = get_identity_mesh(graphs.contract.mesh_rows, graphs.contract.mesh_columns, crop)
        offsets = (stream.compute_mesh(warp, crop) - identity_mesh for warp in warps)
        warps = [(100 * offset.reshape(-1, 2).T).astype(np.float32) for offset in offsets]
    return ClosedLoopResult(
        np.array([step.motion.mesh for step in steps]),
        np.array([step.motion.confidence for step in steps], np.float32),
        np.array(warps),
        calls,
    )


def _record_calls(graph: Graph, calls: list[GraphCall]) -> Graph:
    def run_graph(inputs: Tensors) -> Tensors:
        calls.append(GraphCall(dict(inputs), graph(inputs)))
        return calls[-1].outputs

    return run_graph


@dataclass(frozen=True)
class MeshError:
    """The distance between the vertices of two runs, in pixels at 1080p."""

    mean_px: float
    p99_px: float
    max_px: float
    jitter_px: float  # RMS of the error's second difference over time
    drift_px: float  # mean error in the last quarter of the frames, minus that in the first quarter
    by_frame_px: tuple[float, ...] = field(repr=False)  # each frame's largest distance

    def is_within(self, tolerance_px: float, jitter_tolerance_px: float = JITTER_TOLERANCE_PX) -> bool:
        """Return whether `describe_violations` finds none."""
        return not self.describe_violations(tolerance_px, jitter_tolerance_px)

    def describe_violations(self, tolerance_px: float, jitter_tolerance_px: float = JITTER_TOLERANCE_PX) -> list[str]:
        """Return a phrase for each metric above its tolerance. `tolerance_px` applies to p99, and sets drift's."""
        metrics = {"p99": (self.p99_px, tolerance_px), "added jitter": (self.jitter_px, jitter_tolerance_px)}
        if len(self.by_frame_px) >= MIN_DRIFT_FRAME_COUNT:
            metrics["drift"] = (self.drift_px, DRIFT_TOLERANCE_FRACTION * tolerance_px)
        return [
            f"{name} {value_px:.3g} px (tolerance {limit_px:g})"
            for name, (value_px, limit_px) in metrics.items()
            if value_px > limit_px
        ]


def convert_to_pixels(meshes: np.ndarray) -> np.ndarray:
    """Convert [..., 2, vertices] `meshes` from percent of the frame to pixels at 1080p."""
    return np.asarray(meshes * (np.array(SIZE_1080P)[:, None] / 100))


def compute_mesh_error(actual: np.ndarray, expected: np.ndarray) -> MeshError:
    """Compare the `warps` or the `motions` of two runs, both [frames, 2, vertices] in percent of the frame."""
    distances, accelerations = _compute_vertex_errors(actual, expected)
    quarter = _get_quarter_length(distances)
    return MeshError(
        mean_px=float(distances.mean()),
        p99_px=float(np.percentile(distances, 99)),
        max_px=float(distances.max()),
        jitter_px=float(np.sqrt(np.mean(accelerations**2))) if accelerations.size else 0.0,
        drift_px=float(distances[-quarter:].mean() - distances[:quarter].mean()),
        by_frame_px=tuple(distances.max(1).tolist()),
    )


def find_first_failing_frame(
    actual: np.ndarray, expected: np.ndarray, tolerance_px: float, jitter_tolerance_px: float = JITTER_TOLERANCE_PX
) -> int:
    """Return the index of the first frame that exceeds a tolerance, for two runs that violate one overall.

    The arguments are those of `compute_mesh_error` and `MeshError.describe_violations`.
    """
    error = compute_mesh_error(actual, expected)
    distances, accelerations = _compute_vertex_errors(actual, expected)
    if error.p99_px > tolerance_px:
        return int(np.argmax(distances.max(1) > tolerance_px))
    if error.jitter_px > jitter_tolerance_px:
        # A second difference belongs to the last of its three frames.
        return 2 + int(np.argmax(np.sqrt(np.mean(accelerations**2, 1)) > jitter_tolerance_px))
    quarter = _get_quarter_length(distances)
    drifts = distances[quarter:].mean(1) - distances[:quarter].mean()
    return quarter + int(np.argmax(drifts > DRIFT_TOLERANCE_FRACTION * tolerance_px))


def _compute_vertex_errors(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lengths of the error [frames, vertices] and of its second difference [frames - 2, vertices]."""
    # A non-finite value counts as an error of 100% of the frame.
    errors = convert_to_pixels(np.nan_to_num(actual.astype(np.float64) - expected, nan=100, posinf=100, neginf=100))
    return np.linalg.norm(errors, axis=1), np.linalg.norm(np.diff(errors, 2, axis=0), axis=1)


def _get_quarter_length(distances: np.ndarray) -> int:
    return max(1, len(distances) // 4)
