"""`nndvs profile`."""

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from nndvs.cli.options import Bundles, Force, Json, Report
from nndvs.cli.results import check_report_output, print_json
from nndvs.errors import ArgumentError, NndvsError

if TYPE_CHECKING:
    from nndvs.bundle.any_bundle import AnyBundle


def profile(
    bundles: Bundles,
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="The frame size. Default: 1920x1080, and 320x180 for RGB paper.")
    ] = None,
    threads: Annotated[int, typer.Option(min=1, max=256, help="Threads for the engine, resize and warp.")] = 1,
    frames: Annotated[
        int | None, typer.Option(min=1, max=100_000, help="Frames to time. Default: 200, and 3 for RGB paper.")
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name from `nndvs backends`, or all. Repeatable. Emulators are not timed."),
    ] = None,
    provider: Annotated[
        list[str] | None,
        typer.Option(help="An execution provider, a delegate, its library file, or all. Repeatable."),
    ] = None,
    as_json: Json = False,
    report: Report = None,
    force: Force = False,
) -> None:
    """Time each stage of bundles on this machine, and show their saved results from phones."""
    from nndvs.profiling.profile import profile_bundles
    from nndvs.reporting.profile import build_profile_table, write_profile_report
    from nndvs.reporting.table import print_table

    frame_size = None if size is None else _parse_size(size)
    check_report_output(report, force, [], bundles)
    profiles = profile_bundles(
        bundles,
        frame_size,
        threads=threads,
        frames=frames,
        backends=backend or (),
        providers=provider or (),
        count_macs=count_macs,
    )
    if as_json:
        print_json(asdict(profiles))
    else:
        print_table(build_profile_table(profiles))
    if report:
        write_profile_report(report, profiles)


def count_macs(bundle: AnyBundle) -> int | None:
    """Return the multiply-accumulates of `bundle` for one frame, or None if its ops cannot be read here."""
    from nndvs.export.statistics import compute_bundle_statistics

    try:
        return sum(graph.macs for graph in compute_bundle_statistics(bundle).values())
    except NndvsError:  # Reading the ops needs the format's extra. The base install can still time a bundle.
        return None


def _parse_size(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([0-9]{1,9})[xX]([0-9]{1,9})", text):
        return int(match[1]), int(match[2])
    raise ArgumentError(f"--size must be a width and a height such as 1920x1080, got '{text}'.")
