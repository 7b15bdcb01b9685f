"""Short sequences of frames with known camera motion: the estimator's training data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nndvs.models.grid import (
    MESH_COLUMNS,
    MESH_ROWS,
    PATCH_COLUMNS,
    PATCH_PX,
    PATCH_ROWS,
    build_lattice_px,
    get_frame_size_px,
    get_vertex_positions,
)
from nndvs.synthetic.images import sample_log_uniform
from nndvs.training import flows
from nndvs.training.flows import MAX_SHIFT_PX, NODES
from nndvs.training.imaging import apply_motion_blur, render_layer, render_opacity, sample_noise, simulate_camera
from nndvs.training.textures import Texture

_PATCHES = (np.array([1, 1j]) @ build_lattice_px(PATCH_PX).numpy()).reshape(PATCH_COLUMNS, PATCH_ROWS)
_VERTICES = (np.array([1, 1j]) @ (get_vertex_positions() * get_frame_size_px()).numpy()).reshape(MESH_ROWS, -1)


@dataclass
class FrameSequence:
    """Frames, and for each the ground truth of its motion since the frame before, in pixels."""

    frames: np.ndarray  # [frames, H, W], 0 to 255
    mesh_px: np.ndarray  # [frames, 2, VERTEX_COUNT]: the camera's motion
    camera_px: np.ndarray  # [frames, 2, PATCH_COUNT]: the same at the patches
    visible_px: np.ndarray  # [frames, 2, PATCH_COUNT]: the motion of whatever each patch shows
    is_moving: np.ndarray  # [frames, 1, 1]: False for a camera at rest
    is_continuous: np.ndarray  # [frames, 1, 1]: False at a cut, and to or from a frame that cannot be tracked
    is_cut: np.ndarray  # [frames, 1, 1]


class _Shot:
    """Composes layers over a background. The camera is at rest unless `is_moving`."""

    def __init__(
        self, rng: np.random.Generator, textures: Sequence[Texture], frame_count: int, max_pan_px: float
    ) -> None:
        self.rng = rng
        self.textures = textures
        self.frame_count = frame_count
        self.is_moving = max_pan_px > 0
        self.travel = np.zeros((frame_count, *NODES.shape), complex)
        self.camera = self.travel
        if self.is_moving:
            self.camera = flows.sample_camera_flow(rng, frame_count, max_pan_px)
            if max_pan_px == MAX_SHIFT_PX and rng.random() < 0.65:
                self.travel = flows.sample_travel_flow(rng, frame_count)
                self.camera = self.camera + flows.sample_inverse_depth(rng) * self.travel
        self.intervals: np.ndarray = np.ones((frame_count, 1, 1))
        if rng.random() < 0.12 and np.abs(self.camera).max() < MAX_SHIFT_PX / 2:  # repeated and dropped frames
            self.intervals = rng.choice(3, self.intervals.shape, p=[0.17, 0.7, 0.13])
        # A codec's motion vectors displace the image slightly, and differently in each frame.
        codec_error_px = sample_log_uniform(rng, 0.002, 0.05) * (1 if self.is_moving else 0.3)
        self.codec_error = codec_error_px * np.stack([flows.sample_smooth_flow(rng, 7, 12) for _ in self.camera])
        self.visible = self.camera
        self.background = self._trace(self.camera)
        self.frames = render_layer(rng, textures, self.background) + rng.uniform(90, 150)

    def _trace(self, flow: np.ndarray) -> np.ndarray:
        return np.asarray(flows.trace_nodes(flow * self.intervals) + self.codec_error)

    def _cover(self, layer: np.ndarray | float, outline: np.ndarray, positions: np.ndarray) -> None:
        self.frames += render_opacity(outline, positions) * (layer - self.frames)

    def add_sky(self) -> None:
        """Leave part of the frame with almost nothing to track."""
        rng = self.rng
        layer = (self.frames - 120) * sample_log_uniform(rng, 0.003, 0.1) + rng.uniform(60, 220)
        self._cover(layer, -flows.sample_band_outline(rng, rng.uniform(0.15, 0.7)), self.background)

    def fade_background(self) -> None:
        """Leave the background only faint texture, like a bare road or wall."""
        mean = self.frames.mean()
        self.frames = (self.frames - mean) * sample_log_uniform(self.rng, 0.05, 0.5) + mean

    def isolate_subject(self) -> None:
        """Leave nothing to track but one small subject."""
        rng = self.rng
        radius = sample_log_uniform(rng, 5, 45) * (1 + flows.sample_smooth_field(rng, 9, 16) * rng.choice([0, 0.25]))
        offsets = NODES - complex(rng.uniform(-70, 70), rng.uniform(-35, 35))
        self.frames = (self.frames - 120) * rng.uniform(0.1, 1) + rng.uniform(20, 230)
        outline = np.hypot(offsets.real * rng.choice([1, rng.uniform(0.4, 1.3)]), offsets.imag) - radius
        self._cover(rng.choice([rng.uniform(0, 30), rng.uniform(0, 230)]), outline, self.background)

    def add_object(self, fraction: float, is_river: bool = False) -> None:
        """Add an object that covers `fraction` of the frame. A river's outline stays with the background."""
        rng = self.rng
        kind = 0.5 if is_river else rng.random()
        if kind < 0.2 and self.travel.any():  # a near object
            flow = self.camera + self.travel * rng.uniform(0.7, 3)
        else:
            if kind > 0.72 and self.is_moving:  # the camera follows the object, or the object holds the camera
                relative = rng.uniform(0, 0.5) * flows.sample_oscillation(rng, self.frame_count, 0.1, 1)
                relative -= self.camera.mean((1, 2), keepdims=True) * rng.uniform(0.5, 1.1)
            else:
                swerve = rng.uniform(0, 0.7) ** 2 * flows.sample_oscillation(rng, self.frame_count, 0.1, 0.7)
                relative = sample_log_uniform(rng, 0.12, 4 if is_river else 15) * (flows.sample_direction(rng) + swerve)
            pulse = 1 + 0.4 * flows.sample_oscillation(rng, self.frame_count, 0.2, 1.5)
            deformation = flows.sample_smooth_flow(rng, 5, 8) * pulse + NODES * flows.sample_normal(rng) * 0.008
            flow = self.camera + relative + deformation * np.minimum(np.abs(relative), 3) * rng.uniform(0, 0.6) ** 2
        positions = self._trace(flow)
        fraction = max(fraction, 0.2) if is_river else fraction
        outline = (flows.sample_band_outline if is_river else flows.sample_object_outline)(rng, fraction)
        outline_positions = self.background if is_river else positions
        self._cover(render_layer(rng, self.textures, positions) + rng.uniform(80, 160), outline, outline_positions)
        is_covered = np.roll(flows.interpolate_field(outline, outline_positions), 1, 0) > 0
        self.visible = np.where(is_covered, flow, self.visible)

    def blur_motion(self) -> None:
        """Expose each frame for a random fraction of the interval."""
        shifts = self.camera.mean((1, 2))
        streaks = self.rng.uniform(0, 0.7) * (shifts + np.append(shifts[1:], shifts[-1])) / 2
        self.frames = np.stack([apply_motion_blur(*arguments) for arguments in zip(self.frames, streaks, strict=True)])

    def add_fixed_overlay(self) -> None:
        """Add something that is fixed to the camera: a dashboard, captions, bars or a round mask."""
        rng = self.rng
        kind = rng.choice(["dashboard", "captions", "bars", "round"], p=[0.45, 0.12, 0.18, 0.25])
        layer: np.ndarray | float = rng.uniform(0, 20 if rng.random() < 0.85 else 255)
        softness_px = 1.0
        if kind == "bars":
            is_vertical = rng.random() < 0.5
            outline = abs(NODES.real) - rng.uniform(36, 110) if is_vertical else abs(NODES.imag) - rng.uniform(45, 68)
        elif kind == "round":
            outline = np.hypot(NODES.real * rng.uniform(0.75, 1.05), NODES.imag) - rng.uniform(40, 110)
            softness_px = sample_log_uniform(rng, 1, 25) if rng.random() < 0.4 else 1
        else:
            layer = render_layer(rng, self.textures, NODES[None]) * rng.uniform(0.4, 2) + rng.uniform(50, 150)
            outline = flows.sample_band_outline(rng, rng.uniform(0.08, 0.48))
            if kind == "captions":
                height = flows.sample_smooth_field(rng, 7, 5) + abs(NODES.imag) / 30
                outline = flows.threshold_field(height, rng.uniform(0.02, 0.12))
        self._cover(layer, outline / softness_px, NODES[None])
        self.visible = np.where(outline > 0, 0, self.visible)

    def finish(self) -> FrameSequence:
        """Return the frames as a camera records them, with their ground truth."""

        def sample_flow(flow: np.ndarray, points: np.ndarray) -> np.ndarray:
            values = np.stack([flows.interpolate_field(field, points) for field in flow * self.intervals])
            return flows.split_complex(values.reshape(self.frame_count, -1)).transpose(0, 2, 1)

        shape = (self.frame_count, 1, 1)
        return FrameSequence(
            frames=simulate_camera(self.rng, self.frames),
            mesh_px=sample_flow(self.camera, _VERTICES),
            camera_px=sample_flow(self.camera, _PATCHES),
            visible_px=sample_flow(self.visible, _PATCHES),
            is_moving=np.full(shape, self.is_moving),
            is_continuous=np.ones(shape, bool),
            is_cut=np.zeros(shape, bool),
        )


def render_shot(
    rng: np.random.Generator, textures: Sequence[Texture], frame_count: int, foreground_fraction: float | None = None
) -> FrameSequence:
    """Render `frame_count` continuous frames from `textures`.

    Args:
        foreground_fraction: If set, the scene is a background and one moving object that covers this fraction of the
            frame. By default the scene is random, and may be a difficult one.
    """
    is_random = foreground_fraction is None
    kind = rng.random()
    has_small_subject = is_random and kind < 0.07
    shot = _Shot(rng, textures, frame_count, 3 if has_small_subject else 0 if kind > 0.85 else MAX_SHIFT_PX)
    if has_small_subject:
        shot.isolate_subject()
    else:
        if rng.random() < 0.2:
            shot.add_sky()
        object_count = rng.choice(3, p=[0.42, 0.38, 0.2])
        for fraction in rng.uniform(0.04, 0.5, object_count) if is_random else filter(None, [foreground_fraction]):
            shot.add_object(
                fraction * (0.6 if is_random and object_count > 1 else 1), is_random and rng.random() < 0.35
            )
    if rng.random() < 0.5:
        shot.blur_motion()
    if is_random and not has_small_subject and rng.random() < 0.22:
        shot.add_fixed_overlay()
    return shot.finish()


def render_ambiguous_shot(rng: np.random.Generator, textures: Sequence[Texture], frame_count: int) -> FrameSequence:
    """Render a shot in which something other than the background suggests a camera motion of its own."""
    kind = rng.random()
    shot = _Shot(rng, textures, frame_count, 0 if kind < 0.35 else 6)
    if kind < 0.45:
        shot.fade_background()
        for _ in range(rng.integers(1, 3)):
            shot.add_object(sample_log_uniform(rng, 0.02, 0.3))
    else:
        if rng.random() < 0.4:
            shot.add_sky()
        if kind < 0.78:
            shot.add_object(rng.uniform(0.25, 0.45), is_river=True)
        else:
            shot.add_fixed_overlay()
    return shot.finish()


def render_sequence(rng: np.random.Generator, textures: Sequence[Texture], frame_count: int) -> FrameSequence:
    """Render a random shot, which may have a cut, a flash, a covered lens or a blank frame."""
    sequence = render_shot(rng, textures, frame_count)
    kind = rng.random()
    index = int(rng.integers(1, frame_count))
    if kind < 0.14:
        for name, values in vars(render_shot(rng, textures, frame_count)).items():
            getattr(sequence, name)[index:] = values[index:]
        sequence.is_continuous[index] = False
        sequence.is_cut[index] = True
    elif kind < 0.24:
        start = index - int(rng.integers(2))
        stop = start + int(rng.integers(1, 4))
        sequence.frames[start:stop] = _obscure_frames(rng, sequence.frames[start:stop])
        sequence.is_continuous[start : stop + 1] = False
    return sequence


def _obscure_frames(rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
    """Return a blank frame, a saturated flash or a finger on the lens in place of each of `frames`."""
    kind = rng.random()
    if kind < 0.3:
        frames = np.stack([np.minimum(frame * (300 / max(np.quantile(frame, 0.02), 5)), 255) for frame in frames])
    else:
        frames = np.full_like(frames, np.clip(rng.uniform(-60, 315), 0, 255))
    if kind > 0.7:
        outlines = (flows.sample_smooth_field(rng, 3, 4) * 0.2 for _ in frames)
        shading = np.concatenate([render_opacity(outline, NODES[None]) for outline in outlines])
        frames = shading * sample_log_uniform(rng, 5, 120)
    noise = sample_noise(rng, frames.shape) * sample_log_uniform(rng, 0.2, 4) * (rng.random() < 0.6)
    return np.asarray((frames + noise).clip(0, 255))


def flip_sequence(rng: np.random.Generator, sequence: FrameSequence) -> FrameSequence:
    """Return `sequence` mirrored left to right, with probability 0.5, and inverted with probability 0.25."""
    if rng.random() < 0.25:
        sequence = replace(sequence, frames=255 - sequence.frames)
    if rng.random() < 0.5:
        return sequence

    def mirror_flow(flow: np.ndarray, shape: tuple[int, int], axis: int) -> np.ndarray:
        return np.flip(flow.reshape(-1, 2, *shape), axis).reshape(flow.shape) * np.float32([[-1], [1]])

    return replace(
        sequence,
        frames=sequence.frames[:, :, ::-1],
        mesh_px=mirror_flow(sequence.mesh_px, (MESH_ROWS, MESH_COLUMNS), 3),
        camera_px=mirror_flow(sequence.camera_px, (PATCH_COLUMNS, PATCH_ROWS), 2),
        visible_px=mirror_flow(sequence.visible_px, (PATCH_COLUMNS, PATCH_ROWS), 2),
    )
