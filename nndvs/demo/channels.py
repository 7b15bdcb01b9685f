"""The mesh and camera WebSockets. On both, the server sends "ready" and then one response for each request."""

import asyncio
import math
import struct
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import cv2
import numpy as np
from aiohttp import WSCloseCode, web

from nndvs.bundle.graphs import Graphs
from nndvs.bundle.signals import DEFAULT_SMOOTHNESS
from nndvs.demo.camera import Camera
from nndvs.errors import FrameError, NndvsError
from nndvs.runtime.mesh import MIN_CROP, get_path_crop
from nndvs.runtime.stabilizer import check_crop
from nndvs.runtime.stream import MotionStream, check_smoothness

MAX_CHANNELS = 8
HEARTBEAT_S = 30
ERROR_CLOSE_CODE = 4000  # With this code, the page shows the close frame's reason to the user.
MAX_CLOSE_REASON_BYTES = 123  # The WebSocket protocol's limit.
MAX_COMMAND_BYTES = 64
MAX_ASPECT = 16384
JPEG_PARAMETERS = (cv2.IMWRITE_JPEG_QUALITY, 90)
MESH_REQUEST_HEADER = struct.Struct("<4d")  # timestamp_s, crop, aspect, smoothness; followed by the gray frame
CAMERA_RESPONSE_HEADER = struct.Struct("<2d")  # timestamp_s, sequence_number; followed by a JPEG


class MeshSession:
    """One page's stream of downsampled frames through the Python runtime."""

    def __init__(self, graphs: Graphs) -> None:
        self._contract = graphs.contract
        self._stream = MotionStream(graphs)
        # The last frame's settings, for `end_stream`.
        self._crop = 1.0
        self._smoothness = DEFAULT_SMOOTHNESS

    def process_request(self, message: bytes) -> dict[str, object]:
        """Run the frame in `message` through the graphs, and return the JSON response.

        Raise `NndvsError` if `message` has the wrong length or a header value is out of range.
        """
        width, height = self._contract.frame_size
        if len(message) != MESH_REQUEST_HEADER.size + width * height:
            raise FrameError(f"Expected a header and a {width}x{height} frame. Reload the page.")
        timestamp_s, crop, aspect, smoothness = MESH_REQUEST_HEADER.unpack_from(message)
        self._crop = check_crop(crop, get_path_crop(MIN_CROP, fill=True))
        self._smoothness = check_smoothness(smoothness, self._contract)
        if not (math.isfinite(timestamp_s) and 1 <= aspect <= MAX_ASPECT):
            raise FrameError(f"Expected a finite timestamp, and an aspect in [1, {MAX_ASPECT}]. Reload the page.")
        gray = np.frombuffer(message, np.uint8, offset=MESH_REQUEST_HEADER.size).reshape(height, width)
        step = self._stream.push(gray.astype(np.float32), timestamp_s, crop, aspect, smoothness)
        return {
            "mesh": None if step.warp is None else self._compute_points(step.warp),
            "motion": step.motion.mesh.ravel().tolist(),
            "confidence": step.motion.confidence,
            "timings_ms": step.times_ms,
        }

    def end_stream(self) -> dict[str, object]:
        """Return the JSON response with the meshes that still wait for their look-ahead."""
        return {"meshes": [self._compute_points(warp) for warp in self._stream.drain(self._crop, self._smoothness)]}

    def _compute_points(self, warp: np.ndarray) -> list[float]:
        points: list[float] = self._stream.compute_mesh(warp, self._crop).ravel().tolist()
        return points


class ChannelManager:
    """The WebSocket handlers, which together allow `MAX_CHANNELS` open sockets."""

    def __init__(self) -> None:
        self._sockets: set[web.WebSocketResponse] = set()
        # One inference thread keeps the event loop responsive, and bounds the CPU that all pages use.
        self._inference_executor = ThreadPoolExecutor(1)

    async def handle_mesh_socket(self, graphs: Graphs, request: web.Request) -> web.WebSocketResponse:
        """Respond to each binary frame with its mesh from `graphs`.

        The text "end" returns the stream's remaining meshes, and starts a new stream.
        """
        session = MeshSession(graphs)
        socket = _create_socket(MESH_REQUEST_HEADER.size + math.prod(graphs.contract.frame_size))
        async with self._open_socket(socket, request):
            await self._register_socket(socket)
            async for message in socket:
                if isinstance(message.data, bytes):
                    future = self._inference_executor.submit(session.process_request, message.data)
                else:
                    _check_command(message.data, "end")
                    future = self._inference_executor.submit(session.end_stream)
                    session = MeshSession(graphs)
                await socket.send_json(await asyncio.wrap_future(future))
        return socket

    async def handle_camera_socket(self, camera: Camera, request: web.Request) -> web.WebSocketResponse:
        """Respond to each "next" with the latest frame of `camera`."""
        socket = _create_socket(MAX_COMMAND_BYTES)
        frame = None
        async with self._open_socket(socket, request):
            await self._register_socket(socket)
            async with camera.subscribe():
                async for message in socket:
                    _check_command(message.data, "next")
                    frame = await camera.wait_for_frame(frame)
                    _, jpeg = await asyncio.to_thread(cv2.imencode, ".jpg", frame.bgr, JPEG_PARAMETERS)
                    header = CAMERA_RESPONSE_HEADER.pack(frame.timestamp_s, frame.sequence_number)
                    await socket.send_bytes(header + jpeg.tobytes())
        return socket

    async def close_sockets(self, _: web.Application) -> None:
        """Close every open socket. This is an aiohttp `on_shutdown` handler."""
        await asyncio.gather(*(socket.close(code=WSCloseCode.GOING_AWAY) for socket in self._sockets))

    async def _register_socket(self, socket: web.WebSocketResponse) -> None:
        if len(self._sockets) >= MAX_CHANNELS:
            raise NndvsError("Too many pages are connected. Close one, and try again.")
        self._sockets.add(socket)
        await socket.send_str("ready")

    @asynccontextmanager
    async def _open_socket(self, socket: web.WebSocketResponse, request: web.Request) -> AsyncIterator[None]:
        """Complete the handshake. An `NndvsError` inside the context closes the socket, with its message."""
        await socket.prepare(request)
        try:
            yield
        except NndvsError as error:
            reason = str(error).encode("ascii", "replace")[:MAX_CLOSE_REASON_BYTES]
            await socket.close(code=ERROR_CLOSE_CODE, message=reason)
        except ConnectionError:
            pass  # The client disconnected before the response was sent.
        finally:
            self._sockets.discard(socket)


def _create_socket(max_message_bytes: int) -> web.WebSocketResponse:
    # aiohttp's `max_msg_size` is exclusive.
    return web.WebSocketResponse(max_msg_size=max_message_bytes + 1, compress=False, heartbeat=HEARTBEAT_S, timeout=1)


def _check_command(data: object, expected_command: str) -> None:
    if data != expected_command:
        raise NndvsError(f"Unknown command: expected '{expected_command}'. Reload the page.")
