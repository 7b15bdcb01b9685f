"""The camera path of one file: each frame's mesh, from a stream or from the whole clip."""

from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import zip_longest
from pathlib import Path

import numpy as np

from nndvs.bundle.graphs import Graphs
from nndvs.jobs.measure import measure_motion
from nndvs.jobs.settings import DEFAULT_CROP, Settings
from nndvs.runtime.fill.frame import SourceFrame
from nndvs.runtime.fill.renderer import RenderTask
from nndvs.runtime.image import Image
from nndvs.runtime.mesh import OVERSCAN, compute_safe_mesh
from nndvs.runtime.stabilizer import Stabilizer
from nndvs.runtime.stream import MIN_TRACKED_CONFIDENCE, Motion
from nndvs.threads import get_batch_size, get_graph_queue_depth, map_in_background, prefetch_items
from nndvs.video import Frame
from nndvs.video.passes import create_changed_error

# A batch waits for each span that it overlaps, so it is shorter than any span.
_WARP_BATCH_SIZE = 16


def plan_online(
    frames: Iterator[Frame], graphs: Graphs, settings: Settings, crop: float, notes: list[str]
) -> Iterator[RenderTask]:
    """Yield each of `frames` with its mesh in live or buffered mode, and add to `notes`."""
    stabilizer = Stabilizer(graphs, crop, smoothness=settings.smoothness, fill=settings.fill)
    confidences = array("f")

    def estimate_mesh(frame: Frame) -> RenderTask | None:
        result = stabilizer.compute_mesh(Image.from_frame(frame), frame.timestamp_s)
        confidences.append(stabilizer.confidence)
        return result

    def get_depth(frame: Frame) -> int:
        return get_graph_queue_depth(frame.planes[0].size)

    # The graphs release the GIL, so they process the next frame while this thread warps the current one.
    with map_in_background(
        estimate_mesh, frames, get_depth, lambda frame: get_batch_size(frame.planes[0].size)
    ) as results:
        yield from filter(None, results)
    yield from stabilizer.drain_meshes()
    notes += _list_tracking_notes(np.asarray(confidences))


class OfflinePlan:
    """Measures all `frames` of the video `source`, selects `crop`, and adds to `notes`."""

    def __init__(
        self, source: Path, frames: Iterable[Frame], graphs: Graphs, settings: Settings, notes: list[str]
    ) -> None:
        self._source = source
        self._settings = settings
        with ThreadPoolExecutor(1) as importer:  # SciPy is slow to import, and only this mode needs it.
            importer.submit(import_module, "nndvs.runtime.offline.path")
            self._sequence = measure_motion(frames, graphs, refine=True)
        from nndvs.runtime.offline import path

        notes += _list_tracking_notes(self._sequence.confidences)
        if settings.crop == "auto":
            crop = path.find_required_crop(self._sequence, settings.tripod)
            self.crop = min(crop + 2 * OVERSCAN, 1.0) if settings.fill else crop
            notes.append(f"Chose a crop of {self.crop:.2f}.")
        else:
            self.crop = settings.crop or DEFAULT_CROP

    def create_tasks(self, frames: Iterator[Frame], fill_lookahead: int) -> Iterator[RenderTask]:
        """Yield each of `frames` with its mesh. Another thread solves the next span while this one is encoded."""
        from nndvs.runtime.offline import path

        sequence = self._sequence
        if self._settings.fill:
            from nndvs.runtime.offline import coverage

            sequence = coverage.allow_overscan(sequence, fill_lookahead)
        config = path.TRIPOD if self._settings.tripod else path.build_follow_config(self._settings.smoothness)
        depth = 1 + int(min((path.SPAN_S - path.OVERLAP_S) * sequence.fps, path.MAX_SPAN_FRAMES)) // _WARP_BATCH_SIZE
        with prefetch_items(path.solve_warps(sequence, self.crop, config), depth, _WARP_BATCH_SIZE) as warps:
            for index, (frame, warp) in enumerate(zip_longest(frames, warps)):
                if frame is None or warp is None:
                    raise create_changed_error(self._source)
                image = Image.from_frame(frame)
                motion = Motion(
                    sequence.motions[index], float(sequence.confidences[index]), float(sequence.intervals_s[index])
                )
                mesh = compute_safe_mesh(warp, *sequence.grid, self.crop, sequence.overscan_percent / 100)
                yield RenderTask(SourceFrame(image, motion, sequence.grid), image.orient_mesh(mesh))


def _list_tracking_notes(confidences: np.ndarray) -> list[str]:
    """Return a note if most frames were not tracked. `confidences` has one value per frame."""
    is_untracked = confidences[1:] < MIN_TRACKED_CONFIDENCE  # The first frame has no motion to track.
    if is_untracked.sum() <= len(is_untracked) / 2:
        return []
    return [
        f"Camera motion could not be tracked in {is_untracked.mean():.0%} of the frames, so they are not "
        "stabilized. They may be too dark, blurred or featureless."
    ]
