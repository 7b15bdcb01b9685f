"""The interface of a path smoother. `nndvs.bundle.architectures` registers the implementations."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from nndvs.models.grid import MESH_COLUMNS, MESH_ROWS, VERTEX_COUNT
from nndvs.models.smoothers.modes import MeshAlgebra


class Smoother(nn.Module):
    """Maps a window of motions to one frame's warp. `forward` takes `input_names` and returns `output_names`.

    A recurrent smoother appends its state to `input_names`, in the order of `state_pairs`.

    The "rollout" trainer constructs its class with `lookahead`, and the "supervised" trainer needs a `UNetSmoother`.

    Attributes:
        name: Its key in the registry.
        config: Its constructor arguments, which weights files store.
        window: The number of motions that it sees.
        lookahead: How many of those are later than the frame that it warps.
        state_pairs: The (output, input) names of each tensor that the host feeds back.
        training_config: Further constructor arguments for a new network in the "rollout" trainer.
        training_grid: The rows and columns of the mesh on which that trainer runs it, by replacing `algebra`.
    """

    input_names: tuple[str, ...] = ("motions", "confidences", "intervals", "crop", "aspect")
    output_names: tuple[str, ...] = ("warp",)
    state_pairs: tuple[tuple[str, str], ...] = ()
    name: str
    config: Mapping[str, object]
    window: int
    lookahead = 0
    training_config: ClassVar[Mapping[str, int]] = {}
    training_grid = (MESH_ROWS, MESH_COLUMNS)

    def __init__(self) -> None:
        super().__init__()
        self.algebra = MeshAlgebra()

    @property
    def current_index(self) -> int:
        """The index in the window of the motion into the frame that is warped."""
        return self.window - 1 - self.lookahead

    def make_initial_state(self) -> tuple[Tensor, ...]:
        """Return the state inputs for the first frame, with batch size 1."""
        return ()

    def make_example_inputs(self) -> tuple[Tensor, ...]:
        """Return zeros for each of `input_names`, with batch size 1."""
        shapes = [(self.window, 2, VERTEX_COUNT), (self.window, 1, 1), (self.window, 1, 1), (1, 1, 1), (1, 1, 1)]
        return (*(torch.zeros(1, *shape) for shape in shapes), *self.make_initial_state())

    def get_quantizable_weights(self) -> list[Tensor]:
        """Return the weights of the convolutions that may become int8. A ReLU6 must follow each of them.

        If there are none, quantization applies to the estimator instead.
        """
        return []

    def upgrade(self, config: Mapping[str, int]) -> "Smoother":
        """Return a network with these weights for fine-tuning. `config` is `training_config` and "lookahead"."""
        return self

    def round_weights(self) -> None:
        """Round freshly loaded weights in place, so that every precision runs the same values."""
