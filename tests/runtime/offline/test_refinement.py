import numpy as np
import pytest

from nndvs.runtime.image import Image
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.runtime.offline.refinement import MotionRefiner
from nndvs.runtime.stream import Motion
from tests.scenes import HEIGHT, WIDTH, generate_tremor, render_frames

PATH = generate_tremor(20)
TRUE_MOTIONS = (-np.diff(PATH, axis=0, prepend=PATH[:1]) * 100 / (WIDTH, HEIGHT))[:, :, None] + np.zeros(63)


def refine_motions(frames, motions):
    confidences = np.arange(len(frames)).clip(max=1)
    refiner = MotionRefiner((7, 9))
    for frame, mesh, confidence in zip(frames, motions, confidences, strict=True):
        refiner.push(Image(frame), Motion(mesh, confidence, 1 / 30))
    return refiner.correct(MotionSequence(motions, confidences, np.full(len(frames), 1 / 30), 16 / 9, (7, 9))).motions


@pytest.mark.parametrize("kind", ["landscape", "portrait", "foreground"])
def test_removes_most_jitter_of_motion_error(kind):
    rng = np.random.default_rng(0)
    frames = render_frames(PATH)
    if kind == "portrait":
        frames = [frame.transpose(1, 0, 2) for frame in frames]
    if kind == "foreground":
        patch = frames[0][:90, :120].copy()
        for frame, (top, left) in zip(frames, rng.integers(130, 136, (20, 2)), strict=True):
            frame[top : top + 90, left : left + 120] = patch
    errors = rng.normal(0, 0.06, (20, 2, 1)) + rng.normal(0, 0.06, (20, 2, 1)) * np.tile(np.linspace(-1, 1, 9), 7)
    remaining = refine_motions(frames, TRUE_MOTIONS + errors) - TRUE_MOTIONS
    assert np.abs(np.diff(remaining[1:], axis=0)).mean() < 0.3 * np.abs(np.diff(errors[1:], axis=0)).mean()


def test_ignores_corners_that_are_fixed_to_camera():
    frames = render_frames(PATH)
    frames = [np.vstack([frame[: HEIGHT // 2], frames[0][HEIGHT // 2 :]]) for frame in frames]
    errors = refine_motions(frames, TRUE_MOTIONS) - TRUE_MOTIONS
    assert np.abs(errors).mean() < 0.03 * np.abs(TRUE_MOTIONS).mean()


def test_keeps_zero_motion_of_camera_at_rest():
    motions = TRUE_MOTIONS * (np.arange(20) < 10)[:, None, None]
    assert not refine_motions(render_frames(PATH), motions + 0.05 * motions)[10:].any()


@pytest.mark.parametrize("size", [(1, 1), (2, 900), (360, 640)])
def test_keeps_motion_of_frames_without_corners(size):
    frames = [np.zeros((*size, 3), np.uint8)] * 5
    assert np.array_equal(refine_motions(frames, TRUE_MOTIONS[:5]), TRUE_MOTIONS[:5])
