"""Measure the PSNR of interpolated frames before and after the shipped refiner.

    python benchmarks/refiner.py CLIP...

Pass clips that are not in its training set.
"""

import argparse
from pathlib import Path

from nndvs.models.weights import load_refiner
from nndvs.training.rgb.refiner import measure_psnr_gain, sample_video_frames
from nndvs.video import find_videos

FRAME_COUNT = 24
PATCH_COUNT = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", nargs="+", type=Path)
    frames = sample_video_frames(find_videos(parser.parse_args().clips), FRAME_COUNT)
    before_db, after_db = measure_psnr_gain(load_refiner(), frames, PATCH_COUNT)
    print(f"{before_db:.2f} dB before, {after_db:.2f} dB after")


if __name__ == "__main__":
    main()
