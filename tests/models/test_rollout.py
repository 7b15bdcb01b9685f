import torch
from torch import nn

from nndvs.models.smoothers import rollout
from nndvs.models.smoothers.base import Smoother


class Integrator(Smoother):
    """Multiplies its state by `aspect` at each frame, so an episode with an aspect above 1 is unstable."""

    window = 1
    input_names = (*Smoother.input_names, "state")
    output_names = ("warp", "next_state")
    state_pairs = (("next_state", "state"),)

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def make_initial_state(self):
        return (torch.zeros(1, 1, 2, 63),)

    def forward(self, motions, confidences, intervals, crop, aspect, state):
        return state.clone(), state * aspect + self.gain * motions


def compute_gradient(feedback_gains):
    model = Integrator()
    ones = torch.ones(len(feedback_gains), 20, 1, 1)
    batch = {
        "motions": ones.expand(-1, -1, 2, 63),
        "confidences": ones,
        "intervals": ones,
        "crop": ones[:, :1],
        "aspect": torch.tensor(feedback_gains).view(-1, 1, 1, 1),
    }
    rollout.roll_out(model, batch).mean().backward()
    return model.gain.grad.item()


def test_clips_gradient_of_unstable_episode(monkeypatch):
    stable = compute_gradient([0.5, 0.5, 0.5])
    assert stable < compute_gradient([0.5, 0.5, 2.0]) < rollout.MAX_GRADIENT_OVER_MEDIAN * stable
    monkeypatch.setattr(rollout, "MAX_GRADIENT_OVER_MEDIAN", 1e15)
    assert compute_gradient([0.5, 0.5, 2.0]) > 1000 * stable
