"""A calibration of generated scenes. They are degraded like real footage, since clean images hide int8 error."""

from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from nndvs.calibration.segments import SEGMENT_FRAME_COUNT, Calibration
from nndvs.progress import track_items
from nndvs.runtime.downsample import downsample_frame
from nndvs.runtime.stream import DEFAULT_INTERVAL_S
from nndvs.synthetic.clip import generate_frames, generate_textures
from nndvs.synthetic.images import generate_fractal_noise
from nndvs.validation.closed_loop import Clip


class Scene(NamedTuple):
    kind: str
    shake_strength: float
    exposure: float
    blur_px: float
    noise_gray_levels: float
    foreground_fraction: float  # of the frame, covered by independently moving objects


SCENES = (
    Scene("high motion", 3.0, 1.0, 1.0, 1.5, 0.15),
    Scene("high motion", 2.5, 0.25, 1.0, 1.0, 0.1),
    Scene("near the margin", 2.0, 1.7, 0.1, 1.0, 0.2),
    Scene("near the margin", 1.5, 0.6, 1.0, 2.0, 0.25),
    Scene("dark", 1.0, 0.06, 1.2, 0.5, 0.1),
    Scene("dark", 0.7, 0.12, 0.7, 1.2, 0.2),
    Scene("low motion", 0.3, 1.0, 0.1, 0.5, 0.3),
    Scene("low motion", 0.15, 0.6, 0.7, 1.0, 0.0),
)
FIRST_SEED = 100  # the clip that verifies an export uses another seed


@lru_cache(maxsize=1)
def generate_calibration(frame_size: tuple[int, int]) -> Calibration:
    """Return one deterministic segment for each of `SCENES`, with frames of `frame_size` (width, height)."""
    rng = np.random.default_rng(0)
    textures = generate_textures(np.random.default_rng(FIRST_SEED))
    backgrounds = [
        _generate_background(index, textures, *frame_size)
        for index in track_items(range(len(SCENES)), "Generating the calibration")
    ]
    # A scene's foreground comes from the next scene's background, which moves independently.
    foregrounds = [*backgrounds[1:], backgrounds[0]]
    timestamps_s = [index * DEFAULT_INTERVAL_S for index in range(SEGMENT_FRAME_COUNT)]
    clips = []
    for scene, background, foreground in zip(SCENES, backgrounds, foregrounds, strict=True):
        mask_noise = generate_fractal_noise(rng, *frame_size, roughness=0.5)
        foreground_mask = mask_noise > np.quantile(mask_noise, 1 - scene.foreground_fraction)
        frames = []
        for background_frame, foreground_frame in zip(background, foreground, strict=True):
            blur_px = scene.blur_px * rng.uniform(0.6, 1.4)
            frame = cv2.GaussianBlur(np.where(foreground_mask, foreground_frame, background_frame), (0, 0), blur_px)
            frames.append(frame * scene.exposure + rng.normal(0, scene.noise_gray_levels, frame.shape))
        clips.append(Clip(frames, timestamps_s, frame_size[0] / frame_size[1]))
    return Calibration.from_clips([scene.kind for scene in SCENES], clips)


def _generate_background(scene_index: int, textures: list[np.ndarray], width: int, height: int) -> list[np.ndarray]:
    """Return a scene's gray frames. Each scene has another order and orientation of `textures`, so its view differs."""
    orientation, shift = divmod(scene_index, len(textures))
    textures = [cv2.flip(texture, orientation - 1) for texture in textures[shift:] + textures[:shift]]
    strength = SCENES[scene_index].shake_strength
    rgb_frames = generate_frames(
        SEGMENT_FRAME_COUNT, 2 * width, 2 * height, strength=strength, seed=FIRST_SEED + scene_index, textures=textures
    )
    return [downsample_frame(rgb, width, height) for rgb in rgb_frames]
