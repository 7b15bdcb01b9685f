"""`nndvs parity`, `nndvs golden`, `nndvs golden-fill` and `nndvs evaluate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from nndvs.cli.options import Bundles, Force, Json, Output, Report
from nndvs.cli.profile import count_macs
from nndvs.cli.results import check_report_output, print_json
from nndvs.errors import ArgumentError, ToleranceError
from nndvs.terminal import print_line
from nndvs.validation.tolerances import JITTER_TOLERANCE_PX

_WEIGHTS_HELP = "The {}'s float weights. Default: the bundle's reference weights, or else the shipped ones."


def parity(
    bundles: Bundles,
    video: Annotated[Path | None, typer.Option(help="A clip with camera shake. Default: a generated one.")] = None,
    frames: Annotated[
        int | None,
        typer.Option(
            help="Frames to compare; a shorter clip plays forward and backward. "
            "Default: up to 300, and 30 on a vendor's emulated engine."
        ),
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A name from `nndvs backends`, or all for those installed. May be repeated. Default: the format's.",
        ),
    ] = None,
    golden: Annotated[
        bool, typer.Option("--golden", help="Run the bundle's golden vectors instead of a clip. Needs no weights.")
    ] = False,
    simulate: Annotated[bool, typer.Option(help="Also run the fp16 simulation.")] = True,
    max_error_px: Annotated[
        float | None, typer.Option(help="Tolerance of the p99 error at 1080p. Default: by precision and backend.")
    ] = None,
    max_jitter_px: Annotated[
        float | None, typer.Option(help=f"Tolerance of the added jitter at 1080p. Default: {JITTER_TOLERANCE_PX:g}.")
    ] = None,
    device: Annotated[
        Literal["cpu", "cuda"] | None, typer.Option(help="Where PyTorch runs. Default: the GPU, if there is one.")
    ] = None,
    estimator_weights: Annotated[Path | None, typer.Option(help=_WEIGHTS_HELP.format("estimator"))] = None,
    smoother_weights: Annotated[Path | None, typer.Option(help=_WEIGHTS_HELP.format("smoother"))] = None,
    weights: Annotated[Path | None, typer.Option(help=_WEIGHTS_HELP.format("RGB regressor"))] = None,
    dump: Annotated[
        Path | None, typer.Option(help="Instead, score the arrays that an app computed from the golden vectors.")
    ] = None,
    vectors: Annotated[
        Path | None, typer.Option(help="For --dump: a directory from `nndvs golden`. Default: the bundle's vectors.")
    ] = None,
    as_json: Json = False,
    report: Report = None,
    force: Force = False,
) -> None:
    """Compare bundles with the float PyTorch models, in pixels at 1080p or in PSNR. Fails above a tolerance."""
    from nndvs.profiling.profile import profile_bundles
    from nndvs.reporting.parity import build_parity_tables, serialize_parity, write_parity_report
    from nndvs.reporting.table import print_table
    from nndvs.validation.parity import ParityOptions, check_parity
    from nndvs.validation.reference import ReferenceOptions

    options = ParityOptions(
        video=video,
        frames=frames,
        weights=ReferenceOptions(estimator_weights, smoother_weights, device, weights),
        backends=tuple(backend or ()),
        simulate=simulate,
        golden=golden,
        max_error_px=max_error_px,
        max_jitter_px=max_jitter_px,
    )
    if dump:
        if len(bundles) > 1 or report or options != ParityOptions():
            raise ArgumentError(
                "--dump scores one bundle's golden vectors. Pass one bundle, and no option but --vectors and --json."
            )
        _score_dump(bundles[0], dump, vectors, as_json)
        return
    if vectors:
        raise ArgumentError("--vectors needs --dump. To check a bundle on a clip, pass --video.")
    check_report_output(report, force, [*filter(None, (video, estimator_weights, smoother_weights, weights))], bundles)
    results = list(check_parity(bundles, options))
    failures = [result.describe_failure() for result in results if not result.passed]
    if as_json:
        print_json({"passed": not failures, "results": list(map(serialize_parity, results))})
    else:
        for table in build_parity_tables(results):
            print_table(table)
    if report:
        write_parity_report(report, results, profile_bundles(bundles, count_macs=count_macs), [video] if video else [])
    if failures:
        raise ToleranceError(" ".join(failures))


def _score_dump(bundle: Path, directory: Path, vectors: Path | None, as_json: bool) -> None:
    from nndvs.bundle.reader import Bundle
    from nndvs.reporting.parity import build_dump_table
    from nndvs.reporting.table import print_table
    from nndvs.validation.dump import describe_first_failure, score_dump

    scores = score_dump(Bundle.open(bundle).path, directory, vectors)
    failure = describe_first_failure(scores)
    if as_json:
        print_json({"passed": failure is None, "stages": list(map(asdict, scores))})
    else:
        print_table(build_dump_table(directory, scores))
    if failure:
        raise ToleranceError(failure)


def golden(
    bundle: Annotated[Path, typer.Argument(help="A directory from nndvs-export.")],
    video: Annotated[Path, typer.Argument(help="A clip with camera shake.")],
    output: Output,
    frames: Annotated[int, typer.Option(help="Frames to write; a shorter clip plays forward and backward.")] = 60,
    crop: Annotated[float, typer.Option(help="The fraction of each side to keep.")] = 0.9,
    estimator_weights: Annotated[Path | None, typer.Option(help=_WEIGHTS_HELP.format("estimator"))] = None,
    smoother_weights: Annotated[Path | None, typer.Option(help=_WEIGHTS_HELP.format("smoother"))] = None,
    force: Force = False,
) -> None:
    """Write golden vectors from your own clip, to test an app's port of a bundle."""
    from nndvs.validation.golden_clip import write_clip_golden
    from nndvs.validation.reference import ReferenceOptions

    weights = ReferenceOptions(estimator_weights, smoother_weights, "cpu")
    write_clip_golden(bundle, video, output, frame_count=frames, crop=crop, weights=weights, force=force)
    print_line(f"Wrote {output}. Score an app's outputs with: nndvs parity BUNDLE --dump OUTPUTS --vectors DIRECTORY")


def golden_fill(output: Output, force: Force = False) -> None:
    """Write golden vectors for border filling, to test an app's port of it."""
    from nndvs.validation.golden_fill import write_fill_golden

    write_fill_golden(output, force=force)
    print_line(f"Wrote {output}. Score an app's outputs with: nndvs parity BUNDLE --dump OUTPUTS --vectors DIRECTORY")


def evaluate(
    source: Annotated[Path, typer.Argument(help="The source video, or a directory of them.")],
    output: Annotated[Path, typer.Argument(help="Any tool's result, or a directory of results with the same names.")],
    as_json: Json = False,
    report: Report = None,
    force: Force = False,
) -> None:
    """Measure a stabilized video against its source: jitter, sway, cropping, distortion and stability."""
    from nndvs.evaluation.pairs import find_pairs
    from nndvs.evaluation.score import score_pair
    from nndvs.reporting.scores import build_scores_table, serialize_scores, write_scores_report
    from nndvs.reporting.table import print_table

    pairs = find_pairs(source, output)
    videos = [path for pair in pairs.values() for path in pair]
    check_report_output(report, force, videos)
    scores = {name: score_pair(*pair) for name, pair in pairs.items()}
    if as_json:
        print_json(serialize_scores(scores))
    else:
        print_table(build_scores_table(scores))
    if report:
        write_scores_report(report, scores, videos)
