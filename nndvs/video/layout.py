"""The output video track's parameters, and the composition of output frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import av
import numpy as np
from av.sidedata.sidedata import Type as SideData

from nndvs.errors import VideoError
from nndvs.video.containers import ContainerFormat
from nndvs.video.encoders import VideoTrack, get_encodable_size, get_encoded_sampling, select_alpha_codec, select_codec
from nndvs.video.frame import (
    MATRIX_BT601,
    MATRIX_BT709,
    MATRIX_UNSPECIFIED,
    Frame,
    Planes,
    Sampling,
    SideDataByType,
    copy_side_data,
    to_av_frame,
)
from nndvs.video.orientation import Orientation, get_display_matrix
from nndvs.video.projection import describe_projection
from nndvs.video.read import Reader

_DROPPED_SIDE_DATA = {
    SideData.A53_CC: "closed captions inside the video",
    SideData.DYNAMIC_HDR_PLUS: "HDR10+ dynamic metadata",
    SideData.DYNAMIC_HDR_VIVID: "HDR Vivid dynamic metadata",
    SideData.AMBIENT_VIEWING_ENVIRONMENT: "the HDR ambient light hint",
    SideData.ICC_PROFILE: "the ICC profile",
}
# The offset of bl_signal_compatibility_id, which is 0 if the base layer is not viewable without Dolby Vision.
_DOLBY_COMPATIBILITY_BYTE = 7


@dataclass(frozen=True)
class Scaling:
    """An output of `size`, a stored (width, height). `scale_input` renders the input's half of a comparison."""

    size: tuple[int, int]
    has_square_pixels: bool
    scale_input: Callable[[Frame], Planes]


class OutputLayout:
    """Derives the output track from `first_frame`, the first decoded frame. `compare` puts input left of output."""

    def __init__(
        self,
        reader: Reader,
        first_frame: av.VideoFrame,
        container_format: ContainerFormat,
        codec: str | None,
        compare: bool,
    ):
        video = reader.source.video
        side_data = {**reader.trimmer.keyframe_side_data, **copy_side_data(first_frame)}
        self.notes = _list_side_data_notes(video, side_data)
        if projection := describe_projection(reader.source, first_frame):
            self.notes.append(f"Not carried: the metadata of {projection}.")
        self._sampling = Sampling.from_format(first_frame.format, has_alpha=reader.keep_alpha)
        self._compare = compare
        if reader.keep_alpha:
            codec = _require_alpha_codec(reader, container_format, codec)
            self.notes.append(f"The video has transparency, so its codec is {codec} with an alpha channel.")
        codec = codec or select_codec(video.codec_context.codec.canonical_name, self._sampling, container_format)
        encoded_format = get_encoded_sampling(codec, self._sampling)
        if (
            encoded_format.bit_depth < self._sampling.bit_depth
            or encoded_format.chroma_block > self._sampling.chroma_block
        ):
            self.notes.append(f"The {codec} encoder has no {self._sampling}, so the video is {encoded_format}.")
        if codec == "vp9" and SideData.MASTERING_DISPLAY_METADATA in side_data:
            self.notes.append("VP9 does not carry the HDR mastering data.")
        self._encoded_format = encoded_format
        self._scaling: Scaling | None = None
        matrix = get_display_matrix(side_data)
        if matrix and not container_format.supports_rotation:
            raise VideoError(
                f"{container_format.muxer} cannot store this video's rotation. Write .mp4, .mov or .mkv instead."
            )
        self.orientation = Orientation.from_display_matrix(matrix)
        self._axis = 0 if self.orientation.is_transposed else 1
        time_base = reader.time_base if container_format.has_timestamps else 1 / reader.fps
        self._source_track = VideoTrack(
            first_frame,
            first_frame.width,
            first_frame.height,
            codec,
            reader.fps,
            time_base,
            reader.pixel_aspect,
            matrix,
            side_data,
        )

    def fit_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the stored `size`, rounded down to one that the encoder supports."""
        # The seam of a comparison must be aligned to chroma samples, for every encoder.
        codec = "h264" if self._compare else self._source_track.codec
        fitted_size = get_encodable_size(codec, self._encoded_format, *size)
        note = "The output needs an even size, so {}x{} became {}x{}.".format(
            *self.orientation.orient_size(size), *self.orientation.orient_size(fitted_size)
        )
        if fitted_size != size and note not in self.notes:
            self.notes.append(note)
        return fitted_size

    def create_track(self, scaling: Scaling | None) -> VideoTrack:
        """Return the output track. Call it once, before the methods for frames."""
        self._scaling = scaling
        track = self._source_track
        width, height = self.fit_size(scaling.size if scaling else (track.width, track.height))
        self._size = height, width
        if self._compare:
            width, height = (2 * width, height) if self._axis else (width, 2 * height)
        matrix = track.display_matrix
        if matrix and (self._compare or scaling):
            matrix = (*matrix[:6], 0, 0, matrix[8])  # The translation assumed the input size.
        pixel_aspect = Fraction(1) if scaling and scaling.has_square_pixels else track.pixel_aspect
        assumed_matrix = _assume_color_matrix(track.width, track.height)
        if track.sample.colorspace == MATRIX_UNSPECIFIED and assumed_matrix != _assume_color_matrix(width, height):
            track = replace(track, color_matrix=assumed_matrix)
        return replace(track, width=width, height=height, pixel_aspect=pixel_aspect, display_matrix=matrix)

    def get_plane_shapes(self, frame: Frame) -> Sequence[tuple[int, ...]]:
        """Return the shapes of the planes that replace those of `frame`."""
        if self._scaling is None:
            return [plane.shape for plane in frame.all_planes]
        return self._sampling.get_plane_shapes(*self._scaling.size)

    def retain_input(self, av_frame: av.VideoFrame, frame: Frame) -> tuple[av.VideoFrame, Planes]:
        """Return what `compose_frame` needs of an input frame: its tags, and for a comparison its planes."""
        planes = (self._scaling.scale_input(frame) if self._scaling else frame.all_planes) if self._compare else ()
        return _copy_frame_tags(av_frame, av.VideoFrame(2, 2)), planes

    def compose_frame(self, input_frame: av.VideoFrame, input_planes: Planes, output_planes: Planes) -> av.VideoFrame:
        """Return the frame to encode. Without `compare`, it shares the memory of `output_planes`."""
        planes = self._sampling.crop(output_planes, *self._size)
        if self._compare:
            pairs = zip(self._sampling.crop(input_planes, *self._size), planes, strict=True)
            step = -1 if self.orientation.flips_x else 1
            planes = tuple(np.concatenate(pair[::step], self._axis) for pair in pairs)
        av_frame = _copy_frame_tags(input_frame, to_av_frame(planes, self._sampling))
        track = self._source_track
        if track.codec == "prores":  # The ProRes encoder reads these from each frame.
            av_frame.color_primaries = track.sample.color_primaries
            av_frame.color_trc = track.sample.color_trc
        return av_frame


def _assume_color_matrix(width: int, height: int) -> int:
    """Return the matrix that players use for untagged video of this size."""
    return MATRIX_BT709 if width >= 1280 or height > 576 else MATRIX_BT601


def _require_alpha_codec(reader: Reader, container_format: ContainerFormat, requested_codec: str | None) -> str:
    source = reader.source
    if codec := select_alpha_codec(source.video.codec_context.codec.canonical_name, container_format, requested_codec):
        return codec
    if container_format.alpha_codecs:
        cause = f"the {requested_codec} encoder cannot store. Omit --codec"
    else:
        condition = " without --codec" if requested_codec else ""
        cause = f"{container_format.muxer} cannot store. Write .mov, .mkv or .webm{condition}"
    raise VideoError(f"{source.path} has transparency, which {cause} to keep it, or pass --drop-alpha to discard it.")


def _copy_frame_tags(input_frame: av.VideoFrame, av_frame: av.VideoFrame) -> av.VideoFrame:
    av_frame.color_range = input_frame.color_range
    av_frame.colorspace = input_frame.colorspace
    av_frame.time_base = input_frame.time_base
    av_frame.pts = input_frame.pts
    av_frame.duration = input_frame.duration
    return av_frame


def _list_side_data_notes(video: av.VideoStream, side_data: SideDataByType) -> list[str]:
    notes = []
    dolby_config = video.codec_context.coded_side_data.get("dovi_conf")
    if dolby_config or SideData.DOVI_RPU_BUFFER in side_data:
        notes.append("Only the base layer of Dolby Vision was kept.")
    if dolby_config and dolby_config[_DOLBY_COMPATIBILITY_BYTE] == 0:
        notes.append("That base layer requires Dolby Vision processing, so its colors will be wrong.")
    if dropped := [name for kind, name in _DROPPED_SIDE_DATA.items() if kind in side_data]:
        notes.append(f"Not carried: {', '.join(dropped)}.")
    return notes
