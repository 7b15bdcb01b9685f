"""The fill, given exact motions, against the pixels that the camera did not see."""

import cv2
import numpy as np
import pytest

from nndvs.runtime.fill.frame import SourceFrame
from nndvs.runtime.fill.renderer import Renderer, RenderTask, add_lookahead
from nndvs.runtime.image import Image
from nndvs.runtime.mesh import OVERSCAN, compute_safe_mesh, get_identity_mesh, get_path_crop, widen_mesh
from nndvs.runtime.stream import Motion
from tests.scenes import generate_landscape, render_frames

GRID = (7, 9)
SIZE = (320, 180)
# The camera pans right by 16 px, so the output's left columns lie outside its frame.
PAN = [(x, 0) for x in (0, 4, 8, 12, 16)]
BORDER = np.s_[:, :14]


def render_gray(path, image=None):
    return [frame[..., 1].copy() for frame in render_frames(path, image, SIZE)]


def create_tasks(frames, path, cut_indices=(), **image_options):
    """Return tasks whose outputs all show the view from (0, 0), given the camera's `path` in pixels."""
    offsets = np.array(path) / SIZE
    tasks = []
    for index, frame in enumerate(frames):
        confidence = float(index > 0 and index not in cut_indices)
        mesh = np.tile(100 * confidence * (offsets[index - 1] - offsets[index])[:, None], np.prod(GRID))
        image = Image(frame if isinstance(frame, tuple) or frame.ndim == 3 else (frame,), **image_options)
        output_mesh = np.clip(get_identity_mesh(*GRID, 1) - offsets[index], -OVERSCAN, 1 + OVERSCAN)
        tasks.append(RenderTask(SourceFrame(image, Motion(mesh, confidence, 1 / 30), GRID), output_mesh))
    return tasks


def render_tasks(tasks):
    renderer = Renderer(fill=True)
    return [renderer.render_frame(task) for task in tasks]


def render_outputs(frames, path, **options):
    return [planes[0] for planes in render_tasks(create_tasks(frames, path, **options))]


def compute_error(actual, expected):
    return np.abs(actual.astype(float) - expected).mean()


def test_border_shows_earlier_frames_and_interior_is_unchanged():
    frames = render_gray(PAN)
    output = render_outputs(frames, PAN)[-1]
    assert compute_error(output[BORDER], frames[0][BORDER]) < 0.15 * compute_error(frames[-1][:, :1], frames[0][BORDER])
    assert np.array_equal(output[:, 17:], frames[-1][:, 1:-16])


def convert_to_planes(rgb, layout):
    y, u, v = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV))
    u, v = (cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for plane in (u, v))
    return {"rgb": rgb, "yuv": (y, u, v), "nv12": (y, cv2.merge([u, v]))}[layout]


@pytest.mark.parametrize(("layout", "bit_depth"), [("rgb", 8), ("yuv", 8), ("nv12", 8), ("yuv", 10), ("nv12", 16)])
def test_border_follows_exposure_in_every_layout(layout, bit_depth):
    scale = 2 ** (bit_depth - 8)

    def convert(rgb, gain):
        planes = convert_to_planes(cv2.convertScaleAbs(rgb, alpha=gain), layout)
        return planes if bit_depth == 8 else tuple(plane.astype(np.uint16) * scale for plane in planes)

    views = render_frames(PAN, size=SIZE)
    frames = [convert(view, gain) for view, gain in zip(views, (1, 0.97, 0.95, 0.8, 0.77), strict=True)]
    output = render_tasks(create_tasks(frames, PAN, bit_depth=bit_depth))[-1]
    for actual, expected in zip(output, Image(convert(views[0], 0.77), bit_depth).planes, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        # Resampling changes single pixels, but not a channel's mean. Without the gain, luma's would be 30% higher.
        assert actual[:, :6].mean((0, 1)) == pytest.approx(expected[:, :6].mean((0, 1)), abs=1.5 * scale)


def test_alpha_keeps_low_bits_and_ignores_exposure():
    frames = [(gray * np.uint16(4 - index % 2),) * 3 for index, gray in enumerate(render_gray(PAN))]
    tasks = create_tasks(frames, PAN, bit_depth=10)
    for task in tasks:
        task.frame.image.planes += (np.full(SIZE[::-1], 701, np.uint16),)
    assert np.unique(render_tasks(tasks)[-1][3]).tolist() == [701]


def test_packed_alpha_ignores_exposure():
    views = zip(render_frames(PAN, size=SIZE), (1, 0.97, 0.95, 0.8, 0.77), strict=True)
    alpha = np.full(SIZE[::-1], 200, np.uint8)
    frames = [np.dstack([cv2.convertScaleAbs(view, alpha=gain), alpha]) for view, gain in views]
    assert np.unique([output[..., 3] for output in render_outputs(frames, PAN)]).tolist() == [200]


def test_border_does_not_blur_or_flicker_over_time():
    # Fractional steps would blur a history that is resampled on each frame, and the large ones recenter it.
    path = PAN + [(13.5 + 12 * (index % 8 == 4) + 0.37 * (index % 3), 0.5 * (index % 2)) for index in range(48)]
    outputs = render_outputs(render_gray(path), path)
    borders = np.array(
        [output[10:-10, 1:10] for output, (x, _) in zip(outputs, path, strict=True) if 13 < x < 16], float
    )
    sharpness = np.abs(np.diff(borders, axis=1)).mean((1, 2))
    assert sharpness[-6:].mean() > 0.93 * sharpness[:6].mean()
    assert np.abs(np.diff(borders, axis=0)).mean() < 1.5


def test_moving_object_does_not_stay_in_border():
    path = [(0, 0)] * 4 + [(16, 0)] * 12
    frames = []
    for index, position in enumerate(path):
        scene = generate_landscape() // 3
        cv2.circle(scene, (480 + 4 * index, 510), 14, (255, 255, 255), -1)
        frames += render_gray([position], scene)
    outputs = render_outputs(frames, path)
    region = np.s_[82:98, 4:14]
    assert outputs[3][region].min() > 200
    assert outputs[-1][region].max() < 130


def test_unseen_border_is_smooth_extension_and_nothing_crosses_cut():
    path = [*PAN, (16, 0), (16, 0)]
    frames = render_gray(PAN) + render_gray(path[-2:], generate_landscape(1) // 2 + 100)
    tasks = create_tasks(frames, path, cut_indices=[len(PAN)])
    outputs = render_tasks(add_lookahead(tasks))
    assert np.array_equal(outputs[: len(PAN)], render_tasks(add_lookahead(tasks[: len(PAN)])))
    assert np.array_equal(outputs[len(PAN) :], render_tasks(add_lookahead(tasks[len(PAN) :])))
    output = outputs[-1][0].astype(int)
    assert output[BORDER].min() >= frames[-1].min() - 5
    assert np.abs(np.diff(output[:, :18], axis=1)).mean() < np.abs(np.diff(output[:, 18:], axis=1)).mean()


def test_frames_ahead_fill_what_history_lacks():
    path = PAN[::-1]
    frames = render_gray(path)
    live_error, lookahead_error = (
        compute_error(render_tasks(wrap(create_tasks(frames, path)))[0][0][BORDER], frames[-1][BORDER])
        for wrap in (list, add_lookahead)
    )
    assert lookahead_error < 0.25 * live_error


def test_sharp_frame_ahead_outweighs_blurred_one():
    path = [(16, 0), (0, 0), (0, 0)]
    frames = render_gray(path)
    blurred = cv2.blur(frames[1], (1, 7))
    sharp_error, mixed_error = (
        compute_error(render_tasks(add_lookahead(create_tasks(inputs, path)))[0][0][BORDER], frames[1][BORDER])
        for inputs in (frames, [*frames[:2], blurred])
    )
    assert mixed_error - sharp_error < 0.2 * compute_error(blurred[BORDER], frames[1][BORDER])


def test_dark_outermost_lines_do_not_show():
    frames = render_gray(PAN, generate_landscape() // 2 + 100)
    for frame in frames:
        frame[:, :2] = 0
    assert render_outputs(frames, PAN)[-1].min() > 80


@pytest.mark.parametrize("seed", range(8))
def test_any_size_and_motion_keeps_uniform_frame_uniform(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, [4, 40, 200][seed % 3], 2)
    chroma_shape = ((height + 1) // 2, (width + 1) // 2)
    planes = (np.full((height, width), 90, np.uint8), *np.full((2, *chroma_shape), 150, np.uint8))
    tasks = []
    for _ in range(8):
        crop = rng.choice([0.5, 0.9, 1, 1])
        warp = rng.normal(0, 10, (2, 1)) + rng.normal(0, 1, (2, 63))
        mesh = widen_mesh(compute_safe_mesh(warp, *GRID, get_path_crop(crop, fill=True)), crop)
        assert np.abs(mesh - 0.5).max() <= 0.5 + OVERSCAN + 1e-9
        motion = Motion(rng.normal(0, 12, (2, 1)) + rng.normal(0, seed, (2, 63)), rng.choice([0.1, 1, 1]), 1 / 30)
        image = Image(planes)
        tasks.append(RenderTask(SourceFrame(image, motion, GRID), image.orient_mesh(mesh)))
    for output in render_tasks(add_lookahead(tasks) if seed % 2 else tasks):
        for actual, expected in zip(output, planes, strict=True):
            assert np.abs(actual.astype(int) - expected).max() <= 1
