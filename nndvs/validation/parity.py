"""`nndvs parity`: the comparison of bundles with their float models, on any backend."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from nndvs.backends.base import Backend, Placement
from nndvs.backends.registry import get_backend
from nndvs.backends.worker import Worker
from nndvs.bundle.any_bundle import AnyBundle, open_bundle
from nndvs.bundle.graphs import Graph, GraphPair, Graphs
from nndvs.bundle.reader import Bundle, hash_file
from nndvs.bundle.rgb import RgbBundle
from nndvs.errors import ArgumentError, BackendError
from nndvs.threads import get_core_count
from nndvs.validation.closed_loop import GENERATED_CLIP_NAME
from nndvs.validation.comparison import Baseline
from nndvs.validation.footage import check_motion, load_footage
from nndvs.validation.golden import read_golden
from nndvs.validation.metrics import measure_on_clip, measure_on_golden
from nndvs.validation.reference import ReferenceOptions, load_bundle_reference, load_rgb_reference
from nndvs.validation.result import BackendFailure, ParityMetrics, ParityResult
from nndvs.validation.rgb_check import compare_rgb_graphs, sample_windows
from nndvs.validation.simulation import SIMULATION_LABEL, load_fp16_simulation
from nndvs.validation.targets import select_backends
from nndvs.validation.tolerances import (
    JITTER_TOLERANCE_PX,
    TOLERANCE_PX,
    MeshTolerance,
    must_pass_simulation,
    widen_for_fp16,
)

# A vendor's emulated engine takes seconds for each frame. This is twice the default motion buffer.
EMULATED_FRAME_COUNT = 30


@dataclass(frozen=True, kw_only=True)
class ParityOptions:
    """The options of `nndvs parity`. Raises `ArgumentError` if one is out of range or conflicts with another."""

    video: Path | None = None  # None selects a generated clip
    frames: int | None = None
    weights: ReferenceOptions = field(default_factory=ReferenceOptions)
    backends: Sequence[str] = ()  # as `select_backends` takes them
    simulate: bool = True
    golden: bool = False  # run the golden vectors instead of a clip, which needs no float models
    max_error_px: float | None = None  # replaces every default p99 tolerance
    max_jitter_px: float | None = None

    def __post_init__(self) -> None:
        for option, value in {"--max-error-px": self.max_error_px, "--max-jitter-px": self.max_jitter_px}.items():
            if value is not None and not 0 < value < math.inf:
                raise ArgumentError(f"{option} must be positive and finite, got {value}.")
        has_clip_option = any(value is not None for value in (self.video, self.frames, self.max_jitter_px))
        if self.golden and (has_clip_option or self.weights != ReferenceOptions()):
            raise ArgumentError(
                "--golden compares with stored outputs. Omit --video, --frames, --max-jitter-px, --device and weights."
            )

    def get_tolerance(self, precision: str, *, forces_fp16: bool) -> MeshTolerance:
        """Return the limits of a bundle of `precision`. `forces_fp16` is whether every op computes in fp16."""
        default_px = widen_for_fp16(TOLERANCE_PX[precision]) if forces_fp16 else TOLERANCE_PX[precision]
        return MeshTolerance(self.max_error_px or default_px, self.max_jitter_px or JITTER_TOLERANCE_PX)


def check_parity(paths: Sequence[Path | str], options: ParityOptions | None = None) -> Iterator[ParityResult]:
    """Yield the result of each bundle in `paths` on each of its backends, and then in the fp16 simulation.

    The bundles share the decoded frames, and those with the same weights share the float models' run.
    Raises `BundleError`, `BackendError`, `VideoError` or `ArgumentError` for an input that cannot be checked.
    """
    options = options or ParityOptions()
    bundles = [open_bundle(path) for path in paths]
    rgb_paths = [bundle.path for bundle in bundles if isinstance(bundle, RgbBundle)]
    if rgb_paths and (options.golden or options.max_error_px or options.max_jitter_px):
        raise ArgumentError(
            f"{rgb_paths[0]} holds the RGB regressor, which has no golden vectors and is compared in PSNR. "
            "Omit --golden, --max-error-px and --max-jitter-px for it."
        )
    checker = _ParityChecker(options)
    for bundle, backends in zip(bundles, select_backends(bundles, options.backends), strict=True):
        if isinstance(bundle, RgbBundle):
            yield from checker.check_rgb_bundle(bundle, backends)
        else:
            yield from checker.check_mesh_bundle(bundle, backends)


class _ParityChecker:
    """The comparisons of one `check_parity` call, and what they share. A backend of None is the fp16 simulation."""

    def __init__(self, options: ParityOptions) -> None:
        self._options = options
        self._load_footage = cache(partial(load_footage, options.video))
        self._baselines: dict[object, Baseline] = {}

    def check_mesh_bundle(self, bundle: Bundle, backends: Sequence[Backend]) -> Iterator[ParityResult]:
        targets: list[Backend | None] = [*backends, None] if self._options.simulate else [*backends]
        if self._options.golden:
            for backend in targets:
                yield self._check_golden(bundle, backend)
            return
        contract = bundle.manifest.contract
        weights = self._options.weights.apply_bundle_defaults(bundle)
        reference = load_bundle_reference(bundle, weights)
        hashes = (path and hash_file(path) for path in (weights.estimator, weights.smoother))
        reference_key = (*hashes, contract.smoother_name, contract.lookahead, contract.is_single_graph)
        for backend in targets:
            yield self._check_clip(bundle, backend, reference, reference_key)

    def check_rgb_bundle(self, bundle: RgbBundle, backends: Sequence[Backend]) -> Iterator[ParityResult]:
        options = self._options
        reference = load_rgb_reference(bundle, options.weights.apply_bundle_defaults(bundle))
        device = options.weights.resolve_device()
        cuda_backend = get_backend("ort-cuda")
        if not options.backends and device == "cuda" and not cuda_backend.find_missing():
            backends = [cuda_backend]
        windows = sample_windows(options.video, bundle.manifest.contract, options.frames)

        def measure(backend: Backend) -> tuple[dict[str, Graph], ParityMetrics]:
            graph = bundle.load(get_core_count(), backend=backend.name)
            precision = bundle.manifest.precision
            if precision == "fp32" and _forces_fp16(backend):
                precision = "fp16"
            return {"regressor": graph}, compare_rgb_graphs(graph, reference, windows, precision)

        clip_name = options.video.name if options.video else GENERATED_CLIP_NAME
        for backend in backends:
            yield self._create_result(bundle, backend, f"PyTorch ({device})", clip_name, partial(measure, backend))

    def _check_golden(self, bundle: Bundle, backend: Backend | None) -> ParityResult:
        golden = read_golden(bundle.path)
        tolerance = self._options.get_tolerance(bundle.manifest.precision, forces_fp16=_forces_fp16(backend))
        measure_graphs = partial(
            measure_on_golden, golden=golden, tolerance_px=tolerance.p99_px, run_scenarios=not _is_slow(backend)
        )
        measure = partial(_measure_mesh, bundle, backend, measure_graphs)
        return self._create_result(bundle, backend, "the stored float outputs", "the golden vectors", measure)

    def _check_clip(
        self, bundle: Bundle, backend: Backend | None, reference: GraphPair, reference_key: object
    ) -> ParityResult:
        frame_count = self._options.frames
        if frame_count is None and _is_slow(backend):
            frame_count = EMULATED_FRAME_COUNT
        footage = self._load_footage(reference.contract.frame_size, frame_count)
        key = (reference_key, frame_count)
        if key not in self._baselines:
            self._baselines[key] = Baseline(reference, footage.clip, footage.name)
        baseline = self._baselines[key]
        check_motion(footage, baseline.run.warps)
        tolerance = self._options.get_tolerance(bundle.manifest.precision, forces_fp16=_forces_fp16(backend))
        measure = partial(
            _measure_mesh, bundle, backend, lambda graphs: measure_on_clip(graphs, baseline, footage, tolerance)
        )
        return self._create_result(bundle, backend, reference.backend, footage.name, measure)

    def _create_result(
        self,
        bundle: AnyBundle,
        backend: Backend | None,
        reference_label: str,
        clip_name: str,
        measure: Callable[[], tuple[dict[str, Graph], ParityMetrics]],
    ) -> ParityResult:
        """`measure` loads and runs the bundle, and returns its graphs by name and the metrics."""
        placement = {}
        metrics: ParityMetrics
        try:
            graphs, metrics = measure()
            if backend and self._options.backends:
                placement = _query_placements(bundle, backend, graphs)
        except BackendError as error:
            if backend is None:
                raise
            metrics = BackendFailure(str(error))  # the other backends' results are still of use
        return ParityResult(
            bundle=str(bundle.path),
            format=bundle.manifest.format,
            precision=bundle.manifest.precision,
            backend=backend.label if backend else SIMULATION_LABEL,
            simulated=backend is None,
            emulated=backend is not None and backend.is_emulated(),
            forces_fp16=_forces_fp16(backend),
            advisory=backend is None and not must_pass_simulation(bundle.manifest.precision),
            size_bytes=bundle.graph_bytes,
            reference=reference_label,
            clip=clip_name,
            placement=placement,
            metrics=metrics,
        )


def _is_slow(backend: Backend | None) -> bool:
    return backend is not None and backend.is_emulated() and not backend.is_default


def _forces_fp16(backend: Backend | None) -> bool:
    return backend is None or backend.arithmetic == "fp16"


def _measure_mesh(
    bundle: Bundle, backend: Backend | None, measure: Callable[[Graphs], ParityMetrics]
) -> tuple[dict[str, Graph], ParityMetrics]:
    graphs = bundle.load(backend=backend.name) if backend else load_fp16_simulation(bundle)
    return graphs.by_name, measure(graphs)


def _query_placements(bundle: AnyBundle, backend: Backend, graphs: dict[str, Graph]) -> dict[str, Placement]:
    placements = {
        # A worker reports its placement when it loads, which saves a second compilation.
        name: graph.placement if isinstance(graph, Worker) else backend.query_placement(bundle.graph_paths[name])
        for name, graph in graphs.items()
    }
    return {name: placement for name, placement in placements.items() if placement}
