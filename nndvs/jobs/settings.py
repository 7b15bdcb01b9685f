"""The options for stabilizing a file, their validation, and the models that they select."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from nndvs.bundle.graphs import Graphs
from nndvs.bundle.reader import read_manifest_fields
from nndvs.bundle.rgb import RgbBundle
from nndvs.bundle.signals import DEFAULT_SMOOTHNESS
from nndvs.errors import ArgumentError
from nndvs.jobs.mesh_file import MeshFile
from nndvs.runtime.loading import SHIPPED_BUNDLES, check_backend, load_graphs
from nndvs.runtime.resize import OutputSize, check_output_size
from nndvs.runtime.rgb.regressor import MAX_PASSES, RgbRegressor
from nndvs.runtime.stabilizer import check_crop, check_interpolation
from nndvs.runtime.stream import check_smoothness
from nndvs.runtime.warp import Interpolation
from nndvs.threads import get_core_count
from nndvs.video.containers import get_container_format
from nndvs.video.encoders import EncoderSettings
from nndvs.video.source import MAX_SIDE_PX
from nndvs.video.time_range import TimeRange, parse_time

Mode = Literal["live", "buffered", "offline", "rgb"]
DEFAULT_CROP = 0.9
_MIN_OUTPUT_SIDE_PX = 16
# The settings that determine the meshes, and that a mesh file stores.
_ANALYSIS_NAMES = ("mode", "smoother", "crop", "tripod", "smoothness", "fill")
_MODEL_NAMES = ("bundle", "backend", "passes", "device")


@dataclass(frozen=True)
class Settings:
    """The options of `nndvs stabilize`. The field names are stored in batch records.

    If `mode` is None, it is the mode of `bundle`, or else live if `smoother` is set, or else offline.
    """

    mode: Mode | None = None
    bundle: Path | None = None
    crop: float | Literal["auto"] | None = None
    tripod: bool = False
    interpolation: Interpolation | None = None
    crf: int = 18
    preset: str = "veryfast"
    codec: str | None = None
    compare: bool = False
    smoother: str | None = None
    passes: int | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    drop_alpha: bool = False
    backend: str | None = None
    smoothness: float = DEFAULT_SMOOTHNESS
    fill: bool = False
    size: OutputSize | None = None
    start: float | str | None = None
    end: float | str | None = None
    strip_metadata: bool = False

    def __post_init__(self) -> None:
        # Equal values get one spelling, which JSON can store.
        if size := self.output_size:
            object.__setattr__(self, "size", size if isinstance(size, str) else "{}x{}".format(*size))
        time_range = self.time_range
        object.__setattr__(self, "start", None if self.start is None else time_range.start_s)
        object.__setattr__(self, "end", time_range.end_s)
        if self.mode not in (None, *get_args(Mode)):
            raise ArgumentError(f"Unknown mode '{self.mode}'. Choose live, buffered, offline or rgb.")
        if self.interpolation is not None:
            check_interpolation(self.interpolation)
        if isinstance(self.crop, str) and self.crop != "auto":
            raise ArgumentError(f"--crop must be a number such as 0.9, or auto, got '{self.crop}'.")
        if check_smoothness(self.smoothness) != DEFAULT_SMOOTHNESS and self.tripod:
            raise ArgumentError("--tripod locks the view, so it has no smoothness. Omit --smoothness or --tripod.")
        if self.crop is not None and self.crop != "auto":
            check_crop(self.crop)
        if self.passes is not None and not 1 <= self.passes <= MAX_PASSES:
            raise ArgumentError(f"--passes must be from 1 to {MAX_PASSES}, got {self.passes}.")
        if self.device not in ("cpu", "cuda"):
            raise ArgumentError(f"Unknown device '{self.device}'. Choose cpu or cuda.")
        has_bundle = self.bundle is not None or self.mode == "rgb"  # The RGB regressor has no other format to export.
        check_backend(self.backend, has_bundle=has_bundle, mode=self.mode, smoother=self.smoother)
        if self.smoother and self.is_offline:
            raise ArgumentError(
                "Offline mode optimizes the camera path, and uses no smoother. Omit --smoother or --mode."
            )
        if (self.crop == "auto" or self.tripod) and not self.is_offline:
            raise ArgumentError("--crop auto and --tripod need the whole clip. Pass --mode offline.")

    @property
    def output_size(self) -> OutputSize | None:
        return None if self.size is None else check_output_size("size", self.size, _MIN_OUTPUT_SIDE_PX, MAX_SIDE_PX)

    @property
    def time_range(self) -> TimeRange:
        start_s = 0.0 if self.start is None else parse_time("--start", self.start)
        return TimeRange(start_s, None if self.end is None else parse_time("--end", self.end))

    @property
    def encoder(self) -> EncoderSettings:
        return EncoderSettings(self.crf, self.preset, self.codec)

    @property
    def is_offline(self) -> bool:
        return self.mode == "offline" or (self.mode is None and self.bundle is None and self.smoother is None)


def check_settings(settings: Settings, *, saves_mesh: bool = False, loads_mesh: bool = False) -> None:
    """Validate `settings` and load the models, to raise any error that does not depend on the input file."""
    settings.encoder.check(get_container_format(Path("any.mp4")))
    if loads_mesh:
        _reject_model_options(settings)
    else:
        load_models(settings, saves_mesh=saves_mesh)


def _reject_model_options(settings: Settings) -> None:
    for name in _MODEL_NAMES:
        if getattr(settings, name) != getattr(Settings, name):
            raise ArgumentError(f"--load-mesh runs no model. Omit --{name}.")


def load_models(settings: Settings, *, saves_mesh: bool) -> Graphs | RgbRegressor:
    """Return the models that `settings` select. Raises `ArgumentError` if they do not support a setting."""
    is_rgb_bundle = (
        settings.mode is None
        and settings.bundle
        and read_manifest_fields(settings.bundle).get("kind") == RgbBundle.kind
    )
    if settings.mode == "rgb" or is_rgb_bundle:
        if settings.crop not in (None, 1) or settings.smoother:
            raise ArgumentError("RGB mode keeps the whole frame, and uses no smoother. Omit --crop and --smoother.")
        if settings.smoothness != DEFAULT_SMOOTHNESS:
            raise ArgumentError("RGB mode has no smoothness setting. Omit --smoothness, and set --passes instead.")
        if settings.fill:
            raise ArgumentError("RGB mode always fills its borders. Omit --fill, or choose another mode.")
        if saves_mesh:
            raise ArgumentError("RGB mode blends several frames, so it has no mesh to save. Choose another mode.")
        bundle = RgbBundle.open(settings.bundle or SHIPPED_BUNDLES / "rgb")
        graph = bundle.load(get_core_count(), settings.device, settings.backend, for_host=True)
        return RgbRegressor(graph, bundle.manifest.contract, settings.interpolation)
    if settings.passes or settings.device != "cpu":
        raise ArgumentError("--passes and --device are for the RGB regressor. Pass --mode rgb, or omit them.")
    graphs = load_graphs(
        settings.bundle, None if settings.is_offline else settings.mode, settings.smoother, settings.backend
    )
    check_smoothness(settings.smoothness, None if settings.is_offline else graphs.contract)
    return graphs


def apply_mesh_settings(settings: Settings, mesh_file: MeshFile, path: Path) -> Settings:
    """Return `settings` for rendering from `mesh_file`. Raises `ArgumentError` if one of them contradicts it."""
    _reject_model_options(settings)
    for name in _ANALYSIS_NAMES:
        value = getattr(settings, name)
        stored_value = getattr(mesh_file.analysis, name)
        if value not in (getattr(Settings, name), stored_value):
            raise ArgumentError(
                f"{path} was saved with {name} {stored_value!r:.40}, got {value!r}. "
                f"Omit --{name}, or omit --load-mesh to analyze the video again."
            )
    stored_range = mesh_file.time_range
    start_s = stored_range.start_s if settings.start is None else settings.time_range.start_s
    end_s = settings.time_range.end_s or stored_range.end_s
    if not stored_range.contains(start_s, end_s):
        raise ArgumentError(f"{path} has the meshes from {stored_range}. Choose a --start and an --end in that range.")
    return replace(settings, fill=mesh_file.analysis.fill, start=start_s, end=end_s)
