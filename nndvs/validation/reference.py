"""The float PyTorch models that a bundle was exported from."""

from dataclasses import dataclass, replace
from pathlib import Path

from nndvs.bundle.any_bundle import AnyBundle
from nndvs.bundle.architectures import DEFAULT_SMOOTHER
from nndvs.bundle.graphs import Graph, GraphPair, Graphs
from nndvs.bundle.reader import Bundle
from nndvs.bundle.rgb import RgbBundle
from nndvs.errors import ArgumentError, require_extra
from nndvs.validation.closed_loop import adapt_reference, compute_mesh_error
from nndvs.validation.golden import read_golden
from nndvs.validation.golden_outputs import compute_stage_outputs
from nndvs.validation.tolerances import TOLERANCE_PX

_WEIGHTS_OPTIONS = {"estimator": "--estimator-weights", "smoother": "--smoother-weights", "regressor": "--weights"}


@dataclass(frozen=True)
class ReferenceOptions:
    """Each graph's weights file, and where PyTorch runs.

    A path of None selects the bundle's reference weights, or the shipped weights if it has none. A `device` of None
    selects CUDA if it is available.
    """

    estimator: Path | None = None
    smoother: Path | None = None
    device: str | None = None
    regressor: Path | None = None

    def resolve_device(self) -> str:
        """Return `device`, or its default."""
        with require_extra("train"):
            import torch

        return self.device or ("cuda" if torch.cuda.is_available() else "cpu")

    def apply_bundle_defaults(self, bundle: AnyBundle) -> "ReferenceOptions":
        """Return these options with the reference weights of `bundle` in place of each unset path."""
        paths = bundle.reference_paths
        return replace(
            self,
            estimator=self.estimator or paths.get("estimator"),
            smoother=self.smoother or paths.get("smoother"),
            regressor=self.regressor or paths.get("regressor"),
        )


def load_reference(options: ReferenceOptions, lookahead: int, smoother_name: str = DEFAULT_SMOOTHER) -> GraphPair:
    """Load the float mesh models. `lookahead` and `smoother_name` select the shipped smoother if no path is set."""
    with require_extra("train"):
        from nndvs.models.contract import torch_graphs
        from nndvs.models.weights import load_estimator, load_smoother

    smoother = load_smoother(options.smoother) if options.smoother else load_smoother(None, lookahead, smoother_name)
    return torch_graphs(load_estimator(options.estimator), smoother, options.resolve_device())


def load_bundle_reference(bundle: Bundle, options: ReferenceOptions) -> GraphPair:
    """Load the float models that `options` names. Raises `ArgumentError` unless `bundle` was exported from them."""
    contract = bundle.manifest.contract
    reference = load_reference(options, contract.lookahead, contract.smoother_name)
    reference = adapt_reference(reference, contract.is_single_graph)
    verify_reference(bundle, reference, options)
    return reference


def verify_reference(bundle: Bundle, reference: Graphs, options: ReferenceOptions) -> None:
    """Raise `ArgumentError` unless `bundle` was exported from `reference`, which was loaded with `options`.

    The golden outputs came from the float models, so they distinguish different weights from a faulty export.
    """
    if {"estimator": options.estimator, "smoother": options.smoother} == bundle.reference_paths:
        return
    contract = bundle.manifest.contract
    if (contract.lookahead, contract.window) != (reference.contract.lookahead, reference.contract.window):
        raise _create_mismatch_error(bundle, "smoother", options.smoother)
    golden = read_golden(bundle.path)
    outputs = compute_stage_outputs(reference, golden.index, golden.inputs, run_scenarios=False)
    for name, stage, path in (("estimator", "motion", options.estimator), ("smoother", "warp", options.smoother)):
        if compute_mesh_error(outputs[stage], golden.expected[stage]).p99_px > TOLERANCE_PX["fp32"]:
            raise _create_mismatch_error(bundle, name, path)


def load_rgb_reference(bundle: RgbBundle, options: ReferenceOptions) -> Graph:
    """Load the float regressor. Raises `ArgumentError` unless `bundle` was exported from its weights."""
    with require_extra("train"):
        from nndvs.models.contract import make_torch_graph
        from nndvs.models.rgb.reference import RegressorGraph, hash_weights
        from nndvs.models.weights import get_torch_device, load_regressor

    regressor = load_regressor(options.regressor)
    if hash_weights(regressor) != bundle.manifest.weights_sha256:
        raise _create_mismatch_error(bundle, "regressor", options.regressor)
    return make_torch_graph(RegressorGraph(regressor).to(get_torch_device(options.resolve_device())))


def _create_mismatch_error(bundle: AnyBundle, graph_name: str, path: Path | None) -> ArgumentError:
    option = _WEIGHTS_OPTIONS[graph_name]
    if bundle.reference_paths:
        remedy = f"Omit {option} to use the bundle's reference weights."
    else:
        remedy = (
            f"It has no reference weights: pass the file that it was exported from as {option}, or export it again."
        )
        if isinstance(bundle, Bundle):
            remedy += " --golden checks it without weights."
    return ArgumentError(
        f"{bundle.path} was exported from other {graph_name} weights than {path or 'the shipped ones'}. {remedy}"
    )
