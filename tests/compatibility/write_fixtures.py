"""Write the archives in fixtures/ with the code of commit 39d8480.

    python -m tests.compatibility.write_fixtures RELEASE_CHECKOUT WORK_DIRECTORY

It needs that commit's dependencies. Outputs that exist in WORK_DIRECTORY are reused. Every import from `nndvs` in this
file refers to the release, so a rename in the current code does not apply here.
"""

import argparse
import os
import shutil
import sys
import tarfile
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from unittest.mock import patch

import numpy as np

from tests.compatibility import cases
from tests.compatibility.footage import generate_frames, write_y4m

FIXTURE_DIRECTORY = Path(__file__).resolve().with_name("fixtures")
ARCHIVES = {
    "bundles": ["bundles"],
    "training": ["weights", "checkpoints", "perceptual", "meshes", "shipped"],
    "data": ["motion", "pairs", "calibration.npz", "batches"],
}
EXPORT_OPTIONS = {
    "onnx-fp32": "onnx --smoother-weights weights/mobile.safetensors",
    "rgb-fp32": "rgb --weights weights/compact.safetensors",
    "onnx-int8": "onnx --smoother unet --precision int8 --calibration calibration.npz",
    "tflite-fp16": "tflite",
    "coreml-fp16": "coreml",
}
KEPT_CHANNELS = 8


class TrainingInterruptedError(Exception):
    pass


def run_command(command, output):
    from nndvs.cli.main import app

    if not Path(output).exists():
        print(command, flush=True)
        Path(output).parent.mkdir(exist_ok=True)
        assert not app([*command.split(), "-o", output], standalone_mode=False)


def prune_channels(tensors):
    """Zero all but KEPT_CHANNELS channels. Their gradients are then zero too, so checkpoints compress well."""
    for tensor in tensors:
        tensor.data[KEPT_CHANNELS:] = 0
        if tensor.ndim > 1:
            tensor.data[:, KEPT_CHANNELS:] = 0


def train_network(name, command, *, prune, interrupt=True):
    """Write weights/`name`.safetensors and, if `interrupt`, the checkpoint of the first step in checkpoints/."""
    from nndvs.training import loop

    output = f"weights/{name}.safetensors"
    save_checkpoint = loop._save_checkpoint
    adam_class = loop.Adam

    def create_adam(parameters, *arguments, **options):
        parameters = list(parameters)
        prune_channels(parameters if prune else [])
        return adam_class(parameters, *arguments, **options)

    def save_and_interrupt(run, *arguments):
        save_checkpoint(run, *arguments)
        Path("checkpoints").mkdir(exist_ok=True)
        shutil.copy(run.checkpoint, "checkpoints")
        raise TrainingInterruptedError

    with patch.object(loop, "Adam", create_adam):
        if interrupt:
            interruption = patch.multiple(loop, CHECKPOINT_EVERY_S=-1, _save_checkpoint=save_and_interrupt)
            with interruption, suppress(TrainingInterruptedError):
                run_command(f"{command} --steps 2", output)
        run_command(f"{command} --steps 2", output)


def write_training_files():
    import torch
    from nndvs.training.rgb.critics import ResNet18
    from safetensors.torch import save_file

    # Frames without motion are zeros, which compress.
    write_y4m(Path("clips/still.y4m"), generate_frames(32, shaky_indices=()))
    write_y4m(Path("clips/jolt.y4m"), generate_frames(32, shaky_indices=(29, 30, 31)))
    run_command("dataset motion --stable clips/still.y4m --shaky clips/jolt.y4m --pairs 1 --frames 80", "motion")
    torch.manual_seed(0)
    perceptual_network = ResNet18()
    prune_channels(perceptual_network.parameters())
    Path("perceptual").mkdir(exist_ok=True)
    save_file(perceptual_network.state_dict(), "perceptual/model.safetensors")
    for name, command in cases.TRAINING_COMMANDS.items():
        train_network(name, command, prune=name in ("unet", "compact-stage-2"))
        if name == "refiner":
            run_command(cases.RGB_DATASET_COMMAND, "pairs")
    train_network("paper-unet", cases.PAPER_UNET_COMMAND, prune=True, interrupt=False)
    train_network("paper-regressor", cases.PAPER_REGRESSOR_COMMAND, prune=True, interrupt=False)
    Path("shipped").mkdir(exist_ok=True)
    for name in ("estimator", "mobile-lookahead-0"):
        shutil.copy(files("nndvs.models") / "trained" / f"{name}.safetensors", "shipped")
    Path("meshes").mkdir(exist_ok=True)
    for network in cases.MESH_NETWORKS:
        np.save(f"meshes/{network}.npy", cases.compute_last_mesh(network))


def write_bundles():
    from nndvs.evaluation.phones import STAGES, PhoneMeasurement, save_phone_result
    from nndvs.runtime.bundle import Bundle

    write_y4m(Path("clips/32.y4m"), generate_frames(32))
    run_command("calibrate clips/32.y4m", "calibration.npz")
    for name, options in EXPORT_OPTIONS.items():
        run_command(f"export {options}", f"bundles/{name}")
    measurement = PhoneMeasurement(
        device="Synthetic phone",
        engine="WebAssembly",
        size=(1280, 720),
        load_ms=300.0,
        first_frame_ms=50.0,
        stages_ms={stage: (index + 1.0,) * 3 for index, stage in enumerate(STAGES)},
    )
    save_phone_result(Bundle.open("bundles/onnx-fp32"), measurement, golden_passed=True)


def write_batches():
    """A record identifies its output by size and hash alone, so a text file substitutes for each output video."""
    from nndvs.jobs.batch.records import Stamp, read_record, write_record

    name = Path("day 1/a.y4m.mp4")
    for case, options in cases.BATCH_OPTIONS.items():
        directory = Path("batches", case)
        run_command(f"batch batch-input {options}", str(directory))
        (directory / name).write_text("Placeholder for the stabilized video.\n")
        output_stamp = Stamp.of(directory / name)
        record = replace(read_record(directory, name), source_path="/videos/day 1/a.y4m", output=output_stamp)
        write_record(directory, name, record)


def write_archives(private_paths):
    def anonymize_member(member):
        if member.isfile():
            content = Path(member.name).read_bytes()
            assert not any(os.fsencode(path) in content for path in private_paths), f"{member.name} has a local path"
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    FIXTURE_DIRECTORY.mkdir(exist_ok=True)
    for name, members in ARCHIVES.items():
        with tarfile.open(FIXTURE_DIRECTORY / f"{name}.tar.xz", "w:xz") as archive:
            for member in members:
                archive.add(member, filter=anonymize_member)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release_checkout", type=Path)
    parser.add_argument("work_directory", type=Path)
    arguments = parser.parse_args()
    checkout = arguments.release_checkout.resolve()
    sys.path.insert(0, str(checkout))
    arguments.work_directory.mkdir(exist_ok=True)
    os.chdir(arguments.work_directory)
    import nndvs

    assert Path(nndvs.__file__).is_relative_to(checkout), f"{checkout} has no nndvs package"
    cases.write_clips(Path())
    write_training_files()
    write_bundles()
    write_batches()
    write_archives([checkout, Path.cwd(), sys.prefix, sys.base_prefix])


if __name__ == "__main__":
    main()
