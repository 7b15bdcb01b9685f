"""Render the README's before-and-after image from a generated clip, stabilized in live mode.

python benchmarks/comparison_image.py docs/images/before-after.jpg
"""

import argparse

import cv2
import numpy as np

from nndvs import Stabilizer
from nndvs.synthetic.clip import generate_frames

FRAME_COUNT = 160
OVERLAY_FRAMES = slice(60, 66)
TIME_SLICE_ROWS = slice(40, 200)


def add_caption(image: np.ndarray, caption: str) -> np.ndarray:
    padded = cv2.copyMakeBorder(image, 34, 6, 6, 6, cv2.BORDER_CONSTANT, value=(255, 255, 255))
    return cv2.putText(padded, caption, (6, 25), cv2.FONT_HERSHEY_SIMPLEX, 0.65, (30, 30, 30), 1, cv2.LINE_AA)


def render_panel(title: str, frames: np.ndarray) -> np.ndarray:
    """Stack the mean of `OVERLAY_FRAMES` above one pixel column over time. `frames` is [count, height, width, 3]."""
    width = frames.shape[2]
    overlay = frames[OVERLAY_FRAMES].mean(0).astype(np.uint8)
    time_slice = frames[:, TIME_SLICE_ROWS, width // 4].transpose(1, 0, 2)
    time_slice = cv2.resize(time_slice, (width, len(time_slice)))
    return np.vstack(
        [add_caption(overlay, f"{title}: six frames overlaid"), add_caption(time_slice, "One column over 5 s")]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the JPEG file to write or replace")
    options = parser.parse_args()
    stabilizer = Stabilizer()
    input_frames = np.array(list(generate_frames(FRAME_COUNT)))
    stabilized_frames = np.array([stabilizer.process(frame) for frame in input_frames])
    rgb = np.hstack([render_panel("Before", input_frames), render_panel("After", stabilized_frames)])
    cv2.imwrite(options.output, rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])


if __name__ == "__main__":
    main()
