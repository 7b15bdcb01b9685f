"""The golden vectors accept every correct host, and reject each common porting error at the loosest tolerance."""

from functools import cache

import numpy as np
import pytest

from nndvs.bundle.reader import Bundle
from nndvs.runtime.loading import SHIPPED_BUNDLES
from nndvs.validation.dump import score_stages
from nndvs.validation.golden import Scenario, Step, read_golden
from nndvs.validation.tolerances import TOLERANCE_PX
from tests.validation.port import Port

MODES = ["live", "buffered"]


@cache
def load_bundle(mode):
    return Bundle.open(SHIPPED_BUNDLES / mode).load(), read_golden(SHIPPED_BUNDLES / mode)


def score_port(mode, stage, tolerance_px=None, **methods):
    """Return the score of `stage` for a `Port` whose `methods` are replaced."""
    graphs, golden = load_bundle(mode)
    port = type("ModifiedPort", (Port,), methods)(graphs)
    index = golden.index
    if stage.endswith("small"):
        source = golden.inputs["source"]
        output = port.downsample(source if stage == "small" else source.T.copy())
    else:
        steps = [Step(*step, index.crop, 0.5) for step in zip(index.order, index.timestamps_s, strict=True)]
        scenario = Scenario(index.aspect, 1, steps) if stage == "mesh" else index.scenarios[stage]
        output = port.run_scenario(scenario, golden.inputs["frames"])
    return next(score for score in score_stages(golden, {stage: output}, tolerance_px) if score.stage == stage)


def override_settings(get_overrides):
    def get_settings(port, step, first_step, aspect):
        return Port.get_settings(port, step, first_step, aspect) | get_overrides(first_step)

    return {"get_settings": get_settings}


def get_float32_interval(port, timestamp_s, previous_s, last_interval_s):
    return Port.get_interval(port, np.float32(timestamp_s), np.float32(previous_s), last_interval_s)


PORTING_ERRORS = {
    "halves once": ("small", {"should_halve": lambda port, image, target, count: count == 0}),
    "never halves": ("small", {"should_halve": lambda *_: False}),
    "rotates a portrait frame": ("transposed_small", {"transpose_image": lambda port, image: np.rot90(image)}),
    "hard-codes the crop": ("mesh", override_settings(lambda _: {"crop": 0.9})),
    "hard-codes the aspect": ("mesh", override_settings(lambda _: {"aspect": 16 / 9})),
    "keeps a portrait mesh's x and y": ("portrait", {"transpose_mesh": lambda port, mesh: mesh.swapaxes(0, 1)}),
    "ignores the confidence": ("cut", {"get_buffer_entry": lambda port, motion, confidence: (motion, 1)}),
    "reads the crop once": ("crop_change", override_settings(lambda step: {"crop": step.crop})),
    "ignores the smoothness": ("smoothness_change", override_settings(lambda _: {"smoothness": 0})),
    "assumes 30 fps": ("fps60", {"get_interval": lambda *_: 1 / 30}),
    "stores time as float32": ("fps60", {"get_interval": get_float32_interval}),
    "passes a zero interval": ("fps60", {"get_interval": lambda port, now_s, previous_s, _: now_s - previous_s}),
    "keeps the state after a NaN": ("nan_reset", {"reset_state": lambda port, state: state}),
}


@pytest.mark.parametrize("mode", MODES)
def test_correct_port_passes(mode):
    stages = ["small", "transposed_small", "mesh", *load_bundle(mode)[1].index.scenarios]
    assert [stage for stage in stages if not score_port(mode, stage).passed] == []


@pytest.mark.parametrize("round_values", [np.rint, np.floor])
def test_rounding_between_halvings_is_optional(round_values):
    assert score_port("live", "small", round_halved=lambda port, image: round_values(image)).passed


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PORTING_ERRORS)
def test_wrong_port_fails(name, mode):
    stage, methods = PORTING_ERRORS[name]
    score = score_port(mode, stage, max(TOLERANCE_PX.values()), **methods)
    assert score.error > score.tolerance
