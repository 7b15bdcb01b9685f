"""Save and load trained networks. Loaders return frozen networks on the CPU, and raise NndvsError for a bad file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import nn

from nndvs.arguments import validate_arguments
from nndvs.bundle.architectures import (
    DEFAULT_REGRESSOR,
    DEFAULT_SMOOTHER,
    REGRESSORS,
    SMOOTHERS,
    get_smoother_architecture,
)
from nndvs.errors import ArgumentError, NndvsError
from nndvs.models.estimator.base import Estimator
from nndvs.models.estimator.pairwise import PairwiseEstimator
from nndvs.models.estimator.recurrent import RecurrentEstimator
from nndvs.models.rgb.compact import CompactRegressor
from nndvs.models.rgb.resnet import PaperRegressor, Refiner
from nndvs.models.smoothers.base import Smoother
from nndvs.models.storage import ModelHeader, get_stored_state, load_stored_state, load_tensors, save_tensors
from nndvs.permissions import Permissions

SHIPPED_WEIGHTS = Path(__file__).parent / "trained"
ESTIMATOR_CLASSES: tuple[type[Estimator], ...] = (RecurrentEstimator, PairwiseEstimator)
Regressor = CompactRegressor | PaperRegressor


def get_torch_device(name: str) -> torch.device:
    """Return the device "cpu" or "cuda". Raise NndvsError if `name` is unknown or the device is unavailable."""
    if name not in ("cpu", "cuda"):
        raise ArgumentError(f"Unknown device '{name}'. Choose cpu or cuda.")
    if name == "cuda" and not torch.cuda.is_available():
        raise NndvsError("PyTorch finds no CUDA device. Install its CUDA build and a driver, or pass --device cpu.")
    return torch.device(name)


def get_smoother_class(name: str) -> type[Smoother]:
    """Import the class of the registered smoother `name`, or raise ArgumentError."""
    smoother_class: type[Smoother] = resolve_name(get_smoother_architecture(name).entry_point)
    return smoother_class


def get_regressor_class(name: str) -> type[Regressor]:
    """Import the class of the registered RGB regressor `name`."""
    regressor_class: type[Regressor] = resolve_name(REGRESSORS[name].entry_point)
    return regressor_class


def save_weights(
    model: nn.Module, path: Path, training: Mapping[str, object], input_permissions: Iterable[Permissions] = ()
) -> None:
    """Write `model` to `path`, with `training` as the description of the run that produced it."""
    # Weights that fp16 represents exactly are identical in every float export.
    tensors = {key: tensor.half() for key, tensor in get_stored_state(model).items()}
    save_tensors(tensors, path, ModelHeader.from_model(model, training).to_metadata(), input_permissions)


@validate_arguments
def load_estimator(path: Path | None = None) -> Estimator:
    """Load the motion estimator in `path`, by default the shipped one."""
    estimator = _load_model(path or SHIPPED_WEIGHTS / "estimator.safetensors", "estimator", ESTIMATOR_CLASSES)
    estimator.round_weights()
    return estimator


def load_refiner(path: Path | None = None) -> Refiner:
    """Load the frame refiner in `path`, by default the shipped one."""
    return _load_model(path or SHIPPED_WEIGHTS / "refiner.safetensors", "refiner", [Refiner])


def load_regressor(path: Path | None = None, name: str | None = None) -> Regressor:
    """Load the RGB regressor in `path`, by default the shipped one. If `name` is set, the file must match it."""
    path = path or SHIPPED_WEIGHTS / f"{DEFAULT_REGRESSOR}.safetensors"
    regressor: Regressor = _load_model(path, "rgb", map(get_regressor_class, REGRESSORS))
    if name not in (None, regressor.name):
        raise ArgumentError(f"{path} holds the {regressor.name} regressor, not {name}. Omit --arch.")
    return regressor


@validate_arguments
def load_smoother(path: Path | None = None, lookahead: int | None = None, name: str | None = None) -> Smoother:
    """Load the smoother in `path`, which must match `lookahead` (in frames) and `name` where they are set.

    Without `path`, load the shipped smoother for `name` and `lookahead`, by default "mobile" and 0.
    """
    path = path or _find_shipped_smoother(name or DEFAULT_SMOOTHER, lookahead or 0)
    smoother = _load_model(path, "smoother", map(get_smoother_class, SMOOTHERS))
    smoother.round_weights()
    if name not in (None, smoother.name):
        raise ArgumentError(f"{path} holds the {smoother.name} smoother, not {name}. Pass another file or smoother.")
    if lookahead not in (None, smoother.lookahead):
        raise ArgumentError(f"{path} was trained to look {smoother.lookahead} frames ahead. Omit --lookahead.")
    return smoother


def _find_shipped_smoother(name: str, lookahead: int) -> Path:
    architecture = get_smoother_architecture(name)
    if lookahead in architecture.shipped:
        return SHIPPED_WEIGHTS / architecture.shipped[lookahead].weights_filename
    if lookahead and not architecture.supports_lookahead:
        raise ArgumentError(f"The {name} smoother sees no future frame. Omit --lookahead, or choose another smoother.")
    if not architecture.shipped:
        raise ArgumentError(
            f"No weights ship for the {name} smoother. Train them with `nndvs train smoother --arch {name}`, "
            "and pass the file as --smoother-weights."
        )
    raise ArgumentError(
        f"No shipped smoother looks {lookahead} frames ahead. Choose {' or '.join(map(str, architecture.shipped))}, "
        f"or train one with `nndvs train smoother --arch {name} --lookahead {lookahead}` and pass it as "
        "--smoother-weights."
    )


def _load_model[Model: nn.Module](path: Path, subcommand: str, classes: Iterable[type[Model]]) -> Model:
    """Load the network in `path`, which must be one of `classes`. `nndvs train SUBCOMMAND` writes such files."""
    tensors, metadata = load_tensors(path)
    try:
        header = ModelHeader.from_metadata(metadata)
        model = header.find_class(classes)(**header.config)
        load_stored_state(model, tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise NndvsError(
            f"{path} holds no {subcommand} weights. Pass a file that `nndvs train {subcommand}` wrote."
        ) from error
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise NndvsError(f"{path} holds weights that are not finite. Run `nndvs train {subcommand}` again.")
    return model.eval().requires_grad_(False)
