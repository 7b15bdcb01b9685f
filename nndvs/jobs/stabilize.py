"""The public function that stabilizes one video file."""

from pathlib import Path
from typing import Literal

from nndvs.arguments import validate_arguments
from nndvs.bundle.signals import DEFAULT_SMOOTHNESS
from nndvs.jobs.pipeline import ProgressCallback, StabilizeResult, run_job
from nndvs.jobs.settings import Mode, Settings
from nndvs.runtime.resize import OutputSize
from nndvs.runtime.warp import Interpolation


@validate_arguments
def stabilize_file(
    source: Path | str,
    output: Path | str,
    *,
    mode: Mode | None = None,
    smoother: str | None = None,
    bundle: Path | str | None = None,
    backend: str | None = None,
    crop: float | Literal["auto"] | None = None,
    smoothness: float = DEFAULT_SMOOTHNESS,
    fill: bool = False,
    tripod: bool = False,
    passes: int | None = None,
    device: Literal["cpu", "cuda"] = "cpu",
    size: OutputSize | None = None,
    interpolation: Interpolation | None = None,
    start: float | str | None = None,
    end: float | str | None = None,
    save_mesh: Path | str | None = None,
    load_mesh: Path | str | None = None,
    crf: int = 18,
    preset: str = "veryfast",
    codec: str | None = None,
    compare: bool = False,
    drop_alpha: bool = False,
    strip_metadata: bool = False,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> StabilizeResult:
    """Stabilize the video `source`, and write it atomically to `output`. It prints nothing.

    Each keyword but `progress` is the option of `nndvs stabilize` with that name. `size` may also be (width, height),
    and `start` and `end` may be numbers of seconds.

    `progress` gets a `Progress` on the calling thread, for each frame of each stage. An exception from it cancels the
    job, leaves no output, and propagates.

    A damaged input that has readable frames does not raise: the result's `missing` describes what was lost.

    Raises:
        NndvsError: An argument is invalid, an input cannot be read, or an output cannot be written.
    """
    settings = Settings(
        mode=mode,
        smoother=smoother,
        bundle=_convert_path(bundle),
        backend=backend,
        crop=crop,
        smoothness=smoothness,
        fill=fill,
        tripod=tripod,
        passes=passes,
        device=device,
        size=size,
        interpolation=interpolation,
        start=start,
        end=end,
        crf=crf,
        preset=preset,
        codec=codec,
        compare=compare,
        drop_alpha=drop_alpha,
        strip_metadata=strip_metadata,
    )
    return run_job(
        Path(source),
        Path(output),
        settings,
        force=force,
        save_mesh=_convert_path(save_mesh),
        load_mesh=_convert_path(load_mesh),
        progress=progress,
    )


def _convert_path(path: Path | str | None) -> Path | None:
    return None if path is None else Path(path)
