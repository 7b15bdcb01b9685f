"""Selecting and loading the graphs for a mode: from a user's bundle, or from one that ships with the package."""

from pathlib import Path

from nndvs.backends.registry import get_backend
from nndvs.bundle.architectures import DEFAULT_SMOOTHER, SMOOTHERS, get_shipped_bundle_name
from nndvs.bundle.graphs import Graphs
from nndvs.bundle.reader import Bundle
from nndvs.errors import ArgumentError, BackendError

SHIPPED_BUNDLES = Path(__file__).parent / "bundles"
# Every shipped model has an ONNX bundle, which the demo's page and most backends run.
SHIPPED_FORMAT = "onnx"
# The default smoother's bundles also ship in this format, whose CPU engine runs them in half the time.
FASTEST_FORMAT = "tflite"


def check_backend(
    backend: str | None, *, has_bundle: bool, mode: str | None = None, smoother: str | None = None
) -> None:
    """Raise `BackendError` if `backend` is unknown, or cannot run the shipped bundles and `has_bundle` is false.

    The message gives the command that exports the shipped models for `mode` and `smoother`.
    """
    if backend is None:
        return
    format = get_backend(backend).format
    if has_bundle or format in _list_shipped_formats(smoother):
        return
    command = f"nndvs-export {format} -o {format}-bundle"
    if smoother not in (None, DEFAULT_SMOOTHER):
        command += f" --smoother {smoother}"
    if mode == "buffered":
        command += f" --lookahead {max(SMOOTHERS[DEFAULT_SMOOTHER].shipped)}"
    raise BackendError(
        f"Backend '{backend}' runs {format} bundles, and these models do not ship in that format. "
        f"Run `{command}`, then pass that directory as the bundle."
    )


def load_graphs(
    bundle: Path | str | Graphs | None, mode: str | None = None, smoother: str | None = None, backend: str | None = None
) -> Graphs:
    """Return the graphs of `bundle`, or if it is None the shipped ones for `mode` and `smoother`.

    `backend` is a name from `nndvs backends`, or None for the format's default. Raises `ArgumentError` if `mode` or
    `smoother` is unknown or is not the bundle's, `BundleError` if the bundle is invalid, and `BackendError` if
    `backend` cannot run it.
    """
    if mode not in (None, "live", "buffered"):
        raise ArgumentError(f"Unknown mode '{mode}'. Choose live or buffered.")
    check_backend(backend, has_bundle=bundle is not None, mode=mode, smoother=smoother)
    if isinstance(bundle, Graphs):
        if backend is not None:
            raise ArgumentError(
                f"Backend '{backend}' needs a bundle directory, got graphs that are loaded on {bundle.backend}. "
                "Omit `backend`, or pass the directory."
            )
        graphs = bundle
    else:
        path = _find_shipped_bundle(smoother, mode or "live", backend) if bundle is None else bundle
        graphs = Bundle.open(path).load(backend=backend)
    bundle_smoother = graphs.contract.smoother_name
    if smoother not in (None, bundle_smoother):
        raise ArgumentError(f"The bundle holds the {bundle_smoother} smoother, not {smoother}. Omit the smoother.")
    bundle_mode = "buffered" if graphs.contract.lookahead else "live"
    if mode not in (None, bundle_mode):
        raise ArgumentError(
            f"The bundle was exported for {bundle_mode} mode, not {mode}. Omit the mode, or export another bundle."
        )
    return graphs


def _list_shipped_formats(smoother: str | None) -> tuple[str, ...]:
    """Return the formats that `smoother` ships in, the default first."""
    return (FASTEST_FORMAT, SHIPPED_FORMAT) if smoother in (None, DEFAULT_SMOOTHER) else (SHIPPED_FORMAT,)


def _find_shipped_bundle(smoother: str | None, mode: str, backend: str | None) -> Path:
    name = get_shipped_bundle_name(smoother, mode)
    format = _list_shipped_formats(smoother)[0] if backend is None else get_backend(backend).format
    return SHIPPED_BUNDLES / (name if format == SHIPPED_FORMAT else f"{name}-{format}")


def load_training_graphs(bundle: Path | None = None) -> Graphs:
    """Return the graphs of `bundle`, or the shipped live ones on ONNX Runtime, since GPU hosts may lack LiteRT."""
    return load_graphs(bundle or _find_shipped_bundle(None, "live", "ort-cpu"))
