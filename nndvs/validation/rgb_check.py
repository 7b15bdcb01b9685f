"""The comparison of an RGB graph with the float regressor, for the export check and `nndvs parity`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from nndvs.bundle.graphs import Graph, Tensors
from nndvs.bundle.precisions import RgbPrecision
from nndvs.bundle.rgb import RgbContract
from nndvs.errors import ArgumentError, NndvsError, VideoError
from nndvs.progress import create_progress_bar
from nndvs.runtime.rgb.window import MIDDLE_INDEX, WINDOW_FRAME_COUNT
from nndvs.synthetic.clip import generate_frames
from nndvs.validation.tolerances import IDENTICAL_PSNR_DB, MIN_MARGIN_BELOW_EFFECT_DB, MIN_PSNR_DB

MAX_FRAME_WIDTH = 640
PATCH_HEIGHT = 64
PATCH_WIDTH = 96
DEFAULT_FRAME_WINDOW_COUNT = 16
DEFAULT_PATCH_WINDOW_COUNT = 3
MAX_WINDOW_COUNT = 300


@dataclass(frozen=True)
class RgbError:
    """The PSNR of a graph's output frames against the float regressor's."""

    frames: int
    size: tuple[int, int]  # width and height
    psnr_db: float  # of the worst frame
    mean_psnr_db: float
    effect_db: float  # the PSNR of the float regressor's output against its middle input frame
    min_psnr_db: float

    @property
    def passed(self) -> bool:
        return self.psnr_db >= self.min_psnr_db

    def describe_failure(self) -> str | None:
        """Return the actual and required PSNR, or None if the graph passed."""
        return None if self.passed else f"{self}."

    def __str__(self) -> str:
        return f"its worst frame has a PSNR of {self.psnr_db:.1f} dB, and needs {self.min_psnr_db:.1f}"


def sample_windows(video: Path | None, contract: RgbContract, count: int | None = None, seed: int = 0) -> list[Tensors]:
    """Return `count` consecutive graph inputs from `video`, or from a clip generated with `seed` if it is None.

    A fully convolutional regressor gets a few center patches, because a whole frame takes it half a minute.
    Raises `ArgumentError` if `count` is out of range, and `VideoError` if the video is unreadable or too short.
    """
    from nndvs.models.rgb.frames import convert_to_tensor, read_rgb

    if count is None:
        count = DEFAULT_FRAME_WINDOW_COUNT if contract.analysis_size else DEFAULT_PATCH_WINDOW_COUNT
    if not 1 <= count <= MAX_WINDOW_COUNT:
        raise ArgumentError(f"--frames must be in [1, {MAX_WINDOW_COUNT}] for an RGB bundle, got {count}.")
    frame_count = count + WINDOW_FRAME_COUNT - 1
    rgb_frames = read_rgb(video, MAX_FRAME_WIDTH) if video else generate_frames(frame_count, seed=seed)
    frames = np.array(list(islice(rgb_frames, frame_count)))
    if len(frames) < WINDOW_FRAME_COUNT:
        raise VideoError(f"{video} has only {len(frames)} frames. Pass a clip with at least {WINDOW_FRAME_COUNT}.")
    if not contract.analysis_size:
        top = max(0, frames.shape[1] - PATCH_HEIGHT) // 2
        left = max(0, frames.shape[2] - PATCH_WIDTH) // 2
        frames = frames[:, top : top + PATCH_HEIGHT, left : left + PATCH_WIDTH]
    channels = convert_to_tensor(frames[None], "cpu").contiguous().numpy()
    return [
        {"frames": channels[:, 3 * start : 3 * (start + WINDOW_FRAME_COUNT)]}
        for start in range(len(frames) - WINDOW_FRAME_COUNT + 1)
    ]


def compare_rgb_graphs(graph: Graph, reference: Graph, windows: Sequence[Tensors], precision: RgbPrecision) -> RgbError:
    """Compare `graph` with the float `reference` on `windows`, against the tolerance of `precision`.

    Raises `NndvsError` if the reference changes the frames too little for the comparison to be able to fail.
    """
    squared_errors = []
    squared_effects = []
    with create_progress_bar(transient=True) as bar:
        for window in bar.track(windows, description="Comparing with PyTorch"):
            expected = reference(window)["steady"]
            middle_frame = window["frames"][:, 3 * MIDDLE_INDEX : 3 * (MIDDLE_INDEX + 1)]
            squared_errors.append(np.mean(np.square(graph(window)["steady"] - expected)))
            squared_effects.append(np.mean(np.square(middle_frame - expected)))
    effect_db = _convert_to_psnr(float(np.max(squared_effects)))
    if effect_db > MIN_PSNR_DB["fp32"]:
        raise NndvsError(
            "The regressor barely changes these frames, so any graph would pass. "
            "Use a clip with camera shake, or train for more steps."
        )
    return RgbError(
        frames=len(windows),
        size=(expected.shape[3], expected.shape[2]),
        psnr_db=_convert_to_psnr(float(np.max(squared_errors))),
        mean_psnr_db=_convert_to_psnr(float(np.mean(squared_errors))),
        effect_db=effect_db,
        min_psnr_db=max(MIN_PSNR_DB[precision], effect_db + MIN_MARGIN_BELOW_EFFECT_DB),
    )


def _convert_to_psnr(mean_squared_error: float) -> float:
    if not math.isfinite(mean_squared_error):
        return 0.0
    return min(IDENTICAL_PSNR_DB, -10 * math.log10(mean_squared_error + 1e-12))
