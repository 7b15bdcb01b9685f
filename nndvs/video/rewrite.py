"""Replacement of a video's frames, preserving its other tracks, timestamps and metadata."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import av

from nndvs.arguments import validate_arguments
from nndvs.files import check_output
from nndvs.threads import get_batch_size, get_queue_depth, map_in_background, prefetch_items
from nndvs.video.alpha import stream_has_alpha
from nndvs.video.containers import get_container_format
from nndvs.video.encoders import EncoderSettings
from nndvs.video.frame import Frame, Planes
from nndvs.video.layout import OutputLayout, Scaling
from nndvs.video.passes import FramePasses
from nndvs.video.projection import check_flat_projection
from nndvs.video.read import AlphaPolicy, detect_transparency
from nndvs.video.source import Source, open_source
from nndvs.video.time_range import FULL_RANGE, TimeRange
from nndvs.video.tracks import CarriedData
from nndvs.video.write import open_writer

Transform = Callable[[Iterator[Frame]], Iterator[Planes]]


@dataclass(frozen=True)
class RewriteOptions:
    """The options of `rewrite_video`, the range to write, and whether to remove location, device and time metadata."""

    encoder: EncoderSettings
    force: bool = False
    compare: bool = False
    drop_alpha: bool = False
    require_flat: bool = False
    time_range: TimeRange = FULL_RANGE
    strip_metadata: bool = False


@dataclass(frozen=True)
class RewriteResult:
    """`frames` is the count written, `notes` lists changes for the user, and `missing` describes any lost input."""

    frames: int
    notes: list[str]
    missing: str | None


@validate_arguments
def rewrite_video(
    source: Path,
    output: Path,
    transform: Transform,
    *,
    force: bool = False,
    crf: int = 18,
    preset: str = "veryfast",
    codec: str | None = None,
    compare: bool = False,
    drop_alpha: bool = False,
    require_flat: bool = False,
) -> RewriteResult:
    """Write `source` to `output` with each frame's planes replaced by those that `transform` yields.

    Args:
        source: The input video.
        output: The output file, written atomically. Its suffix selects the container.
        transform: Runs on the calling thread and may read ahead. For each frame, in order, it yields planes of the same
        shapes and dtype. It must not modify them afterward: they are encoded later, with no copy. If `frame.alpha` is
        not None, a fourth plane replaces it; with three planes, the source's alpha is kept.
        force: Replace `output` if it exists.
        crf: The constant rate factor, from 0 (best quality) to 51.
        preset: One of `PRESETS`.
        codec: One of `CODECS`, or None to select it from the input.
        compare: Write input and output side by side.
        drop_alpha: Discard transparency.
        require_flat: Reject 360-degree and stereo video.

    Raises:
        NndvsError: An argument is invalid, `source` cannot be read, or `output` cannot be written.
        ValueError: `transform` yields the wrong number of frames, or the wrong planes.
    """
    options = RewriteOptions(EncoderSettings(crf, preset, codec), force, compare, drop_alpha, require_flat)
    with open_rewriter(source, output, options) as rewriter:
        return rewriter.write(transform)


@contextmanager
def open_rewriter(source: Path, output: Path, options: RewriteOptions) -> Iterator["Rewriter"]:
    """Validate the arguments, decode the first frame, and yield a rewriter. Raises as `rewrite_video` does."""
    options.encoder.check(get_container_format(output))
    check_output(output, force=options.force, inputs=[source])
    with (
        open_source(source) as tracks_pass,
        closing(FramePasses(source, _select_alpha_policy(tracks_pass, options), options.time_range)) as passes,
    ):
        yield Rewriter(passes, tracks_pass, output, options)


class Rewriter:
    """Writes one output, after any number of passes that analyze the frames."""

    def __init__(self, passes: FramePasses, tracks_pass: Source, output: Path, options: RewriteOptions) -> None:
        self._passes = passes
        self._tracks_pass = tracks_pass
        self._output = output
        self._options = options
        reader = passes.reader
        self.first_frame = self._convert_frame(passes.first_frame)
        self.estimated_frame_count = reader.estimate_frame_count()
        self.span = reader.trimmer.span
        self.layout = OutputLayout(
            reader, passes.first_frame, get_container_format(output), options.encoder.codec, options.compare
        )

    def read_frames(self) -> Iterator[Frame]:
        """Return the frames that the transform will get. A transform may call it before it reads its first frame."""
        return map(self._convert_frame, self._passes.read_frames())

    def write(self, transform: Transform, scaling: Scaling | None = None) -> RewriteResult:
        """Write the output. With `scaling`, `transform` yields planes of that size, including any alpha."""
        options = self._options
        source = self._tracks_pass
        track = self.layout.create_track(scaling)
        pixel_count = max(self.first_frame.planes[0].size, track.width * track.height)
        queue_depth = get_queue_depth(pixel_count)
        batch_size = get_batch_size(pixel_count)
        carried = CarriedData(source, self.span, options.strip_metadata)
        with (
            open_writer(self._output, track, options.encoder, carried) as writer,
            prefetch_items(self._passes.drain_frames(), queue_depth, batch_size) as decoded,
            map_in_background(
                writer.write, self._apply_transform(decoded, transform), lambda _: queue_depth, lambda _: batch_size
            ) as written,
        ):
            frame_count = sum(1 for _ in written)
            # Another process may have created the output.
            check_output(self._output, force=options.force, inputs=[source.path])
        assert writer.track_copier is not None
        reader = self._passes.reader
        is_alpha_dropped = options.drop_alpha and stream_has_alpha(reader.source.video)
        notes = ["The alpha channel was not carried."] if is_alpha_dropped else []
        notes += reader.notes + self.layout.notes + writer.track_copier.list_notes()
        if writer.dropped_tags:
            muxer = get_container_format(self._output).muxer
            notes.append(f"Tags not carried into {muxer}: {', '.join(writer.dropped_tags)}.")
        return RewriteResult(frame_count, notes, reader.damage.describe() or writer.track_copier.describe_damage())

    def _convert_frame(self, av_frame: av.VideoFrame) -> Frame:
        reader = self._passes.reader
        if self._options.require_flat:
            check_flat_projection(reader.source, av_frame)
        return reader.to_frame(av_frame)

    def _apply_transform(self, av_frames: Iterator[av.VideoFrame], transform: Transform) -> Iterator[av.VideoFrame]:
        """Yield the frames to encode, and validate the count, shapes and dtypes of the transform's output."""
        pending: deque[tuple[av.VideoFrame, Planes, Planes]] = deque()
        shapes = [(shape, self.first_frame.planes[0].dtype) for shape in self.layout.get_plane_shapes(self.first_frame)]

        def iterate_inputs() -> Iterator[Frame]:
            for av_frame in av_frames:
                frame = self._convert_frame(av_frame)
                pending.append((*self.layout.retain_input(av_frame, frame), frame.all_planes[3:]))
                yield frame

        for planes in transform(iterate_inputs()):
            if not pending:
                raise ValueError("The transform yielded more frames than it had read.")
            input_frame, input_planes, source_alpha = pending.popleft()
            if len(planes) == 3:
                planes = (*planes, *source_alpha)
            if (actual_shapes := [(plane.shape, plane.dtype) for plane in planes]) != shapes:
                raise ValueError(f"The transform must yield planes of {shapes}, not {actual_shapes}.")
            yield self.layout.compose_frame(input_frame, input_planes, planes)
        if pending or next(av_frames, None) is not None:
            raise ValueError("The transform yielded fewer frames than the video has.")


def _select_alpha_policy(source: Source, options: RewriteOptions) -> AlphaPolicy:
    if options.drop_alpha:
        return "drop"
    if not stream_has_alpha(source.video):
        return "opaque"
    return "keep" if detect_transparency(source.path, options.time_range) else "drop"
