"""Score the mesh modes of `nndvs stabilize`, vid.stab, ffmpeg's deshake and VidGear with the `nndvs evaluate` metrics.

    pip install -c constraints.txt ".[peers]"
    python benchmarks/peers.py CLIPS
    python benchmarks/peers.py CLIPS --tool 'nndvs-*' --jobs 2 --cache cache --outputs outputs

Prints Markdown tables at crop 0.9. Without --tool, also plots jitter and sway against crop.
Requires an ffmpeg build with vid.stab.
"""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from functools import cache, partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer
from vidgear.gears.stabilizer import Stabilizer as VidGearStabilizer
from vidgear.gears.stabilizer import StabilizerMode

import nndvs
from nndvs.bundle.reader import hash_file
from nndvs.cli.main import run
from nndvs.errors import ArgumentError, DependencyError
from nndvs.evaluation.score import RATIO_METRICS, VideoMetrics, aggregate_scores, score_pair
from nndvs.evaluation.tracking import Track, track_camera
from nndvs.files import atomic_write, check_output
from nndvs.jobs.stabilize import stabilize_file
from nndvs.progress import create_progress_bar
from nndvs.reporting.plots import plot_curves
from nndvs.reporting.table import Table, format_markdown, format_number
from nndvs.synthetic.clip import generate_frames
from nndvs.video import find_videos, probe, read_frames, to_rgb, write_video

CROPS = (0.8, 0.85, 0.9, 0.95)
TABLE_CROP = 0.9
TABLE_METRICS = (*RATIO_METRICS, "cropping", "distortion", "stability", "border", "unmeasured")
PACKAGE_DIRECTORY = Path(nndvs.__file__).parent
DEFAULT_PLOT_PATH = Path(__file__).parents[1] / "docs" / "images" / "steadiness-against-crop.svg"
# The default encoder settings of `nndvs stabilize`.
ENCODER_ARGUMENTS = ("-an", "-fps_mode", "passthrough", "-c:v", "libx264", "-crf", "18", "-preset", "veryfast")


@dataclass(frozen=True)
class Tool:
    """One stabilizer at one crop. `stabilize` takes the source and output paths."""

    name: str
    lookahead_label: str
    crop: float | None  # None for a tool that runs at its defaults and does not crop.
    version: str  # Part of the cache key: it must change whenever the output can.
    stabilize: Callable[[Path, Path], object]

    @property
    def slug(self) -> str:
        """The name for --tool, and of the tool's directory under --outputs."""
        return self.name.lower().replace(" ", "-")

    @property
    def is_in_table(self) -> bool:
        return self.crop in (None, TABLE_CROP)


def run_ffmpeg(
    program: str, video_filter: str, source: Path, output: Path | None, working_directory: Path | None = None
) -> None:
    """Apply `video_filter` to `source`. Discard the frames if `output` is None."""
    output_arguments = ["-f", "null", "-"] if output is None else [*ENCODER_ARGUMENTS, f"file:{output}"]
    command = [program, "-nostdin", "-v", "error", "-i", f"file:{source.resolve()}", "-vf", video_filter]
    result = subprocess.run([*command, *output_arguments], cwd=working_directory, capture_output=True, text=True)
    if result.returncode:
        raise DependencyError(f"{program} failed on {source}: {result.stderr.strip()}\nSelect a build with --ffmpeg.")


def run_vidstab(program: str, zoom_percent: float, source: Path, output: Path) -> None:
    """Run both passes. The first pass's transforms stay in `output`'s directory, and later calls reuse them."""
    if not (output.parent / "transforms.trf").exists():
        run_ffmpeg(program, "vidstabdetect", source, None, output.parent)
    run_ffmpeg(program, f"vidstabtransform=optzoom=0:zoom={zoom_percent:.3f}", source, output, output.parent)


@cache
def has_subtractive_zoom(program: str) -> bool:
    """Measure vid.stab's zoom convention: `zoom=25` keeps 0.75 of each side in version 1.1, and 0.8 in later ones."""
    with tempfile.TemporaryDirectory() as directory:
        static_video = Path(directory, "static.mp4")
        zoomed_video = Path(directory, "zoomed.mp4")
        write_video(static_video, [next(generate_frames(1))] * 20, 30)
        run_vidstab(program, 25, static_video, zoomed_video)
        return score_pair(static_video, zoomed_video).metrics.cropping < 0.775


def run_vidstab_at_crop(program: str, crop: float, source: Path, output: Path) -> None:
    zoom = 1 - crop if has_subtractive_zoom(program) else 1 / crop - 1
    run_vidstab(program, 100 * zoom, source, output)


def run_vidgear(mode: StabilizerMode, source: Path, output: Path) -> None:
    def stabilize_frames() -> Iterator[np.ndarray]:
        stabilizer = VidGearStabilizer(mode)
        for frame in read_frames(source):
            stabilized = stabilizer.stabilize(cv2.cvtColor(to_rgb(frame), cv2.COLOR_RGB2BGR))
            if stabilized is not None:
                yield stabilized
        yield from stabilizer.flush()

    write_video(output, (cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB) for bgr in stabilize_frames()), probe(source).fps)


def hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def hash_directory(directory: Path) -> str:
    """Hash the contents of every file under `directory`, except bytecode."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return hash_values(*map(hash_file, paths))


def create_tools(program: str, ffmpeg_version: str) -> list[Tool]:
    """Return every tool at every crop, in table order. `program` is the absolute path of ffmpeg."""
    nndvs_key = hash_directory(PACKAGE_DIRECTORY)  # Covers the code, the weights and the shipped bundles.
    ffmpeg_key = hash_values(program, ffmpeg_version, ENCODER_ARGUMENTS)
    vidgear_key = hash_values(version("vidgear"), cv2.__version__, hash_directory(PACKAGE_DIRECTORY / "video"))

    def create_nndvs_tools(mode: str, lookahead_label: str) -> Iterator[Tool]:
        for crop in CROPS:
            stabilize = partial(stabilize_file, mode=mode, crop=crop)
            yield Tool(f"nndvs {mode}", lookahead_label, crop, nndvs_key, stabilize)

    return [
        *create_nndvs_tools("live", "0"),
        Tool("deshake", "0", None, ffmpeg_key, partial(run_ffmpeg, program, "deshake")),
        Tool("VidGear Kalman", "0", None, vidgear_key, partial(run_vidgear, StabilizerMode.KALMAN)),
        *create_nndvs_tools("buffered", "7"),
        Tool("VidGear", "25", None, vidgear_key, partial(run_vidgear, StabilizerMode.ASW)),
        *create_nndvs_tools("offline", "all"),
        *(Tool("vid.stab", "all", crop, ffmpeg_key, partial(run_vidstab_at_crop, program, crop)) for crop in CROPS),
    ]


def select_tools(tools: list[Tool], patterns: list[str]) -> list[Tool]:
    """Return the tools at `TABLE_CROP` whose slug matches a glob in `patterns`. Every pattern must match."""
    candidates = [tool for tool in tools if tool.is_in_table]
    for pattern in patterns:
        if not any(fnmatch(tool.slug, pattern) for tool in candidates):
            slugs = ", ".join(tool.slug for tool in candidates)
            raise ArgumentError(f"--tool must match one of {slugs}, got '{pattern}'.")
    return [tool for tool in candidates if any(fnmatch(tool.slug, pattern) for pattern in patterns)]


def get_output_path(output_directory: Path | None, tool: Tool, source: Path) -> Path | None:
    """Return where to save `tool`'s output for `source`, or None if it is not saved."""
    return output_directory / tool.slug / f"{source.stem}.mp4" if output_directory and tool.is_in_table else None


def check_output_paths(output_directory: Path | None, tools: list[Tool], videos: list[Path]) -> None:
    """Raise `NndvsError` if a saved output would replace another output or one of `videos`."""
    paths = Counter(get_output_path(output_directory, tool, video) for tool in tools for video in videos)
    del paths[None]
    for path, count in paths.items():
        if count > 1:
            raise ArgumentError(f"--outputs requires unique clip names, got {count} named '{path.stem}'. Rename them.")
        check_output(path, force=True, inputs=videos)


def load_or_compute_track(source: Path, path: Path) -> Track:
    """Return the camera track of `source`, cached in the .npz file `path`."""
    if not path.exists():
        with atomic_write(path, [source]) as temporary_path:
            np.savez(temporary_path, **asdict(track_camera(source)))
    with np.load(path) as arrays:
        return Track(**arrays)


def load_cached_metrics(result_path: Path, saved_output: Path | None) -> VideoMetrics | None:
    """Return None if there is no result, or if `saved_output` is set and is not the file that was scored."""
    if not result_path.exists():
        return None
    result = json.loads(result_path.read_text())
    if saved_output and not (saved_output.exists() and hash_file(saved_output) == result["output_sha256"]):
        return None
    return VideoMetrics(**result["metrics"])


def score_clip(
    tools: list[Tool], cache_directory: Path, output_directory: Path | None, source: Path
) -> list[VideoMetrics]:
    """Return the metrics of each of `tools` on `source`, running only those with no valid result in the cache."""
    cv2.setNumThreads(1)  # The clips already run in parallel.
    clip_cache = cache_directory / hash_file(source)[:16]
    results = []
    with tempfile.TemporaryDirectory() as working_directory:
        source_track = load_or_compute_track(source, clip_cache / "track.npz")
        for tool in tools:
            result_path = clip_cache / f"{tool.slug}-{hash_values(tool.crop, tool.version)}.json"
            saved_output = get_output_path(output_directory, tool, source)
            metrics = load_cached_metrics(result_path, saved_output)
            if metrics is None:
                output = Path(working_directory, "output.mp4")
                tool.stabilize(source, output)
                metrics = score_pair(source, output, source_track).metrics
                if saved_output:
                    with atomic_write(saved_output, [source]) as temporary_path:
                        shutil.copyfile(output, temporary_path)
                result = {"clip": source.name, "metrics": asdict(metrics), "output_sha256": hash_file(output)}
                with atomic_write(result_path, [source]) as temporary_path:
                    temporary_path.write_text(json.dumps(result))
                output.unlink()
            results.append(metrics)
    return results


def score_clips(
    tools: list[Tool], videos: list[Path], job_count: int, cache_directory: Path | None, output_directory: Path | None
) -> dict[Tool, list[VideoMetrics]]:
    """Return each tool's metrics in the order of `videos`, computed on `job_count` processes."""
    # Longest first, so that the workers finish at about the same time.
    queue = sorted(videos, key=lambda video: -(probe(video).frame_count or 0))
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        ProcessPoolExecutor(job_count, get_context("spawn")) as pool,
        create_progress_bar() as progress,
    ):
        # A change to the metrics' code invalidates every track and result.
        versioned_cache = Path(cache_directory or temporary_directory, hash_directory(PACKAGE_DIRECTORY / "evaluation"))
        results = pool.map(partial(score_clip, tools, versioned_cache, output_directory), queue)
        metrics_by_clip = dict(zip(queue, progress.track(results, len(queue), description="Clips"), strict=True))
    return {tool: [metrics_by_clip[video][index] for video in videos] for index, tool in enumerate(tools)}


def print_tables(metrics_by_tool: dict[Tool, list[VideoMetrics]], videos: list[Path]) -> None:
    tools = [tool for tool in metrics_by_tool if tool.is_in_table]
    summary_rows = []
    for tool in tools:
        aggregate = aggregate_scores(metrics_by_tool[tool])
        max_jitter = max(metrics.jitter for metrics in metrics_by_tool[tool])
        values = [*(getattr(aggregate, name) for name in TABLE_METRICS), max_jitter]
        summary_rows.append([tool.name, tool.lookahead_label, *(format_number(value, 3) for value in values)])
    summary_columns = ["Tool", "Future frames", *map(str.capitalize, TABLE_METRICS), "Worst clip's jitter"]
    clip_rows = [
        [video.name, *(format_number(metrics_by_tool[tool][index].jitter, 3) for tool in tools)]
        for index, video in enumerate(videos)
    ]
    print(format_markdown(Table("", summary_columns, summary_rows)), end="\n\n")
    print(format_markdown(Table("", ["Jitter by clip", *(tool.name for tool in tools)], clip_rows)), end="\n\n")


def write_plot(metrics_by_tool: dict[Tool, list[VideoMetrics]], path: Path) -> None:
    panels: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for tool, metrics in metrics_by_tool.items():
        aggregate = aggregate_scores(metrics)
        label = tool.name if tool.crop else f"{tool.name} (with borders)"
        for name in ("jitter", "sway"):
            curves = panels.setdefault(f"{name.capitalize()}, output over source (lower is better)", {})
            curves.setdefault(label, []).append((aggregate.cropping, getattr(aggregate, name)))
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(plot_curves("Jitter and sway against crop", "Measured cropping", panels).svg)


def main(
    clips: Annotated[list[Path], typer.Argument(help="Unstabilized videos, or directories of them.")],
    tool_patterns: Annotated[
        list[str] | None,
        typer.Option("--tool", help="Score only tools matching this glob, at crop 0.9, with no plot. Repeatable."),
    ] = None,
    cache_directory: Annotated[
        Path | None, typer.Option("--cache", file_okay=False, help="Store and reuse source tracks and results here.")
    ] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option("--outputs", file_okay=False, help="Write or replace TOOL/CLIP.mp4 here for each table row."),
    ] = None,
    program: Annotated[str, typer.Option("--ffmpeg", help="An ffmpeg executable built with vid.stab.")] = "ffmpeg",
    plot: Annotated[Path, typer.Option(help="The SVG file to write or replace.")] = DEFAULT_PLOT_PATH,
    jobs: Annotated[int, typer.Option(min=1, help="Number of worker processes.")] = os.process_cpu_count() or 1,
) -> None:
    program_path = shutil.which(program)
    if not program_path:
        raise DependencyError(f"Executable '{program}' not found. Install ffmpeg, or pass its path with --ffmpeg.")
    if plot.suffix != ".svg":
        raise ArgumentError(f"--plot must end in .svg, got '{plot}'.")
    videos = find_videos(clips)
    ffmpeg_version = subprocess.check_output([program_path, "-version"], text=True).split()[2]
    tools = create_tools(str(Path(program_path).resolve()), ffmpeg_version)
    if tool_patterns:
        tools = select_tools(tools, tool_patterns)
    check_output_paths(output_directory, tools, videos)
    metrics_by_tool = score_clips(tools, videos, jobs, cache_directory, output_directory)
    print_tables(metrics_by_tool, videos)
    print(f"Clips: {len(videos)}. Crop: {TABLE_CROP}. ffmpeg {ffmpeg_version}, VidGear {version('vidgear')}.")
    if not tool_patterns:
        write_plot(metrics_by_tool, plot)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(help=__doc__)(main)
    run(app)
