"""Video decoding and encoding that preserves a file's other tracks, timestamps and metadata."""

from nndvs.video.encoders import CODECS, PRESETS
from nndvs.video.frame import Frame, Planes, to_rgb
from nndvs.video.generate import write_video
from nndvs.video.paths import find_videos
from nndvs.video.read import VideoInfo, count_frames, probe, read_frames
from nndvs.video.rewrite import RewriteResult, Transform, rewrite_video

__all__ = [
    "CODECS",
    "PRESETS",
    "Frame",
    "Planes",
    "RewriteResult",
    "Transform",
    "VideoInfo",
    "count_frames",
    "find_videos",
    "probe",
    "read_frames",
    "rewrite_video",
    "to_rgb",
    "write_video",
]
