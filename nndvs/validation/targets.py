"""Selection of the backends that `nndvs parity` runs each bundle on."""

from collections.abc import Sequence
from contextlib import suppress

from nndvs.backends.base import Backend
from nndvs.backends.registry import get_backend, list_backends
from nndvs.bundle.any_bundle import AnyBundle
from nndvs.bundle.rgb import RgbBundle
from nndvs.errors import BackendError

ALL_BACKENDS = "all"


def select_backends(bundles: Sequence[AnyBundle], names: Sequence[str]) -> list[list[Backend]]:
    """Return the backends for each of `bundles`: those in `names` that run its format, or its default if none is named.

    `ALL_BACKENDS` stands for every installed backend that takes the bundle. Raises `BackendError` if a named backend
    is unknown, is not installed or runs none of the bundles, or if no named backend runs one of the bundles.
    """
    if not names:
        return [[bundle.select_backend()] for bundle in bundles]
    named_backends = [get_backend(name) for name in names if name != ALL_BACKENDS]
    for backend in named_backends:
        if all(bundle.manifest.format != backend.format for bundle in bundles):
            bundles[0].select_backend(backend.name)  # raises, with the backends of that bundle's format
    selections = []
    for bundle in bundles:
        backends = _list_installed_backends(bundle) if ALL_BACKENDS in names else []
        backends += [
            bundle.select_backend(backend.name)
            for backend in named_backends
            if backend.format == bundle.manifest.format
        ]
        if not backends:
            choices = ", ".join(backend.name for backend in list_backends(bundle.manifest.format))
            raise BackendError(
                f"No requested backend can run {bundle.path} here. Choose from {choices}; "
                "`nndvs backends` shows how to install them."
            )
        selections.append(list(dict.fromkeys(backends)))
    return selections


def _list_installed_backends(bundle: AnyBundle) -> list[Backend]:
    backends = []
    for backend in list_backends(bundle.manifest.format):
        # The RGB graph has dynamic shapes and computes pixel positions, which need more than fp16's 11 bits.
        if isinstance(bundle, RgbBundle) and backend.arithmetic == "fp16":
            continue
        with suppress(BackendError):
            backends.append(bundle.select_backend(backend.name))
    return backends
