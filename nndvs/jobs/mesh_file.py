"""The mesh file: each frame's warp, for other programs and for rendering again. See docs/mesh-file.md."""

import codecs
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import astuple
from itertools import pairwise
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import cv2
import msgspec
import numpy as np
from msgspec import Meta, Struct

from nndvs.errors import MeshFileError
from nndvs.jobs.active_area import ActiveArea, Span
from nndvs.runtime.fill.frame import SourceFrame
from nndvs.runtime.fill.renderer import RenderTask
from nndvs.runtime.image import Image
from nndvs.runtime.mesh import MIN_CROP, OVERSCAN, get_identity_mesh
from nndvs.runtime.stream import DEFAULT_INTERVAL_S, MAX_INTERVAL_S, Motion
from nndvs.video import Frame
from nndvs.video.orientation import Orientation
from nndvs.video.time_range import MAX_TIME_S, TimeRange

FORMAT = "nndvs-mesh"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 30
# Every file job rounds its meshes to this many decimals, so that a saved mesh renders the same pixels.
MESH_DECIMALS = 6
_MIN_FRAME_BYTES = 50
_MAX_FRAME_BYTES = 1 << 17
_MAX_LOOKAHEAD = 64
_MAX_MOTION_PERCENT = 1000
_MIN_CLEAN_PX = 4
_MIN_CORNER_AREA = 1e-8
_TIMESTAMP_TOLERANCE_S = 5e-6

_Time = Annotated[float, Meta(ge=0, le=MAX_TIME_S)]
_Bounds = tuple[int, int, int, int]
_Rectangle = tuple[float, float, float, float]


class Analysis(Struct):
    """The options that determined the meshes, and what rendering needs besides them."""

    mode: Literal["live", "buffered", "offline"]
    smoother: str | None
    crop: float | Literal["auto"]
    tripod: bool
    smoothness: float
    fill: bool
    start_s: _Time
    end_s: _Time | None
    selected_crop: Annotated[float, Meta(ge=MIN_CROP, le=1)]
    fill_lookahead: Annotated[int, Meta(ge=0, le=_MAX_LOOKAHEAD)]
    bars: tuple[_Bounds, _Bounds] | None  # the spans of `ActiveArea`, without `frame_size`


class SourceGeometry(Struct):
    """`size` and `area`, which is x, y, width and height, are in displayed pixels."""

    sha256: str
    size: tuple[int, int]
    area: _Rectangle


class OutputGeometry(Struct):
    """`size` and `view`, which is x, y, width and height, are in displayed pixels."""

    size: tuple[int, int]
    view: _Rectangle
    offset_s: float


class _Version(Struct):
    format: Literal["nndvs-mesh"]
    format_version: Annotated[int, Meta(ge=1)]


class _Header(Struct):
    source: SourceGeometry
    analysis: Analysis
    frames: msgspec.Raw
    frame_count: int


class _Motion(Struct):
    mesh: list[list[Annotated[float, Meta(ge=-_MAX_MOTION_PERCENT, le=_MAX_MOTION_PERCENT)]]]
    confidence: Annotated[float, Meta(ge=0, le=1)]
    interval_s: Annotated[float, Meta(gt=0, le=MAX_INTERVAL_S)]


class _Entry(Struct):
    timestamp_s: Annotated[float, Meta(ge=-1e18, le=1e18)]
    mesh: msgspec.Raw
    motion: msgspec.Raw = msgspec.Raw(b"null")


def list_bar_bounds(area: ActiveArea | None) -> tuple[_Bounds, _Bounds] | None:
    """Return `area` as the `bars` of `Analysis`."""
    return None if area is None else (astuple(area.rows)[:4], astuple(area.columns)[:4])


class MeshWriter:
    """Streams a mesh file to `file`. Call `finish` after the last frame."""

    def __init__(
        self,
        file: BinaryIO,
        source: SourceGeometry,
        output: OutputGeometry,
        analysis: Analysis,
        orientation: Orientation,
    ) -> None:
        self._file = file
        self._area = np.reshape(source.area, (2, 2))
        self._view = np.reshape(output.view, (2, 2))
        self._has_fill = analysis.fill
        self._orientation = orientation
        self._frame_count = 0
        header = {"format": FORMAT, "format_version": FORMAT_VERSION, "source": source, "output": output}
        file.write(msgspec.json.encode(header | {"analysis": analysis}).removesuffix(b"}") + b',"frames":[')

    def write_frame(self, timestamp_s: float, task: RenderTask) -> None:
        mesh = self._orientation.orient_mesh(task.mesh).round(MESH_DECIMALS)
        source_points = self._area[0] + mesh.reshape(-1, 2) * self._area[1]
        output_points = self._view[0] + get_identity_mesh(*mesh.shape[:2], 1).reshape(-1, 2) * self._view[1]
        transform = cv2.findHomography(source_points, output_points)[0].round(12)
        entry = {"timestamp_s": timestamp_s, "transform": transform.tolist(), "mesh": mesh.tolist()}
        if self._has_fill:
            motion = task.frame.motion
            entry["motion"] = _Motion(motion.mesh.tolist(), float(motion.confidence), float(motion.interval_s))
        self._file.write((b",\n" if self._frame_count else b"\n") + msgspec.json.encode(entry))
        self._frame_count += 1

    def finish(self) -> None:
        self._file.write(b'\n],"frame_count":%d}\n' % self._frame_count)
        self._file.flush()  # A full disk must fail the job before its video is committed.


class MeshFile:
    """The validated content of the mesh file `path`, which must belong to `video`, whose digest is `video_sha256`.

    Raises MeshFileError otherwise.
    """

    def __init__(self, path: Path, video: Path, video_sha256: str) -> None:
        self._path = path
        if not path.is_file():
            raise MeshFileError(f"{path} is not a file. Pass a file that --save-mesh wrote.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise MeshFileError(
                f"{path} exceeds {MAX_FILE_BYTES >> 30} GiB. Save shorter parts with --start and --end."
            )
        try:
            data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
            version = _decode(data, _Version).format_version
            if version > FORMAT_VERSION:
                raise MeshFileError(f"{path} has format version {version}, from a newer nndvs. Upgrade nndvs.")
            header = _decode(data, _Header)
            if header.source.sha256 != video_sha256:
                raise MeshFileError(
                    f"{path} was saved from another video than {video}: their SHA-256 digests differ. "
                    "Pass the unmodified video, or save a mesh file for this one with --save-mesh."
                )
            self.analysis = header.analysis
            self.time_range = TimeRange(self.analysis.start_s, self.analysis.end_s)
            # This bounds the memory of the list that is decoded next.
            if not 1 <= header.frame_count <= data.count(b'"timestamp_s"') <= len(data) // _MIN_FRAME_BYTES:
                raise ValueError(f"`frame_count` is {header.frame_count}, which is not the number of frames")
            self._read_entries(_decode(header.frames, list[_Entry]), header.frame_count)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise self._create_invalid_error(str(error)[:200]) from error
        except OSError as error:
            raise MeshFileError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error

    def get_active_area(self, first_frame: Frame) -> ActiveArea | None:
        """Return the area inside the bars of the video that starts with `first_frame`."""
        if self.analysis.bars is None:
            return None
        spans = [
            Span(*bounds, size) for bounds, size in zip(self.analysis.bars, first_frame.planes[0].shape, strict=True)
        ]
        for span in spans:
            if not (
                0 <= span.start <= span.clean_start <= span.clean_stop - _MIN_CLEAN_PX
                and span.clean_stop <= span.stop <= span.frame_size
            ):
                raise self._create_invalid_error("`bars` is not inside the frame")
        return ActiveArea(*spans)

    def create_tasks(self, frames: Iterator[Frame], orientation: Orientation) -> Iterator[RenderTask]:
        """Yield each of `frames` with its stored mesh."""
        for frame in frames:
            index = bisect_left(self._timestamps_s, frame.timestamp_s - _TIMESTAMP_TOLERANCE_S)
            if index == len(self._meshes) or self._timestamps_s[index] > frame.timestamp_s + _TIMESTAMP_TOLERANCE_S:
                raise MeshFileError(
                    f"{self._path} has no mesh for the frame at {frame.timestamp_s:.6f} s. "
                    "Choose --start and --end inside its frames, or write it again with --save-mesh."
                )
            image = Image.from_frame(frame)
            mesh = orientation.inverse.orient_mesh(self._meshes[index])
            rows, columns, _ = image.orient_mesh(mesh).shape
            motion = self._motions[index] if self.analysis.fill else _create_zero_motion(rows * columns)
            yield RenderTask(SourceFrame(image, motion, (rows, columns)), mesh)

    def _read_entries(self, entries: list[_Entry], frame_count: int) -> None:
        if len(entries) != frame_count:
            raise ValueError(f"`frame_count` is {frame_count}, and there are {len(entries)} frames")
        self._timestamps_s = [entry.timestamp_s for entry in entries]
        if any(earlier >= later for earlier, later in pairwise(self._timestamps_s)):
            raise ValueError("`timestamp_s` does not increase")
        self._meshes: list[np.ndarray] = []
        self._motions: list[Motion] = []
        for index, entry in enumerate(entries):
            try:
                self._read_entry(entry)
            except (ValueError, msgspec.MsgspecError) as error:
                raise ValueError(f"in frame {index}, {error}") from error

    def _read_entry(self, entry: _Entry) -> None:
        if len(entry.mesh) + len(entry.motion) > _MAX_FRAME_BYTES:
            raise ValueError(f"the size exceeds {_MAX_FRAME_BYTES} bytes")
        rows = _decode(entry.mesh, list[list[tuple[float, float]]])
        if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows):
            raise ValueError("`mesh` is not a grid of at least 2 by 2 points")
        mesh = np.array(rows)
        _check_mesh(mesh, OVERSCAN if self.analysis.fill else 0)
        if self._meshes and mesh.shape != self._meshes[0].shape:
            raise ValueError("`mesh` has another shape than in frame 0")
        self._meshes.append(mesh)
        if self.analysis.fill:
            motion = _decode(entry.motion, _Motion)
            if [len(values) for values in motion.mesh] != [mesh.size // 2] * 2:
                raise ValueError("`motion` does not match `mesh`")
            self._motions.append(Motion(np.array(motion.mesh, np.float32), motion.confidence, motion.interval_s))

    def _create_invalid_error(self, cause: str) -> MeshFileError:
        return MeshFileError(f"{self._path} is damaged or not a mesh file: {cause}. Write it again with --save-mesh.")


def _decode[Value](data: bytes | msgspec.Raw, value_type: type[Value]) -> Value:
    # Some programs write every number with a decimal point.
    return msgspec.json.decode(data, type=value_type, strict=False)


def _create_zero_motion(vertex_count: int) -> Motion:
    return Motion(np.zeros((2, vertex_count), np.float32), 0.0, DEFAULT_INTERVAL_S)


def _check_mesh(mesh: np.ndarray, overscan: float) -> None:
    """Raise ValueError unless `mesh` leaves the source by at most `overscan`, and each of its cells is convex."""
    if not np.abs(mesh - 0.5).max() <= 0.5 + overscan + 1e-9:
        raise ValueError(f"`mesh` is not in [{-overscan:g}, {1 + overscan:g}]")
    corners = np.stack([mesh[:-1, :-1], mesh[:-1, 1:], mesh[1:, 1:], mesh[1:, :-1]])
    edges = np.roll(corners, -1, 0) - corners
    next_edges = np.roll(edges, -1, 0)
    if (edges[..., 0] * next_edges[..., 1] - edges[..., 1] * next_edges[..., 0]).min() < _MIN_CORNER_AREA:
        raise ValueError("`mesh` folds")
