"""Cuts, lost tracking, tripods and fast motion, in every mode."""

from functools import cache
from itertools import islice

import cv2
import numpy as np
import pytest

from nndvs.jobs.measure import measure_motion
from nndvs.runtime.loading import load_graphs
from nndvs.runtime.mesh import compute_safe_mesh, get_identity_mesh
from nndvs.runtime.offline.path import solve_warps
from nndvs.runtime.stream import Motion, MotionSmoother
from nndvs.video import Frame, read_frames
from tests.scenes import HEIGHT, WIDTH, compute_jitter, generate_landscape, generate_tremor, render_frames

MODES = ("live", "buffered", "offline")
IDENTITY_MESH = get_identity_mesh(7, 9, 0.9)
SIZE = np.array([WIDTH, HEIGHT])


@cache
def load_shipped_graphs(mode):
    return load_graphs(None, mode)


def estimate_motion(frames, fps=30):
    grays = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames)
    return measure_motion(
        (Frame((gray,), 8, index / fps, 1.0) for index, gray in enumerate(grays)), load_shipped_graphs("live")
    )


def compute_offsets_px(sequence, mode):
    """Return [frames, rows, columns, 2]: the mesh's offsets from the centered crop."""
    if mode == "offline":
        warps = list(solve_warps(sequence, 0.9))
    else:
        graphs = load_shipped_graphs(mode)
        smooth_motion = MotionSmoother(graphs)
        motions = [*map(Motion, sequence.motions, sequence.confidences, sequence.intervals_s)]
        motions += [None] * graphs.contract.lookahead
        warps = [smooth_motion(motion, 0.9, sequence.aspect) for motion in motions]
    return np.array([compute_safe_mesh(warp, 7, 9, 0.9) - IDENTITY_MESH for warp in warps if warp is not None]) * SIZE


def compute_output_path(path, offsets):
    """Return the scene position at the output's center."""
    return path + offsets[:, 3, 4]


def compute_path_jitter(path):
    return compute_jitter(np.diff(path, axis=0))


def inject_fault(frames, indices, fault):
    transforms = {
        "black": lambda frame: frame * 0,
        "flash": lambda frame: cv2.add(frame, (230, 230, 230, 0)),
        "hand": lambda frame: cv2.GaussianBlur(generate_landscape(3)[:HEIGHT, :WIDTH], (0, 0), 60) // 3,
    }
    return [transforms[fault](frame) if index in indices else frame for index, frame in enumerate(frames)]


@pytest.mark.parametrize("fault", ["black", "flash", "hand", "fade"])
def test_lost_tracking_causes_no_jump_and_recovers(fault):
    path = generate_tremor(90)
    frames = render_frames(path)
    if fault == "fade":
        frames = [(frame * min(1, abs(index - 33) / 10)).astype(np.uint8) for index, frame in enumerate(frames)]
    else:
        frames = inject_fault(frames, range(30, 32 if fault == "flash" else 40), fault)
    sequence = estimate_motion(frames)
    assert sequence.confidences[50:].min() == 1
    for mode in MODES:
        offsets = compute_offsets_px(sequence, mode)
        assert np.abs(np.diff(offsets[:, 3, 4], axis=0)).max() < 1.5 * np.abs(np.diff(path, axis=0)).max(), mode
        assert compute_path_jitter(compute_output_path(path, offsets)[55:]) < 0.3 * compute_path_jitter(path), mode


@pytest.mark.parametrize("seed", range(1, 5))
def test_motion_across_cut_is_discarded(seed):
    path = generate_tremor(50)
    sequence = estimate_motion(render_frames(path[:20]) + render_frames(path[20:], generate_landscape(seed)))
    assert np.flatnonzero(sequence.confidences < 1).tolist() == [0, 20]
    assert not sequence.motions[20].any()
    for mode in MODES:
        assert compute_path_jitter(
            compute_output_path(path, compute_offsets_px(sequence, mode))[21:]
        ) < 0.4 * compute_path_jitter(path), mode


def test_tripod_ignores_flock_covering_third_of_frame():
    rng = np.random.default_rng(0)
    frames = render_frames(np.zeros((60, 2)))
    positions = rng.random((130, 2)) * SIZE
    velocities = rng.normal((5, -1), 0.4, (130, 2))
    for index, frame in enumerate(frames):
        for bird_index, center in enumerate((positions + index * velocities) % SIZE):
            cv2.circle(frame, (center * 16).astype(int), 15 * 16, (bird_index * 37 % 256,) * 3, -1, cv2.LINE_AA, 4)
    assert (frames[0] != render_frames([(0, 0)])[0]).any(2).mean() > 1 / 3
    sequence = estimate_motion(cv2.add(frame, rng.integers(0, 5, frame.shape, np.uint8)) for frame in frames)
    for mode in MODES:
        assert np.abs(compute_offsets_px(sequence, mode)).max() < 0.1, mode


@pytest.mark.parametrize("name", ["tripod_cups", "tripod_dog_walker", "tripod_people_room", "overhead_cars"])
def test_real_tripod_clips_stay_still(clips, name):
    sequence = measure_motion(islice(read_frames(clips / f"stable/{name}.mp4"), 300), load_shipped_graphs("live"))
    for mode in MODES:
        assert np.abs(compute_offsets_px(sequence, mode)).max() < 0.1, mode


def test_small_shake_in_dark_scene_is_stabilized():
    rng = np.random.default_rng(0)
    path = generate_tremor(40, size_px=1.5)
    dark_scene = generate_landscape().copy()
    dark_scene[:, :700] = 10
    dark_scene[:, 880:] = 10
    frames = (cv2.add(frame, rng.integers(0, 6, frame.shape, np.uint8)) for frame in render_frames(path, dark_scene))
    assert compute_path_jitter(
        compute_output_path(path, compute_offsets_px(estimate_motion(frames), "offline"))[3:]
    ) < 0.5 * compute_path_jitter(path)


def smoothstep(frame_count, start, length):
    progress = np.clip((np.arange(frame_count) - start) / length, 0, 1)
    return progress * progress * (3 - 2 * progress)


@pytest.mark.parametrize("kind", ["fast", "plain", "repeats"])
def test_whip_pan_has_no_jerk_or_overshoot(kind):
    path = np.outer(smoothstep(110, 10, 40), (900, 0))
    if kind == "repeats":
        path = path[np.arange(110) - (np.arange(110) % 5 == 4)]
    image = generate_landscape() // 12 + 100 if kind == "plain" else None
    sequence = estimate_motion(render_frames(path - (450, 0), image))
    for mode in MODES:
        output_path = compute_output_path(path, compute_offsets_px(sequence, mode))
        assert compute_path_jitter(output_path) < compute_path_jitter(path), mode
        acceleration_ratio = np.abs(np.diff(output_path, 2, axis=0)).max() / np.abs(np.diff(path, 2, axis=0)).max()
        assert acceleration_ratio < (1.25 if mode == "live" else 1), mode
        assert output_path[:, 0].max() - output_path[-1, 0] < 0.01 * WIDTH, mode


@pytest.mark.parametrize(("roll", "zoom"), [(90, 1), (0, 1.8)])
def test_fast_roll_or_zoom_is_followed(roll, zoom):
    progress = smoothstep(60, 10, 15)
    path = np.column_stack([0 * progress, 0 * progress, roll * progress, zoom**progress])
    sequence = estimate_motion(render_frames(path))
    for mode in MODES:
        # Map the output's vertices to scene coordinates, as complex numbers.
        points = ((IDENTITY_MESH - 0.5) * SIZE + compute_offsets_px(sequence, mode))[:, 1:-1, 1:-1] @ (1, 1j)
        to_scene = (np.exp(-1j * np.radians(path[:, 2])) / path[:, 3])[:, None, None]
        cropped = ((IDENTITY_MESH - 0.5) * SIZE)[1:-1, 1:-1] @ (1, 1j)
        output_acceleration, input_acceleration = (
            np.abs(np.diff(positions * to_scene, 2, axis=0)).mean() for positions in (points, cropped)
        )
        assert output_acceleration < 1.02 * input_acceleration, mode


def test_jitter_is_reduced_from_12_to_240_fps():
    paths = {}
    for fps in (12, 30, 60, 240):
        path = generate_tremor(int(2.5 * fps), fps, 5) + np.outer(np.arange(int(2.5 * fps)) / fps, (40, 0))
        sequence = estimate_motion(render_frames(path), fps)
        for mode in MODES:
            paths[mode, fps] = compute_output_path(path, compute_offsets_px(sequence, mode))[fps // 2 :: fps // 6]
    input_path = generate_tremor(75, 30, 5)[15::5]
    for (mode, fps), output_path in paths.items():
        assert compute_path_jitter(output_path) < 0.3 * compute_path_jitter(input_path), (mode, fps)
