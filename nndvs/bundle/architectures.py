"""The registries of smoother and RGB regressor architectures. Reading them does not import torch.

To add a smoother, subclass `nndvs.models.smoothers.base.Smoother` in a new module and add an entry to `SMOOTHERS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from nndvs.errors import ArgumentError


@dataclass(frozen=True)
class ShippedModel:
    """The names of a weights file in models/trained, and of the shipped bundle that was exported from it."""

    weights_filename: str
    bundle_name: str


@dataclass(frozen=True)
class SmootherArchitecture:
    """A smoother that users select by name.

    Attributes:
        entry_point: Its class, as "module:Class". Only `nndvs.models.weights` imports it.
        trainer: "rollout" trains in closed loop on videos, and "supervised" on a motion dataset.
        supports_lookahead: Whether it can be trained to see future frames.
        shipped: The trained models in the package, by lookahead in frames.
    """

    entry_point: str
    trainer: Literal["rollout", "supervised"]
    supports_lookahead: bool = False
    shipped: Mapping[int, ShippedModel] = field(default_factory=dict)


@dataclass(frozen=True)
class RegressorArchitecture:
    """An RGB regressor that users select by name. The defaults are for the first training stage."""

    entry_point: str
    default_steps: int
    learning_rate: float


DEFAULT_SMOOTHER = "mobile"
SMOOTHERS = {
    "mobile": SmootherArchitecture(
        "nndvs.models.smoothers.mobile:MobileSmoother",
        trainer="rollout",
        supports_lookahead=True,
        shipped={
            0: ShippedModel("mobile-lookahead-0.safetensors", "live"),
            7: ShippedModel("mobile-lookahead-7.safetensors", "buffered"),
        },
    ),
    "unet": SmootherArchitecture(
        "nndvs.models.smoothers.unet:UNetSmoother",
        trainer="supervised",
        shipped={0: ShippedModel("unet.safetensors", "unet")},
    ),
    "paper": SmootherArchitecture("nndvs.models.smoothers.unet:UNetSmoother", trainer="supervised"),
}
SHIPPED_SMOOTHER_NAMES = tuple(name for name, architecture in SMOOTHERS.items() if architecture.shipped)

DEFAULT_REGRESSOR = "compact"
REGRESSORS = {
    "compact": RegressorArchitecture("nndvs.models.rgb.compact:CompactRegressor", 2_000, 1.5e-3),
    "paper": RegressorArchitecture("nndvs.models.rgb.resnet:PaperRegressor", 70_000, 1e-4),
}

# Annotations from which the CLI takes its choices. A type checker cannot evaluate a computed Literal.
if TYPE_CHECKING:
    SmootherName = str
    ShippedSmootherName = str
    RegressorName = str
else:
    SmootherName = Literal[*SMOOTHERS]
    ShippedSmootherName = Literal[*SHIPPED_SMOOTHER_NAMES]
    RegressorName = Literal[*REGRESSORS]


def get_smoother_architecture(name: str) -> SmootherArchitecture:
    """Return the entry of `SMOOTHERS` for `name`, or raise ArgumentError."""
    if name not in SMOOTHERS:
        raise ArgumentError(f"Unknown smoother '{name}'. Choose one of: {', '.join(SMOOTHERS)}.")
    return SMOOTHERS[name]


def get_shipped_bundle_name(smoother: str | None, mode: str) -> str:
    """Return the name of the shipped bundle for `smoother` in `mode`, "live" or "buffered", or raise ArgumentError."""
    name = DEFAULT_SMOOTHER if smoother is None else smoother
    if name not in SHIPPED_SMOOTHER_NAMES:
        raise ArgumentError(
            f"No '{name}' smoother ships. Choose {' or '.join(SHIPPED_SMOOTHER_NAMES)}, or name a bundle of your own."
        )
    for lookahead, model in SMOOTHERS[name].shipped.items():
        if mode == ("buffered" if lookahead else "live"):
            return model.bundle_name
    raise ArgumentError(f"The shipped {name} smoother has no {mode} mode. Choose another mode or smoother.")
