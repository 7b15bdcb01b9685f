"""Rules that predict which ops an accelerator refuses. Each format lists its own in its `rules` module."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from nndvs.export.ops import Op


@dataclass(frozen=True)
class Rule:
    """One documented or observed restriction of an accelerator."""

    accelerator: str
    op_types: str  # separated by spaces, or "" for every op
    problem: str  # completes "An op that ..."
    source: str
    is_violated_by: Callable[[Op], bool]


@dataclass(frozen=True)
class Violation:
    op: Op
    rule: Rule


def find_violations(ops: Sequence[Op], rules: Iterable[Rule]) -> list[Violation]:
    """Return each pair of an op in the graph `ops` and a rule that it violates.

    Casts of the graph's inputs and outputs are exempt: they run before or after the accelerator, and split nothing.
    """
    rules = list(rules)
    produced_names = {value.name for op in ops for value in op.outputs}
    consumed_names = {value.name for op in ops for value in op.inputs}

    def is_boundary_cast(op: Op) -> bool:
        if op.type.lower() != "cast":
            return False
        reads_graph_input = not op.inputs[0].is_constant and op.inputs[0].name not in produced_names
        return reads_graph_input or op.name not in consumed_names

    return [
        Violation(op, rule)
        for op in ops
        if not is_boundary_cast(op)
        for rule in rules
        if (not rule.op_types or op.type in rule.op_types.split()) and rule.is_violated_by(op)
    ]


def list_runtime_shapes(op: Op) -> list[tuple[int, ...]]:
    """Return the shapes of the inputs and outputs of `op` that are not constant."""
    return [value.shape for value in (*op.inputs, *op.outputs) if not value.is_constant]


def has_dynamic_shape(op: Op) -> bool:
    """Return whether an input or output of `op` has a dynamic axis."""
    return any(-1 in shape for shape in list_runtime_shapes(op))
