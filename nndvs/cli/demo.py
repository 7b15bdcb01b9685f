"""The `nndvs demo` command."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from nndvs.cli.options import BundleOption
from nndvs.errors import ArgumentError, require_extra

MAX_CAMERA_INDEX = 99  # OpenCV interprets the hundreds of a larger index as a capture backend ID.


def demo(
    bundle: BundleOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="TCP port to listen on. 0 selects a free port.")] = 8765,
    lan: Annotated[
        bool, typer.Option("--lan", help="Serve HTTPS on all IPv4 interfaces, and print a QR code for a phone.")
    ] = False,
    camera: Annotated[
        str | None,
        typer.Option(metavar="N|FILE", help="Stream this computer's webcam N, or a video file, to the page."),
    ] = None,
) -> None:
    """Serve a web page that stabilizes a phone's camera, a webcam or a video file in real time."""
    import asyncio

    with require_extra("demo"):
        from nndvs.demo.app import load_resources
        from nndvs.demo.server import run_server

    resources = load_resources(bundle, None if camera is None else _parse_camera_source(camera))
    with suppress(KeyboardInterrupt):
        asyncio.run(run_server(resources, port, lan=lan))


def _parse_camera_source(text: str) -> int | Path:
    try:
        index = int(text)
    except ValueError:
        return Path(text)
    if not 0 <= index <= MAX_CAMERA_INDEX:
        raise ArgumentError(f"--camera must be an index in [0, {MAX_CAMERA_INDEX}] or a video file, got {index}.")
    return index
