"""Conversion of decoded frames to one size and one planar, progressive pixel format."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import av
from av.filter import Graph
from av.video.reformatter import ColorRange

from nndvs.threads import get_codec_thread_count
from nndvs.video.frame import MATRIX_BT709, Sampling
from nndvs.video.source import Source, check_frame_size

_Filter = tuple[str, str]
# After a size change, a smaller relative change of aspect ratio is rounding: the frame is scaled, not padded.
_ASPECT_TOLERANCE = 0.03
_MATRIX_IDENTITY = 0
# Keyed by AVFieldOrder, as FFmpeg's encoders write it.
_FIELD_ORDERS = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}


class FrameNormalizer:
    """Converts frames to the size and pixel format of the first. Frames that already match are not copied."""

    def __init__(self, source: Source, first_frame: av.VideoFrame, notes: list[str], *, keep_alpha: bool) -> None:
        self._source = source
        self._notes = notes
        self._sampling = Sampling.from_format(first_frame.format, has_alpha=keep_alpha)
        self._first_size = first_frame.width, first_frame.height
        # The container's crop, such as the clean aperture of an iPhone Live Photo.
        margins = source.video.codec_context.coded_side_data.get("frame_cropping", bytes(16))
        self._top, bottom, self._left, right = struct.unpack("<4I", margins)
        self._width = first_frame.width - self._left - right
        self._height = first_frame.height - self._top - bottom
        # The PNG decoder tags gray frames with the identity matrix, which is invalid for subsampled YUV.
        is_identity_gray = len(first_frame.format.components) < 3 and first_frame.colorspace == _MATRIX_IDENTITY
        self._matrix = MATRIX_BT709 if _is_rgb(first_frame) or is_identity_gray else first_frame.colorspace
        # ProRes, which stores transparent video, cannot signal full range.
        self._converts_range = keep_alpha and first_frame.color_range == ColorRange.JPEG
        self._range = int(ColorRange.MPEG if _is_rgb(first_frame) or self._converts_range else first_frame.color_range)
        decoder = source.video.codec_context
        # Capture codecs signal interlacing in the container. MPEG codecs, which reorder frames, signal it per frame.
        self._field_order = None if decoder.codec.reorder else _FIELD_ORDERS.get(decoder.field_order)

    def normalize(self, av_frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        graph = None
        graph_format = None
        is_interlaced = self._field_order is not None
        for av_frame in av_frames:
            is_interlaced = is_interlaced or av_frame.interlaced_frame
            frame_format = (av_frame.width, av_frame.height, av_frame.format.name, is_interlaced)
            if frame_format != graph_format:
                graph_format = frame_format
                yield from _apply_graph(graph, None)
                graph = self._build_graph(av_frame, is_interlaced)
            yield from _apply_graph(graph, av_frame)
        yield from _apply_graph(graph, None)

    def _build_graph(self, av_frame: av.VideoFrame, is_interlaced: bool) -> Graph | None:
        check_frame_size(self._source.path, av_frame.width, av_frame.height)
        filters = self._select_filters(av_frame, is_interlaced)
        if not filters:
            return None
        buffer_arguments = (
            f"video_size={av_frame.width}x{av_frame.height}:pix_fmt={av_frame.format.name}:time_base={av_frame.time_base}"
            f":colorspace={av_frame.colorspace}:range={av_frame.color_range}"
        )
        graph = Graph()
        graph.threads = get_codec_thread_count(av_frame.width * av_frame.height)
        nodes = [graph.add(name, arguments) for name, arguments in [("buffer", buffer_arguments), *filters]]
        graph.link_nodes(*nodes, graph.add("buffersink")).configure()
        return graph

    def _select_filters(self, av_frame: av.VideoFrame, is_interlaced: bool) -> list[_Filter]:
        filters: list[_Filter] = []
        width = self._width
        height = self._height
        if is_interlaced:
            self._add_note("The video is interlaced, and was deinterlaced at its frame rate.")
            if self._field_order and not av_frame.interlaced_frame:
                filters.append(("setfield", self._field_order))
            filters.append(("bwdif", "mode=send_frame:deint=interlaced"))
        changes_size = (av_frame.width, av_frame.height) != self._first_size
        if changes_size:
            self._add_note(f"The frame size changes mid-stream. Every frame was scaled to fit {width}x{height}.")
        elif (width, height) != self._first_size:
            filters.append(("crop", f"{width}:{height}:{self._left}:{self._top}:exact=1"))
        converts_format = av_frame.format.name.replace("yuvj", "yuv") != self._sampling.pixel_format
        if filters or changes_size or converts_format or self._converts_range:
            scale_arguments = f"{width}:{height}:flags=bicubic+accurate_rnd+full_chroma_inp"
            changes_aspect = (
                changes_size and abs(av_frame.width * height / (av_frame.height * width) - 1) > _ASPECT_TOLERANCE
            )
            if changes_aspect:
                scale_arguments += ":force_original_aspect_ratio=decrease:force_divisible_by=2"
            format_arguments = (
                f"pix_fmts={self._sampling.pixel_format}:color_spaces={self._matrix}:color_ranges={self._range}"
            )
            filters += [("scale", scale_arguments), ("format", format_arguments)]
            if changes_aspect:
                # The pad filter rounds an odd size down.
                color = "black@0" if self._sampling.has_alpha else "black"
                filters += [("pad", f"{width + 2}:{height + 2}:({width}-iw)/2:({height}-ih)/2:{color}")]
                filters += [("crop", f"{width}:{height}:0:0:exact=1")]
        return filters

    def _add_note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)


def _is_rgb(av_frame: av.VideoFrame) -> bool:
    return av_frame.format.is_rgb or av_frame.format.has_palette


def _apply_graph(graph: Graph | None, av_frame: av.VideoFrame | None) -> list[av.VideoFrame]:
    if graph is None:
        return [] if av_frame is None else [av_frame]
    graph.vpush(av_frame)
    return list(pull_frames(graph))


def pull_frames(graph: Graph) -> Iterator[Any]:
    """Yield the frames that are available at the output of `graph`."""
    with suppress(BlockingIOError, EOFError):
        while True:
            yield graph.pull()
