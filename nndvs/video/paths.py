"""Discovery of video files."""

import re
from collections.abc import Iterable
from pathlib import Path

from nndvs.arguments import validate_arguments
from nndvs.errors import VideoError

VIDEO_SUFFIXES = frozenset(
    {".3g2", ".3gp", ".asf", ".avi", ".dv", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"}
)
_IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".dng", ".dpx", ".exr", ".heic", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tga", ".tif"}
    | {".tiff", ".webp"}
)
# A frame number as FFmpeg, a shell or a compositor writes it.
_SEQUENCE_PATTERN = re.compile(r"%\d*d|[*?#]|\[\d+-\d+\]")


def reject_image_sequence(path: Path) -> None:
    """Raise VideoError if `path` is an image, a pattern for numbered images, or a directory that has images."""
    if path.is_dir():
        is_sequence = any(file.suffix.lower() in _IMAGE_SUFFIXES for file in path.glob("*[0-9]*"))
    else:
        is_sequence = path.suffix.lower() in _IMAGE_SUFFIXES and (
            path.is_file() or bool(_SEQUENCE_PATTERN.search(path.name))
        )
    if is_sequence:
        raise VideoError(
            f"Cannot read {path}: image sequences are not read. Encode the images as a video first, for example with: "
            "ffmpeg -framerate 30 -i frame%04d.png -c:v ffv1 video.mkv"
        )


def create_path_error(path: Path) -> VideoError:
    """Return the error for a `path` that is not a file. Raises a more specific one for an image sequence."""
    reject_image_sequence(path)
    problem = "is not a file. Pass a video file." if path.exists() else "does not exist. Check the path."
    return VideoError(f"{path} {problem}")


@validate_arguments
def find_videos(paths: Iterable[Path]) -> list[Path]:
    """Return the files in `paths` and the videos at any depth in its directories, sorted and deduplicated.

    Raises VideoError if a path does not exist, or if no video is found.
    """
    paths = list(paths)
    videos: set[Path] = set()
    for path in paths:
        if path.is_dir():
            videos.update(file for file in path.rglob("*") if _is_visible_video(file, path))
        elif path.exists():
            videos.add(path)
        else:
            raise create_path_error(path)
    if not videos:
        for path in paths:
            reject_image_sequence(path)
        searched_paths = ", ".join(map(str, paths)) or "an empty list of paths"
        suffixes = " ".join(sorted(VIDEO_SUFFIXES))
        raise VideoError(
            f"Found no video in {searched_paths}. Pass a video file, or a directory with files ending in {suffixes}"
        )
    return sorted(videos)


def _is_visible_video(file: Path, directory: Path) -> bool:
    # Hidden names include macOS's "._clip.mov" sidecars and the temporary files of a killed run.
    is_hidden = any(part.startswith(".") for part in file.relative_to(directory).parts)
    return file.suffix.lower() in VIDEO_SUFFIXES and file.is_file() and not is_hidden
