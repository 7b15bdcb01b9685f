"""`manifest.json`: the contract between a bundle's graphs and the host that runs them."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from nndvs.bundle.formats import Format
from nndvs.bundle.precisions import Precision
from nndvs.bundle.record import Record

# A bundle has the lowest version that can describe it, so that older releases open every bundle that they can run.
SINGLE_GRAPH_FORMAT_VERSION = 2
MAX_FORMAT_VERSION = SINGLE_GRAPH_FORMAT_VERSION
# The key under which a graph file's own metadata holds its `EmbeddedContract`.
CONTRACT_METADATA_KEY = "nndvs.contract"
# The smoother's inputs that hold one entry for each frame of the window.
BUFFER_NAMES = ("motions", "confidences", "intervals")
SCALAR_SHAPE = (1, 1, 1, 1)

# No path component may start with a dot, so a manifest cannot name anything outside its bundle.
# The patterns end in \Z because $ also matches before a trailing newline.
RelativePath = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_][\w.-]*(/[A-Za-z0-9_][\w.-]*)*\Z")]
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
MAX_TENSOR_VALUES = 1 << 24


class TensorSpec(Record, frozen=True, kw_only=True):
    name: str
    shape: tuple[Annotated[int, Meta(ge=1)], ...]
    dtype: Literal["float32", "uint8"] = "float32"
    layout: str
    unit: str
    meaning: str


class GraphSpec(Record, frozen=True):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # Output name to input name. A host starts every state input at zero and feeds the output back on the next frame.
    state: dict[str, str]

    def get_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of every input and output, by name."""
        return {tensor.name: tensor.shape for tensor in self.inputs + self.outputs}

    def has_input(self, name: str) -> bool:
        """Return whether the graph has an input called `name`."""
        return any(tensor.name == name for tensor in self.inputs)

    def check_shapes(self, inputs: dict[str, tuple[int, ...]], outputs: dict[str, tuple[int, ...]]) -> None:
        """Raise `ValueError` unless the graph has exactly `inputs` besides its state, and at least `outputs`."""
        actual_inputs = {tensor.name: tensor.shape for tensor in self.inputs}
        actual_outputs = {tensor.name: tensor.shape for tensor in self.outputs}
        expected_inputs = inputs | {target: actual_outputs.get(source) for source, target in self.state.items()}
        if actual_inputs != expected_inputs or not outputs.items() <= actual_outputs.items():
            raise ValueError(
                f"expected inputs {expected_inputs} and outputs {outputs}, found {actual_inputs} and {actual_outputs}"
            )
        if any(tensor.dtype != "float32" and tensor.name != "frame" for tensor in self.inputs + self.outputs):
            raise ValueError("a tensor other than frame is not float32")
        if any(math.prod(shape) > MAX_TENSOR_VALUES for shape in self.get_shapes().values()):
            raise ValueError(f"a tensor has more than {MAX_TENSOR_VALUES} values")


class Preprocessing(Record, frozen=True):
    width: Annotated[int, Meta(ge=16, le=2048)]
    height: Annotated[int, Meta(ge=16, le=2048)]
    gray: str = "Luma, or (R + 2G + B) / 4, from 0 to 255. Either luma range will do."
    resize: str = "Halve each side (2x2 means) while it is at least twice its target, then sample bilinearly."
    portrait: str = "Transpose a frame that is taller than wide first, and transpose the warp back."


class Contract(Record, frozen=True):
    """The interface of the mesh models, independent of the file format. A subclass adds a field for each graph."""

    smoother_name: str
    window: Annotated[int, Meta(ge=1, le=256)]
    lookahead: Annotated[int, Meta(ge=0)]
    mesh_columns: Annotated[int, Meta(ge=2, le=128)]
    mesh_rows: Annotated[int, Meta(ge=2, le=128)]
    preprocessing: Preprocessing

    @property
    def frame_size(self) -> tuple[int, int]:
        return self.preprocessing.width, self.preprocessing.height

    @property
    def vertex_count(self) -> int:
        return self.mesh_columns * self.mesh_rows

    @property
    def graph_specs(self) -> dict[str, GraphSpec]:
        """The graphs by name, in the order in which they run."""
        return {name: spec for name, spec in structs.asdict(self).items() if isinstance(spec, GraphSpec)}

    @property
    def is_single_graph(self) -> bool:
        return isinstance(self, SingleGraphContract)

    @property
    def has_smoothness(self) -> bool:
        """Whether the smoother has the `smoothness` input."""
        return any(spec.has_input("smoothness") for spec in self.graph_specs.values())

    def __post_init__(self) -> None:
        if self.lookahead >= self.window:
            raise ValueError(f"lookahead {self.lookahead} does not fit in a window of {self.window}")


class PairContract(Contract, frozen=True):
    """The interface of an estimator and a smoother."""

    estimator: GraphSpec
    smoother: GraphSpec

    def __post_init__(self) -> None:
        super().__post_init__()
        mesh_shape = (1, 1, 2, self.vertex_count)
        self.estimator.check_shapes(
            inputs={"frame": (1, 1, self.preprocessing.height, self.preprocessing.width)},
            outputs={"motion": mesh_shape, "confidence": SCALAR_SHAPE},
        )
        self.smoother.check_shapes(
            inputs={
                "motions": (1, self.window, 2, self.vertex_count),
                "confidences": (1, self.window, 1, 1),
                "intervals": (1, self.window, 1, 1),
                "crop": SCALAR_SHAPE,
                "aspect": SCALAR_SHAPE,
            },
            outputs={"warp": mesh_shape},
        )


class SingleGraphContract(Contract, frozen=True):
    """The interface of one graph from a frame to a safe mesh."""

    stabilizer: GraphSpec

    def __post_init__(self) -> None:
        super().__post_init__()
        scalar_names = ["interval", "crop", "aspect"]
        scalar_names += ["smoothness"] if self.has_smoothness else []
        scalar_names += ["flush"] if self.lookahead else []
        frame_shape = (1, 1, self.preprocessing.height, self.preprocessing.width)
        self.stabilizer.check_shapes(
            inputs={"frame": frame_shape, **dict.fromkeys(scalar_names, SCALAR_SHAPE)},
            outputs={
                "offsets": (1, 1, self.vertex_count, 2),
                "confidence": SCALAR_SHAPE,
                "motion": (1, 1, 2, self.vertex_count),
            },
        )


class EmbeddedContract(Record, frozen=True):
    """What a graph file carries in its format's metadata, so that an app needs no manifest."""

    format_version: int
    graph: str  # the name in `contract` of the graph in this file
    precision: Precision
    minimum_runtime: str
    contract: Record


class ManifestBase(Record, frozen=True, kw_only=True):
    """The fields of every manifest. A subclass narrows `contract` and `graph_files` to its graphs."""

    format_version: Annotated[int, Meta(ge=1)] = 1
    format: Format
    precision: Precision
    minimum_runtime: str
    contract: Record
    graph_files: dict[Any, RelativePath]  # by graph name
    sha256: dict[RelativePath, Sha256]
    tools: dict[str, str]  # the versions of the packages that exported it


class Manifest(ManifestBase, frozen=True, kw_only=True):
    """The manifest of a mesh bundle."""

    contract: Contract


class PairManifest(Manifest, frozen=True, kw_only=True):
    contract: PairContract
    graph_files: Annotated[dict[Literal["estimator", "smoother"], RelativePath], Meta(min_length=2)]


class SingleGraphManifest(Manifest, frozen=True, kw_only=True):
    contract: SingleGraphContract
    graph_files: Annotated[dict[Literal["stabilizer"], RelativePath], Meta(min_length=1)]
