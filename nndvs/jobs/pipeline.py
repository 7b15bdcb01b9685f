"""Stabilization of one video file: its passes, from bar detection to rendering."""

import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace

from nndvs.bundle.graphs import Graphs
from nndvs.bundle.reader import hash_file
from nndvs.errors import OutputError, VideoError
from nndvs.files import atomic_write, check_output, translate_write_errors
from nndvs.jobs.active_area import ActiveArea
from nndvs.jobs.bar_detection import detect_active_area, may_have_bars
from nndvs.jobs.framing import Framing, orient_rectangle, scale_frame, select_viewport
from nndvs.jobs.mesh_file import (
    MESH_DECIMALS,
    Analysis,
    MeshFile,
    MeshWriter,
    OutputGeometry,
    SourceGeometry,
    list_bar_bounds,
)
from nndvs.jobs.planning import OfflinePlan, plan_online
from nndvs.jobs.settings import DEFAULT_CROP, Settings, apply_mesh_settings, load_models
from nndvs.runtime.fill.lookahead import get_lookahead_count
from nndvs.runtime.fill.renderer import Renderer, RenderTask, add_lookahead
from nndvs.runtime.image import Image
from nndvs.runtime.resize import Viewport, resize_task
from nndvs.runtime.rgb.color import YuvFrame
from nndvs.runtime.rgb.regressor import RgbRegressor
from nndvs.threads import get_core_count
from nndvs.video import Frame, Planes, RewriteResult
from nndvs.video.layout import Scaling
from nndvs.video.rewrite import RewriteOptions, Rewriter, open_rewriter
from nndvs.video.source import open_source

# A smaller loss of the view comes from rounding a size.
_MIN_NOTED_CUT_FRACTION = 0.02


class Progress(NamedTuple):
    """`frames` of `total` are done in `stage`. `total` is an estimate or None, until the stage's last report."""

    stage: str  # "Detecting bars", "Measuring" or "Stabilizing"
    frames: int
    total: int | None


ProgressCallback = Callable[[Progress], object]


@dataclass(frozen=True)
class StabilizeResult(RewriteResult):
    """Adds the output's displayed (width, height) in pixels, and the fraction of each side that was kept."""

    size: tuple[int, int]
    crop: float


def run_job(
    source: Path,
    output: Path,
    settings: Settings,
    *,
    force: bool = False,
    save_mesh: Path | None = None,
    load_mesh: Path | None = None,
    progress: ProgressCallback | None = None,
) -> StabilizeResult:
    """Like `stabilize_file`, with most options in `settings`."""
    inputs = [source, *([load_mesh] if load_mesh else [])]
    check_output(output, force=force, inputs=inputs)
    if save_mesh:
        check_output(save_mesh, force=force, inputs=inputs)
        if save_mesh.resolve().is_relative_to(output.resolve()) or output.resolve().is_relative_to(save_mesh.resolve()):
            raise OutputError(f"{save_mesh} conflicts with the output video. Choose another path for --save-mesh.")
    source_sha256 = ""
    if save_mesh or load_mesh:
        with open_source(source):  # This raises the errors of a video that cannot be read.
            source_sha256 = hash_file(source)
    planner: Graphs | RgbRegressor | MeshFile
    if load_mesh:
        planner = MeshFile(load_mesh, source, source_sha256)
        settings = apply_mesh_settings(settings, planner, load_mesh)
    else:
        planner = load_models(settings, saves_mesh=save_mesh is not None)
    options = RewriteOptions(
        settings.encoder,
        force,
        settings.compare,
        settings.drop_alpha,
        require_flat=True,
        time_range=settings.time_range,
        strip_metadata=settings.strip_metadata,
    )
    with open_rewriter(source, output, options) as rewriter, ExitStack() as cleanup:
        job = _Job(source, rewriter, settings, planner, progress)
        if save_mesh:
            with translate_write_errors(save_mesh):
                temporary_path = cleanup.enter_context(atomic_write(save_mesh, inputs))
                file = temporary_path.open("wb")
            cleanup.callback(_close_quietly, file)
            job.mesh_output = _MeshOutput(save_mesh, file, source_sha256, force)
        try:
            return job.write_output()
        except BaseException as error:
            # The traceback references suspended generators, whose threads and frames must not outlive the job.
            traceback.clear_frames(error.__traceback__)
            raise


def limit_opencv_threads(settings: Settings) -> None:
    """In a process that runs one job, leave half of the cores to the encoder. RGB mode's own work needs them all."""
    cv2.setNumThreads(get_core_count() if settings.mode == "rgb" else max(1, get_core_count() // 2))


def _close_quietly(file: BinaryIO) -> None:
    with suppress(OSError):  # Only a failed job leaves data in the buffer, and its own error must propagate.
        file.close()


class _MeshOutput(NamedTuple):
    path: Path
    file: BinaryIO
    source_sha256: str
    force: bool


class _Job:
    """The cached properties run the analysis passes. They are lazy, so that an unwritable output fails first."""

    def __init__(
        self,
        source: Path,
        rewriter: Rewriter,
        settings: Settings,
        planner: Graphs | RgbRegressor | MeshFile,
        progress: ProgressCallback | None,
    ) -> None:
        self.source = source
        self.rewriter = rewriter
        self.settings = settings
        self.planner = planner
        self.progress = progress or (lambda _: None)
        self.frame_count = rewriter.estimated_frame_count
        self.mesh_output: _MeshOutput | None = None
        self.notes: list[str] = []

    def write_output(self) -> StabilizeResult:
        viewport = self.viewport
        has_square_pixels = self.settings.size != "crop"
        scaling = Scaling(viewport.size, has_square_pixels, partial(scale_frame, viewport)) if viewport else None
        result = self.rewriter.write(self._transform, scaling)
        width, height = self.rewriter.layout.orientation.orient_size(self.stored_output_size)
        size = (2 * width if self.settings.compare else width, height)
        return StabilizeResult(result.frames, self.notes + result.notes, result.missing, size, self.crop)

    @cached_property
    def viewport(self) -> Viewport | None:
        size = self.settings.output_size
        if size is None:
            return None
        crop = self.crop if size == "crop" else 1
        viewport = select_viewport(size, self.rewriter.first_frame, self.rewriter.layout, crop)
        if viewport and (cut_fraction := 2 * max(viewport.window[:2])) > _MIN_NOTED_CUT_FRACTION:
            self.notes.append(
                f"--size {self.settings.size} has another aspect ratio than the video, so {cut_fraction:.0%} of the "
                "view was cut. A size such as 1080p keeps all of it."
            )
        return viewport

    @property
    def stored_output_size(self) -> tuple[int, int]:
        height, width = self.rewriter.first_frame.planes[0].shape
        return self.rewriter.layout.fit_size(self.viewport.size if self.viewport else (width, height))

    @cached_property
    def active_area(self) -> ActiveArea | None:
        area = None
        if isinstance(self.planner, MeshFile):
            area = self.planner.get_active_area(self.rewriter.first_frame)
        elif may_have_bars(self.rewriter.first_frame):
            area = detect_active_area(self._track_progress(self.rewriter.read_frames(), "Detecting bars"))
        if area:
            width, height = self.rewriter.layout.orientation.orient_size(area.size)
            self.notes.append(f"Found bars around a {width}x{height} image. Only the image was stabilized.")
        return area

    @cached_property
    def offline_plan(self) -> OfflinePlan:
        assert isinstance(self.planner, Graphs)
        area = self.active_area
        frames = self._track_progress(self.rewriter.read_frames(), "Measuring")
        frames = map(area.crop_frame, frames) if area else frames
        return OfflinePlan(self.source, frames, self.planner, self.settings, self.notes)

    @cached_property
    def crop(self) -> float:
        if isinstance(self.planner, RgbRegressor):
            return 1.0
        if isinstance(self.planner, MeshFile):
            return self.planner.analysis.selected_crop
        return self.offline_plan.crop if self.settings.crop == "auto" else self.settings.crop or DEFAULT_CROP

    @cached_property
    def fill_lookahead(self) -> int:
        """The number of frames ahead that fill a border."""
        if isinstance(self.planner, RgbRegressor) or not self.settings.fill:
            return 0
        if isinstance(self.planner, MeshFile):
            return self.planner.analysis.fill_lookahead
        if not self.settings.is_offline:
            return self.planner.contract.lookahead
        frame = self.rewriter.first_frame
        return get_lookahead_count(Image.from_frame(self.active_area.crop_frame(frame) if self.active_area else frame))

    def _transform(self, frames: Iterator[Frame]) -> Iterator[Planes]:
        framing = Framing(self.rewriter.first_frame, self.active_area, self.viewport)
        if isinstance(self.planner, RgbRegressor):
            transform = partial(self._render_rgb, self.planner, framing)
        else:
            transform = partial(self._render_meshes, framing)
            if isinstance(self.planner, Graphs) and self.settings.is_offline:
                _ = self.offline_plan  # Its progress comes first.
        yield from self._track_progress(framing.apply_transform(transform, frames), "Stabilizing")

    def _render_rgb(self, regressor: RgbRegressor, framing: Framing, frames: Iterator[Frame]) -> Iterator[Planes]:
        def convert_frame(frame: Frame) -> YuvFrame:
            if frame.alpha is not None and regressor.contract.analysis_size is None:
                raise VideoError(
                    f"{self.source} has transparency, and the paper regressor generates RGB pixels with no alpha. "
                    "Use another bundle or mode, or pass --drop-alpha to discard the transparency."
                )
            return YuvFrame(
                frame.planes, frame.bit_depth, frame.pixel_aspect, frame.matrix, frame.full_range, frame.alpha
            )

        for frame in regressor.stabilize(map(convert_frame, frames), self.settings.passes):
            yield framing.viewport.scale_image(frame.image) if framing.viewport else frame.image.planes

    def _render_meshes(self, framing: Framing, frames: Iterator[Frame]) -> Iterator[Planes]:
        tasks = self._save_tasks(self.mesh_output, framing, frames) if self.mesh_output else self._plan_tasks(frames)
        renderer = Renderer(self.settings.fill)
        viewport = framing.viewport
        for task in tasks:
            if viewport:
                task = resize_task(task, lambda _: viewport, self.crop, self.settings.fill)
            yield renderer.render_frame(task, self.settings.interpolation or "linear")

    def _plan_tasks(self, frames: Iterator[Frame]) -> Iterator[RenderTask]:
        if isinstance(self.planner, MeshFile):
            tasks = self.planner.create_tasks(frames, self.rewriter.layout.orientation)
            tasks = add_lookahead(tasks, self.fill_lookahead)
        elif self.settings.is_offline:
            tasks = add_lookahead(self.offline_plan.create_tasks(frames, self.fill_lookahead), self.fill_lookahead)
        else:
            assert isinstance(self.planner, Graphs)
            tasks = plan_online(frames, self.planner, self.settings, self.crop, self.notes)
        for task in tasks:
            yield task._replace(mesh=np.ascontiguousarray(task.mesh).round(MESH_DECIMALS))

    def _save_tasks(self, output: _MeshOutput, framing: Framing, frames: Iterator[Frame]) -> Iterator[RenderTask]:
        """Like `_plan_tasks`, and write the mesh file."""
        timestamps_s: deque[float] = deque()

        def record_timestamp(frame: Frame) -> Frame:
            timestamps_s.append(frame.timestamp_s)
            return frame

        with translate_write_errors(output.path):
            writer = self._create_mesh_writer(output, framing)
        for task in self._plan_tasks(map(record_timestamp, frames)):
            with translate_write_errors(output.path):
                writer.write_frame(timestamps_s.popleft(), task)
            yield task
        with translate_write_errors(output.path):
            writer.finish()
        check_output(output.path, force=output.force)  # Another process may have created it.

    def _create_mesh_writer(self, output: _MeshOutput, framing: Framing) -> MeshWriter:
        settings = self.settings
        time_range = settings.time_range
        if isinstance(self.planner, MeshFile):
            analysis = replace(self.planner.analysis, start_s=time_range.start_s, end_s=time_range.end_s)
        else:
            assert isinstance(self.planner, Graphs)
            contract = self.planner.contract
            analysis = Analysis(
                mode="offline" if settings.is_offline else "buffered" if contract.lookahead else "live",
                smoother=None if settings.is_offline else contract.smoother_name,
                crop=settings.crop or DEFAULT_CROP,
                tripod=settings.tripod,
                smoothness=settings.smoothness,
                fill=settings.fill,
                start_s=time_range.start_s,
                end_s=time_range.end_s,
                selected_crop=self.crop,
                fill_lookahead=self.fill_lookahead,
                bars=list_bar_bounds(self.active_area),
            )
        orientation = self.rewriter.layout.orientation
        height, width = self.rewriter.first_frame.planes[0].shape
        area = orient_rectangle(framing.source_bounds, (width, height), orientation)
        view = orient_rectangle(framing.view_bounds, self.stored_output_size, orientation)
        return MeshWriter(
            output.file,
            SourceGeometry(output.source_sha256, orientation.orient_size((width, height)), area),
            OutputGeometry(orientation.orient_size(self.stored_output_size), view, float(self.rewriter.span.offset_s)),
            analysis,
            orientation,
        )

    def _track_progress[Item](self, items: Iterable[Item], stage: str) -> Iterator[Item]:
        count = 0
        self.progress(Progress(stage, count, self.frame_count))
        for count, item in enumerate(items, 1):
            self.progress(Progress(stage, count, self.frame_count and max(self.frame_count, count)))
            yield item
        if count != self.frame_count:
            self.frame_count = count
            self.progress(Progress(stage, count, count))
