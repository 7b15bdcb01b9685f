"""The commands and inputs that write_fixtures.py runs with the release, and that the tests repeat."""

from pathlib import Path

import numpy as np

from tests.compatibility.footage import generate_frames, write_y4m

# Each run has a checkpoint after the first of its two steps, and a weights file from its end.
TRAINING_COMMANDS = {
    "estimator": "train estimator",
    "mobile": "train smoother --lookahead 7",
    "unet": "train smoother motion --arch unet --batch 1",
    "refiner": "train refiner",
    "compact": "train rgb pairs --batch 1",
    "compact-stage-2": "train rgb pairs --batch 1 --stage 2 --initial-weights weights/compact.safetensors "
    "--perceptual resnet18 --perceptual-weights perceptual",
}
PAPER_UNET_COMMAND = "train smoother motion --arch paper --batch 1 --window 14 --no-attention"
PAPER_REGRESSOR_COMMAND = "train rgb pairs --arch paper --batch 1 --patch-px 32"
RGB_DATASET_COMMAND = "dataset rgb clips/21.y4m --width 64 --refiner-weights weights/refiner.safetensors"
BATCH_OPTIONS = {
    "default": "",
    "live": "--smoother unet --crop 0.8 --crf 30 --preset ultrafast --interpolation cubic --codec h264 --compare",
    "tripod": "--tripod --crop auto",
    "rgb": "--mode rgb --passes 1",
    "bundle": "--bundle bundles/onnx-fp32",
}
MESH_NETWORKS = ("estimator", "mobile", "unet", "paper-unet")


def write_clips(directory):
    write_y4m(directory / "clips/21.y4m", generate_frames(21))
    write_y4m(directory / "batch-input/day 1/a.y4m", generate_frames(4))


def compute_last_mesh(network):
    """Stabilize ten frames with weights/`network`.safetensors in place of the release's estimator or smoother."""
    from nndvs import Stabilizer
    from nndvs.models.contract import torch_graphs
    from nndvs.models.weights import load_estimator, load_smoother

    path = Path(f"weights/{network}.safetensors")
    estimator = load_estimator(path if network == "estimator" else Path("shipped/estimator.safetensors"))
    smoother = load_smoother(Path("shipped/mobile-lookahead-0.safetensors") if network == "estimator" else path)
    stabilizer = Stabilizer(torch_graphs(estimator, smoother, "cpu"))
    for frame in generate_frames(10):
        stabilizer.process((frame,))
    return np.array(stabilizer.mesh)
