"""Plot the effect of the smoothness setting on sway and on lag behind a pan, for a generated scene.

python benchmarks/smoothness.py docs/images/smoothness.svg
"""

import argparse
from collections.abc import Iterator

import cv2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from nndvs.evaluation.metrics import compute_sway
from nndvs.jobs.measure import measure_motion
from nndvs.runtime.loading import load_graphs
from nndvs.runtime.offline.motion_sequence import MotionSequence
from nndvs.runtime.offline.path import build_follow_config, solve_warps
from nndvs.runtime.stream import Motion, MotionSmoother
from nndvs.synthetic.images import generate_image
from nndvs.synthetic.shake import generate_band_noise, generate_shake
from nndvs.video import Frame

SIZE = (640, 360)
FPS = 30
CROP = 0.9
TIMES_S = np.arange(14 * FPS) / FPS
PAN_START_S = 6
PAN_END_S = 8
PAN_PERCENT = 20
SETTINGS = np.linspace(0, 1, 9)


def generate_path() -> np.ndarray:
    """Return the camera's [frames, 2] position, in percent of the frame's width."""
    rng = np.random.default_rng(0)
    path = generate_shake(rng, len(TIMES_S), FPS, 0.7, walking=True)[:, :2]
    path += generate_band_noise(rng, len(TIMES_S), FPS, 0.6, 2) * (1.2, 0.6)
    progress = np.clip((TIMES_S - PAN_START_S) / (PAN_END_S - PAN_START_S), 0, 1)
    path[:, 0] += PAN_PERCENT * progress * progress * (3 - 2 * progress)
    return path


def render_frames(path: np.ndarray) -> Iterator[Frame]:
    scene = cv2.cvtColor(generate_image(np.random.default_rng(0), 1200, 700, detail=0.95), cv2.COLOR_RGB2GRAY)
    for time_s, position in zip(TIMES_S, path * SIZE[0] / 100 + (500, 350), strict=True):
        yield Frame((cv2.getRectSubPix(scene, SIZE, position.tolist()),), 8, time_s, 1.0)


def compute_offsets(sequence: MotionSequence, mode: str, smoothness: float) -> np.ndarray:
    """Return [frames, 2]: the output's position relative to the camera's, in percent of the frame's width."""
    if mode == "offline":
        warps = np.array(list(solve_warps(sequence, CROP, build_follow_config(smoothness))))
    else:
        graphs = load_graphs(None, mode)
        lookahead = graphs.contract.lookahead
        smooth_motion = MotionSmoother(graphs)
        motions = [*map(Motion, sequence.motions, sequence.confidences, sequence.intervals_s), *[None] * lookahead]
        warps = np.array([smooth_motion(motion, CROP, sequence.aspect, smoothness) for motion in motions][lookahead:])
    return np.asarray(warps.mean(2) / (1, sequence.aspect))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the SVG file to write or replace")
    options = parser.parse_args()
    path = generate_path()
    sequence = measure_motion(render_frames(path), load_graphs(None))
    is_panning = (TIMES_S >= PAN_START_S) & (TIMES_S <= PAN_END_S)
    matplotlib.rcParams.update({"svg.fonttype": "none", "font.size": 9, "axes.grid": True, "grid.color": "#e6e9ee"})
    figure = Figure((11, 3.2), layout="constrained")
    path_axes, sway_axes, lag_axes = figure.subplots(1, 3, width_ratios=(2, 1, 1))
    path_axes.plot(TIMES_S, path[:, 0], color="#b0b6c0", label="camera")
    for mode in ("live", "buffered", "offline"):
        offsets = np.array([compute_offsets(sequence, mode, smoothness) for smoothness in SETTINGS])
        sways = [compute_sway(path + offset, FPS) / compute_sway(path, FPS) for offset in offsets]
        sway_axes.plot(SETTINGS, sways, marker=".", label=mode)
        lag_axes.plot(SETTINGS, np.abs(offsets[:, is_panning, 0]).mean(1), marker=".")
        if mode == "live":
            for index, color in ((0, "#9ecae1"), (4, "#3182bd"), (8, "#08306b")):
                path_axes.plot(TIMES_S, (path + offsets[index])[:, 0], color=color, label=f"live, {SETTINGS[index]:g}")
    path_axes.set(title="Horizontal position", xlabel="Time, s", ylabel="Percent of the width")
    sway_axes.set(title="Sway", xlabel="Smoothness", ylabel="Output over input", ylim=0)
    lag_axes.set(title="Mean lag during the pan", xlabel="Smoothness", ylabel="Percent of the width", ylim=0)
    path_axes.legend(frameon=False)
    sway_axes.legend(frameon=False)
    figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
