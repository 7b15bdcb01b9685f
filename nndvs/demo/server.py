"""The listener and its startup banner."""

import asyncio
import logging
import os
import secrets
import sys
from typing import cast

import typer
from aiohttp import web
from aiohttp.http import HttpProcessingError

from nndvs.demo.app import DemoResources, build_app
from nndvs.demo.benchmark import BenchmarkReport
from nndvs.demo.lan import LOOPBACK_ADDRESS, create_tls_context, get_lan_addresses, render_qr_code
from nndvs.errors import NndvsError
from nndvs.terminal import print_line

MAX_CONNECTIONS = 64
KEEPALIVE_TIMEOUT_S = 30


class _RejectConnectionProtocol(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).abort()


async def run_server(resources: DemoResources, port: int, *, lan: bool) -> None:
    """Serve `resources` on `port` (0 for any free port) until canceled, and print the URLs.

    Serve HTTPS on all IPv4 interfaces if `lan`, otherwise HTTP on loopback. Raise `NndvsError` if the port cannot be
    bound, or if `lan` is set and the computer has no network address.
    """
    lan_addresses = get_lan_addresses() if lan else []
    tls_context, fingerprint = create_tls_context([*lan_addresses, LOOPBACK_ADDRESS]) if lan else (None, "")
    token = secrets.token_urlsafe(16)
    # A malformed request is a client error: it gets status 400, and no traceback in the log.
    logging.getLogger("aiohttp.server").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    runner = web.AppRunner(
        build_app(resources, token, _print_report),
        access_log=None,
        keepalive_timeout=KEEPALIVE_TIMEOUT_S,
        shutdown_timeout=2,
        auto_decompress=False,
    )
    await runner.setup()
    server = cast(web.Server, runner.server)
    try:
        listener = await asyncio.get_running_loop().create_server(
            lambda: server() if len(server.connections) < MAX_CONNECTIONS else _RejectConnectionProtocol(),
            "0.0.0.0" if lan else LOOPBACK_ADDRESS,
            port,
            ssl=tls_context,
        )
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise NndvsError(f"Cannot listen on port {port}: {cause}. Choose another with --port.") from error
    bound_port = listener.sockets[0].getsockname()[1]
    scheme = "https" if lan else "http"
    local_url, *lan_urls = (f"{scheme}://{host}:{bound_port}/{token}/" for host in [LOOPBACK_ADDRESS, *lan_addresses])
    if resources.wasm_error:
        print_line(resources.wasm_error, sys.stderr)
    if lan:
        _print_lan_instructions(lan_urls, fingerprint)
    typer.echo(f"On this computer, open {local_url}")
    typer.echo("Ctrl+C stops the demo." if lan else "For a phone, add --lan. Ctrl+C stops the demo.")
    try:
        await asyncio.Event().wait()
    finally:
        listener.close()
        await runner.cleanup()


def _print_lan_instructions(urls: list[str], fingerprint: str) -> None:
    primary_url, *other_urls = urls
    for line in render_qr_code(primary_url):
        typer.secho(line, fg="bright_white", bg="black")
    typer.echo(f"On a phone on the same network, scan the QR code or open {primary_url}")
    for url in other_urls:
        typer.echo(f"  On another of this computer's networks: {url}")
    typer.echo(
        "The browser will warn that the connection is not private: camera access requires HTTPS, and no certificate\n"
        "authority has signed this newly generated certificate. The traffic is still encrypted. Choose Advanced and\n"
        "Proceed, or Show Details and visit this website. On an untrusted network, first compare the\n"
        f"certificate's SHA-256 fingerprint: {fingerprint}"
    )


def _print_report(report: BenchmarkReport) -> None:
    print_line(f"{report.device}: {report.summary}")
