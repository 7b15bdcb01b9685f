"""The `nndvs` and `nndvs-export` entry points. Commands import their engines lazily, so `--help` is fast."""

import atexit
import gc
import io
import sys

import typer

from nndvs.cli import backends, batch, dataset, demo, export, profile, train, validation, video
from nndvs.cli.options import Version
from nndvs.cli.signals import raise_on_stop_signals
from nndvs.errors import NndvsError, describe_os_error
from nndvs.terminal import sanitize_text
from nndvs.threads import disable_busy_waiting

app = typer.Typer(help="Learned video stabilization for phones.", no_args_is_help=True, add_completion=False)
app.command()(video.stabilize)
app.command()(batch.batch)
app.command()(video.sample)
app.command()(demo.demo)
app.command(no_args_is_help=True)(export.export)
app.command()(export.calibrate)
app.command()(export.inspect)
app.command("backends")(backends.list_backends)
app.command()(validation.parity)
app.command()(validation.golden)
app.command()(validation.golden_fill)
app.command()(profile.profile)
app.command()(validation.evaluate)
app.add_typer(dataset.app, name="dataset")
app.add_typer(train.app, name="train")


@app.callback()
def declare_global_options(version: Version = False) -> None:
    pass


def run(command: typer.Typer) -> None:
    """Run `command`, and exit with a one-line message on NndvsError or OSError."""
    disable_busy_waiting()
    # Imports and converters create millions of long-lived objects, which the default threshold would scan repeatedly.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # The interpreter's last collections then skip those objects.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file name may not be valid Unicode.
    try:
        with raise_on_stop_signals():
            command()
    except NndvsError as error:
        sys.exit(sanitize_text(f"Error: {error}"))
    except OSError as error:
        sys.exit(sanitize_text(f"Error: {describe_os_error(error)}"))


def main() -> None:
    run(app)


def export_main() -> None:
    run(export.app)
