"""The report of `nndvs inspect`: a bundle's tensors, ops and dtypes, and their placement on accelerators."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nndvs.bundle.any_bundle import open_bundle
from nndvs.bundle.manifest import Manifest
from nndvs.export.base import get_exporter
from nndvs.export.ops import DYNAMIC_AXIS_SIZES
from nndvs.export.placement import list_accelerators, predict_placements, query_compilers
from nndvs.export.rules import Violation, find_violations
from nndvs.export.statistics import compute_graph_statistics, read_bundle_ops


def inspect_bundle(path: Path, backend_names: Sequence[str] | None = None) -> dict[str, Any]:
    """Return the report on the bundle at `path`, as data that serializes to JSON.

    `backend_names` selects the compilers to query: None for all that are installed, and empty for the rules alone.
    Raises `BundleError` if the bundle is corrupt, and `BackendError` if a named backend cannot be queried.
    """
    bundle = open_bundle(path)
    manifest = bundle.manifest
    rules = get_exporter(manifest.format).placement_rules
    ops_by_graph = read_bundle_ops(bundle)
    compiler_report = query_compilers(bundle, backend_names)
    graphs = {}
    for name, ops in ops_by_graph.items():
        violations = find_violations(ops, rules)
        compiled = compiler_report.placements[name]
        graphs[name] = {
            **manifest.contract.graph_specs[name].to_dict(),
            **asdict(compute_graph_statistics(ops, bundle.graph_paths[name])),
            "ops": dict(Counter(op.type for op in ops).most_common()),
            "result_dtypes": dict(Counter(op.outputs[0].dtype for op in ops).most_common()),
            "placements": list(map(asdict, [*compiled, *predict_placements(rules, violations, compiled)])),
            "misplaced": list(map(_describe_violation, violations)),
        }
    if isinstance(manifest, Manifest):
        kind_fields: dict[str, Any] = {"lookahead": manifest.contract.lookahead}
    else:
        kind_fields = {"kind": manifest.kind, "arch": manifest.contract.arch, "counted_at": DYNAMIC_AXIS_SIZES}
    return {
        "bundle": str(path),
        **{field: getattr(manifest, field) for field in ("format", "precision", "minimum_runtime", "tools")},
        **kind_fields,
        "accelerators": list_accelerators(rules),
        "skipped_backends": compiler_report.skipped_backends,
        "graphs": graphs,
    }


def _describe_violation(violation: Violation) -> dict[str, Any]:
    op = violation.op
    rule = violation.rule
    return {
        "accelerator": rule.accelerator,
        "origin": "rules",
        "op": op.type,
        "name": op.name,
        "inputs": list(map(str, op.inputs)),
        "outputs": list(map(str, op.outputs)),
        "attributes": op.attributes,
        "problem": rule.problem,
        "source": rule.source,
    }
