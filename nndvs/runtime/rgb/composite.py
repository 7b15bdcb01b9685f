"""Compositing five frames through their meshes. The graph does the same in RGB, with far more memory."""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from nndvs.runtime.image import Image, Planes
from nndvs.runtime.mesh import compute_bend_ratio, get_identity_mesh
from nndvs.runtime.rgb.window import COMPOSITING_ORDER, FEATHER_FRACTION, MIDDLE_INDEX
from nndvs.runtime.warp import INTERPOLATION_FLAGS, Interpolation

MAX_OFFSET_FRACTION = 0.25


def composite_frames(images: Sequence[Image], meshes: np.ndarray, interpolation: Interpolation) -> Planes:
    """Return the warped middle image, with its uncovered border filled from the other `images`.

    `meshes` is [frames, rows, columns, 2], for the landscape orientation. The middle image is returned unchanged if a
    mesh is not finite, or if its own mesh could fold or has an offset of `MAX_OFFSET_FRACTION`.
    """
    middle_image = images[MIDDLE_INDEX]
    meshes = np.array([middle_image.orient_mesh(mesh) for mesh in meshes])
    offsets = meshes[MIDDLE_INDEX] - get_identity_mesh(*meshes.shape[1:3], 1)
    if not np.isfinite(meshes).all():
        return middle_image.planes
    if np.abs(offsets).max() >= MAX_OFFSET_FRACTION or compute_bend_ratio(offsets, 1) >= 1:
        return middle_image.planes
    output_planes = middle_image.warp_planes(meshes[MIDDLE_INDEX].astype(float), interpolation)
    for index, plane in enumerate(output_planes):
        source_planes = [image.planes[index] for image in images]
        for strip in _find_border_strips(meshes[MIDDLE_INDEX], *plane.shape):
            blended = _blend_strip(source_planes, meshes, strip, plane[strip], interpolation)
            plane[strip] = np.rint(blended).clip(0, middle_image.max_level)
    return output_planes


def _find_border_strips(mesh: np.ndarray, height: int, width: int) -> Iterator[tuple[slice, slice]]:
    """Return disjoint strips along the edges that hold every pixel that `mesh` samples outside its frame."""

    def get_thickness(overshoot: float, side: int) -> int:
        # The mesh may be stretched, and a pixel's center lies half a pixel inside.
        return min(side // 2, max(0, math.ceil(1.25 * overshoot * side - 0.5)))

    top = get_thickness(-mesh[0, :, 1].min(), height)
    bottom = height - get_thickness(mesh[-1, :, 1].max() - 1, height)
    left = get_thickness(-mesh[:, 0, 0].min(), width)
    right = width - get_thickness(mesh[:, -1, 0].max() - 1, width)
    strips = [(0, top, 0, width), (bottom, height, 0, width), (top, bottom, 0, left), (top, bottom, right, width)]
    return ((slice(y0, y1), slice(x0, x1)) for y0, y1, x0, x1 in strips if y0 < y1 and x0 < x1)


def _blend_strip(
    source_planes: list[np.ndarray],
    meshes: np.ndarray,
    strip: tuple[slice, slice],
    warped_middle: np.ndarray,
    interpolation: Interpolation,
) -> np.ndarray:
    height, width = source_planes[MIDDLE_INDEX].shape
    row_weights = _build_vertex_weights(strip[0], height, meshes.shape[1])
    column_weights = _build_vertex_weights(strip[1], width, meshes.shape[2])
    flags = INTERPOLATION_FLAGS[interpolation]
    blended = warped_middle.astype(np.float32)
    for index in COMPOSITING_ORDER:
        x, y = row_weights @ meshes[index].transpose(2, 0, 1) @ column_weights.T
        opacity = (1 + (0.5 - np.maximum(np.abs(x - 0.5), np.abs(y - 0.5))) / FEATHER_FRACTION).clip(0, 1)
        layer = warped_middle
        if index != MIDDLE_INDEX:
            maps = (x * width - 0.5, y * height - 0.5)
            layer = cv2.remap(source_planes[index], *maps, flags, borderMode=cv2.BORDER_REPLICATE)
        blended += opacity * (layer - blended)
    return blended


def _build_vertex_weights(pixels: slice, side: int, vertex_count: int) -> np.ndarray:
    """Return [pixels, vertex_count]: the linear interpolation weights along one axis of `side` pixels."""
    positions = (np.arange(pixels.start, pixels.stop) + 0.5) * (vertex_count - 1) / side
    return np.asarray(np.maximum(1 - np.abs(positions[:, None] - np.arange(vertex_count)), 0), np.float32)
