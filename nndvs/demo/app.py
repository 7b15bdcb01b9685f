"""The aiohttp application: routes, access control and response headers."""

import asyncio
import html
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from nndvs.bundle.graphs import Graphs, SingleGraph
from nndvs.bundle.reader import Bundle, hash_file
from nndvs.demo.benchmark import BenchmarkReport, process_submission
from nndvs.demo.camera import Camera
from nndvs.demo.channels import ChannelManager
from nndvs.demo.ort_web import get_ort_web_files
from nndvs.errors import BackendError, NndvsError
from nndvs.runtime.loading import SHIPPED_BUNDLES

STATIC_DIRECTORY = Path(__file__).parent / "static"
MAX_BODY_BYTES = 4 << 20
RESPONSE_HEADERS = {
    # The page downloads onnxruntime-web itself, with a timeout, and imports it from a blob.
    "Content-Security-Policy": "default-src 'none'; script-src 'self' blob: 'wasm-unsafe-eval'; style-src 'self'; "
    "connect-src 'self'; img-src data:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
    # Cross-origin isolation gives `performance.now()` enough resolution to time one stage.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
}
# It links no stylesheet, because a request without the token cannot load one.
ERROR_PAGE = """<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="dark">
<title>nndvs demo</title>
<h1>nndvs demo</h1>
<p>{message}</p>
"""

type ReportCallback = Callable[[BenchmarkReport], None]


@dataclass(frozen=True)
class DemoResources:
    """The bundles, camera and engine files that one run of the server exposes."""

    bundles_by_mode: dict[str, tuple[Bundle, Graphs]]
    camera: Camera | None
    ort_web_files: dict[str, Path]
    wasm_error: str | None  # Why the page cannot run the graphs itself; None if it can.


def load_resources(bundle_path: Path | None, camera_source: int | Path | None) -> DemoResources:
    """Load the bundle at `bundle_path`, or the shipped live and buffered bundles if it is None.

    `camera_source` is a webcam index, a video file or None. Raise `NndvsError` if a bundle or the camera cannot be
    opened. A bundle that cannot run in a browser, or a failed download of onnxruntime-web, only sets `wasm_error`.
    """
    bundles_by_mode = {}
    for path in [bundle_path] if bundle_path else [SHIPPED_BUNDLES / "live", SHIPPED_BUNDLES / "buffered"]:
        bundle = Bundle.open(path)
        mode = "buffered" if bundle.manifest.contract.lookahead else "live"
        bundles_by_mode[mode] = (bundle, bundle.load())
    camera = None if camera_source is None else Camera(camera_source)
    try:
        if any(bundle.manifest.format != "onnx" for bundle, _ in bundles_by_mode.values()):
            raise BackendError("Only an ONNX bundle runs in a browser.")
        if any(isinstance(graphs, SingleGraph) for _, graphs in bundles_by_mode.values()):
            raise BackendError("The page needs an export without --single-graph.")
        return DemoResources(bundles_by_mode, camera, get_ort_web_files(), None)
    except NndvsError as error:
        return DemoResources(bundles_by_mode, camera, {}, f"The models run on the computer only. {error}")


def build_app(resources: DemoResources, token: str, on_report: ReportCallback) -> web.Application:
    """Build the application, with every route under `/<token>/`. `on_report` receives each benchmark's report.

    Each file has a fixed route, so no part of a request is ever used as a file path.
    """
    middlewares = [_render_error_page, _create_token_middleware(token)]
    app = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
    channels = ChannelManager()
    files = {"": STATIC_DIRECTORY / "index.html"}
    files |= {path.name: path for path in STATIC_DIRECTORY.glob("[!.]*")}
    files |= {f"ort/{name}": path for name, path in resources.ort_web_files.items()}
    get_handlers: dict[str, Handler] = {route: partial(_send_file, path) for route, path in files.items()}
    get_handlers["config.json"] = partial(_send_config, resources)
    for mode, (bundle, graphs) in resources.bundles_by_mode.items():
        get_handlers[f"{mode}/meshes"] = _require_same_origin(partial(channels.handle_mesh_socket, graphs))
        if not resources.wasm_error:
            for name in bundle.manifest.sha256:
                get_handlers[f"{mode}/{name}"] = partial(_send_bundle_file, bundle, name)
            benchmark_handler = _require_same_origin(partial(_handle_benchmark, bundle, on_report))
            app.router.add_post(f"/{token}/{mode}/benchmark", benchmark_handler)
    if resources.camera:
        get_handlers["camera"] = _require_same_origin(partial(channels.handle_camera_socket, resources.camera))
    app.add_routes(web.get(f"/{token}/{route}", handler) for route, handler in get_handlers.items())
    app.on_response_prepare.append(_add_response_headers)
    app.on_shutdown.append(channels.close_sockets)
    return app


@web.middleware
async def _render_error_page(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Send an HTTP error as HTML to a navigation, since a phone shows plain text too small. Scripts get the text."""
    try:
        return await handler(request)
    except web.HTTPError as error:
        if "text/html" not in request.headers.get("Accept", ""):
            raise
        page = ERROR_PAGE.format(message=html.escape(error.text or error.reason))
        return web.Response(status=error.status, text=page, content_type="text/html")


def _create_token_middleware(token: str) -> Middleware:
    @web.middleware
    async def check_token(request: web.Request, handler: Handler) -> web.StreamResponse:
        request_token, separator, _ = request.rel_url.raw_path[1:].partition("/")
        if not secrets.compare_digest(request_token.encode(errors="replace"), token.encode()):
            raise web.HTTPForbidden(
                text="This address is incomplete or old. Scan the QR code, or open the whole address that nndvs demo "
                "printed last."
            )
        if not separator:
            raise web.HTTPFound(f"/{token}/")  # The page's relative URLs need the trailing slash.
        return await handler(request)

    return check_token


def _require_same_origin(handler: Handler) -> Handler:
    async def check_origin(request: web.Request) -> web.StreamResponse:
        if request.headers.get("Origin") != f"{request.scheme}://{request.host}":
            raise web.HTTPForbidden(text="The Origin header must match the demo's origin. Use the demo page.")
        return await handler(request)

    return check_origin


async def _add_response_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(RESPONSE_HEADERS)


async def _send_file(path: Path, _: web.Request) -> web.StreamResponse:
    return web.FileResponse(path)


async def _send_bundle_file(bundle: Bundle, name: str, _: web.Request) -> web.StreamResponse:
    path = bundle.path / name
    if not path.is_file() or await asyncio.to_thread(hash_file, path) != bundle.manifest.sha256[name]:
        raise web.HTTPConflict(text="The bundle has changed since nndvs demo started. Start it again.")
    return web.FileResponse(path)


async def _send_config(resources: DemoResources, _: web.Request) -> web.Response:
    bundles = {
        mode: {
            "url": f"{mode}/",
            "backend": graphs.backend,
            "manifest": bundle.manifest.to_dict(),
            "has_smoothness": graphs.contract.has_smoothness,
        }
        for mode, (bundle, graphs) in resources.bundles_by_mode.items()
    }
    config = {"bundles": bundles, "has_server_camera": bool(resources.camera), "wasm_error": resources.wasm_error}
    return web.json_response(config)


async def _handle_benchmark(bundle: Bundle, on_report: ReportCallback, request: web.Request) -> web.Response:
    try:
        report = await asyncio.to_thread(process_submission, bundle, await request.read())
    except (NndvsError, ConnectionError) as error:
        raise web.HTTPBadRequest(text=str(error)) from error
    on_report(report)
    return web.json_response(report.to_dict())
