"""The runtime's per-frame loop with a timer around each stage."""

from collections.abc import Iterator
from itertools import cycle
from time import perf_counter

import cv2

from nndvs.backends.providers import Provider
from nndvs.bundle.any_bundle import AnyBundle
from nndvs.bundle.graphs import Graph, Graphs, Tensors, create_graphs
from nndvs.bundle.reader import Bundle
from nndvs.bundle.rgb import RgbContract
from nndvs.runtime.image import Image, Planes
from nndvs.runtime.rgb.color import YuvFrame
from nndvs.runtime.rgb.regressor import RgbRegressor
from nndvs.runtime.stream import DEFAULT_INTERVAL_S, MotionStream
from nndvs.synthetic.clip import generate_frames
from nndvs.validation.closed_loop import CROP, get_ping_pong_indices

# Processes one frame for each `next`, and yields the milliseconds of each stage.
Host = Iterator[dict[str, float]]
DISTINCT_FRAME_COUNT = 4


def generate_nv12_frames(size: tuple[int, int]) -> list[Planes]:
    """Return a few frames of `size` (width, height) in NV12, the format of a phone's camera."""
    chroma_size = (size[0] // 2, size[1] // 2)
    yuv_frames = (cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV) for rgb in generate_frames(DISTINCT_FRAME_COUNT))
    return [(cv2.resize(frame[..., 0], size), cv2.resize(frame[..., 1:], chroma_size)) for frame in yuv_frames]


def load_host(bundle: AnyBundle, provider: Provider, threads: int, frames: list[Planes]) -> tuple[Host, float]:
    """Return a host that loops over the NV12 `frames`, and the milliseconds that loading the graphs took."""
    provider.import_engine()
    start_s = perf_counter()
    if isinstance(bundle, Bundle):
        graphs = {name: provider.load_graph(path, threads) for name, path in bundle.graph_paths.items()}
    else:
        graphs = {"regressor": bundle.load_host_graph(provider.load_graph, threads)}
    load_ms = _get_elapsed_ms(start_s)
    indices = cycle(get_ping_pong_indices(len(frames), 2 * len(frames) - 2))
    if isinstance(bundle, Bundle):
        mesh_graphs = create_graphs(bundle.manifest.contract, graphs, provider.backend.label)
        return _run_mesh_host(mesh_graphs, (frames[index] for index in indices)), load_ms
    planar_frames = [YuvFrame((luma, *cv2.split(chroma))) for luma, chroma in frames]
    host = _run_rgb_host(graphs["regressor"], bundle.manifest.contract, (planar_frames[index] for index in indices))
    return host, load_ms


def _run_mesh_host(graphs: Graphs, frames: Iterator[Planes]) -> Host:
    stream = MotionStream(graphs, wait_for_lookahead=False)  # so that the first frame runs every stage
    for index, planes in enumerate(frames):
        start_s = perf_counter()
        image = Image(planes)
        gray = image.downsample_gray(*graphs.contract.frame_size)
        resize_ms = _get_elapsed_ms(start_s)
        step = stream.push(gray, index * DEFAULT_INTERVAL_S, CROP, image.aspect)
        assert step.warp is not None
        start_s = perf_counter()
        image.warp_planes(image.orient_mesh(stream.compute_mesh(step.warp, CROP)))
        warp_ms = _get_elapsed_ms(start_s)
        yield {"resize": resize_ms, **step.times_ms, "warp": warp_ms}


def _run_rgb_host(graph: Graph, contract: RgbContract, frames: Iterator[YuvFrame]) -> Host:
    """Run one pass. All time outside the graph counts as `host`."""
    call_times_ms: list[float] = []

    def run_timed_graph(inputs: Tensors) -> Tensors:
        call_start_s = perf_counter()
        outputs = graph(inputs)
        call_times_ms.append(_get_elapsed_ms(call_start_s))
        return outputs

    start_s = perf_counter()
    for _ in RgbRegressor(run_timed_graph, contract).run_pass(frames):
        regressor_ms = sum(call_times_ms)
        yield {"regressor": regressor_ms, "host": _get_elapsed_ms(start_s) - regressor_ms}
        call_times_ms.clear()
        start_s = perf_counter()


def _get_elapsed_ms(start_s: float) -> float:
    return 1000 * (perf_counter() - start_s)
