"""The single graph with its state in a mutable buffer, which coremltools converts to Core ML's own state."""

import torch
from torch import Tensor

from nndvs.models.single_graph import SingleGraphNetwork


class StatefulNetwork(SingleGraphNetwork):
    """`network` without its last input and its last output, which are the state. Its layers keep their names."""

    previous_state: Tensor

    def __init__(self, network: SingleGraphNetwork) -> None:
        super().__init__(network.estimator, network.smoother)
        self.input_names = network.input_names[:-1]
        self.output_names = network.output_names[:-1]
        self.register_buffer("previous_state", torch.zeros(self.layout.shape))

    def make_example_inputs(self) -> tuple[Tensor, ...]:
        return super().make_example_inputs()[:-1]

    def forward(self, frame: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        *outputs, next_state = super().forward(frame, *inputs, self.previous_state)
        if torch.compiler.is_exporting():  # A call that only finds the output shapes leaves the state at zero.
            self.previous_state.copy_(next_state)
        return tuple(outputs)
