"""Running the RGB regressor over a stream of frames."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product

import numpy as np

from nndvs.bundle.graphs import Graph
from nndvs.bundle.rgb import RgbContract
from nndvs.runtime.image import Planes
from nndvs.runtime.rgb.color import YuvFrame
from nndvs.runtime.rgb.composite import composite_frames
from nndvs.runtime.rgb.cuts import THUMBNAIL_SIZE, split_shots
from nndvs.runtime.rgb.window import MIDDLE_INDEX, iterate_windows
from nndvs.runtime.warp import Interpolation
from nndvs.threads import get_graph_queue_depth, map_in_background

MAX_PASSES = 8
# With the paper preset's receptive field on each side, one layer's output is at most 120 MB.
TILE_PX = 420
# Five frames, each with its downsampled RGB copy.
_Window = list[tuple[YuvFrame, np.ndarray]]


class RgbRegressor:
    """The host of an RGB bundle's `graph`. `interpolation` defaults to cubic."""

    def __init__(self, graph: Graph, contract: RgbContract, interpolation: Interpolation | None = None) -> None:
        self.graph = graph
        self.contract = contract
        # Every pass resamples the image, and linear interpolation would blur it each time.
        self.interpolation = interpolation or "cubic"

    def stabilize(self, frames: Iterable[YuvFrame], passes: int | None = None) -> Iterator[YuvFrame]:
        """Yield one stabilized frame for each of `frames`. Each pass runs on the previous pass's output, shot by shot.

        `passes` defaults to 2, and to 1 for a graph that outputs no meshes.
        """
        for shot in split_shots(frames, lambda frame: frame.image.downsample_gray(*THUMBNAIL_SIZE)):
            for _ in range(passes or (2 if self.contract.analysis_size else 1)):
                shot = self.run_pass(shot, pipelined=True)
            yield from shot

    def run_pass(self, shot: Iterable[YuvFrame], *, pipelined: bool = False) -> Iterator[YuvFrame]:
        """Yield one pass over `shot`. If `pipelined`, the graph runs on later frames while this thread composites."""
        size = self.contract.analysis_size
        if size is None:
            for window in iterate_windows(shot):
                yield window[MIDDLE_INDEX].with_planes(self._run_tiled(window))
            return

        def get_depth(window: _Window) -> int:
            return get_graph_queue_depth(window[MIDDLE_INDEX][0].planes[0].size) if pipelined else 0

        windows = iterate_windows((frame, frame.downsample_rgb(*size)) for frame in shot)
        with map_in_background(self._estimate_meshes, windows, get_depth) as results:
            for frames, meshes in results:
                planes = composite_frames([frame.image for frame in frames], meshes, self.interpolation)
                yield frames[MIDDLE_INDEX].with_planes(planes)

    def _estimate_meshes(self, window: _Window) -> tuple[Sequence[YuvFrame], np.ndarray]:
        frames, downsampled_frames = zip(*window, strict=True)
        return frames, self.graph({"frames": np.concatenate(downsampled_frames)[None]})["meshes"][0]

    def _run_tiled(self, frames: Sequence[YuvFrame]) -> Planes:
        """Each tile is padded by the receptive field, so the result equals that of the whole frame."""
        shape = frames[MIDDLE_INDEX].planes[0].shape
        residual = np.empty((3, *shape), np.float32)
        for rows, columns in product(*(_split_axis(side, self.contract.reach_px or 0) for side in shape)):
            output_region, padded_region, valid_region = zip(rows, columns, strict=True)
            tiles = [frame.crop_rgb(padded_region) for frame in frames]
            stabilized = self.graph({"frames": np.concatenate(tiles)[None]})["steady"][0]
            residual[:, *output_region] = np.nan_to_num(stabilized - tiles[MIDDLE_INDEX])[:, *valid_region]
        return frames[MIDDLE_INDEX].add_rgb_residual(residual)


def _split_axis(side: int, padding: int) -> Iterator[tuple[slice, slice, slice]]:
    """Yield each tile's pixels along one axis, those with `padding`, and the former relative to the latter."""
    tile_count = 1 if side <= TILE_PX + 2 * padding else math.ceil(side / TILE_PX)
    for start, end in pairwise(side * index // tile_count for index in range(tile_count + 1)):
        padded_start = max(0, start - padding)
        yield slice(start, end), slice(padded_start, end + padding), slice(start - padded_start, end - padded_start)
