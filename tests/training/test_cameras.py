import numpy as np
import pytest

from nndvs import NndvsError
from nndvs.training.cameras import GYRO_RATE_HZ, read_gyro_recordings, sample_handheld_path


def generate_yaw_recording():
    """Return 20 s of a strong 2 Hz oscillation about the z axis."""
    return np.outer(np.sin(2 * np.pi * 2 * np.arange(1000) / GYRO_RATE_HZ), (0, 0, 50))


@pytest.mark.parametrize("fps", [24, 60])
def test_yaw_becomes_shift_at_about_its_frequency(fps, monkeypatch):
    monkeypatch.setattr("nndvs.training.cameras.AXIS_COUPLING_SIGMA", 0)
    rng = np.random.default_rng(0)
    paths = np.array([sample_handheld_path(rng, [generate_yaw_recording()], 4 * fps, fps) for _ in range(30)])
    speeds = np.diff(paths, axis=1)
    assert speeds[..., 0].std() > 10 * speeds[..., 2].std()
    peaks_hz = np.abs(np.fft.rfft(speeds[..., :2], axis=1)).sum(2).argmax(1) / 4
    assert 1.4 <= np.median(peaks_hz) <= 3.6


@pytest.mark.parametrize(
    "arrays",
    [
        [],
        [np.zeros((200, 2))],
        [np.zeros((5, 3))],
        [np.full((200, 3), np.nan)],
        [np.array([{}])],
        [np.array(["a"])],
        None,
    ],
)
def test_rejects_invalid_gyro_file(tmp_path, arrays):
    path = tmp_path / "gyro.npz"
    if arrays is None:
        path.write_text("time,x,y,z")
    else:
        np.savez(path, *arrays)
    with pytest.raises(NndvsError, match=r"gyro\.npz.*3 columns"):
        read_gyro_recordings(path)
