"""The pinned release of onnxruntime-web that the page runs: downloaded once with npm, verified and cached."""

import gzip
import hashlib
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

from platformdirs import user_cache_path

from nndvs.errors import DependencyError
from nndvs.files import atomic_write

VERSION = "1.31.1"
FILE_SHA256 = {
    "ort.wasm.bundle.min.mjs": "51bd7168175767324ab0acfcfc4ca94a096a3826e3ebac9ccc4f195eb865f8dd",
    "ort-wasm-simd-threaded.wasm": "4b884c203b0fa48d057be3332c65513ff85aa3c5bddd6946acc0fab7ecda001d",
}
DOWNLOAD_TIMEOUT_S = 600


def get_ort_web_files() -> dict[str, Path]:
    """Map each file name to its path in the cache, downloading the package if the cache is missing or corrupt.

    Only `<path>.gz` exists; aiohttp's `FileResponse` finds it and sends it without recompressing.
    Raise `DependencyError` if npm is missing, the download fails or a hash does not match.
    """
    directory = user_cache_path("nndvs") / f"onnxruntime-web-{VERSION}"
    if not _has_valid_files(directory):
        try:
            _download_package(directory)
        except (OSError, subprocess.TimeoutExpired, tarfile.TarError, KeyError) as error:
            raise DependencyError(
                f"Cannot download and cache onnxruntime-web: {error}. Check npm, the network and {directory.parent}."
            ) from error
    return {name: directory / name for name in FILE_SHA256}


def _has_valid_files(directory: Path) -> bool:
    try:
        return all(
            hashlib.sha256(gzip.decompress((directory / f"{name}.gz").read_bytes())).hexdigest() == expected_digest
            for name, expected_digest in FILE_SHA256.items()
        )
    except OSError, EOFError, zlib.error:
        return False


def _download_package(directory: Path) -> None:
    npm = shutil.which("npm")
    if npm is None:
        raise DependencyError("npm is missing, so onnxruntime-web cannot be downloaded. Install Node.js, and restart.")
    package = f"onnxruntime-web@{VERSION}"
    print(f"Downloading {package} with npm (35 MB, once)...", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as download_directory, atomic_write(directory) as temporary_path:
        # `npm pack` installs no dependencies and runs no code. Without a network, retries would take minutes.
        command = [npm, "pack", package, "--ignore-scripts", "--fetch-retries=0", "--no-update-notifier"]
        if subprocess.run(command, cwd=download_directory, capture_output=True, timeout=DOWNLOAD_TIMEOUT_S).returncode:
            raise DependencyError(f"npm could not download onnxruntime-web. Run `npm view {package}` to see why.")
        temporary_path.mkdir()
        with tarfile.open(Path(download_directory, f"onnxruntime-web-{VERSION}.tgz")) as archive:
            for name in FILE_SHA256:
                if member := archive.extractfile(f"package/dist/{name}"):
                    (temporary_path / f"{name}.gz").write_bytes(gzip.compress(member.read(), compresslevel=6))
        if not _has_valid_files(temporary_path):
            raise DependencyError(
                f"The downloaded {package} does not match its pinned SHA-256 hashes. Check npm's registry setting."
            )
