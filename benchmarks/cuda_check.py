"""Check every shipped model against PyTorch on CUDA, and run a few steps of every trainer there.

    PYTHONPATH=. python benchmarks/cuda_check.py

All data is generated, and nothing is downloaded. Each check runs in its own process. Exits non-zero if one fails.
"""

import io
import os
import platform
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from safetensors.torch import load_file, save_file

from nndvs.bundle.graphs import Graph, Tensors
from nndvs.cli import dataset, train
from nndvs.cli.options import Device
from nndvs.errors import NndvsError
from nndvs.evaluation.testing import assert_parity
from nndvs.models.rgb.frames import convert_to_tensor
from nndvs.models.weights import get_torch_device, load_refiner
from nndvs.runtime.loading import SHIPPED_BUNDLES
from nndvs.runtime.rgb.window import WINDOW_FRAME_COUNT
from nndvs.synthetic.clip import generate_frames
from nndvs.threads import get_core_count
from nndvs.training.rgb.losses import PERCEPTUAL_NETWORKS, WEIGHTS_FILENAME
from nndvs.validation.rgb_check import RgbError, compare_rgb_graphs
from nndvs.video import write_video

STEP_COUNT = 3
MESH_FRAME_COUNT = 40
RGB_FRAME_COUNT = 3
VIDEO_FRAME_COUNT = 32
VIDEO_SIZE = (320, 180)
MOTION_DATASET = "dataset motion --stable stable.mp4 --shaky shaky.mp4 --pairs 3 --frames 80 -o data"
RGB_DATASET = "dataset rgb shaky.mp4 --width 64 -o data --device {device}"
STAGE_2 = "train rgb data --batch 2 --stage 2 --initial-weights 1.safetensors"
# Each list runs in an empty directory. The command at index N writes N.safetensors, if it is a trainer.
TRAINING_COMMANDS = {
    "estimator": ["train estimator"],
    "live": ["train smoother shaky.mp4"],
    "buffered": ["train smoother --lookahead 7"],
    "unet": [MOTION_DATASET, "train smoother data --arch unet --batch 2"],
    "paper-unet": [MOTION_DATASET, "train smoother data --arch paper --batch 2 --bfloat16"],
    "refiner": ["train refiner"],
    "rgb": [RGB_DATASET, "train rgb data --batch 2", f"{STAGE_2} --perceptual vgg19 --perceptual-weights vgg19"],
    "paper-rgb": [
        RGB_DATASET,
        "train rgb data --arch paper --batch 2 --patch-px 32",
        f"{STAGE_2} --patch-px 32 --perceptual resnet18 --perceptual-weights resnet18",
    ],
}


def check_shipped_bundle(path: Path, device: str) -> str:
    frame_count = RGB_FRAME_COUNT if path.name == "rgb" else MESH_FRAME_COUNT
    (result,) = assert_parity(path, frames=frame_count, device=device, simulate=False)
    metrics = result.metrics
    if isinstance(metrics, RgbError):
        error = f"PSNR {metrics.psnr_db:.1f} dB"
    else:
        error = f"p99 {metrics.closed_loop.p99_px:.2g} px"
    return f"{error}, {result.backend} against {result.reference}"


def check_refiner(device: str) -> str:
    def load_graph(device: str) -> Graph:
        refiner = load_refiner().to(device)

        def run_graph(inputs: Tensors) -> Tensors:
            with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                return {"steady": refiner(torch.tensor(inputs["frames"], device=device)).cpu().numpy()}

        return run_graph

    frames = np.array(list(generate_frames(WINDOW_FRAME_COUNT, *VIDEO_SIZE)))
    window = {"frames": convert_to_tensor(frames[None], "cpu").numpy()}
    error = compare_rgb_graphs(load_graph(device), load_graph("cpu"), [window], "fp32")
    if not error.passed:
        raise AssertionError(error.describe_failure())
    return f"PSNR {error.psnr_db:.1f} dB, PyTorch ({device}) against PyTorch (cpu)"


def write_training_inputs(commands: list[str]) -> None:
    """Write the videos and the perceptual networks that `commands` name. Random weights suffice for the latter."""
    arguments = " ".join(commands).split()
    for name, strength in {"stable.mp4": 0.0, "shaky.mp4": 1.0}.items():
        if name in arguments:
            write_video(Path(name), generate_frames(VIDEO_FRAME_COUNT, *VIDEO_SIZE, strength=strength), 30)
    for name, network_class in PERCEPTUAL_NETWORKS.items():
        if name in arguments:
            Path(name).mkdir()
            save_file(network_class().state_dict(), Path(name, WEIGHTS_FILENAME))


def check_trainer(commands: list[str], device: str) -> str:
    app = typer.Typer()
    app.add_typer(dataset.app, name="dataset")
    app.add_typer(train.app, name="train")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_training_inputs(commands)
        for index, command in enumerate(commands):
            output = f"{index}.safetensors"
            is_trainer = command.startswith("train")
            if is_trainer:
                command += f" --steps {STEP_COUNT} --device {device} -o {output}"
            if exit_code := app(command.format(device=device).split(), standalone_mode=False):
                raise AssertionError(f"`nndvs {command}` exited with status {exit_code}.")
            if is_trainer and not all(tensor.isfinite().all() for tensor in load_file(output).values()):
                raise AssertionError(f"`nndvs {command}` wrote non-finite weights.")
    return f"{STEP_COUNT} steps of each stage on {device}"


def list_checks() -> dict[str, Callable[[str], str]]:
    """Return each check by name. It takes a device, and returns a summary or raises."""
    onnx_bundles = sorted({path.parent for path in SHIPPED_BUNDLES.glob("*/*.onnx")})
    return {
        **{f"train-{name}": partial(check_trainer, commands) for name, commands in TRAINING_COMMANDS.items()},
        **{f"parity-{path.name}": partial(check_shipped_bundle, path) for path in onnx_bundles},
        "parity-refiner": check_refiner,
    }


def run_check(check: Callable[[str], str], device: str) -> tuple[bool, str]:
    """Return whether `check` passed, and its summary or else its output and traceback."""
    torch.manual_seed(0)
    log = io.StringIO()
    try:
        with redirect_stdout(log), redirect_stderr(log):
            summary = check(device)
        if device == "cuda" and not torch.cuda.max_memory_allocated():
            raise AssertionError("The check allocated no CUDA memory.")
    except Exception:
        return False, f"\n{log.getvalue()}{traceback.format_exc()}"
    return True, summary


def main(
    device: Device = "cuda",
    only: Annotated[list[str] | None, typer.Option(help="Run only this check. May be repeated.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Worker processes. Default: one for each core.")] = None,
) -> None:
    checks = list_checks()
    if unknown_names := set(only or ()) - checks.keys():
        sys.exit(f"Error: unknown check {min(unknown_names)!r}. Choose from {', '.join(checks)}.")
    try:
        get_torch_device(device)
    except NndvsError as error:
        sys.exit(f"Error: {error}")
    card = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if device == "cuda" else "The CPU, not a GPU"
    print(f"{card}; PyTorch {torch.__version__}; Python {platform.python_version()}", flush=True)
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers read it when they import torch
    failure_count = 0
    # A forked process cannot use CUDA, and a new process for each check isolates its CUDA errors and memory counter.
    with ProcessPoolExecutor(jobs or get_core_count(), get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = {name: pool.submit(run_check, checks[name], device) for name in only or checks}
        for name, future in futures.items():
            passed, summary = future.result()
            failure_count += not passed
            print(f"{'pass' if passed else 'FAIL'}  {name}: {summary}", flush=True)
    if failure_count:
        sys.exit(f"Error: {failure_count} of {len(futures)} checks failed.")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(help=__doc__)(main)
    app()
