"""The server's responses, access control and limits."""

import asyncio
import hashlib
import http.client
import json
import shutil
import socket
import struct
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from functools import wraps
from importlib.util import find_spec
from typing import NamedTuple

import aiohttp
import cv2
import numpy as np
import psutil
import pytest

from nndvs.bundle.reader import Bundle
from nndvs.demo import benchmark
from nndvs.demo.app import MAX_BODY_BYTES
from nndvs.demo.channels import ERROR_CLOSE_CODE, MAX_CHANNELS
from nndvs.demo.ort_web import FILE_SHA256
from nndvs.demo.server import MAX_CONNECTIONS
from nndvs.profiling.phones import load_phone_results
from nndvs.runtime.loading import SHIPPED_BUNDLES
from nndvs.validation.dump import describe_first_failure, score_stages
from nndvs.validation.golden import read_golden
from tests.demo.harness import generate_jittered_frames, start_server
from tests.requirements import require

BLACK_FRAME = bytes(np.prod(Bundle.open(SHIPPED_BUNDLES / "live").manifest.contract.frame_size))


class Response(NamedTuple):
    status: int
    body: bytes
    headers: http.client.HTTPMessage


@pytest.fixture(scope="module")
def server(ort_web, custom_bundle, portrait_video):
    with start_server("--bundle", custom_bundle, "--camera", portrait_video) as server:
        yield server
        assert "Traceback" not in server.stop()


def run_in_event_loop(test):
    return wraps(test)(lambda *arguments, **fixtures: asyncio.run(test(*arguments, **fixtures)))


def send_request(server, path, body=None, **headers):
    """Send GET, or POST if there is a `body`. `path` is not normalized; a relative one gets the token's prefix."""
    target = path if path.startswith("/") else f"/{server.token}/{path}"
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("GET" if body is None else "POST", target, body, headers)
        response = connection.getresponse()
        return Response(response.status, response.read(), response.headers)


def post_benchmark(server, body):
    return send_request(server, "live/benchmark", body, Origin=server.origin)


@asynccontextmanager
async def open_channel(server, path):
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(server.url + path, origin=server.origin) as channel,
    ):
        assert await channel.receive_str() == "ready"
        yield channel


def encode_mesh_request(gray=BLACK_FRAME, timestamp_s=0.0, crop=0.9, aspect=16 / 9, smoothness=0.5):
    return struct.pack("<4d", timestamp_s, crop, aspect, smoothness) + bytes(gray)


def encode_submission(bundle, device="A phone", **output_overrides):
    measurement = {
        "device": device,
        "engine": "WASM",
        "size": [64, 36],
        "load_ms": 5,
        "first_frame_ms": 5,
        "stages_ms": {stage: [1, 2, 9] for stage in ("resize", "estimator", "smoother", "warp")},
    }
    outputs = {name: array.ravel().tolist() for name, array in read_golden(bundle).expected.items()}
    return json.dumps({"measurement": measurement, "outputs": outputs | output_overrides})


async def assert_returns_golden_meshes(server, mode, bundle):
    golden = read_golden(bundle)
    index = golden.index
    frames = golden.inputs["frames"]
    lookahead = Bundle.open(bundle).manifest.contract.lookahead
    async with open_channel(server, f"{mode}/meshes") as channel:
        await channel.send_bytes(encode_mesh_request(frames[3]))
        await channel.receive_json()
        await channel.send_str("end")
        assert len((await channel.receive_json())["meshes"]) == min(lookahead, 1)
        meshes = []
        for frame_index, timestamp_s in zip(index.order, index.timestamps_s, strict=True):
            await channel.send_bytes(encode_mesh_request(frames[frame_index], timestamp_s, index.crop, index.aspect))
            meshes.append((await channel.receive_json())["mesh"])
        await channel.send_str("end")
        meshes += (await channel.receive_json())["meshes"]
    assert meshes[:lookahead] == [None] * lookahead
    actual = np.reshape(meshes[lookahead:], golden.expected["mesh"].shape)
    assert describe_first_failure(score_stages(golden, {"mesh": actual})) is None


@run_in_event_loop
async def test_concurrent_channels_return_golden_meshes(default_server):
    modes = ("live", "live", "buffered")
    await asyncio.gather(
        *(assert_returns_golden_meshes(default_server, mode, SHIPPED_BUNDLES / mode) for mode in modes)
    )


@run_in_event_loop
async def test_tflite_bundle_runs_only_on_server(bundles):
    require(find_spec("litert_torch"), "The tflite extra is not installed.")
    bundle = bundles("tflite")
    with start_server("--bundle", bundle) as server:
        assert "Only an ONNX bundle" in json.loads(send_request(server, "config.json").body)["wasm_error"]
        assert send_request(server, "live/golden/golden.json").status == 404
        await asyncio.gather(*(assert_returns_golden_meshes(server, "live", bundle) for _ in range(2)))


def test_listens_only_on_loopback(server):
    connections = psutil.Process(server.process.pid).net_connections()
    addresses = [connection.laddr for connection in connections if connection.status == "LISTEN"]
    assert addresses == [("127.0.0.1", server.port)]


def test_every_request_requires_token(server, default_server):
    token = server.token
    assert len(token) >= 22
    for prefix in ("", f"/{default_server.token}", f"/{token[:-1]}", f"/{token}x", "/%ff%00", f"/x/{token}"):
        for route in ("", "main.js", "config.json", "live/estimator.onnx", "live/meshes", "camera", "unknown"):
            assert send_request(server, f"{prefix}/{route}", Origin=server.origin).status == 403
        assert send_request(server, f"{prefix}/live/benchmark", "{}", Origin=server.origin).status == 403
    assert send_request(server, f"/{token}").headers["Location"] == f"/{token}/"


def test_serves_only_static_and_manifest_files(server, custom_bundle):
    assert send_request(server, "live/estimator.onnx").body == (custom_bundle / "estimator.onnx").read_bytes()
    assert "default-src 'none'" in send_request(server, "").headers["Content-Security-Policy"]
    for path in ("live/notes.txt", "live/", "live/golden", "../app.py", "%2e%2e/app.py", "..%2fapp.py", "ort/"):
        assert send_request(server, path).status == 404
    assert send_request(server, "live/golden/../notes.txt").status == 404


def test_modified_bundle_returns_409(ort_web, custom_bundle, tmp_path):
    bundle = shutil.copytree(custom_bundle, tmp_path / "bundle")
    with start_server("--bundle", bundle) as server:
        (bundle / "estimator.onnx").write_bytes(b"a later export")
        (bundle / "smoother.onnx").unlink()
        for name in ("estimator", "smoother"):
            response = send_request(server, f"live/{name}.onnx")
            assert response.status == 409
            assert response.body.startswith(b"The bundle has changed")


@run_in_event_loop
async def test_serves_ort_web_gzipped(server):
    async with aiohttp.ClientSession() as session:
        for name, expected_digest in FILE_SHA256.items():
            response = await session.get(f"{server.url}ort/{name}")
            assert response.headers["Content-Encoding"] == "gzip"
            assert hashlib.sha256(await response.read()).hexdigest() == expected_digest


@run_in_event_loop
async def test_rejects_other_origins(server):
    async with aiohttp.ClientSession() as session:
        for origin in (None, "null", "http://127.0.0.1", f"{server.origin}0", server.origin.replace("http", "https")):
            for path in ("live/meshes", "camera"):
                with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                    await session.ws_connect(server.url + path, origin=origin)
            headers = {"Origin": origin} if origin else {}
            assert send_request(server, "live/benchmark", "{}", **headers).status == 403


@pytest.mark.parametrize(
    ("path", "message", "expected_reason"),
    [
        ("live/meshes", b"", "Expected a header"),
        ("live/meshes", encode_mesh_request()[:-1], "Expected a header"),
        ("live/meshes", encode_mesh_request(crop=float("nan")), "got nan"),
        ("live/meshes", encode_mesh_request(crop=-1.2345678901234567e300), "side to keep."),
        ("live/meshes", encode_mesh_request(timestamp_s=float("inf")), "finite timestamp"),
        ("live/meshes", encode_mesh_request(aspect=1e300), "aspect"),
        ("live/meshes", encode_mesh_request(smoothness=2), "`smoothness` must be in [0, 1]"),
        ("live/meshes", "next", "Unknown command"),
        ("camera", b"next", "Unknown command"),
        ("live/meshes", encode_mesh_request() + b"xx", None),
        ("camera", "next" * 100, None),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "-",
)
@run_in_event_loop
async def test_invalid_message_closes_channel(server, path, message, expected_reason):
    async with open_channel(server, path) as channel:
        await (channel.send_str if isinstance(message, str) else channel.send_bytes)(message)
        close_message = await channel.receive()
    assert close_message.data == (ERROR_CLOSE_CODE if expected_reason else aiohttp.WSCloseCode.MESSAGE_TOO_BIG)
    assert (expected_reason or "") in close_message.extra


@run_in_event_loop
async def test_limits_channels_and_connections(ort_web):
    with start_server() as server:
        async with AsyncExitStack() as stack:
            for _ in range(MAX_CHANNELS):
                last_channel = await stack.enter_async_context(open_channel(server, "live/meshes"))
            session = await stack.enter_async_context(aiohttp.ClientSession())
            rejected_channel = await session.ws_connect(server.url + "live/meshes", origin=server.origin)
            assert "Too many pages" in (await rejected_channel.receive()).extra

            with ExitStack() as connections, pytest.raises(ConnectionError):
                for _ in range(MAX_CONNECTIONS):
                    connection = http.client.HTTPConnection("127.0.0.1", server.port)
                    connections.callback(connection.close)
                    connection.request("GET", "/")
                    connection.getresponse().read()
            await last_channel.send_bytes(encode_mesh_request())
            assert (await last_channel.receive_json())["mesh"]
        async with open_channel(server, "live/meshes"):
            assert send_request(server, "").status == 200


def test_malformed_request_returns_400(server):
    for request in (b"\x16\x03\x01\x02\x00\r\n\r\n", b"GET / HTTP/1.1\r\nA\x00: \x1b[2J\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(request)
            assert b" 400 " in connection.recv(64)


@run_in_event_loop
async def test_shared_camera_drops_frames_and_closes_after_last_subscriber(server, portrait_video):
    def is_camera_open():
        """Return None if a file closed while psutil listed them."""
        with suppress(FileNotFoundError):
            return str(portrait_video) in [file.path for file in psutil.Process(server.process.pid).open_files()]

    async def read_frame(channel):
        await channel.send_str("next")
        data = await channel.receive_bytes()
        _, sequence_number = struct.unpack_from("<2d", data)
        return sequence_number, cv2.imdecode(np.frombuffer(data[16:], np.uint8), cv2.IMREAD_COLOR)

    async with open_channel(server, "camera") as slow_channel, open_channel(server, "camera") as fast_channel:
        first_slow_number, _ = await read_frame(slow_channel)
        fast_numbers = [(await read_frame(fast_channel))[0] for _ in range(5)]
        second_slow_number, bgr = await read_frame(slow_channel)
        assert is_camera_open()
    assert fast_numbers == sorted(set(fast_numbers))
    assert second_slow_number >= fast_numbers[-1] >= first_slow_number + 4
    *_, expected_rgb = generate_jittered_frames(int(second_slow_number) % 300 + 1, 180, 320)
    assert cv2.PSNR(bgr[..., ::-1].copy(), expected_rgb) > 22
    for _ in range(2400):
        if is_camera_open() is False:
            return
        await asyncio.sleep(0.05)
    pytest.fail("The camera is still open after its last subscriber disconnected.")


def test_rejects_invalid_submission(server, custom_bundle):
    valid_body = encode_submission(custom_bundle)
    invalid_bodies = (
        "",
        "[]",
        b"\xff",
        "[" * 9999,
        encode_submission(custom_bundle, warp=[1]),
        encode_submission(custom_bundle, device="x" * 999),
        valid_body.replace("[1, 2, 9]", "[1, 2]", 1),
        valid_body.replace('"load_ms": 5', '"load_ms": NaN'),
    )
    for body in invalid_bodies:
        assert post_benchmark(server, body).status == 400
    assert post_benchmark(server, valid_body + " " * MAX_BODY_BYTES).status == 413
    assert load_phone_results(Bundle.open(custom_bundle)) == []


def test_reports_golden_mismatch_and_sanitizes_device_name(ort_web, custom_bundle, tmp_path, data_directory):
    bundle = shutil.copytree(custom_bundle, tmp_path / "bundle")
    device_name = "../<b>[red]\x1b]0;x\x07\n"
    warp = read_golden(bundle).expected["warp"]
    with start_server("--bundle", bundle) as server:
        for incorrect_warp in (warp[:, ::-1].ravel().tolist(), [None, *warp.ravel().tolist()[1:]]):
            report = json.loads(
                post_benchmark(server, encode_submission(bundle, device_name, warp=incorrect_warp)).body
            )
            assert not report["passed"]
            assert "starts at 'warp'" in report["summary"]
        assert server.stop().startswith("../<b>[red]?]0;x??: The golden vectors do not match.")
    (result,) = load_phone_results(Bundle.open(bundle))
    assert (result.measurement.device, result.golden_passed) == (device_name, False)


@pytest.mark.parametrize(
    ("stage_times_ms", "expected_summary"),
    [
        ([4, 4, 4], "16.0 ms. Keeps up with 30 fps: yes, 60 fps: yes"),
        ([1, 1, 1, 8, 8], "32.0 ms. Keeps up with 30 fps: yes, 60 fps: no"),
        ([9, 9, 9], "36.0 ms. Keeps up with 30 fps: no, 60 fps: no"),
    ],
)
def test_reports_sustainable_frame_rates(custom_bundle, data_directory, stage_times_ms, expected_summary):
    body = encode_submission(custom_bundle).replace("[1, 2, 9]", str(stage_times_ms))
    assert expected_summary in benchmark.process_submission(Bundle.open(custom_bundle), body).summary


def test_reports_timings_when_result_cannot_be_saved(custom_bundle, tmp_path, monkeypatch, data_directory):
    bundle = Bundle.open(shutil.copytree(custom_bundle, tmp_path / "bundle"))
    (data_directory / "nndvs").touch()
    summary = benchmark.process_submission(bundle, encode_submission(bundle.path)).summary
    assert "estimator 2.0" in summary
    assert "Not saved" in summary

    (data_directory / "nndvs").unlink()
    monkeypatch.setattr(benchmark, "MAX_STORED_RESULTS", 1)
    reports = [benchmark.process_submission(bundle, encode_submission(bundle.path, device)) for device in "ab"]
    assert ["Not saved" in report.summary for report in reports] == [False, True]
    assert len(load_phone_results(bundle)) == 1
