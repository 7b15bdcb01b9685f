"""The imports, signatures, commands and options that the docs of commit 39d8480 show.

Users' programs depend on each entry. Remove one only together with an upgrade step in CHANGELOG.md.
"""

import inspect
import pkgutil
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer

from nndvs import NndvsError, Stabilizer, video

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]

# Parameters before `*` keep their position. A function may add optional parameters.
SIGNATURES = {
    "nndvs:Stabilizer": "bundle=None crop=0.9 * mode=None smoother=None interpolation='linear'",
    "nndvs:Stabilizer.process": "self frame timestamp_s=None * bit_depth=None pixel_aspect=1.0",
    "nndvs:Stabilizer.flush": "self *",
    "nndvs:Stabilizer.reset": "self *",
    "nndvs.models.contract:torch_graphs": "estimator smoother device *",
    "nndvs.models.weights:load_estimator": "*",
    "nndvs.models.weights:load_smoother": "*",
    "nndvs.export.bundle:export_bundle": "format output * precision smoother lookahead estimator_weights "
    "smoother_weights min_ios calibration max_error_px force verbose",
    "nndvs.evaluation.testing:assert_parity": "bundle * video frames device estimator_weights smoother_weights "
    "weights simulate=True",
    "nndvs.training.rgb.dataset:write_dataset": "output footage refine interpolate *",
    "nndvs.video:rewrite_video": "source output transform * force crf preset codec compare",
    "nndvs.video:read_frames": "path *",
    "nndvs.video:probe": "path *",
    "nndvs.video:count_frames": "path *",
    "nndvs.video:to_rgb": "frame *",
    "nndvs.video:write_video": "path rgb_frames fps * force crf",
    "nndvs.video:find_videos": "paths *",
}

STABILIZE_OPTIONS = (
    "-o --mode=live,buffered,offline,rgb --smoother=mobile,unet --bundle --crop=0.9,auto --tripod --crf --preset "
    "--interpolation=linear,cubic --codec=h264,hevc,vp9,av1 --compare --passes --device=cpu,cuda --force"
)
EXPORT_OPTIONS = (
    "format=coreml,tflite,onnx,rgb -o --precision=fp32,fp16,w8,int8 --smoother=mobile,unet,paper --lookahead=0,7 "
    "--estimator-weights --smoother-weights --weights --min-ios=16,17,18,26 --calibration --max-error-px --force "
    "--verbose"
)
TRAIN_OPTIONS = "-o --steps --seed --device=cpu,cuda"
COMMANDS = {
    "nndvs stabilize": STABILIZE_OPTIONS,
    "nndvs batch": f"{STABILIZE_OPTIONS} --jobs --scheduler --json",
    "nndvs sample": "-o --seconds --seed",
    "nndvs demo": "--lan --bundle --port=0,8765 --camera",
    "nndvs export": EXPORT_OPTIONS,
    "nndvs-export": EXPORT_OPTIONS,
    "nndvs calibrate": "-o",
    "nndvs inspect": "--json",
    "nndvs parity": "--video --frames=20,20000 --device=cpu,cuda --json --report --estimator-weights "
    "--smoother-weights --weights --dump",
    "nndvs profile": "--size --threads --frames --provider --json --report",
    "nndvs evaluate": "--json --report",
    "nndvs dataset motion": "-o --stable --shaky --pairs --frames --bundle",
    "nndvs dataset rgb": "-o --shaky --pairs --width --refiner-weights",
    "nndvs train estimator": TRAIN_OPTIONS,
    "nndvs train refiner": TRAIN_OPTIONS,
    "nndvs train smoother": f"{TRAIN_OPTIONS} --arch=mobile,unet,paper --lookahead=0,7 --estimator-weights "
    "--initial-weights --window=2,64 --learning-rate --shape-weight --scale-weight --batch --no-attention "
    "--no-augment --bfloat16",
    "nndvs train rgb": f"{TRAIN_OPTIONS} --arch=compact,paper --stage=1,2 --initial-weights --patch-px "
    "--perceptual=vgg19,resnet18 --perceptual-weights",
}


@pytest.mark.parametrize("path", SIGNATURES)
def test_function_accepts_its_documented_arguments(path):
    signature = inspect.signature(pkgutil.resolve_name(path))
    positional, keywords = (re.findall(r"(?<!\S)\w+", part) for part in SIGNATURES[path].split("*"))
    assert list(signature.bind(*positional, **dict.fromkeys(keywords)).arguments)[: len(positional)] == positional
    for name, default in re.findall(r"(\w+)=(\S+)", SIGNATURES[path]):
        assert repr(signature.parameters[name].default) == default


@pytest.mark.parametrize("command_line", COMMANDS)
def test_command_accepts_its_documented_options(command_line, monkeypatch):
    script, *subcommands = command_line.split()
    apps = []
    monkeypatch.setattr(typer.Typer, "__call__", lambda app, *_, **__: apps.append(app))
    pkgutil.resolve_name(PROJECT["scripts"][script])()
    command = typer.main.get_command(*apps)
    for name in subcommands:
        command = command.commands[name]
    parameters = {name: parameter for parameter in command.params for name in parameter.opts + parameter.secondary_opts}
    for option in COMMANDS[command_line].split():
        name, _, values = option.partition("=")
        assert name in parameters
        for value in filter(None, values.split(",")):
            parameters[name].type.convert(value, parameters[name], None)  # Raises on a value that is not accepted.


def test_documented_extras_exist():
    expected = {"train", "onnx", "coreml", "tflite", "report", "dask", "demo", "peers"}
    assert expected <= PROJECT["optional-dependencies"].keys()


def test_stabilizer_has_its_documented_attributes_and_errors():
    stabilizer = Stabilizer()
    stabilizer.crop = 0.8
    assert stabilizer.process(np.zeros((36, 64, 3), np.uint8)).shape == (36, 64, 3)
    assert stabilizer.mesh[0, 0] == pytest.approx([0.1, 0.1], abs=0.005)
    assert 0 <= stabilizer.confidence <= 1
    with pytest.raises(NndvsError) as error:
        stabilizer.process(np.zeros(3))
    assert isinstance(error.value, ValueError)


def test_video_results_have_their_documented_attributes(tmp_path):
    source = tmp_path / "in.mp4"
    video.write_video(source, np.full((2, 36, 64, 3), 100, np.uint8), 25)
    assert video.find_videos([tmp_path]) == [source]
    properties = video.probe(source)
    assert (properties.width, properties.height, properties.fps, properties.frame_count) == (64, 36, 25, 2)
    _, frame = video.read_frames(source)
    assert isinstance(frame, video.Frame)
    assert [plane.shape for plane in frame.planes] == [(36, 64), (18, 32), (18, 32)]
    assert (frame.bit_depth, frame.timestamp_s, frame.pixel_aspect, frame.full_range) == (8, 0.04, 1, False)
    assert frame.matrix == 1  # BT.709
    result = video.rewrite_video(source, tmp_path / "out.mp4", lambda frames: (frame.planes for frame in frames))
    assert (result.frames, result.notes, result.missing) == (2, [], None)
