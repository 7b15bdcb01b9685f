"""Resolving `--backend` and `--provider` to the providers that each bundle is profiled on."""

from collections.abc import Sequence

from nndvs.backends.base import Backend
from nndvs.backends.providers import ALL, Provider, get_provider, select_providers
from nndvs.backends.registry import get_backend, list_backends
from nndvs.backends.worker import WorkerBackend
from nndvs.bundle.any_bundle import AnyBundle


def assign_providers(
    bundles: Sequence[AnyBundle], backend_names: Sequence[str], provider_names: Sequence[str]
) -> list[list[Provider]]:
    """Return the providers for each of `bundles`: the named ones of its format, or else its default backend's.

    Either list of names may hold `ALL`, for everything installed that can run a bundle. Raises `BackendError` if a
    name is unknown, is not installed or runs none of `bundles`.
    """
    formats = dict.fromkeys(bundle.manifest.format for bundle in bundles)
    selected: list[Provider] = []
    for name in backend_names:
        if name == ALL:
            backends = [backend for format in formats for backend in list_backends(format)]
            selected += [get_provider(backend) for backend in backends if not backend.find_missing()]
        else:
            format = get_backend(name).format
            # With no bundle of that format, `select_backend` raises the error that lists the alternatives.
            candidates = [bundle for bundle in bundles if bundle.manifest.format == format] or bundles
            selected += [get_provider(bundle.select_backend(name)) for bundle in candidates]
    for name in provider_names:
        selected += select_providers(formats, name)
    assignments = []
    for bundle in bundles:
        providers = [
            provider
            for provider in dict.fromkeys(selected)
            # A backend that the user named reports its refused ops when it loads.
            if _can_run(provider.backend, bundle)
            and (provider.backend.name in backend_names or not _refuses_ops(provider.backend, bundle))
        ]
        assignments.append(providers or [get_provider(_select_default_backend(bundle))])
    return assignments


def _refuses_ops(backend: Backend, bundle: AnyBundle) -> bool:
    """A worker backend fails instead of falling back to the CPU. An emulator is never run, so it is not asked."""
    if not isinstance(backend, WorkerBackend) or backend.is_emulated():
        return False
    return any(backend.query_placement(path).fallback_op_count for path in bundle.graph_paths.values())


def _can_run(backend: Backend, bundle: AnyBundle) -> bool:
    if backend.format != bundle.manifest.format:
        return False
    return not any(map(backend.find_incompatibility, bundle.graph_paths.values()))


def _select_default_backend(bundle: AnyBundle) -> Backend:
    *_, fallback = (backend for backend in list_backends(bundle.manifest.format) if backend.is_default)
    # An emulator is never run, so it need not be installed.
    return fallback if fallback.is_emulated() and fallback.find_missing() else bundle.select_backend()
