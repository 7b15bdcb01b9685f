import cv2
import numpy as np
import pytest
from pytest import approx

from nndvs.bundle.reader import Bundle
from nndvs.evaluation.tracking import track_points
from nndvs.runtime.downsample import downsample_frame
from nndvs.runtime.image import Image
from nndvs.runtime.mesh import compute_safe_mesh
from nndvs.synthetic.clip import generate_frames
from nndvs.validation.closed_loop import (
    CROP,
    Clip,
    compute_mesh_error,
    convert_to_pixels,
    find_first_failing_frame,
    generate_clip,
    run_closed_loop,
)
from nndvs.validation.tolerances import TOLERANCE_PX
from tests.validation.resize import downsample_with_mipmaps


def create_meshes(x_px, y_px=0):
    """Return meshes that are translated on each frame by these pixels at 1080p."""
    return np.stack(np.broadcast_arrays(x_px / 19.2, y_px / 10.8), 1)[..., None].repeat(63, 2)


def compute_offset_error(x_px, y_px=0):
    meshes = create_meshes(x_px, y_px)
    return compute_mesh_error(meshes, np.zeros_like(meshes))


def test_error_is_distance_in_pixels_at_1080p():
    error = compute_offset_error(np.full(40, 3.0), np.full(40, 4.0))
    assert (error.mean_px, error.p99_px, error.max_px, error.jitter_px, error.drift_px) == approx((5, 5, 5, 0, 0))


def test_oscillating_error_fails_only_on_jitter():
    error = compute_offset_error(0.1 * (-1) ** np.arange(40))
    assert error.jitter_px == approx(0.4)
    assert error.describe_violations(0.5) == ["added jitter 0.4 px (tolerance 0.2)"]


def test_growing_error_fails_only_on_drift():
    assert compute_offset_error(np.linspace(0, 0.4, 10_000)).describe_violations(0.5) == [
        "drift 0.3 px (tolerance 0.05)"
    ]
    assert compute_offset_error(np.full(10_000, 0.4)).is_within(0.5)


@pytest.mark.parametrize(
    "offsets_px",
    [
        pytest.param(np.full(3000, 0.6), id="p99"),
        pytest.param(0.3 * (-1) ** np.arange(3000), id="jitter"),
        pytest.param(np.full(3000, 0.1), id="drift"),
    ],
)
def test_finds_first_failing_frame(offsets_px):
    meshes = create_meshes(np.where(np.arange(3000) < 1700, 0, offsets_px))
    assert len(compute_mesh_error(meshes, 0 * meshes).describe_violations(0.5)) >= 1
    assert find_first_failing_frame(meshes, 0 * meshes, 0.5) == 1700


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_non_finite_value_fails(value):
    actual = np.zeros((300, 2, 63))
    actual[150, 0, 0] = value
    assert not compute_mesh_error(actual, np.zeros_like(actual)).is_within(1)


def test_looped_clip_is_continuous_with_increasing_timestamps():
    looped = Clip([0, 1, 2], [5.0, 5.1, 5.3]).loop_to_length(7)
    assert looped.frames == [0, 1, 2, 1, 0, 1, 2]
    assert np.diff(looped.timestamps_s) == approx([0.1, 0.2, 0.2, 0.1, 0.1, 0.2])


def test_error_does_not_grow_over_10000_frames(bundles):
    """PyTorch would take minutes, so the reference is the fp32 bundle, which its export compares with it."""
    fp32_graphs = Bundle.open(bundles("tflite", "fp32")).load()
    fp16_graphs = Bundle.open(bundles("tflite", "fp16")).load()
    clip = generate_clip(fp32_graphs.contract.frame_size).loop_to_length(10_000)
    expected = run_closed_loop(fp32_graphs, clip).warps
    assert np.abs(convert_to_pixels(expected[-500:])).max() > 10
    error = compute_mesh_error(run_closed_loop(fp16_graphs, clip).warps, expected)
    assert error.describe_violations(TOLERANCE_PX["fp16"]) == []


def measure_jitter(grays):
    """Return the corners' mean acceleration. Each is tracked forward and backward, so redetection adds none."""
    accelerations = []
    for before, gray, after in zip(grays, grays[1:], grays[2:], strict=False):
        corners = cv2.goodFeaturesToTrack(gray, 150, 0.01, 20)[:, 0]
        ends = sum(track_points(gray, other, corners, levels=4)[0] for other in (before, after))
        accelerations.append(np.median(np.linalg.norm(ends - 2 * corners, axis=1)))
    return np.mean(accelerations)


@pytest.mark.parametrize("size", [(1280, 720), (1920, 1080)])
def test_mipmap_downsampling_adds_under_5_percent_jitter(bundles, size):
    graphs = Bundle.open(bundles("onnx", "fp32")).load()
    contract = graphs.contract
    grays = [cv2.resize(rgb[..., 1], size, interpolation=cv2.INTER_CUBIC) for rgb in generate_frames(90, 960, 540)]
    inputs = [cv2.resize(gray, (640, 360), interpolation=cv2.INTER_AREA) for gray in grays]

    def measure_output_jitter(resize):
        clip = Clip([resize(gray, *contract.frame_size) for gray in grays], np.arange(len(grays)) / 30)
        warps = run_closed_loop(graphs, clip).warps
        meshes = (compute_safe_mesh(warp, contract.mesh_rows, contract.mesh_columns, CROP) for warp in warps)
        return measure_jitter([Image((gray,)).warp_planes(mesh)[0] for gray, mesh in zip(inputs, meshes, strict=True)])

    reference = measure_output_jitter(downsample_frame)
    assert reference < 0.8 * measure_jitter(inputs)
    # Only an increase is a fault. Mipmaps alias less than the reference resize, so their jitter can be lower.
    assert measure_output_jitter(downsample_with_mipmaps) < 1.05 * reference
