import pytest
import torch

from nndvs.models.smoothers.mobile import WINDOW, MobileSmoother
from nndvs.models.weights import load_smoother


def compute_warps(smoother, motions, crop=0.9, interval_s=1 / 30):
    state = smoother.make_initial_state()
    ones = torch.ones(1, WINDOW, 1, 1)
    warps = []
    scalars = torch.tensor([crop, 16 / 9]).view(2, 1, 1, 1, 1)
    for window in motions.unfold(0, WINDOW, 1):
        state = smoother(window.permute(2, 0, 1)[None], ones, ones * interval_s, *scalars, *state)
        warps.append(state[0][0, 0])
    return torch.stack(warps)


def test_zero_motion_gives_zero_warp_for_any_weights():
    torch.manual_seed(0)
    smoother = MobileSmoother(revision=2).requires_grad_(False)
    for parameter in smoother.parameters():
        parameter.normal_()
    assert not compute_warps(smoother, torch.zeros(40, 2, 63)).any()


@pytest.mark.parametrize("lookahead", [0, 7])
@pytest.mark.parametrize(("crop", "interval_s"), [(0.9, 1 / 30), (0.5, 1 / 240), (0.99, 1.0), (1.0, 0.0)])
def test_graph_keeps_high_motion_within_margin(lookahead, crop, interval_s):
    torch.manual_seed(0)
    motions = 8 * torch.randn(80, 2, 1) + 2 * torch.randn(80, 2, 63)
    warps = compute_warps(load_smoother(lookahead=lookahead), motions, crop, interval_s).view(-1, 2, 7, 9)
    outward_offsets = torch.cat([warps[:, 0, :, -1], -warps[:, 0, :, 0], warps[:, 1, -1], -warps[:, 1, 0]], 1)
    assert outward_offsets.max() <= (1 - crop) * 50 + 0.02


def test_running_means_do_not_stall_with_fp16_state():
    smoother = load_smoother()
    ones = torch.ones(1, WINDOW, 1, 1)
    inputs = torch.full((1, WINDOW, 2, 63), 1.7), ones, ones / 30, *torch.tensor([0.9, 16 / 9]).view(2, 1, 1, 1, 1)
    exact = rounded = smoother.make_initial_state()
    for _ in range(200):
        exact = smoother(*inputs, *exact)
        warp, local, memory, smoothness = smoother(*inputs, *rounded)
        rounded = warp, local, memory.half().float(), smoothness
    assert (rounded[0] - exact[0]).abs().max() * 19.2 < 0.05


@pytest.mark.parametrize("lookahead", [0, 7])
def test_upgrade_keeps_warps_of_earlier_revision(lookahead):
    torch.manual_seed(0)
    smoother = MobileSmoother(lookahead).requires_grad_(False)
    for parameter in smoother.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    upgraded = smoother.upgrade({"lookahead": lookahead, **MobileSmoother.training_config}).requires_grad_(False)
    motions = 0.5 * torch.randn(40, 2, 1) + 0.05 * torch.randn(40, 2, 63)
    assert upgraded.revision > smoother.revision
    torch.testing.assert_close(compute_warps(upgraded, motions), compute_warps(smoother, motions), atol=1e-4, rtol=0)


def test_upgrade_to_longer_lookahead_delays_same_warps():
    torch.manual_seed(0)
    live = MobileSmoother(revision=2).requires_grad_(False)
    for parameter in live.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    # The three oldest motions leave the window.
    for weight in (live.feature_projection.weight.T, live.gains.weight, live.mode_gains[0, 0].T, live.local_taps[0]):
        weight[:3] = 0
    buffered = live.upgrade({"lookahead": 3, "revision": 2}).requires_grad_(False)
    motions = 0.5 * torch.randn(40, 2, 1) + 0.05 * torch.randn(40, 2, 63)
    expected = compute_warps(live, motions[:-3])
    torch.testing.assert_close(compute_warps(buffered, motions[3:]), expected, atol=1e-4, rtol=0)
