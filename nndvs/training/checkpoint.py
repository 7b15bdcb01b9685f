"""Training checkpoints: the model, the optimizers' state and the step count, in one safetensors file."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nndvs.errors import NndvsError
from nndvs.models.storage import (
    HEADER_KEY,
    ModelHeader,
    get_stored_state,
    load_stored_state,
    load_tensors,
    save_tensors,
)
from nndvs.permissions import Permissions

_READ_REMEDY = "Delete it to start again, or choose another output path."
# The network's class name in a module's repr. The regressor's second stage wraps it in a ModuleList.
_REPR_CLASS_NAME = re.compile(r"ModuleList\(\s*\(0\): |\(.*", re.DOTALL)


def save_checkpoint(
    path: Path,
    header: ModelHeader,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    step_count: int,
    input_permissions: Iterable[Permissions] = (),
) -> None:
    """Write the state after `step_count` steps. Optimizer state is keyed by class name and parameter index."""
    tensors = {f"model/{key}": tensor for key, tensor in get_stored_state(model).items()}
    for optimizer in optimizers:
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{type(optimizer).__name__}/{index}/{name}": tensor for name, tensor in state.items()}
    save_tensors(tensors, path, header.to_metadata() | {"step": str(step_count)}, input_permissions)


def load_checkpoint(path: Path, expected: ModelHeader, model: nn.Module, optimizers: Sequence[Optimizer]) -> int:
    """Restore `model` and `optimizers`, and return the step count. Raise NndvsError if the header is not `expected`."""
    tensors, metadata = load_tensors(path, _READ_REMEDY)
    try:
        header = _parse_header(metadata)
        if HEADER_KEY not in metadata:  # That format has no config, so the tensors' shapes are the only check of it.
            header = replace(header, config=expected.config)
        if header != expected:
            raise _create_mismatch_error(path)
        _restore_state(tensors, model, optimizers)
        return int(metadata["step"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise _create_mismatch_error(path) from error


def find_checkpoint_class[Model: nn.Module](path: Path, classes: Iterable[type[Model]]) -> type[Model] | None:
    """Return the one of `classes` that the checkpoint at `path` holds, or None if there is no such file.

    Raise NndvsError if it holds another network.
    """
    if not path.exists():
        return None
    _, metadata = load_tensors(path, _READ_REMEDY)
    try:
        return _parse_header(metadata).find_class(classes)
    except (KeyError, TypeError, ValueError) as error:
        raise _create_mismatch_error(path) from error


def read_checkpoint_config(path: Path) -> dict[str, Any]:
    """Return the constructor arguments that the checkpoint at `path` stores. Raise NndvsError if it is invalid."""
    _, metadata = load_tensors(path, _READ_REMEDY)
    try:
        return dict(_parse_header(metadata).config)
    except (KeyError, TypeError, ValueError) as error:
        raise _create_mismatch_error(path) from error


def _parse_header(metadata: Mapping[str, str]) -> ModelHeader:
    if HEADER_KEY in metadata:
        return ModelHeader.from_metadata(metadata)
    # The earlier format stores the run's description as "recipe", with repr(model) in its "model" field.
    training = dict(json.loads(metadata["recipe"]))
    class_name = _REPR_CLASS_NAME.sub("", training.pop("model"))
    return ModelHeader(class_name, {}, training)


def _restore_state(tensors: Mapping[str, Tensor], model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    model_state: dict[str, Tensor] = {}
    optimizer_states: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(dict)
    for key, tensor in tensors.items():
        owner, _, subkey = key.partition("/")
        if owner == "model":
            model_state[subkey] = tensor
        else:
            index, name = subkey.split("/")
            optimizer_states[owner].setdefault(int(index), {})[name] = tensor
    load_stored_state(model, model_state)
    for optimizer in optimizers:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_states[type(optimizer).__name__]})


def _create_mismatch_error(path: Path) -> NndvsError:
    return NndvsError(
        f"{path} is from a run with other videos or options. "
        "Repeat that run's command to resume it, or choose another output path."
    )
