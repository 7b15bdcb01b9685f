"""`nndvs stabilize` and `nndvs sample`."""

import inspect
import sys
from annotationlib import Format
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from nndvs.bundle.architectures import ShippedSmootherName
from nndvs.cli.options import BundleOption, Force, Output, Seed
from nndvs.errors import ArgumentError, VideoError
from nndvs.terminal import print_line

if TYPE_CHECKING:
    from nndvs.jobs.pipeline import Progress
    from nndvs.jobs.settings import Settings


def _build_settings(
    mode: Annotated[
        Literal["live", "buffered", "offline", "rgb"] | None,
        typer.Option(
            help="The lookahead: 0 frames (live), 7 (buffered) or the whole clip (offline). rgb does not crop. "
            "Default: offline, or the bundle's mode."
        ),
    ] = None,
    smoother: Annotated[
        ShippedSmootherName | None,
        typer.Option(help="The learned smoother; unet is the NNDVS paper's. It makes live the default mode."),
    ] = None,
    bundle: BundleOption = None,
    crop: Annotated[
        str | None,
        typer.Option(metavar="FRACTION|auto", help="The fraction of each side to keep, 0.5 to 1. Default: 0.9."),
    ] = None,
    tripod: Annotated[bool, typer.Option("--tripod", help="Lock the view, as far as the crop allows.")] = False,
    crf: Annotated[int, typer.Option(help="Encoder quality: lower is better and larger.")] = 18,
    preset: Annotated[str, typer.Option(help="Encoder effort, from ultrafast to veryslow.")] = "veryfast",
    codec: Annotated[str | None, typer.Option(help="h264, hevc, vp9 or av1. Default: based on the input.")] = None,
    interpolation: Annotated[
        Literal["linear", "cubic"] | None,
        typer.Option(help="Cubic is sharper and slower. Default: linear, and cubic for rgb."),
    ] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Write input and output side by side.")] = False,
    passes: Annotated[
        int | None, typer.Option(help="For rgb: more are smoother and slower. Default: 2, and 1 for a paper bundle.")
    ] = None,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="For rgb: the ONNX Runtime device.")] = "cpu",
    drop_alpha: Annotated[
        bool,
        typer.Option("--drop-alpha", help="Discard transparency. Default: keep it, or fail if that is impossible."),
    ] = False,
    backend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A backend from `nndvs backends`. Default: that of the bundle's format."),
    ] = None,
    smoothness: Annotated[
        float, typer.Option(help="From 0, which follows the camera closely, to 1, a gimbal's slow path.")
    ] = 0.5,
    fill: Annotated[
        bool,
        typer.Option("--fill", help="Let the view leave the frame by up to 5%, and fill that from other frames."),
    ] = False,
    size: Annotated[
        str | None,
        typer.Option(
            metavar="WxH|Np|crop",
            help="The displayed size: 1920x1080, the shorter side as in 1080p, or crop for no scaling. "
            "Default: the input's.",
        ),
    ] = None,
    start: Annotated[
        str | None, typer.Option(metavar="TIME", help="Start at this time, in seconds or as [HH:]MM:SS.")
    ] = None,
    end: Annotated[str | None, typer.Option(metavar="TIME", help="End before this time of the input.")] = None,
    strip_metadata: Annotated[
        bool,
        typer.Option("--strip-metadata", help="Omit the tags and tracks that can hold a location, device or time."),
    ] = False,
) -> Settings:
    """Declare the options of every command that stabilizes files."""
    from nndvs.jobs.settings import Settings

    parsed_crop = None if crop is None else _parse_crop(crop)
    return Settings(
        mode,
        bundle,
        parsed_crop,
        tripod,
        interpolation,
        crf,
        preset,
        codec,
        compare,
        smoother,
        passes,
        device,
        drop_alpha,
        backend,
        smoothness,
        fill,
        size,
        start,
        end,
        strip_metadata,
    )


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the `settings` parameter of `command` with the options of `_build_settings`, for Typer."""
    # FORWARDREF, because Settings is imported only for type checking.
    options = inspect.signature(_build_settings, annotation_format=Format.FORWARDREF).parameters

    @wraps(command)
    def run_command(**values: Any) -> None:
        settings = _build_settings(**{name: values.pop(name) for name in options})
        command(settings=settings, **values)

    command_parameters = inspect.signature(command, annotation_format=Format.FORWARDREF).parameters
    parameters = [
        parameter
        for name in command_parameters
        for parameter in (options.values() if name == "settings" else [command_parameters[name]])
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


@with_settings
def stabilize(
    source: Annotated[Path, typer.Argument(help="The input video.")],
    output: Output,
    settings: Settings,
    save_mesh: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write each frame's mesh and transform, as JSON.")
    ] = None,
    load_mesh: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Render from a file of --save-mesh, with no analysis.")
    ] = None,
    force: Force = False,
) -> None:
    """Stabilize a video file, and keep its audio, timestamps, color and tags."""
    from nndvs.jobs.pipeline import limit_opencv_threads, run_job

    limit_opencv_threads(settings)
    with _show_progress() as progress:
        result = run_job(
            source, output, settings, force=force, save_mesh=save_mesh, load_mesh=load_mesh, progress=progress
        )
    for note in result.notes:
        print_line(note, sys.stderr)
    print_line(f"Wrote {output} ({result.frames} frames).")
    if result.missing:
        raise VideoError(result.missing)


@contextmanager
def _show_progress() -> Iterator[Callable[[Progress], None]]:
    """Yield a callback that shows one bar for each stage."""
    from nndvs.progress import create_progress_bar

    bar = create_progress_bar()
    with ExitStack() as cleanup:

        def update_bar(progress: Progress) -> None:
            if not bar.tasks:  # An error before the first frame is the only output.
                cleanup.enter_context(bar)
            if not progress.frames:
                bar.add_task(progress.stage, total=None)
            bar.update(bar.task_ids[-1], completed=progress.frames, total=progress.total)

        yield update_bar


def _parse_crop(text: str) -> float | Literal["auto"]:
    try:
        return "auto" if text == "auto" else float(text)
    except ValueError:
        raise ArgumentError(f"--crop must be a number such as 0.9, or auto, got '{text}'.") from None


def sample(
    output: Output,
    seconds: Annotated[float, typer.Option(min=0.1, max=600, help="The clip's duration.")] = 5,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Generate a clip with camera shake, parallax and a moving object."""
    from nndvs.synthetic.clip import generate_frames
    from nndvs.video import write_video

    write_video(output, generate_frames(round(seconds * 30), seed=seed), 30, force=force)
    print_line(f"Wrote {output}.")
