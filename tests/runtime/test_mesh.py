from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nndvs.geometry import compute_vertex_weights
from nndvs.runtime.mesh import compute_safe_mesh, get_identity_mesh
from nndvs.runtime.warp import warp_plane
from tests.scenes import generate_landscape

ROWS = 7
COLUMNS = 9
SHAPE = (2, ROWS * COLUMNS)
warps = st.one_of(
    arrays(np.float32, SHAPE, elements=st.floats(width=32)),
    arrays(np.float32, SHAPE, elements=st.floats(-12, 12, width=32)),
    st.builds(lambda seed, size: np.random.default_rng(seed).normal(0, size, SHAPE), st.integers(0), st.floats(0, 30)),
)


@pytest.fixture(params=["remap", "cells"])
def warp_method(request, monkeypatch):
    """Select one method for planes of every size."""
    monkeypatch.setattr("nndvs.runtime.warp.MAX_REMAP_PX", np.inf if request.param == "remap" else 0)


def compute_corner_cross_products(mesh):
    corners = [mesh[:-1, :-1], mesh[:-1, 1:], mesh[1:, 1:], mesh[1:, :-1]]
    edges = [corners[(index + 1) % 4] - corners[index] for index in range(4)]
    return np.array([np.linalg.det(np.stack([edges[index - 1], edges[index]], -2)) for index in range(4)])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(warps, st.floats(0.5, 1))
def test_safe_mesh_is_inside_source_and_convex(warp, crop):
    mesh = compute_safe_mesh(warp, ROWS, COLUMNS, crop)
    assert mesh.min() >= 0
    assert mesh.max() <= 1
    assert compute_corner_cross_products(mesh).min() > 0


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(warps, st.floats(0.5, 1), st.integers(1, 50), st.integers(1, 50), st.sampled_from(["linear", "cubic"]))
def test_warp_never_samples_outside_source(warp_method, warp, crop, width, height, interpolation):
    padded = np.zeros((height + 8, width + 8), np.uint8)
    source = padded[4:-4, 4:-4]
    source[:] = 200
    output = warp_plane(source, compute_safe_mesh(warp, ROWS, COLUMNS, crop), interpolation)
    assert (output == 200).all()


def test_warp_within_margin_is_unchanged():
    warp = np.repeat([[2.0], [-3.0]], ROWS * COLUMNS, 1)
    offsets = compute_safe_mesh(warp, ROWS, COLUMNS, 0.9) - get_identity_mesh(ROWS, COLUMNS, 0.9)
    assert offsets == pytest.approx(np.broadcast_to([0.02, -0.03], offsets.shape))


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
def test_identity_mesh_preserves_image(warp_method, interpolation):
    image = generate_landscape()[:121, :161]
    assert (warp_plane(image, get_identity_mesh(ROWS, COLUMNS, 1.0), interpolation) == image).all()


def test_homography_mesh_matches_warp_perspective(monkeypatch):
    monkeypatch.setattr("nndvs.runtime.warp.MAX_REMAP_PX", 0)
    image = generate_landscape()[:360, :640]
    size = np.array([640, 360])
    homography = np.array([[0.88, 0.02, 30], [-0.015, 0.9, 22], [1e-5, 2e-5, 1]])
    vertices_px = get_identity_mesh(ROWS, COLUMNS, 1.0) * size - 0.5
    mesh = (cv2.perspectiveTransform(vertices_px, homography) + 0.5) / size
    expected = cv2.warpPerspective(image, homography, (640, 360), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    assert cv2.absdiff(warp_plane(image, mesh), expected).max() <= 1


def generate_mesh(seed):
    return compute_safe_mesh(np.random.default_rng(seed).normal(1, 0.05, SHAPE), ROWS, COLUMNS, 0.9)


def test_small_plane_interpolates_mesh_bilinearly():
    image = generate_landscape()[:121, :163]
    size = np.array([163, 121])
    mesh = generate_mesh(0)
    centers = (np.stack(np.meshgrid(*map(np.arange, size)), -1).reshape(-1, 2) + 0.5) / size
    positions = compute_vertex_weights(centers, (ROWS, COLUMNS)) @ mesh.reshape(-1, 2) * size - 0.5
    expected = cv2.remap(image, positions.reshape(121, 163, 2).astype(np.float32), None, cv2.INTER_LINEAR)
    assert cv2.absdiff(warp_plane(image, mesh), expected).max() <= 1


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_both_methods_agree_with_padding_and_output_size(monkeypatch, channel_count, interpolation):
    image = cv2.merge([generate_landscape()[index : index + 190, :331, 0] for index in range(channel_count)])
    arguments = (image, generate_mesh(0), interpolation, (5, 9), (251, 143))
    remapped = warp_plane(*arguments)
    monkeypatch.setattr("nndvs.runtime.warp.MAX_REMAP_PX", 0)
    assert remapped.shape == (143, 251, *image.shape[2:])
    assert cv2.PSNR(remapped, warp_plane(*arguments)) > 48


def test_concurrent_warps_share_no_memory(warp_method):
    images = [generate_landscape()[: 100 + 10 * index, :200] for index in range(16)]
    meshes = [generate_mesh(seed) for seed in range(len(images))]
    expected = [warp_plane(image, mesh).copy() for image, mesh in zip(images, meshes, strict=True)]
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(warp_plane, images, meshes))
    assert all(map(np.array_equal, actual, expected))
