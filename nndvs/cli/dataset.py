"""`nndvs dataset`."""

from pathlib import Path
from typing import Annotated

import typer

from nndvs.cli.options import BundleOption, Device, Force, Output, Seed
from nndvs.errors import ArgumentError, require_extra
from nndvs.terminal import print_line

app = typer.Typer(help="Create training data.", no_args_is_help=True)


@app.command("motion", no_args_is_help=True)
def create_motion_dataset(
    stable: Annotated[list[Path], typer.Option(help="A stable video, or a directory of them. May be repeated.")],
    shaky: Annotated[list[Path], typer.Option(help="A shaky video, or a directory of them. May be repeated.")],
    output: Output,
    pairs: Annotated[int, typer.Option(min=1, help="Pairs to write.")] = 240,
    frames: Annotated[int, typer.Option(min=80, max=10_000, help="Frames in each pair, at 58 kB per frame.")] = 120,
    bundle: BundleOption = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Transfer shaky clips' motion to stable paths, and write the pairs in the MotionStab layout."""
    with require_extra("train"):
        from nndvs.training.transfer import check_dataset_output, write_dataset
    from nndvs.runtime.loading import load_training_graphs
    from nndvs.video import find_videos

    check_dataset_output(output, pairs * frames, force=force)
    write_dataset(output, find_videos(stable), find_videos(shaky), load_training_graphs(bundle), pairs, frames, seed)
    print_line(f"Wrote {output}. Use it with: nndvs train smoother DIRECTORY --arch unet -o FILE")


@app.command("rgb", no_args_is_help=True)
def create_rgb_dataset(
    videos: Annotated[
        list[Path], typer.Argument(help="Videos, or directories of them: shaky, or stable with --shaky.")
    ],
    output: Output,
    shaky: Annotated[
        list[Path] | None,
        typer.Option(
            help="A video or directory whose motion is added to VIDEOS and generated scenes. May be repeated."
        ),
    ] = None,
    pairs: Annotated[int | None, typer.Option(min=1, help="With --shaky: pairs to write. Default: 100.")] = None,
    width: Annotated[
        int, typer.Option(min=64, max=1920, help="Larger frames are downsampled to this long side.")
    ] = 640,
    refiner_weights: Annotated[
        Path | None, typer.Option(help="A file from `nndvs train refiner`. Default: the shipped one.")
    ] = None,
    seed: Seed = 0,
    device: Device = "cpu",
    force: Force = False,
) -> None:
    """Create training pairs for the RGB regressor, by stabilizing frames with iterative interpolation."""
    if pairs and not shaky:
        raise ArgumentError("Without --shaky, every frame of the videos is used. Omit --pairs.")
    with require_extra("train"):
        from nndvs.models.weights import get_torch_device, load_refiner
        from nndvs.training.rgb.dataset import write_dataset
        from nndvs.training.rgb.footage import read_recorded_footage, synthesize_footage
        from nndvs.training.rgb.refiner import make_refine_function
    from nndvs.video import find_videos

    refine = make_refine_function(load_refiner(refiner_weights).to(get_torch_device(device)))
    scene_videos = find_videos(videos)
    motion_videos = find_videos(shaky) if shaky else []
    if shaky:
        footage = synthesize_footage(scene_videos, motion_videos, pairs or 100, width, seed)
    else:
        footage = read_recorded_footage(scene_videos, width)
    write_dataset(output, footage, refine, force=force, inputs=scene_videos + motion_videos)
    print_line(f"Wrote {output}. Use it with: nndvs train rgb DIRECTORY -o FILE")
