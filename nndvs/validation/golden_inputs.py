"""The inputs of golden vectors: generated ones that expose the common errors of a host, or a user's clip."""

from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

from nndvs.bundle.graphs import Tensors
from nndvs.bundle.manifest import Contract
from nndvs.bundle.signals import DEFAULT_SMOOTHNESS
from nndvs.runtime.image import Image
from nndvs.runtime.stream import DEFAULT_INTERVAL_S
from nndvs.synthetic.clip import generate_frames
from nndvs.validation.closed_loop import Clip, get_ping_pong_indices
from nndvs.validation.golden import GoldenIndex, Scenario, Step, create_array_spec

# Neither is what an app would hard-code.
GOLDEN_CROP = 0.85
CAMERA_SIZE = (540, 432)
# A few frames, played forward and backward, fill the motion buffer at a fraction of the file size.
FIRST_SHOT_FRAME_COUNT = 7
SECOND_SHOT_FRAME_COUNT = 3
STEPS_PAST_WINDOW = 9
# The interval before this step is doubled, as after a dropped frame.
DROPPED_FRAME_STEP = 11

# In units of the estimator's input size. The width is halved twice, and the height, which is odd, once.
SOURCE_SCALES = (4.125, 2.09)
# Two halvings remove these column stripes exactly. After only one, they alias.
STRIPE_PATTERN = (24, 24, -24, -24)
# A mipmap halves both sides equally, so the source has little vertical detail.
SOURCE_BLUR_ROWS = 4.0
# Every antialiasing filter is allowed, so the scene has little detail that they treat differently.
SOURCE_BLUR_COLUMNS = 3.0

SCENARIO_STEP_COUNT = 12
# The step at which a scenario's event happens.
EVENT_STEP = 6
# A phone's clock after 12 days. float32 resolves it to 1/8 s.
UPTIME_S = 2.0**20


def generate_golden_inputs(contract: Contract) -> tuple[GoldenIndex, Tensors]:
    """Return the index, with no expected stages yet, and the input arrays of a bundle's own golden vectors."""
    source, frames = _generate_images(contract.frame_size)
    steps = np.arange(contract.window + STEPS_PAST_WINDOW)
    inputs = {"source": source, "frames": frames, "wild_warps": _create_edge_case_warps(contract)}
    index = GoldenIndex(
        crop=GOLDEN_CROP,
        aspect=CAMERA_SIZE[0] / CAMERA_SIZE[1],
        order=tuple(get_ping_pong_indices(FIRST_SHOT_FRAME_COUNT, len(steps))),
        timestamps_s=tuple(((steps + (steps >= DROPPED_FRAME_STEP)) * DEFAULT_INTERVAL_S).tolist()),
        inputs={name: create_array_spec(name, values) for name, values in inputs.items()},
        expected={},
        scenarios=_create_scenarios(contract),
    )
    return index, inputs


def convert_clip_to_inputs(
    contract: Contract, clip: Clip, source: np.ndarray, crop: float
) -> tuple[GoldenIndex, Tensors]:
    """Like `generate_golden_inputs`, for `clip`, whose first frame is the 8-bit gray image `source`."""
    frames = np.rint(clip.frames).clip(0, 255).astype(np.uint8)
    inputs = {"source": source, "frames": frames, "wild_warps": _create_edge_case_warps(contract)}
    index = GoldenIndex(
        crop=crop,
        aspect=clip.aspect,
        order=tuple(range(len(frames))),
        timestamps_s=tuple(clip.timestamps_s),
        inputs={name: create_array_spec(name, values) for name, values in inputs.items()},
        expected={},
    )
    return index, inputs


def downsample_to_uint8(gray: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
    """Return the estimator's input for the camera frame `gray`, rounded to whole gray levels."""
    return Image((gray,)).downsample_gray(*frame_size).round().astype(np.uint8)


def _create_scenarios(contract: Contract) -> dict[str, Scenario]:
    indices = np.arange(SCENARIO_STEP_COUNT)
    is_after_event = indices >= EVENT_STEP
    first_shot = get_ping_pong_indices(FIRST_SHOT_FRAME_COUNT, SCENARIO_STEP_COUNT)
    second_shot = get_ping_pong_indices(SECOND_SHOT_FRAME_COUNT, SCENARIO_STEP_COUNT - EVENT_STEP)
    width, height = CAMERA_SIZE

    def create_steps(
        order: Sequence[int] = first_shot,
        timestamps_s: np.ndarray = indices * DEFAULT_INTERVAL_S,
        crops: np.ndarray | float = GOLDEN_CROP,
        smoothness: np.ndarray | float = DEFAULT_SMOOTHNESS,
    ) -> tuple[Step, ...]:
        columns = (values.tolist() for values in np.broadcast_arrays(order, timestamps_s, crops, smoothness))
        return tuple(map(Step, *columns))

    cut_order = [*first_shot[:EVENT_STEP], *(FIRST_SHOT_FRAME_COUNT + index for index in second_shot)]
    # The frame at the event repeats its predecessor's timestamp.
    timestamps_s = UPTIME_S + (indices - is_after_event) / 60
    scenarios = {
        "portrait": Scenario(height, width, create_steps()),
        "cut": Scenario(width, height, create_steps(order=cut_order)),
        "crop_change": Scenario(width, height, create_steps(crops=np.where(is_after_event, 0.95, 0.75))),
        "fps60": Scenario(width, height, create_steps(timestamps_s=timestamps_s)),
    }
    if not contract.is_single_graph:  # which resets itself
        scenarios["nan_reset"] = Scenario(width, height, create_steps(), {"motion": 3, "warp": 8})
    if contract.has_smoothness:
        steps = create_steps(smoothness=np.where(is_after_event, 0.9, 0.1))
        scenarios["smoothness_change"] = Scenario(width, height, steps)
    return scenarios


@lru_cache(maxsize=1)
def _generate_images(frame_size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return a camera frame to downsample, and the frames of both shots at `frame_size`."""
    grays = [
        rgb[..., 1].copy()
        for seed, frame_count in enumerate([FIRST_SHOT_FRAME_COUNT, SECOND_SHOT_FRAME_COUNT], 1)
        for rgb in generate_frames(frame_count, *CAMERA_SIZE, strength=1.0, seed=seed)
    ]
    width, height = (round(side * scale) for side, scale in zip(frame_size, SOURCE_SCALES, strict=True))
    scene = cv2.GaussianBlur(
        cv2.resize(grays[0], (width, height)), (0, 0), sigmaX=SOURCE_BLUR_COLUMNS, sigmaY=SOURCE_BLUR_ROWS
    )
    amplitude = max(STRIPE_PATTERN)
    source = scene.clip(amplitude, 255 - amplitude) + np.resize(STRIPE_PATTERN, width)
    return source.astype(np.uint8), np.array([downsample_to_uint8(gray, frame_size) for gray in grays])


def _create_edge_case_warps(contract: Contract) -> np.ndarray:
    """Return a warp for each case of `compute_safe_mesh`: valid, outside the source, folded, and NaN."""
    xs, ys = np.meshgrid(np.linspace(-1, 1, contract.mesh_columns), np.linspace(-1, 1, contract.mesh_rows))
    valid = np.stack([1 - 1.5 * ys + 0.5 * xs * ys, 2.5 * xs - 0.5]).reshape(2, -1)
    folded = valid.copy()
    folded[0, folded.shape[1] // 2] += 20
    non_finite = valid.copy()
    non_finite[1, 0] = np.nan
    return np.array([valid, 3 * valid, folded, non_finite], np.float32)
