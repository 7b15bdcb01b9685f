"""Rendering a stream's output frames, with or without border filling."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from nndvs.runtime.fill.canvas import Canvas, Layer, Strips
from nndvs.runtime.fill.fields import EXTENT, FINE_SIZE, MARGIN, apply_displacement, sample_field
from nndvs.runtime.fill.frame import SourceFrame
from nndvs.runtime.fill.guide import compute_opacity, extend_guide
from nndvs.runtime.fill.history import History
from nndvs.runtime.fill.lookahead import blend_next_frames, get_lookahead_count
from nndvs.runtime.image import Planes
from nndvs.runtime.warp import Interpolation


class RenderTask(NamedTuple):
    """What one output frame is rendered from."""

    frame: SourceFrame
    mesh: np.ndarray  # [rows, columns, 2] positions in `frame`, in its orientation
    next_frames: Sequence[SourceFrame] = ()


def add_lookahead(tasks: Iterable[RenderTask], count: int | None = None) -> Iterator[RenderTask]:
    """Yield each of `tasks` with `count` next frames. The default is as many as `get_lookahead_count` allows."""
    pending: deque[RenderTask] = deque()

    def pop_task() -> RenderTask:
        return pending.popleft()._replace(next_frames=[task.frame for task in pending])

    for task in tasks:
        pending.append(task)
        while len(pending) > (get_lookahead_count(task.frame.image) if count is None else count):
            yield pop_task()
    while pending:
        yield pop_task()


class Renderer:
    """Renders every frame of one stream, in order. Unless `fill` is true, each mesh must lie inside its frame."""

    def __init__(self, fill: bool) -> None:
        self.fill = fill
        self.history: History | None = None
        self._canvas: Canvas | None = None

    def render_frame(self, task: RenderTask, interpolation: Interpolation = "linear") -> Planes:
        """Return new planes with the layout of the task's frame. That frame's pixels are not read after the call."""
        frame = task.frame
        if not self.fill:
            return frame.image.warp_planes(task.mesh, interpolation)
        if self.history and self._canvas and frame.is_continuation_of(self.history.frame):
            self.history.advance(frame, self._canvas.frame_planes)
        else:
            self.history = History(frame)
            self._canvas = Canvas(frame)
        canvas = self._canvas
        canvas.copy_frame(frame)
        strips = canvas.find_strips(task.mesh)
        if strips:
            canvas.fill_strips(strips, *_compose_border(self.history, task, strips))
        return canvas.warp_planes(task.mesh, interpolation)


def _compose_border(history: History, task: RenderTask, strips: Strips) -> tuple[list[Layer], np.ndarray]:
    """Return the layers that fill `strips`, and the smooth extension behind them."""
    positions = apply_displacement(history.inverse)
    weight = sample_field(history.weight, positions)[0]
    layers = [Layer(history.planes, (positions + MARGIN) / EXTENT, compute_opacity(weight), history.gain)]
    guide = history.guide
    if task.next_frames:
        is_needed = np.zeros((FINE_SIZE, FINE_SIZE), bool)
        for strip in chain.from_iterable(strips.values()):
            is_needed[strip.region.get_texel_index(FINE_SIZE)] = True
        layers, next_guide = blend_next_frames(task.frame, task.next_frames, layers[0], weight, is_needed)
        if len(layers) > 1:
            guide = guide + sample_field(next_guide, history.positions)
    return layers, sample_field(extend_guide(guide), positions)
