"""Reading a bundle: a directory with graph files and their manifest."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec import ValidationError

from nndvs.backends.base import Backend
from nndvs.backends.registry import select_backend
from nndvs.bundle.graphs import Graphs, create_graphs, make_zero_inputs
from nndvs.bundle.manifest import (
    MAX_FORMAT_VERSION,
    SINGLE_GRAPH_FORMAT_VERSION,
    Manifest,
    ManifestBase,
    PairManifest,
    SingleGraphManifest,
)
from nndvs.errors import BackendError, BundleError, NndvsError

MANIFEST_NAME = "manifest.json"
REFERENCE_DIRECTORY = "reference"
MAX_MANIFEST_BYTES = 1 << 20


def hash_file(path: Path) -> str:
    """Return the SHA-256 digest of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def measure_graph_bytes(path: Path) -> int:
    """Return the size of the graph file at `path`, or of all files in it if it is a package directory."""
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


@dataclass(frozen=True)
class BundleBase[AnyManifest: ManifestBase]:
    """A directory whose files match the hashes in its manifest."""

    manifest_type: ClassVar[type[ManifestBase]]
    network_names: ClassVar[tuple[str, ...]]  # of the float networks that its graphs are made of
    kind: ClassVar[str | None]  # the manifest's `kind` field
    wrong_kind_message: ClassVar[str]  # the cause and the remedy when `open` finds the other kind

    path: Path
    manifest: AnyManifest

    @classmethod
    def open(cls, path: Path | str) -> Self:
        """Read the manifest in the directory `path`, and check every file against its hash.

        Raises `BundleError` if the bundle is missing, corrupt, of the other kind or of a newer format version.
        """
        return cls.from_manifest_fields(Path(path), read_manifest_fields(Path(path)))

    @classmethod
    def from_manifest_fields(cls, path: Path, fields: dict[str, Any]) -> Self:
        """Like `open`, with the `fields` that `read_manifest_fields` returned for `path`."""
        if (kind := fields.get("kind")) != cls.kind and kind in (None, "rgb"):
            raise BundleError(f"The bundle {path} {cls.wrong_kind_message}.")
        with _convert_read_errors(path):
            manifest: Any = cls._select_manifest_type(fields).from_json(json.dumps(fields))
            bundle = cls(path, manifest)
            bundle._check_files()
        return bundle

    @classmethod
    def _select_manifest_type(cls, fields: dict[str, Any]) -> type[ManifestBase]:
        return cls.manifest_type

    @property
    def graph_paths(self) -> dict[str, Path]:
        """The file of each graph, by graph name. A Core ML graph is a directory."""
        return {name: self.path / file for name, file in self.manifest.graph_files.items()}

    @property
    def reference_paths(self) -> dict[str, Path]:
        """The float weights of each network, by name. Empty for a bundle that carries none."""
        files = {name: f"{REFERENCE_DIRECTORY}/{name}.safetensors" for name in self.network_names}
        return {name: self.path / file for name, file in files.items() if file in self.manifest.sha256}

    @property
    def graph_bytes(self) -> int:
        """The size of the graph files, which is what an app ships."""
        return sum(map(measure_graph_bytes, self.graph_paths.values()))

    def select_backend(self, name: str | None = None) -> Backend:
        """Return the backend `name`, or the default for this bundle. Raises `BackendError` if it cannot run it here."""
        with self._convert_engine_errors("bundle"):
            return select_backend(self.manifest.format, self.graph_paths.values(), name)

    def _check_files(self) -> None:
        hashes = {self.path / name: digest for name, digest in self.manifest.sha256.items()}
        for graph in self.graph_paths.values():
            for file in [graph, *graph.rglob("*")]:
                # Finder leaves hidden files in a Core ML package.
                if not file.is_dir() and file not in hashes and not file.name.startswith("."):
                    raise _create_corruption_error(
                        self.path, f"{MANIFEST_NAME} has no hash for {file.relative_to(self.path)}"
                    )
        for file, digest in hashes.items():
            name = file.relative_to(self.path)
            if not file.is_file():
                raise _create_corruption_error(self.path, f"{name} is missing")
            if hash_file(file) != digest:
                raise _create_corruption_error(self.path, f"{name} does not match its hash")

    @contextmanager
    def _convert_engine_errors(self, graph_name: str) -> Iterator[None]:
        try:
            yield
        except NndvsError:
            raise
        except ImportError as error:
            raise BackendError(f"The engine for {self.path} does not load: {error}. Install it again.") from error
        except Exception as error:  # the engines' exceptions have no common base class
            cause = " ".join(str(error).split())
            raise _create_corruption_error(self.path, f"the {graph_name} does not run: {cause}") from error

    def _create_mismatch_error(self, graph_name: str) -> BundleError:
        return _create_corruption_error(self.path, f"the {graph_name}'s outputs are not those in {MANIFEST_NAME}")


@dataclass(frozen=True)
class Bundle(BundleBase[Manifest]):
    """A mesh bundle: an estimator and a smoother, as two graphs or as one."""

    manifest_type = PairManifest
    network_names = ("estimator", "smoother")
    kind = None
    wrong_kind_message = "holds the RGB regressor, and this needs the mesh models. Name a coreml, tflite or onnx bundle"

    @classmethod
    def _select_manifest_type(cls, fields: dict[str, Any]) -> type[ManifestBase]:
        return SingleGraphManifest if fields["format_version"] == SINGLE_GRAPH_FORMAT_VERSION else cls.manifest_type

    def load(self, threads: int = 1, backend: str | None = None) -> Graphs:
        """Load the graphs and run each once to check it against the manifest.

        `threads` is the CPU thread count of each graph. `backend` is a name from `nndvs backends`, or None for the
        format's default. Raises `BackendError` if that backend cannot run the bundle here, and `BundleError` if the
        bundle is corrupt.
        """
        selected_backend = self.select_backend(backend)
        contract = self.manifest.contract
        graphs = {}
        for name, spec in contract.graph_specs.items():
            with self._convert_engine_errors(name):
                graphs[name] = selected_backend.load_graph(self.graph_paths[name], threads)
                outputs = graphs[name](make_zero_inputs(spec))
            actual_shapes = {output_name: output.shape for output_name, output in outputs.items()}
            if actual_shapes != {tensor.name: tensor.shape for tensor in spec.outputs}:
                raise self._create_mismatch_error(name)
        return create_graphs(contract, graphs, selected_backend.label)


def read_manifest_fields(path: Path) -> dict[str, Any]:
    """Return the manifest of the bundle at `path` as plain JSON values, with only its version validated.

    Raises `BundleError` if it is missing, is not JSON or has a newer format version.
    """
    if not (path / MANIFEST_NAME).is_file():
        raise BundleError(
            f"{path} is not a bundle: it has no {MANIFEST_NAME}. Name a directory that nndvs-export wrote."
        )
    with _convert_read_errors(path):
        if (path / MANIFEST_NAME).stat().st_size > MAX_MANIFEST_BYTES:
            raise _create_corruption_error(path, f"{MANIFEST_NAME} is larger than {MAX_MANIFEST_BYTES} bytes")
        fields = json.loads((path / MANIFEST_NAME).read_bytes())
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise _create_corruption_error(path, f"{MANIFEST_NAME} has no format_version")
    if version > MAX_FORMAT_VERSION:
        raise BundleError(
            f"The bundle {path} has format version {version}, and this nndvs reads up to {MAX_FORMAT_VERSION}. "
            "Upgrade nndvs, or export the bundle again with this version."
        )
    return dict(fields)


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise _create_corruption_error(path, f"{MANIFEST_NAME} is invalid: {error}") from error
    except (ValueError, RecursionError) as error:
        raise _create_corruption_error(path, f"{MANIFEST_NAME} is not valid JSON: {error}") from error
    except OSError as error:
        raise _create_corruption_error(path, f"{error.filename} cannot be read: {error.strerror}") from error


def _create_corruption_error(path: Path, cause: str) -> BundleError:
    return BundleError(f"The bundle {path} is damaged: {cause}. Copy it again, or write a new one with nndvs-export.")
