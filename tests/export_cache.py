"""A cache of exported bundles that all tests and all xdist workers share."""

import hashlib
import os
import shutil
from functools import cache
from importlib.metadata import distributions
from itertools import chain
from pathlib import Path

from filelock import FileLock

import nndvs
from nndvs.bundle.formats import FORMATS
from nndvs.bundle.reader import MANIFEST_NAME

DEFAULT_CACHE_DIRECTORY = Path(__file__).parents[1] / "build" / "test-bundles"
# No code in these packages affects a bundle of the shipped weights with the generated calibration.
UNRELATED_PACKAGES = {"cli", "demo", "evaluation", "jobs", "profiling", "reporting", "training", "video"}


def hash_export_source(package_directory):
    """Return a hash of the modules that can affect an export, and of the installed libraries' versions."""
    digest = hashlib.sha256()
    for path in sorted(package_directory.rglob("*.py")):
        relative_path = path.relative_to(package_directory)
        if relative_path.parts[0] not in UNRELATED_PACKAGES:
            digest.update(bytes(relative_path) + path.read_bytes())
    digest.update(repr(sorted({(str(package.name), package.version) for package in distributions()})).encode())
    return digest.hexdigest()[:12]


@cache
def get_cache_directory():
    """Return the directory for the current source. In the default location, delete those of earlier sources."""
    root = Path(os.environ.get("NNDVS_TEST_BUNDLES") or DEFAULT_CACHE_DIRECTORY).resolve()
    if os.environ.get("NNDVS_TEST_BUNDLES_IGNORE_SOURCE"):
        return root
    directory = root / hash_export_source(Path(nndvs.__file__).parent)
    if not os.environ.get("NNDVS_TEST_BUNDLES"):
        for stale_directory in set(root.glob("*")) - {directory}:
            shutil.rmtree(stale_directory, ignore_errors=True)  # another worker may be deleting it too
    return directory


@cache
def hash_shipped_weights(lookahead, smoother):
    from nndvs.models.trace import hash_network
    from nndvs.models.weights import load_estimator, load_smoother

    networks = (load_estimator(), load_smoother(lookahead=lookahead, name=smoother))
    return "-".join(hash_network(network)[:8] for network in networks)


def get_bundle(format="onnx", precision=None, lookahead=0, smoother=None, **options):
    """Return the path of a bundle of the shipped weights, exporting it if it is not cached. Copy it to modify it.

    `options` are further arguments of `export_bundle`.
    """
    from nndvs.export.bundle import export_bundle

    precision = precision or FORMATS[format].default_precision
    name = "-".join(map(str, [format, precision, lookahead, *chain(*sorted(options.items()))]))
    path = get_cache_directory() / hash_shipped_weights(lookahead, smoother) / name
    with FileLock(f"{path}.lock"):
        if not (path / MANIFEST_NAME).exists():
            export_bundle(
                format, path, precision=precision, lookahead=lookahead, smoother=smoother, force=True, **options
            )
    return path
