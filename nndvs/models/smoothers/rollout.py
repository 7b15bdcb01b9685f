"""Run a smoother over whole motion sequences in torch, for training and calibration."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from nndvs.models.smoothers.base import Smoother

MAX_GRADIENT_OVER_MEDIAN = 5


def roll_out(model: Smoother, batch: Mapping[str, Tensor]) -> Tensor:
    """Return the warps [episodes, frames, 2, vertices], with the motion buffer filled and flushed as in a host.

    `batch` holds "motions" [episodes, frames, 2, vertices], "confidences" and "intervals" [episodes, frames, 1, 1],
    and "crop" and "aspect" [episodes, 1, 1, 1]. An entry with the name of a state input, such as "smoothness", is
    its value on every frame.
    """
    episode_count, frame_count = batch["confidences"].shape[:2]
    padding = (0, 0, 0, 0, model.current_index, model.lookahead)
    sequences = (F.pad(batch[name], padding) for name in ("motions", "confidences", "intervals"))
    windows = [sequence.unfold(1, model.window, 1).permute(1, 0, 4, 2, 3) for sequence in sequences]
    device = batch["motions"].device
    state = [tensor.to(device).repeat(episode_count, 1, 1, 1).requires_grad_() for tensor in model.make_initial_state()]
    state_indices = [model.output_names.index(output_name) for output_name, _ in model.state_pairs]
    state_names = [input_name for _, input_name in model.state_pairs]
    warps = []
    for frame_index in range(frame_count):
        buffers = (window[frame_index].contiguous() for window in windows)
        state = [batch.get(name, tensor) for name, tensor in zip(state_names, state, strict=True)]
        outputs = model(*buffers, batch["crop"], batch["aspect"], *state)
        for tensor in outputs[1:]:
            if tensor.requires_grad:
                tensor.register_hook(_clip_gradient)
        state = [outputs[index] for index in state_indices]
        warps.append(outputs[0])
    return torch.cat(warps, 1)


def _clip_gradient(gradient: Tensor | None) -> Tensor | None:
    """Clip each episode's gradient norm to `MAX_GRADIENT_OVER_MEDIAN` times the batch median.

    An episode can become chaotic near the margin, and its gradient would then dominate the batch.
    """
    if gradient is None:
        return None
    norms = gradient.square().sum((1, 2, 3), keepdim=True).sqrt()
    return gradient * (MAX_GRADIENT_OVER_MEDIAN * norms.median() / (norms + 1e-12)).clamp(max=1)
