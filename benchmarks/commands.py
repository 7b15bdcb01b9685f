"""Time every command as a whole process, on a small input and on one ten times larger.

    pip install -c constraints.txt ".[dev]"
    python benchmarks/commands.py CLIP [FILTER...]

CLIP is an unstabilized video; it is looped and scaled to 640x360. If filters are passed, only the commands that contain
one of them run. Requires ffmpeg.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from nndvs.runtime.loading import SHIPPED_BUNDLES

NNDVS_COMMAND = [sys.executable, "-m", "nndvs"]
FRAME_COUNT = 40
SCALE_FACTORS = (1, 10)


class Case(NamedTuple):
    """If `base_size` is set, `command` runs once for each of `SCALE_FACTORS`, with the scaled size as `{n}`."""

    command: str
    base_size: int | None = None
    unit: str = ""


# A case can depend on the output of an earlier one.
CASES = [
    Case("--help"),
    Case("sample -o out.mp4 --seconds {n}", 1, "seconds"),
    Case("stabilize {n}.mp4 -o out.mp4 --mode live", FRAME_COUNT, "frames"),
    Case("stabilize {n}.mp4 -o out.mp4 --mode rgb", FRAME_COUNT, "frames"),
    Case("stabilize {n}.mp4 -o stabilized{n}.mp4", FRAME_COUNT, "frames"),
    Case("evaluate {n}.mp4 stabilized{n}.mp4", FRAME_COUNT, "frames"),
    Case("batch clips{n} -o out", 1, "files"),
    Case("calibrate {n}.mp4 -o out.npz", FRAME_COUNT, "frames"),
    Case("export onnx -o out"),
    Case("export coreml -o out"),
    Case("export tflite -o out"),
    Case("export rgb -o out"),
    Case("export onnx -o out --precision int8"),
    Case("inspect live"),
    Case(f"parity live --video {max(SCALE_FACTORS) * FRAME_COUNT}.mp4 --frames {{n}}", FRAME_COUNT, "frames"),
    Case("profile live --frames {n}", FRAME_COUNT, "frames"),
    Case("dataset motion --stable {n}.mp4 --shaky {n}.mp4 --pairs {n} -o motion{n}", FRAME_COUNT, "frames and pairs"),
    Case("dataset rgb {n}.mp4 --width 128 -o rgb{n}", FRAME_COUNT, "frames"),
    Case("train estimator -o out --steps {n}", 3, "steps"),
    Case("train smoother -o out --steps {n}", 1, "steps"),
    Case(f"train smoother motion{FRAME_COUNT} --arch unet -o out --steps {{n}}", 3, "steps"),
    Case("train refiner -o out --steps {n}", 3, "steps"),
    Case(f"train rgb rgb{FRAME_COUNT} -o out --steps {{n}}", 3, "steps"),
    Case("demo --port 0"),
]


def write_inputs(clip: Path, directory: Path) -> None:
    """Write the videos, batch directories and bundle that `CASES` refer to into `directory`."""
    for factor in SCALE_FACTORS:
        frame_count = factor * FRAME_COUNT
        input_arguments = ["-stream_loop", "-1", "-i", f"file:{clip.resolve()}"]
        output_arguments = ["-frames:v", str(frame_count), "-s", "640x360", "-an", "-preset", "veryfast"]
        command = ["ffmpeg", "-v", "error", *input_arguments, *output_arguments, f"{frame_count}.mp4"]
        subprocess.run(command, cwd=directory, check=True)
    for file_count in SCALE_FACTORS:
        batch_directory = directory / f"clips{file_count}"
        batch_directory.mkdir()
        for index in range(file_count):
            shutil.copy(directory / f"{FRAME_COUNT}.mp4", batch_directory / f"{index}.mp4")
    shutil.copytree(SHIPPED_BUNDLES / "live", directory / "live")


def time_command(command: str, directory: Path) -> float:
    """Return the seconds until `nndvs <command>` exits or, for the demo, until it is listening."""
    for previous_output in directory.glob("out*"):
        if previous_output.is_dir():
            shutil.rmtree(previous_output)
        else:
            previous_output.unlink()
    start_s = time.perf_counter()
    with subprocess.Popen(
        [*NNDVS_COMMAND, *command.split()], cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        output = b""
        for line in process.stdout:
            output += line
            if line.startswith(b"On this computer"):
                process.terminate()
                return time.perf_counter() - start_s
    if process.returncode:
        sys.exit(f"nndvs {command} failed:\n{output.decode()}")
    return time.perf_counter() - start_s


def print_case_row(case: Case, directory: Path) -> None:
    if case.base_size:
        commands = [case.command.format(n=case.base_size * factor) for factor in SCALE_FACTORS]
        cells = [
            f"{case.base_size} {case.unit}",
            *(f"{time_command(command, directory):.1f} s" for command in commands),
        ]
    else:
        cells = ["", f"{time_command(case.command, directory):.1f} s", ""]
    print(f"| `{case.command.format(n='N')}` | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clip", type=Path)
    parser.add_argument("filters", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    print("| Command | Input size | Time | At ten times the size |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(options.clip, Path(directory))
        for case in CASES:
            if not options.filters or any(text in case.command for text in options.filters):
                print_case_row(case, Path(directory))


if __name__ == "__main__":
    main()
