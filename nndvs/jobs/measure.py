"""Estimation of the camera motion of a whole clip."""

from collections.abc import Iterable

import numpy as np

from nndvs.bundle.graphs import Graphs
from nndvs.runtime.image import Image
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.runtime.offline.refinement import MotionRefiner
from nndvs.runtime.stream import Motion, MotionEstimator
from nndvs.threads import get_batch_size, get_graph_queue_depth, map_in_background
from nndvs.video import Frame


def measure_motion(frames: Iterable[Frame], graphs: Graphs, *, refine: bool = False) -> MotionSequence:
    """Run the estimator of `graphs` on each of `frames`. Only the motion is kept in memory.

    With `refine`, a `MotionRefiner` corrects the result, on another thread.
    """
    estimator = MotionEstimator(graphs)
    contract = graphs.contract
    mesh_shape = (2, contract.mesh_rows * contract.mesh_columns)
    row_dtype = np.dtype(
        [
            ("motion", np.float32, mesh_shape),
            ("confidence", float),
            ("interval", float),
            ("aspect", float),
            ("is_cut", bool),
        ]
    )

    grid = (contract.mesh_rows, contract.mesh_columns)
    refiner = MotionRefiner(grid)

    def estimate_motion(frame: Frame) -> tuple[Image, Motion]:
        image = Image.from_frame(frame)
        return image, estimator(image.downsample_gray(*contract.frame_size), frame.timestamp_s)

    def build_row(estimate: tuple[Image, Motion]) -> tuple[np.ndarray, float, float, float, bool]:
        image, motion = estimate
        if refine:
            refiner.push(image, motion)
        return motion.mesh, motion.confidence, motion.interval_s, image.aspect, motion.is_cut

    def get_depth(estimate: tuple[Image, Motion]) -> int:
        return get_graph_queue_depth(estimate[0].planes[0].size)

    def get_estimate_batch_size(estimate: tuple[Image, Motion]) -> int:
        return get_batch_size(estimate[0].planes[0].size)

    with map_in_background(build_row, map(estimate_motion, frames), get_depth, get_estimate_batch_size) as rows:
        table = np.fromiter(rows, row_dtype)
    table["motion"][table["is_cut"]] = 0
    signaled_cuts = tuple(np.flatnonzero(table["is_cut"]).tolist())
    sequence = MotionSequence(
        table["motion"], table["confidence"], table["interval"], float(np.median(table["aspect"])), grid, signaled_cuts
    )
    return refiner.correct(sequence) if refine else sequence
