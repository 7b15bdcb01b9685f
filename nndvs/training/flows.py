"""Random motion of the camera and of objects over a few frames, and outlines for them, as fields over the frame.

Points and flows are complex numbers, x + iy, in pixels from the frame's center. A field has one value at each of
NODES. A flow is [frames, *NODES.shape]: how far the point at each node of the frame before moved.
"""

import cv2
import numpy as np

from nndvs.models.grid import FRAME_HEIGHT, FRAME_WIDTH
from nndvs.synthetic.images import sample_log_uniform

MAX_SHIFT_PX = 0.115 * FRAME_WIDTH
NODE_STEP_PX = 4
_FIRST_NODE = complex(NODE_STEP_PX - FRAME_WIDTH, NODE_STEP_PX - FRAME_HEIGHT) / 2
NODES = _FIRST_NODE + np.arange(0, FRAME_WIDTH, NODE_STEP_PX) + 1j * np.arange(0, FRAME_HEIGHT, NODE_STEP_PX)[:, None]
_UNIT_NODES = NODES / (FRAME_WIDTH / 2)


def sample_normal(rng: np.random.Generator) -> complex:
    """Return a complex number whose parts have unit variance."""
    return complex(*rng.normal(size=2))


def sample_direction(rng: np.random.Generator) -> complex:
    """Return a complex number of unit length."""
    return complex(np.exp(2j * np.pi * rng.random()))


def split_complex(points: np.ndarray) -> np.ndarray:
    """Return the x and y of `points` on a new last axis, in float32."""
    return np.ascontiguousarray(points, np.complex64)[..., None].view(np.float32)


def sample_oscillation(
    rng: np.random.Generator, frame_count: int, min_rate: float = 0.12, max_rate: float = 3.0
) -> np.ndarray:
    """Return a complex signal [frames, 1, 1] whose parts have unit variance. Rates are in radians a frame."""
    rates = np.exp(rng.uniform(np.log(min_rate), np.log(max_rate), 6))
    gains = rates ** rng.uniform(-1.2, 0)
    phases = np.outer(np.arange(frame_count), rates)
    waves = np.cos(phases) * rng.normal(size=(2, 1, 6)) + np.sin(phases) * rng.normal(size=(2, 1, 6))
    x, y = waves @ gains / np.linalg.norm(gains)
    return np.asarray(x + 1j * y)[:, None, None]


def sample_smooth_field(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Return a field that interpolates `rows` x `columns` normal values."""
    return cv2.resize(rng.normal(size=(rows, columns)), NODES.shape[::-1], interpolation=cv2.INTER_CUBIC)


def sample_smooth_flow(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Return a complex `sample_smooth_field`."""
    return np.asarray(sample_smooth_field(rng, rows, columns) + 1j * sample_smooth_field(rng, rows, columns))


def interpolate_field(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the real or complex `field` at `points`. Beyond the outer nodes it is constant."""
    coordinates = split_complex((points - _FIRST_NODE) / NODE_STEP_PX).reshape(-1, points.shape[-1], 2)
    values = cv2.remap(split_complex(field), coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    result = values.view(np.complex64).reshape(points.shape)
    return result if np.iscomplexobj(field) else result.real


def trace_nodes(flow: np.ndarray) -> np.ndarray:
    """Return where the point at each node of each frame is in the last frame."""
    positions = np.broadcast_to(NODES, flow.shape).copy()
    for index in range(1, len(flow)):
        positions[:index] += interpolate_field(flow[index], positions[:index])
    return positions


def sample_camera_flow(rng: np.random.Generator, frame_count: int, max_pan_px: float) -> np.ndarray:
    """Return the flow of distant points: shake and pan about three axes, zoom, lens distortion and rolling shutter."""
    x = _UNIT_NODES.real
    y = _UNIT_NODES.imag
    amplitude = sample_log_uniform(rng, 0.04, 10)
    pan = sample_log_uniform(rng, 0.1, max_pan_px) * sample_direction(rng) if rng.random() < 0.6 else 0
    shift = amplitude * sample_oscillation(rng, frame_count) + pan
    shift *= np.minimum(MAX_SHIFT_PX / np.abs(shift), 1)
    similarity = amplitude * sample_oscillation(rng, frame_count)
    roll = similarity.real * sample_log_uniform(rng, 0.0005, 0.006) + rng.normal(0, 0.025) * (rng.random() < 0.08)
    zoom = similarity.imag * 0.0005 + rng.normal(0, 0.02 if rng.random() < 0.07 else 0.002 * rng.random())
    stretch = 1 if rng.random() < 0.6 else rng.uniform(0.6, 1.2)  # other aspect ratios are stretched to 16:9
    flow = shift + zoom * NODES + roll.clip(-0.08, 0.08) * (1j * NODES.real * stretch - NODES.imag / stretch)
    flow += rng.uniform(0, 0.7) ** 2 * _UNIT_NODES * (x * shift.real + y * shift.imag)
    if rng.random() < 0.15:
        flow -= shift * rng.uniform(0, 0.25) * (x * x + y * y - 0.4)  # barrel distortion
    row = y if rng.random() < 0.85 else 0.56 * x
    wobble = row * sample_oscillation(rng, frame_count, 0.8)
    wobble += 0.7 * (row * row - 0.1) * sample_oscillation(rng, frame_count, 0.8)
    if rng.random() < 0.2:
        vibration = np.cos(row * rng.uniform(2, 8) + rng.uniform(0, 7, (frame_count, 1, 1)))
        wobble += 0.2 * vibration * sample_oscillation(rng, frame_count, 1.5)
    return np.asarray(flow + wobble * min(amplitude, 3) * rng.uniform(0, 0.7) ** 2)


def sample_travel_flow(rng: np.random.Generator, frame_count: int) -> np.ndarray:
    """Return the flow that the camera's translation adds to points of unit inverse depth."""
    sway = 0.3 * rng.random() * sample_oscillation(rng, frame_count, 0.15, 1)
    speed = sample_log_uniform(rng, 0.05, 3.5)
    return np.asarray(speed * (0.5 * sample_normal(rng) + rng.normal() * _UNIT_NODES + sway))


def sample_inverse_depth(rng: np.random.Generator) -> np.ndarray:
    """Return the inverse depth of a ground plane, walls and smooth shapes."""
    x = _UNIT_NODES.real
    horizon = rng.uniform(-0.3, 0.3) + rng.normal(0, 0.15) * x
    inverse_depth = np.maximum(_UNIT_NODES.imag - horizon, 0) * rng.uniform(0, 2)
    for side in (x, -x):
        if rng.random() < 0.2:
            inverse_depth += np.maximum(side - rng.uniform(-0.1, 0.6), 0) * rng.uniform(0, 1.3)
    if rng.random() < 0.6:
        inverse_depth += np.maximum(sample_smooth_field(rng, 4, 6), 0) * rng.uniform(0, 0.5)
    return np.asarray(inverse_depth)


def sample_band_outline(rng: np.random.Generator, fraction: float) -> np.ndarray:
    """Return the outline of a band, mostly along the bottom. An outline is a distance in pixels, positive inside."""
    angle = 0 if rng.random() < 0.7 else rng.integers(4) * np.pi / 2
    height = (NODES * np.exp(1j * (angle + rng.normal(0, 0.2) * (rng.random() < 0.6)))).imag / 50
    if rng.random() < 0.2:
        height = -np.abs(height - rng.normal(0, 0.5))
    roughness = rng.uniform(0, 0.2) if rng.random() < 0.6 else 0.002
    return threshold_field(height + roughness * sample_smooth_field(rng, 3, 5), fraction)


def sample_object_outline(rng: np.random.Generator, fraction: float) -> np.ndarray:
    """Return the outline of one object or a crowd that covers `fraction` of the frame."""
    noise = sample_smooth_field(rng, 5, 8)
    if rng.random() < 0.25:
        return threshold_field(noise + 2 * sample_smooth_field(rng, 9, 16) + NODES.imag / 40 * rng.random(), fraction)
    offsets = NODES - complex(rng.normal(0, 0.65 - 0.7 * fraction) * 128, rng.normal(0.2, 0.35) * 72)
    return threshold_field(0.17 * noise - np.hypot(offsets.real * rng.uniform(0.7, 1.8), offsets.imag) / 50, fraction)


def threshold_field(height: np.ndarray, fraction: float) -> np.ndarray:
    """Return the outline of the `fraction` of the frame where `height` is greatest."""
    slope = sum(np.abs(np.diff(height, axis=axis)).mean() for axis in (0, 1)) / NODE_STEP_PX
    return np.asarray((height - np.quantile(height, 1 - fraction)) / slope)
