"""Detection of 360-degree and stereo video, whose frames are not a single rectilinear view."""

import re
import struct

import av
from av.sidedata.sidedata import SideDataContainer
from av.sidedata.sidedata import Type as SideData

from nndvs.errors import VideoError
from nndvs.video.source import Source

# Values of AVSphericalProjection, AVStereo3DType and AVStereo3DView.
_PROJECTIONS = {0: "equirectangular", 1: "cubemap", 2: "tiled equirectangular", 3: "half equirectangular", 5: "fisheye"}
_RECTILINEAR = 4
_STEREO_LAYOUTS = {1: "side by side", 2: "top and bottom", 3: "alternating frames", 4: "checkerboard"}
_STEREO_LAYOUTS |= {5: "side by side", 6: "interleaved rows", 7: "interleaved columns"}
_STEREO_2D = 0
_STEREO_UNSPECIFIED = 8
_BOTH_VIEWS = 0
_SPHERICAL_V1 = re.compile(r"<GSpherical:Spherical>\s*true", re.IGNORECASE)


def describe_projection(source: Source, av_frame: av.VideoFrame) -> str | None:
    """Return the kind of 360-degree or stereo video that `av_frame` belongs to, or None for flat 2D video."""
    # `av_frame.side_data` creates a reference cycle, which would keep each frame until a garbage collection.
    frame_data = SideDataContainer(av_frame)  # type: ignore[call-arg]
    stream_data = source.video.codec_context.coded_side_data
    tags = {key.lower(): value for key, value in (source.container.metadata | source.video.metadata).items()}
    for data in filter(None, [stream_data.get("spherical"), frame_data.get(SideData.SPHERICAL)]):
        (projection,) = struct.unpack_from("i", bytes(data))
        if projection != _RECTILINEAR:
            return f"360-degree or immersive video ({_PROJECTIONS.get(projection, 'parametric')} projection)"
    if _SPHERICAL_V1.search(tags.get("spherical-video", "")):
        return "360-degree video (Spherical Video V1 metadata)"
    for data in filter(None, [stream_data.get("stereo_3d"), frame_data.get(SideData.STEREO3D)]):
        layout, _, view = struct.unpack_from("3i", bytes(data))
        if layout != _STEREO_2D and (layout != _STEREO_UNSPECIFIED or view == _BOTH_VIEWS):
            return f"stereo 3D video ({_STEREO_LAYOUTS.get(layout, 'two views')})"
    if SideData.VIEW_ID in frame_data:
        return "stereo 3D video (MV-HEVC)"
    if tags.get("stereo_mode", "").startswith("anaglyph"):  # Matroska's only stereo modes with no side data.
        return "stereo 3D video (anaglyph)"
    return None


def check_flat_projection(source: Source, av_frame: av.VideoFrame) -> av.VideoFrame:
    """Return `av_frame`. Raises VideoError if it belongs to 360-degree or stereo video."""
    if description := describe_projection(source, av_frame):
        raise VideoError(
            f"{source.path} is {description}. Stabilization warps each frame as one flat view, which would break "
            "its geometry. Export a flat 2D view from the camera's software or an editor, and stabilize that."
        )
    return av_frame
