"""A bundle from `nndvs-export rgb`: one ONNX graph and its manifest."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from nndvs.backends.ort_cuda import OrtCuda
from nndvs.bundle.graphs import Graph, Tensors
from nndvs.bundle.manifest import ManifestBase, RelativePath, Sha256
from nndvs.bundle.precisions import RgbPrecision
from nndvs.bundle.reader import BundleBase
from nndvs.bundle.record import Record
from nndvs.errors import ArgumentError

WINDOW_FRAME_COUNT = 5


class DynamicTensorSpec(Record, frozen=True, kw_only=True):
    """A tensor in which a dimension that is given as a name has any size."""

    name: str
    shape: tuple[int | str, ...]
    dtype: Literal["float32"] = "float32"
    unit: str
    meaning: str


class RegressorSpec(Record, frozen=True):
    inputs: tuple[DynamicTensorSpec, ...]
    outputs: tuple[DynamicTensorSpec, ...]


class RgbContract(Record, frozen=True, kw_only=True):
    """The interface of the regressor. Exactly one of `analysis_size` and `reach_px` is set."""

    arch: str
    # The graph has a `meshes` output, which depends only on the frames downsampled to this width and height.
    analysis_size: tuple[int, int] | None = None
    # The receptive field's radius: an output pixel depends only on input pixels within this distance.
    reach_px: Annotated[int, Meta(ge=0, le=512)] | None = None
    regressor: RegressorSpec

    @property
    def graph_specs(self) -> dict[str, RegressorSpec]:
        return {"regressor": self.regressor}

    def __post_init__(self) -> None:
        if (self.analysis_size is None) == (self.reach_px is None):
            raise ValueError("expected either analysis_size or reach_px")
        if not all(16 <= side <= 2048 for side in self.analysis_size or ()):
            raise ValueError("expected an analysis_size with sides from 16 to 2048")


class RgbManifest(ManifestBase, frozen=True, kw_only=True):
    """The manifest of an RGB bundle."""

    format: Literal["onnx"] = "onnx"
    precision: RgbPrecision
    contract: RgbContract
    graph_files: Annotated[dict[Literal["regressor"], RelativePath], Meta(min_length=1)]
    kind: Literal["rgb"] = "rgb"
    weights_sha256: Sha256  # of the float weights, by which parity identifies its reference


def make_zero_frames(width: int = 8, height: int = 6) -> Tensors:
    """Return the regressor's input for one window of black frames."""
    return {"frames": np.zeros((1, 3 * WINDOW_FRAME_COUNT, height, width), np.float32)}


@dataclass(frozen=True)
class RgbBundle(BundleBase[RgbManifest]):
    """An RGB bundle: one regressor."""

    manifest_type = RgbManifest
    network_names = ("regressor",)
    kind = "rgb"
    wrong_kind_message = (
        "holds the mesh models, not the RGB regressor. Omit --mode, or name a bundle from `nndvs-export rgb`"
    )

    def load(
        self, threads: int = 1, device: str = "cpu", backend: str | None = None, *, for_host: bool = False
    ) -> Graph:
        """Load the graph and run it once to check it against the manifest.

        `threads` is its CPU thread count. `backend` is a name from `nndvs backends`, or None for ONNX Runtime on
        `device`, "cpu" or "cuda". Raises `ArgumentError` if the two conflict, `BackendError` if the backend cannot run
        the bundle here, and `BundleError` if the bundle is corrupt. `for_host` loads as `load_host_graph` does.
        """
        if device == "cuda" and backend not in (None, OrtCuda.name):
            raise ArgumentError(f"--device cuda selects backend '{OrtCuda.name}', not '{backend}'. Omit one of them.")
        selected_backend = OrtCuda() if device == "cuda" else self.select_backend(backend)
        inputs = make_zero_frames()
        with self._convert_engine_errors("regressor"):
            load_graph = selected_backend.load_graph
            graph = (
                self.load_host_graph(load_graph, threads)
                if for_host
                else load_graph(self.graph_paths["regressor"], threads)
            )
            shapes = {name: output.shape for name, output in graph(inputs).items()}
        # [1, frames, rows, columns, 2], with at least two rows and two columns
        mesh_shape = shapes.get("meshes", ())
        has_meshes = (
            len(mesh_shape) == 5
            and mesh_shape[:2] == (1, WINDOW_FRAME_COUNT)
            and min(mesh_shape[2:]) == mesh_shape[4] == 2
        )
        expects_meshes = self.manifest.contract.analysis_size is not None
        expected_shape = None if for_host and expects_meshes else inputs["frames"][:, :3].shape
        if shapes.get("steady") != expected_shape or has_meshes != expects_meshes:
            raise self._create_mismatch_error("regressor")
        return graph

    def load_host_graph(self, load_graph: Callable[[Path, int], Graph], threads: int) -> Graph:
        """Load with `load_graph` only the part that the host needs, which omits `steady` if there is a `meshes` output.

        ONNX Runtime would otherwise compute every output, whichever ones a call names.
        """
        path = self.graph_paths["regressor"]
        if self.manifest.contract.analysis_size is None:
            return load_graph(path, threads)
        import onnx

        extractor = onnx.utils.Extractor(onnx.load(path, format="protobuf", load_external_data=False))
        with tempfile.TemporaryDirectory() as temporary_directory:
            extracted_path = Path(temporary_directory, path.name)
            extracted_path.write_bytes(extractor.extract_model(["frames"], ["meshes"]).SerializeToString())
            return load_graph(extracted_path, threads)
