"""Selection of calibration segments from videos."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nndvs.bundle.graphs import Graphs
from nndvs.calibration.generated import generate_calibration
from nndvs.calibration.segments import CALIBRATION_SUFFIX, SEGMENT_FRAME_COUNT, Calibration
from nndvs.errors import ArgumentError, NndvsError
from nndvs.progress import create_progress_bar
from nndvs.runtime.image import Image
from nndvs.validation.closed_loop import CROP, Clip, compute_mesh_error, convert_to_pixels, run_closed_loop
from nndvs.video import count_frames, find_videos, read_frames

SEGMENTS_PER_KIND = 2
# With less mean motion per frame, at 1080p, the warp stays near zero and hides any error.
MIN_MOTION_PX = 0.5
# If noise at the level of fp16 rounding changes the float model's warp, a layer's error cannot be separated from it.
RELATIVE_NOISE = 2**-11
MAX_NOISE_RESPONSE_PX = 0.25  # half of the error that a plan allows by default
MAX_DARK_GRAY_LEVEL = 25
GENERATED_DARK_KIND = "dark (generated)"


@dataclass(frozen=True, eq=False)
class Segment:
    """`SEGMENT_FRAME_COUNT` consecutive frames of a video, and the float models' results on them."""

    clip: Clip
    video: Path
    motion_px: float  # mean per frame, at 1080p
    brightness: float  # mean gray level
    warps: np.ndarray

    @property
    def margin_fraction(self) -> float:
        """The largest vertex offset as a fraction of the crop margin, averaged over the frames."""
        return float(np.abs(self.warps).max((1, 2)).mean() / (50 * (1 - CROP)))


# For each kind, the key that sorts its most representative segment first.
_SORT_KEYS: dict[str, Callable[[Segment], float]] = {
    "high motion": lambda segment: -segment.motion_px,
    "near the margin": lambda segment: -segment.margin_fraction,
    "dark": lambda segment: segment.brightness,
    "low motion": lambda segment: segment.motion_px,
}
MAX_SEGMENT_COUNT = SEGMENTS_PER_KIND * len(_SORT_KEYS)


def resolve_calibration(sources: Sequence[Path], graphs: Graphs) -> Calibration:
    """Return the calibration for `sources`: one file from `nndvs calibrate`, videos, or none for generated scenes.

    `graphs` are the float models. Raises `NndvsError` if the sources are invalid or have no usable segment.
    """
    if not sources:
        return generate_calibration(graphs.contract.frame_size)
    if not any(source.suffix == CALIBRATION_SUFFIX for source in sources):
        return _ensure_dark_segment(build_calibration(select_segments(sources, graphs)))
    if len(sources) > 1:
        raise ArgumentError(
            f"--calibration takes either one {CALIBRATION_SUFFIX} file or videos, got {len(sources)} paths. "
            "`nndvs calibrate` combines several videos into one file."
        )
    return _ensure_dark_segment(Calibration.load(sources[0], graphs.contract.frame_size))


def build_calibration(selection: Sequence[tuple[str, Segment]]) -> Calibration:
    """Return the calibration of `selection`, a result of `select_segments`."""
    return Calibration.from_clips([kind for kind, _ in selection], [segment.clip for _, segment in selection])


def select_segments(sources: Sequence[Path], graphs: Graphs) -> list[tuple[str, Segment]]:
    """Return the most representative segments of the videos or directories `sources`, each with its kind.

    Memory use does not grow with video length. Raises `NndvsError` if no segment is usable.
    """
    videos = find_videos(sources)
    rankings: dict[str, list[Segment]] = {kind: [] for kind in _SORT_KEYS}
    has_segment = False
    has_motion = False
    with create_progress_bar(transient=True) as progress_bar:
        task = progress_bar.add_task("Measuring", total=sum(count_frames(video) or 0 for video in videos) or None)
        for segment in (segment for video in videos for segment in _read_segments(video, graphs)):
            has_segment = True
            if segment.motion_px >= MIN_MOTION_PX:
                has_motion = True
                updated_rankings = {
                    kind: sorted([*rankings[kind], segment], key=key)[:MAX_SEGMENT_COUNT]
                    for kind, key in _SORT_KEYS.items()
                }
                if updated_rankings != rankings and _is_robust_to_noise(segment, graphs):
                    rankings = updated_rankings
            progress_bar.advance(task, SEGMENT_FRAME_COUNT)
    subject = videos[0] if len(videos) == 1 else f"each of the {len(videos)} videos"
    if not has_segment:
        raise NndvsError(
            f"Too short to calibrate: {subject} has fewer than {SEGMENT_FRAME_COUNT} frames. Pass longer videos."
        )
    if not has_motion:
        raise NndvsError(f"The camera does not move, or cannot be tracked, in {subject}. Pass hand-held videos.")
    if not (selection := _select_round_robin(rankings)):
        raise NndvsError(
            f"The camera motion is so uncertain in {subject} that rounding alone changes the warp. "
            "Pass more or longer videos, or sharper ones."
        )
    return selection


def compute_mean_motion_px(motions: np.ndarray) -> float:
    """Return the mean vertex displacement of the mesh motions `motions`, in pixels at 1080p."""
    return float(np.linalg.norm(convert_to_pixels(motions), axis=-2).mean())


def _select_round_robin(rankings: Mapping[str, Sequence[Segment]]) -> list[tuple[str, Segment]]:
    kinds_by_segment: dict[Segment, str] = {}
    for kind in [*rankings] * SEGMENTS_PER_KIND:
        if segment := next((segment for segment in rankings[kind] if segment not in kinds_by_segment), None):
            kinds_by_segment[segment] = kind
    return [(kind, segment) for segment, kind in kinds_by_segment.items()]


def _ensure_dark_segment(calibration: Calibration) -> Calibration:
    """Add a generated dark scene if there is none. Otherwise the plan would quantize layers that fail at night."""
    if calibration.frames.mean((1, 2, 3)).min() <= MAX_DARK_GRAY_LEVEL:
        return calibration
    height, width = calibration.frames.shape[2:]
    darkest_clip = min(generate_calibration((width, height)).to_clips(), key=lambda clip: float(np.mean(clip.frames)))
    return Calibration.from_clips([*calibration.kinds, GENERATED_DARK_KIND], [*calibration.to_clips(), darkest_clip])


def _read_segments(video: Path, graphs: Graphs) -> Iterator[Segment]:
    frames = []
    timestamps_s = []
    for frame in read_frames(video):
        image = Image.from_frame(frame)
        frames.append(image.downsample_gray(*graphs.contract.frame_size))
        timestamps_s.append(frame.timestamp_s)
        if len(frames) == SEGMENT_FRAME_COUNT:
            clip = Clip(frames, timestamps_s, image.aspect)
            result = run_closed_loop(graphs, clip)
            yield Segment(clip, video, compute_mean_motion_px(result.motions), float(np.mean(frames)), result.warps)
            frames = []
            timestamps_s = []


def _is_robust_to_noise(segment: Segment, graphs: Graphs) -> bool:
    frames = np.array(segment.clip.frames)
    frames *= 1 + np.random.default_rng(0).uniform(-RELATIVE_NOISE, RELATIVE_NOISE, frames.shape)
    warps = run_closed_loop(graphs, replace(segment.clip, frames=list(frames))).warps
    return compute_mesh_error(warps, segment.warps).p99_px <= MAX_NOISE_RESPONSE_PX
