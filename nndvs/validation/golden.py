"""The files of golden vectors: raw little-endian arrays, and golden.json, which describes them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import field

from nndvs.bundle.graphs import Tensors
from nndvs.bundle.manifest import RelativePath
from nndvs.bundle.reader import MANIFEST_NAME
from nndvs.bundle.record import Record
from nndvs.errors import BundleError, NndvsError, OutputError
from nndvs.files import check_directory_output
from nndvs.validation.tolerances import Metric

GOLDEN_DIRECTORY = "golden"
INDEX_NAME = "golden.json"

_FILE_PATTERN = re.compile(r"golden\.json|\w+\.(u8|f32)")
_DTYPES: dict[str, np.dtype] = {"uint8": np.dtype("u1"), "float32": np.dtype("<f4")}


class ArraySpec(Record, frozen=True):
    file: RelativePath
    dtype: Literal["uint8", "float32"]
    shape: tuple[int, ...]


class StageSpec(ArraySpec, frozen=True):
    """A stage's expected output. An actual output passes if `metric` of their difference is at most `tolerance`."""

    metric: Metric
    tolerance: float


class Step(Record, frozen=True):
    """One frame of a scenario, and the settings of that call."""

    frame: int  # an index into the input `frames`
    timestamp_s: float
    crop: float
    smoothness: float


class Scenario(Record, frozen=True):
    """A short stream that runs the whole host after a reset. Its meshes are the stage with the scenario's name."""

    width: int  # of the camera's frame, which sets the aspect and the orientation
    height: int
    steps: tuple[Step, ...]
    # An output's name, and the index of the call of its graph after which its first value is replaced with NaN.
    nan_calls: dict[str, int] = field(default_factory=dict)

    @property
    def is_portrait(self) -> bool:
        return self.height > self.width

    @property
    def aspect(self) -> float:
        return max(self.width, self.height) / min(self.width, self.height)


class GoldenIndex(Record, frozen=True):
    """The content of golden.json."""

    crop: float
    aspect: float
    order: tuple[int, ...]  # each step's index into the input `frames`
    timestamps_s: tuple[float, ...]
    inputs: dict[str, ArraySpec]
    expected: dict[str, StageSpec]  # in pipeline order, and then the scenarios
    scenarios: dict[str, Scenario] = field(default_factory=dict)


@dataclass(frozen=True)
class Golden:
    index: GoldenIndex
    inputs: Tensors
    expected: Tensors

    def save(self, directory: Path) -> None:
        """Create `directory`, and write the index and every array to it."""
        directory.mkdir(parents=True, exist_ok=True)
        write_arrays(directory, {**self.index.inputs, **self.index.expected}, self.inputs | self.expected)
        (directory / INDEX_NAME).write_bytes(self.index.to_json(indent=1))

    @classmethod
    def load(cls, directory: Path) -> "Golden":
        """Read what `save` wrote. Raises `OSError`, `ValueError` or `NndvsError` if a file is missing or corrupt."""
        index = GoldenIndex.from_json((directory / INDEX_NAME).read_bytes())
        return cls(
            index,
            {name: read_array(directory, spec) for name, spec in index.inputs.items()},
            {name: read_array(directory, spec) for name, spec in index.expected.items()},
        )


def is_golden_file(path: Path) -> bool:
    """Return whether `path` is named like a file of golden vectors."""
    return bool(_FILE_PATTERN.fullmatch(path.name))


def check_golden_output(output: Path, *, force: bool) -> None:
    """Raise `OutputError` unless golden vectors may be written to the directory `output`."""
    if output.resolve() == Path.cwd():
        raise OutputError("Cannot write golden vectors to the current directory. Pass a new one, such as out/vectors.")
    if output.exists() and (output.resolve().parent / MANIFEST_NAME).exists():
        raise OutputError(f"{output} is part of a bundle, whose manifest hashes its files. Choose another output path.")
    # An app's dump has the same file names, but no index.
    has_index = (output / INDEX_NAME).exists()
    check_directory_output(output, "golden vectors", lambda path: has_index and is_golden_file(path), force=force)


def read_golden(bundle: Path, vectors: Path | None = None) -> Golden:
    """Read the golden vectors in the directory `vectors`, or by default those of the bundle directory `bundle`.

    Raises `BundleError` if they are missing or corrupt.
    """
    try:
        return Golden.load(vectors or bundle / GOLDEN_DIRECTORY)
    except (OSError, ValueError, NndvsError) as error:
        command = "nndvs golden" if vectors else "nndvs-export"
        raise BundleError(
            f"{vectors or bundle} has no readable golden vectors. Write it again with {command}."
        ) from error


def read_array(directory: Path, spec: ArraySpec) -> np.ndarray:
    """Read the file of `spec` in `directory`. Raises `NndvsError` if its size does not match the shape and dtype."""
    path = directory / spec.file
    dtype = _DTYPES[spec.dtype]
    expected_bytes = math.prod(spec.shape) * dtype.itemsize
    if path.stat().st_size != expected_bytes:
        raise NndvsError(
            f"{path} has {path.stat().st_size} bytes, expected {expected_bytes}. "
            f"Write {spec.dtype} values of shape {list(spec.shape)}, with no header and no padding."
        )
    return np.fromfile(path, dtype).reshape(spec.shape)


def write_arrays(directory: Path, specs: dict[str, ArraySpec], values: Tensors) -> None:
    """Write `values[name]` to the file of each of `specs` in `directory`."""
    for name, spec in specs.items():
        (directory / spec.file).write_bytes(values[name].astype(_DTYPES[spec.dtype]).tobytes())


def create_array_spec(name: str, values: np.ndarray) -> ArraySpec:
    """Return the spec of the file that holds `values` under `name`."""
    if values.dtype == np.uint8:
        return ArraySpec(file=f"{name}.u8", dtype="uint8", shape=values.shape)
    return ArraySpec(file=f"{name}.f32", dtype="float32", shape=values.shape)
