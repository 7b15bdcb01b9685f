"""Metrics of a camera path."""

import numpy as np

SWAY_SIGMA_S = 0.25
LOW_FREQUENCY_COUNT = 5


def integrate_camera_path(motions: np.ndarray) -> np.ndarray:
    """Return the camera's x, y and roll as [frames, 3], from the image's `motions` of the same shape and units.

    Rows of NaN, where tracking failed, are interpolated, so the camera keeps its velocity across them.
    """
    indices = np.arange(len(motions))
    is_tracked = np.isfinite(motions).all(1)
    filled = np.stack([np.interp(indices, indices[is_tracked], column[is_tracked]) for column in motions.T], 1)
    return np.asarray(filled[0] - filled.cumsum(0))


def compute_stability(path: np.ndarray) -> float:
    """Return the fraction of a [frames, 3] path's energy in its `LOW_FREQUENCY_COUNT` lowest non-zero frequencies.

    The result is the lower of translation's and roll's.
    """
    energy = np.abs(np.fft.rfft(path - path.mean(0), axis=0)[1:]) ** 2
    spectra = (energy[:, :2].sum(1), energy[:, 2])
    # A constant path is perfectly stable.
    return min(
        float(spectrum[:LOW_FREQUENCY_COUNT].sum() / spectrum.sum()) if spectrum.sum() > 1e-9 else 1.0
        for spectrum in spectra
    )


def compute_sway(path: np.ndarray, fps: float) -> float:
    """Return the RMS distance of a [frames, 3] path's x and y from their Gaussian low-pass, in the path's unit."""
    sigma = SWAY_SIGMA_S * fps
    radius = min(int(np.ceil(4 * sigma)), len(path) - 1)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    # Odd reflection continues a constant-velocity pan, which even reflection would reverse.
    padded = np.pad(path[:, :2], ((radius, radius), (0, 0)), "reflect", reflect_type="odd")
    smoothed = np.stack([np.convolve(column, kernel / kernel.sum(), "valid") for column in padded.T], 1)
    return float(np.linalg.norm(path[:, :2] - smoothed) / np.sqrt(len(path)))
