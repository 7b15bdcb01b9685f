"""Startup and shutdown of `nndvs demo`: its options, its certificate and the onnxruntime-web cache."""

import hashlib
import io
import re
import signal
import socket
import ssl
import subprocess
import tarfile
from types import SimpleNamespace

import cv2
import ifaddr
import numpy as np
import pytest
from cryptography import x509

from nndvs.demo.lan import get_lan_addresses
from nndvs.demo.ort_web import FILE_SHA256, VERSION, get_ort_web_files
from nndvs.errors import DependencyError, NndvsError
from tests.demo.harness import DEMO_COMMAND, start_server


def get_error_line(*arguments):
    """Run `nndvs demo` in a subprocess, so that native libraries' logs count too, and return its one error line."""
    result = subprocess.run([*DEMO_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
    return result.stderr


def test_reports_port_in_use(ort_web):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "in use. Choose another with --port" in get_error_line("--port", listener.getsockname()[1])


def test_rejects_invalid_bundle_and_camera(tmp_path):
    assert "is not a bundle" in get_error_line("--bundle", tmp_path)
    assert "Cannot read a frame from camera 97" in get_error_line("--camera", 97)
    assert "[0, 99] or a video file, got -1" in get_error_line("--camera", -1)
    playlist = tmp_path / "list.mp4"
    playlist.write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert "playlists are not followed" in get_error_line("--camera", playlist)


def test_sigint_exits_without_output(ort_web):
    # A test runner in the background ignores SIGINT, and its child processes would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with start_server() as server:
            server.process.send_signal(signal.SIGINT)
            assert (server.process.stdout.read(), server.process.wait()) == ("", 0)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_qr_code_encodes_lan_url(lan_server):
    lines = [line for line in lan_server.banner.splitlines() if line.startswith("█")]
    # Each character holds two rows of modules.
    rows = [[character in white_blocks for character in line] for line in lines for white_blocks in ("█▀", "█▄")]
    modules = np.array(rows[: len(rows[0])], np.uint8)
    image = np.pad(np.kron(modules, np.full((8, 8), 255, np.uint8)), 32, constant_values=255)
    url = cv2.QRCodeDetector().detectAndDecode(image)[0]
    assert url == lan_server.url.replace("127.0.0.1", get_lan_addresses()[0])
    assert url in lan_server.banner


def test_certificate_matches_printed_fingerprint(lan_server):
    der_certificate = ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate(("127.0.0.1", lan_server.port)))
    assert hashlib.sha256(der_certificate).hexdigest() == re.search(r"fingerprint: (\w+)", lan_server.banner)[1]
    extensions = x509.load_der_x509_certificate(der_certificate).extensions
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [str(name.value) for name in names] == [*get_lan_addresses(), "127.0.0.1"]


def test_lists_physical_interfaces_first(monkeypatch):
    def mock_adapters(**addresses):
        adapters = [SimpleNamespace(name=name, ips=[ifaddr.IP(ip, 24, name)]) for name, ip in addresses.items()]
        monkeypatch.setattr(ifaddr, "get_adapters", lambda: adapters)

    mock_adapters(lo="127.0.0.1", virbr0="192.168.122.1", en1="169.254.1.1", en2=("fe80::1", 0, 1), en0="10.0.0.7")
    assert get_lan_addresses() == ["10.0.0.7", "192.168.122.1"]
    mock_adapters(lo="127.0.0.1")
    with pytest.raises(NndvsError, match="no network address"):
        get_lan_addresses()


@pytest.fixture
def install_fake_npm(tmp_path, environment_without_npm, monkeypatch):
    """`install_fake_npm(files)` installs an npm that packs `files` (name to bytes), or fails if there are none."""
    for name, value in environment_without_npm.items():
        monkeypatch.setenv(name, value)

    def install_script(files):
        with tarfile.open(tmp_path / "package.tar", "w") as archive:
            for name, data in files.items():
                member = tarfile.TarInfo(f"package/dist/{name}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        script = f"/bin/cp '{tmp_path}/package.tar' onnxruntime-web-{VERSION}.tgz" if files else "exit 1"
        (tmp_path / "npm").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "npm").chmod(0o755)

    return install_script


def test_downloads_ort_web_only_if_missing_or_corrupt(install_fake_npm, monkeypatch):
    for name in FILE_SHA256:
        monkeypatch.setitem(FILE_SHA256, name, hashlib.sha256(b"engine").hexdigest())
    install_fake_npm(dict.fromkeys(FILE_SHA256, b"engine"))
    files = get_ort_web_files()
    install_fake_npm({})
    assert get_ort_web_files() == files

    path = next(iter(files.values()))
    path.with_name(f"{path.name}.gz").write_bytes(b"\x1f\x8b")
    with pytest.raises(DependencyError, match="npm could not download"):
        get_ort_web_files()
    install_fake_npm(dict.fromkeys(FILE_SHA256, b"engine"))
    assert get_ort_web_files() == files
    install_fake_npm({})
    assert get_ort_web_files() == files


@pytest.mark.parametrize(
    ("file_names", "expected_message"),
    [(FILE_SHA256, "does not match its pinned"), (["x"], "Cannot download and cache")],
)
def test_does_not_cache_unexpected_package(install_fake_npm, tmp_path, file_names, expected_message):
    install_fake_npm(dict.fromkeys(file_names, b"unexpected content"))
    with pytest.raises(DependencyError, match=expected_message):
        get_ort_web_files()
    assert not list(tmp_path.rglob("*.gz"))
