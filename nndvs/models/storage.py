"""The safetensors format of weights files and checkpoints, and the mapping between stored and Python names.

Files identify a network by its class name and a tensor by its attribute path. To rename either in Python, declare
the stored name in the class. Files are then read and written with the stored names:

    class Network(nn.Module):
        stored_class_name = "OldNetwork"
        stored_attribute_names = {"classifier": "judge"}  # Python name: stored name

`stored_attribute_names` covers the class's direct submodules and parameters, so a submodule declares its own.
A network's `config` attribute holds its constructor arguments, whose names are stored too.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from nndvs.errors import NndvsError
from nndvs.files import atomic_write
from nndvs.permissions import Permissions, restrict_permissions

HEADER_KEY = "nndvs"


@dataclass(frozen=True)
class ModelHeader:
    """A file's metadata: the stored class name, the constructor arguments and the description of the training run."""

    network: str
    config: dict[str, Any]
    training: dict[str, Any]

    @classmethod
    def from_model(cls, model: nn.Module, training: Mapping[str, object]) -> Self:
        """Describe `model`. Values pass through JSON, so that the result equals a header read from a file."""
        config, description = json.loads(json.dumps([getattr(model, "config", {}), training]))
        return cls(get_stored_class_name(type(model)), config, description)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        """Parse a file's metadata. Raise KeyError, TypeError or ValueError if it has no valid header."""
        fields = json.loads(metadata[HEADER_KEY])
        return cls(fields["network"], fields["config"], fields["training"])

    def to_metadata(self) -> dict[str, str]:
        return {HEADER_KEY: json.dumps(asdict(self))}

    def find_class[Model: nn.Module](self, classes: Iterable[type[Model]]) -> type[Model]:
        """Return the one of `classes` that the file holds, or raise KeyError."""
        return {get_stored_class_name(candidate): candidate for candidate in classes}[self.network]


def get_stored_class_name(model_class: type[nn.Module]) -> str:
    return getattr(model_class, "stored_class_name", model_class.__name__)


def get_stored_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `model` with its stored keys."""
    return {_get_stored_key(model, key): tensor for key, tensor in model.state_dict().items()}


def load_stored_state(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load `tensors`, which have stored keys, into `model`. Raise RuntimeError if a key or shape differs."""
    python_keys = {_get_stored_key(model, key): key for key in model.state_dict()}
    model.load_state_dict({python_keys.get(key, key): tensor for key, tensor in tensors.items()})


def _get_stored_key(model: nn.Module, key: str) -> str:
    owner = model
    stored_parts = []
    for part in key.split("."):
        stored_parts.append(getattr(owner, "stored_attribute_names", {}).get(part, part))
        owner = getattr(owner, part)
    return ".".join(stored_parts)


def save_tensors(
    tensors: dict[str, Tensor], path: Path, metadata: dict[str, str], input_permissions: Iterable[Permissions] = ()
) -> None:
    """Write a safetensors file atomically, no more readable than `input_permissions`. Tensors may be on any device."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, metadata))  # `save_file` ignores the umask and uses mode 0600.
        restrict_permissions(temporary_path, input_permissions)


def load_tensors(
    path: Path, remedy: str = "Pass a file that `nndvs train` wrote."
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a safetensors file's tensors, on the CPU, and its metadata. Raise NndvsError, ending with `remedy`."""
    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            return {key: file.get_tensor(key) for key in keys}, file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise NndvsError(f"Cannot read {path} ({error}). {remedy}") from error
