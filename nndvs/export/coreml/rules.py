"""The ops that Apple's Neural Engine refuses."""

from nndvs.export.ops import Op
from nndvs.export.rules import Rule, has_dynamic_shape, list_runtime_shapes

NEURAL_ENGINE = "Neural Engine"

_APPLE_RULES = (
    "https://github.com/apple/coreai-models/blob/41cdfdb5acf3/"
    "skills/skills/model-authoring/references/neural_engine_rules.md"
)
_UNSUPPORTED_LAYERS = (
    "https://github.com/hollance/neural-engine/blob/111047a4ceb8/docs/unsupported-layers.md (unofficial)"
)


def _uses_float32(op: Op) -> bool:
    return any(value.dtype == "float32" and not value.is_constant for value in (*op.inputs, *op.outputs))


# fmt: off
RULES = (
    Rule(NEURAL_ENGINE, "", "reads or writes float32", _APPLE_RULES, _uses_float32),
    Rule(NEURAL_ENGINE, "", "has a dynamic shape", _APPLE_RULES, has_dynamic_shape),
    Rule(NEURAL_ENGINE, "", "has a rank above 5", _APPLE_RULES,
         lambda op: any(len(shape) > 5 for shape in list_runtime_shapes(op))),
    Rule(NEURAL_ENGINE, "gather gather_along_axis gather_nd gru lstm rnn", "is a gather or a recurrent layer",
         _UNSUPPORTED_LAYERS, lambda op: True),
    Rule(NEURAL_ENGINE, "conv", "has a dilation above 3", _APPLE_RULES, lambda op: max(op.attributes["dilations"]) > 3),
)
# fmt: on
