"""`nndvs train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from nndvs.bundle.architectures import (
    DEFAULT_REGRESSOR,
    DEFAULT_SMOOTHER,
    REGRESSORS,
    SMOOTHERS,
    RegressorName,
    SmootherName,
)
from nndvs.cli.options import Device, EstimatorWeights, Force, Output, Seed
from nndvs.errors import ArgumentError, require_extra
from nndvs.terminal import print_line

if TYPE_CHECKING:
    from nndvs.training.loop import TrainingRun

app = typer.Typer(help="Train a model. Repeat an interrupted command to resume it.", no_args_is_help=True)

Clips = Annotated[
    list[Path] | None, typer.Argument(help="Videos, or directories of them. With none, only generated data is used.")
]
Steps = Annotated[int, typer.Option(min=1, help="Optimizer steps.")]

_ROLLOUT_NAMES = ", ".join(name for name, entry in SMOOTHERS.items() if entry.trainer == "rollout")
_SUPERVISED_NAMES = ", ".join(name for name, entry in SMOOTHERS.items() if entry.trainer == "supervised")
_REGRESSOR_STEPS = ", ".join(f"{entry.default_steps:,} for {name}" for name, entry in REGRESSORS.items())


@app.command("estimator")
def run_estimator_training(
    output: Output,
    clips: Clips = None,
    steps: Steps = 11_000,
    seed: Seed = 0,
    device: Device = "cpu",
    force: Force = False,
) -> None:
    """Train the motion estimator on known warps of the clips' frames and of generated images."""
    run = _create_video_run(output, clips, steps, seed, device, force)
    from nndvs.training.estimator import train_estimator

    train_estimator(run)
    print_line(f"Wrote {output}. Use it with: nndvs-export FORMAT --estimator-weights FILE")


def _create_unet_option(help: str, **options: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=f"For {_SUPERVISED_NAMES}", **options)


@app.command("smoother")
def run_smoother_training(
    output: Output,
    clips: Annotated[
        list[Path] | None,
        typer.Argument(
            help=f"For {_ROLLOUT_NAMES}: videos, or directories of them; with none, only generated data is used. "
            f"For {_SUPERVISED_NAMES}: directories in the MotionStab layout, as `nndvs dataset motion` writes."
        ),
    ] = None,
    arch: Annotated[
        SmootherName, typer.Option(help="The architecture. paper is the NNDVS UNet, and unet a narrower one.")
    ] = DEFAULT_SMOOTHER,
    lookahead: Annotated[
        int | None, typer.Option(min=0, max=14, help="Future frames that the smoother sees. Default: 0, which is live.")
    ] = None,
    estimator_weights: EstimatorWeights = None,
    gyro: Annotated[
        Path | None,
        typer.Option(help=f"For {_ROLLOUT_NAMES}: an .npz file of gyroscope recordings, in rad/s at 50 Hz."),
    ] = None,
    initial_weights: Annotated[Path | None, typer.Option(help="A smoother to fine-tune.")] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help=f"Optimizer steps. Default: 7,000 for {_ROLLOUT_NAMES}, and otherwise 100,000."),
    ] = None,
    seed: Seed = 0,
    device: Device = "cpu",
    force: Force = False,
    window: Annotated[int | None, _create_unet_option("Motions in the input. Default: 15.", min=2, max=64)] = None,
    attention: Annotated[bool | None, _create_unet_option("Use channel attention. Default: on.")] = None,
    shape_weight: Annotated[
        float | None, _create_unet_option("Weight of the shape consistency loss. Default: 0.01.", min=0)
    ] = None,
    scale_weight: Annotated[
        float | None, _create_unet_option("Weight of the scale preservation loss. Default: 0.01.", min=0)
    ] = None,
    learning_rate: Annotated[float | None, _create_unet_option("Adam's peak learning rate. Default: 0.0001.")] = None,
    batch: Annotated[int | None, _create_unet_option("Frame pairs per step. Default: 8.", min=1, max=1024)] = None,
    augment: Annotated[bool | None, _create_unet_option("Mix, mirror and scale the motions. Default: on.")] = None,
    bfloat16: Annotated[
        bool | None, _create_unet_option("Run convolutions in bfloat16, which is faster on devices that support it.")
    ] = None,
) -> None:
    """Train a path smoother on camera motion."""
    unet_options: dict[str, Any] = {
        "window": window,
        "attention": attention,
        "augment": augment,
        "bfloat16": bfloat16,
        "shape_weight": shape_weight,
        "scale_weight": scale_weight,
        "learning_rate": learning_rate,
        "batch": batch,
    }
    unet_options = {name: value for name, value in unet_options.items() if value is not None}
    architecture = SMOOTHERS[arch]
    if lookahead and not architecture.supports_lookahead:
        raise ArgumentError(f"The {arch} smoother sees no future frame. Omit --lookahead.")
    if architecture.trainer == "rollout":
        if unet_options:
            option = next(iter(unet_options)).replace("_", "-")
            raise ArgumentError(
                f"--{option} is for the UNet smoothers. Omit it, or pass --arch with one of: {_SUPERVISED_NAMES}."
            )
        run = _create_video_run(output, clips, steps or 7_000, seed, device, force, initial_weights)
        from nndvs.training.smoother import train_smoother

        train_smoother(run, arch, lookahead, estimator_weights, gyro)
    else:
        if estimator_weights or gyro or not clips:
            raise ArgumentError(
                f"The {arch} smoother trains on measured motion. "
                "Pass a directory from `nndvs dataset motion`, and omit --estimator-weights and --gyro."
            )
        with require_extra("train"):
            from nndvs.training.loop import TrainingRun
            from nndvs.training.motionstab import find_pairs, read_pairs
            from nndvs.training.unet import UNetConfig, train_unet

        config = UNetConfig(arch, **unet_options)
        run = TrainingRun(output, steps or 100_000, find_pairs(clips), seed, device, force, initial_weights)
        train_unet(run, read_pairs(run.input_paths), config)
    print_line(f"Wrote {output}. Use it with: nndvs-export FORMAT --smoother-weights FILE")


@app.command("rgb", no_args_is_help=True)
def run_regressor_training(
    directories: Annotated[list[Path], typer.Argument(help="Directories from `nndvs dataset rgb`.")],
    output: Output,
    arch: Annotated[
        RegressorName | None,
        typer.Option(help=f"The architecture. Default: that of --initial-weights, or {DEFAULT_REGRESSOR}."),
    ] = None,
    stage: Annotated[int, typer.Option(min=1, max=2, help="1 is the L2 loss; 2 is perceptual and adversarial.")] = 1,
    initial_weights: Annotated[Path | None, typer.Option(help="A regressor to fine-tune. Stage 2 needs one.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help=f"Optimizer steps. Default: {_REGRESSOR_STEPS}.")] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Samples per step. Default: 5, and 3 in stage 2.")
    ] = None,
    patch_px: Annotated[
        int | None, typer.Option(min=32, max=1024, help="For paper: the side of a training patch. Default: 220.")
    ] = None,
    perceptual: Annotated[
        Literal["vgg19", "resnet18"] | None, typer.Option(help="The perceptual network. Default: vgg19.")
    ] = None,
    perceptual_weights: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|DIRECTORY", help="The perceptual network's weights. Default: timm's, from Hugging Face."
        ),
    ] = None,
    seed: Seed = 0,
    device: Device = "cpu",
    force: Force = False,
) -> None:
    """Train one stage of the RGB regressor."""
    with require_extra("train"):
        from nndvs.models.weights import load_regressor
        from nndvs.training.loop import TrainingRun
        from nndvs.training.rgb.dataset import find_pairs
        from nndvs.training.rgb.regressor import RegressorConfig, train_regressor

    name = load_regressor(initial_weights, arch).name if initial_weights else arch or DEFAULT_REGRESSOR
    steps = steps or REGRESSORS[name].default_steps
    run = TrainingRun(output, steps, find_pairs(directories), seed, device, force, initial_weights)
    train_regressor(run, RegressorConfig(arch, stage, batch, patch_px, perceptual, perceptual_weights))
    print_line(f"Wrote {output}. Use it with: nndvs-export rgb --weights FILE")


@app.command("refiner")
def run_refiner_training(
    output: Output,
    clips: Clips = None,
    steps: Steps = 4_000,
    seed: Seed = 0,
    device: Device = "cpu",
    force: Force = False,
) -> None:
    """Train the network that restores interpolated frames in `nndvs dataset rgb`."""
    run = _create_video_run(output, clips, steps, seed, device, force)
    from nndvs.training.rgb.refiner import train_refiner

    train_refiner(run)
    print_line(f"Wrote {output}. Use it with: nndvs dataset rgb VIDEOS --refiner-weights FILE")


def _create_video_run(
    output: Path,
    clips: list[Path] | None,
    steps: int,
    seed: int,
    device: str,
    force: bool,
    initial_weights: Path | None = None,
) -> "TrainingRun":
    with require_extra("train"):
        from nndvs.training.loop import TrainingRun
    from nndvs.video import find_videos

    return TrainingRun(output, steps, find_videos(clips) if clips else (), seed, device, force, initial_weights)
