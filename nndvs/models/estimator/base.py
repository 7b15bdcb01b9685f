"""The interface of an estimator: its contract with the host, and its results."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nndvs.bundle.signals import CUT_MOTION
from nndvs.models.estimator.fit import MeshFit
from nndvs.models.estimator.mask import Support
from nndvs.models.estimator.matcher import CoarseMatcher, Descriptors
from nndvs.models.estimator.windows import SearchWindows
from nndvs.models.grid import (
    FRAME_HEIGHT,
    FRAME_WIDTH,
    PATCH_COLUMNS,
    PATCH_COUNT,
    PATCH_ROWS,
    get_frame_size_px,
    register_constants,
)

MAX_MOTION_PX = 64.0
# After the camera stops, its motion is reported for this long, and then faded out over as long again.
SETTLING_FRAMES = 40
ZERO_CONFIDENCE_LOGIT = -2.25
# A false cut makes the output jump, so a cut needs a probability of 0.8.
MIN_CUT_LOGIT = 1.4


@dataclass
class Stage:
    """What one stage computed, for the training losses. Each field is [N, 1, k, PATCH_COUNT]."""

    flow_px: Tensor
    structure_tensor: Tensor
    inlier_logit: Tensor
    fitted_px: Tensor
    next_start_px: Tensor  # where the next stage starts to track


@dataclass
class Estimate:
    """One frame's result. Scalars are [N, 1, 1, 1]."""

    mesh_px: Tensor  # [N, 1, 2, VERTEX_COUNT]
    pair_mesh_px: Tensor  # the same, before the previous frame's residuals correct it
    confidence_logit: Tensor
    confidence: Tensor
    motion_logit: Tensor  # positive if the camera moves
    stages: list[Stage]
    state: tuple[Tensor, ...]  # the subclass's own
    cut_logit: Tensor | None = None  # positive if the frames show two different scenes


def compute_confidence(logit: Tensor) -> Tensor:
    """Below a probability of 0.1 the motion is noise (a cut, a blank frame), and from 0.35 it is trusted in full."""
    return (logit.sigmoid() * 4 - 0.4).clamp(0, 1)


class Estimator(nn.Module, ABC):
    """Descriptors match patches coarsely and Lucas-Kanade refines them. After each stage, a mask network weights the
    patches for a least-squares fit. `forward` is the exported step.
    """

    percent_per_px: Tensor
    isotropic_tensor: Tensor

    def __init__(
        self,
        descriptors: Descriptors,
        windows: SearchWindows,
        fit: MeshFit,
        frame_shape: tuple[int, int],
        state_shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        """`frame_shape` is that of an encoded frame, and `state_shapes` lists the subclass's own state."""
        super().__init__()
        self.descriptors = descriptors
        self.matcher = CoarseMatcher(descriptors.describe.out_channels)
        self.windows = windows
        self.support = Support()
        self.fit = fit
        self.state_shapes = {
            "frame": (1, 1, *frame_shape),
            "descriptors": (1, descriptors.describe.out_channels, PATCH_COLUMNS, PATCH_ROWS),
            **state_shapes,
            "motion_score": (1, 1, 1, 1),
        }
        self.state_pairs = tuple((f"next_{name}", f"previous_{name}") for name in self.state_shapes)
        self.input_names = ("frame", *(target for _, target in self.state_pairs))
        self.output_names = ("motion", "confidence", *(source for source, _ in self.state_pairs))
        register_constants(
            self,
            percent_per_px=100 / get_frame_size_px()[None, None],
            isotropic_tensor=torch.tensor([0.5, 0.0, 0.5]).view(1, 1, 3, 1).repeat(1, 1, 1, PATCH_COUNT),
        )

    def make_example_inputs(self) -> tuple[Tensor, ...]:
        """Return zeros for each of `input_names`."""
        return tuple(torch.zeros(shape) for shape in ((1, 1, FRAME_HEIGHT, FRAME_WIDTH), *self.state_shapes.values()))

    def forward(self, frame: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """Map `input_names` to `output_names`."""
        return self.run_step(frame, *state)[0]

    def run_step(self, frame: Tensor, *state: Tensor) -> tuple[tuple[Tensor, ...], Estimate]:
        """Return the outputs of `forward` for `frame`, in gray levels from 0 to 255, and the estimate behind them."""
        previous_frame, queries, *subclass_state, previous_score = state
        frame, keys = self.encode_frame(frame)
        estimate = self.estimate_motion(previous_frame, queries, frame, keys, *subclass_state)
        # A tripod gets no motion at all, or the smoother would accumulate the noise. The score is 0 for a camera at
        # rest, and from 1 to 2 for one that moves.
        motion = estimate.mesh_px * self.percent_per_px * estimate.confidence
        decayed_score = (previous_score - 1 / SETTLING_FRAMES).relu()
        score = torch.maximum(decayed_score, self.score_motion(estimate.motion_logit, motion)).clamp(max=2)
        motion = motion * score.clamp(max=1)
        if estimate.cut_logit is not None:
            margin = torch.minimum(
                estimate.cut_logit - MIN_CUT_LOGIT, ZERO_CONFIDENCE_LOGIT - estimate.confidence_logit
            )
            is_cut = (margin.detach() * 64).relu().clamp(max=1)
            motion = motion + is_cut * CUT_MOTION
            score = score - score * is_cut
        queries = self.matcher.select_queries(keys)
        return (motion, estimate.confidence, frame, queries, *estimate.state, score), estimate

    def score_motion(self, motion_logit: Tensor, motion: Tensor) -> Tensor:
        """Return one frame's evidence that the camera moves: none at 0, and enough at 1. `motion` is in percent."""
        return motion_logit

    def estimate_sequences(self, frames: Tensor) -> list[Estimate]:
        """Return an estimate for each frame but the first of `frames` [N, frames, FRAME_HEIGHT, FRAME_WIDTH]."""
        frame, keys = self.encode_frame(frames[:, :1])
        zeros = [frame.new_zeros(len(frame), *shape[1:]) for shape in list(self.state_shapes.values())[2:]]
        state = [frame, self.matcher.select_queries(keys), *zeros]
        estimates = []
        for frame in frames[:, 1:].split(1, 1):  # type: ignore[no-untyped-call]
            (_, _, *state), estimate = self.run_step(frame, *state)
            estimates.append(estimate)
        return estimates

    @abstractmethod
    def round_weights(self) -> None:
        """Round freshly loaded weights in place, so that the exports' precisions change them as little as possible."""

    @abstractmethod
    def encode_frame(self, frame: Tensor) -> tuple[Tensor, Tensor]:
        """Return the frame as the tracker reads it, and its keys."""

    @abstractmethod
    def estimate_motion(
        self, previous_frame: Tensor, queries: Tensor, frame: Tensor, keys: Tensor, *state: Tensor
    ) -> Estimate:
        """Estimate the motion between two encoded frames, given the subclass's own `state`."""
