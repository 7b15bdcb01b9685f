"""Measure the memory use of `nndvs stabilize` on generated clips: at 4K, or in one mode over many frames.

    python benchmarks/memory.py 4k
    python benchmarks/memory.py 4k --fill
    python benchmarks/memory.py live 100000
    python benchmarks/memory.py offline 27000 108000

Requires Linux, ffmpeg and psutil.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

# Codecs use more threads, and therefore more memory, on more cores. This entry point simulates a 32-core machine.
MAIN_WITH_32_CORES = "import os; os.sched_getaffinity = lambda _: range(32); from nndvs.cli.main import main; main()"
FRAME_COUNT_4K = 48
ENCODER_ARGUMENTS_4K = {
    "8-bit H.264": "-c:v libx264 -pix_fmt yuv420p -preset superfast -refs 4",
    "10-bit HEVC": "-c:v libx265 -pix_fmt yuv420p10le -preset ultrafast -x265-params log-level=none:ref=4:bframes=4",
}
MODES_4K = ("buffered", "offline", "rgb")  # Live mode is buffered mode without the lookahead queue.
SAMPLE_FRACTIONS = (0.1, 0.5, 0.9)


def generate_video(path: Path, width: int, height: int, frame_count: int, encoder_arguments: str) -> None:
    """Write a test pattern with camera shake and an audio track, at 30 fps."""
    pattern_filter = f"testsrc2={width + 16}x{height + 16}:30,trim=end_frame=1,loop={frame_count - 1}:1,setpts=N"
    shake_filter = f"crop={width}:{height}:8+6*sin(n*1.3):8+6*sin(n*0.7)"
    video_input = ["-f", "lavfi", "-i", f"{pattern_filter},{shake_filter}"]
    audio_input = ["-f", "lavfi", "-i", f"sine=r=8000:d={frame_count / 30}"]
    command = ["ffmpeg", "-v", "error", "-y", *video_input, *audio_input, "-r", "30", *encoder_arguments.split(), path]
    subprocess.run(command, check=True)


def print_memory_row(label: str, source: Path, mode: str, fill: bool) -> None:
    """Stabilize `source` in `mode`, and print the process's peak and sampled resident set size and its CPU time."""
    arguments = ["stabilize", source, "-o", source.with_name("out.mp4"), "--mode", mode, "--force"]
    arguments += ["--fill", "--crop", "1"] if fill else []
    process = psutil.Popen([sys.executable, "-c", MAIN_WITH_32_CORES, *arguments], stdout=subprocess.PIPE, text=True)
    rss_samples_mib = []
    while process.status() != psutil.STATUS_ZOMBIE:
        rss_samples_mib.append(process.memory_info().rss / 2**20)
        time.sleep(0.2)
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(f"{label} failed in {mode} mode.")
    frame_count = process.stdout.read().split("(")[-1].split()[0]
    samples = ", ".join(f"{rss_samples_mib[int(fraction * len(rss_samples_mib))]:.0f}" for fraction in SAMPLE_FRACTIONS)
    cpu_time_s = usage.ru_utime + usage.ru_stime
    peak_mib = usage.ru_maxrss / 1024
    print(f"| {label} | {mode} | {frame_count} | {peak_mib:.0f} MiB | {samples} MiB | {cpu_time_s:.0f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["4k", "live", "buffered", "offline", "rgb"])
    parser.add_argument("frame_counts", nargs="*", type=int, help="lengths of the 96x54 clips to run in that mode")
    parser.add_argument("--fill", action="store_true", help="fill the borders, at a crop of 1")
    options = parser.parse_args()
    print("| Input | Mode | Frames | Peak | At 10%, 50% and 90% of the run | CPU time |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "in.mp4")
        if options.case == "4k":
            for name, encoder_arguments in ENCODER_ARGUMENTS_4K.items():
                generate_video(source, 3840, 2160, FRAME_COUNT_4K, encoder_arguments)
                for mode in MODES_4K:
                    if not (options.fill and mode == "rgb"):
                        print_memory_row(f"4K {name}", source, mode, options.fill)
        for frame_count in options.frame_counts:
            generate_video(source, 96, 54, frame_count, "-preset ultrafast")
            print_memory_row("96x54 H.264", source, options.case, options.fill)


if __name__ == "__main__":
    main()
