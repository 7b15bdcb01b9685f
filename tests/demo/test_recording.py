"""The page's Record button."""

import av
import numpy as np
from playwright.sync_api import expect

from tests.demo.page_driver import MOCK_CAMERA_SCRIPT, capture_frames, drag_divider, wait_for_first_frame

# The mock camera is black, so every bright pixel of a recording belongs to the divider or a label.
LARGE_CAMERA_SCRIPT = MOCK_CAMERA_SCRIPT + "Object.assign(cameraCanvas, { width: 480, height: 270 });"


def download_last_frame(page, output_directory):
    """Wait for the recording to stop, save it, and return its last frame as RGB."""
    expect(page.locator("#record")).to_have_text("Record")
    assert not page.is_visible("#recordingTimer")
    assert page.inner_text("#recordingError") == ""
    with page.expect_download() as download:
        page.click("#save")
    path = output_directory / download.value.suggested_filename
    download.value.save_as(path)
    with av.open(path) as container:
        *_, frame = container.decode(video=0)
        return frame.to_ndarray(format="rgb24").astype(int)


def test_records_divider_and_labels_until_stop_rotation_or_limit(default_server, open_page, tmp_path):
    page = open_page(default_server, init_script=LARGE_CAMERA_SCRIPT, before_load=lambda page: page.clock.install())
    wait_for_first_frame(page)
    page.locator("#record").evaluate("(button) => { button.click(); button.click(); }")
    expect(page.locator("#recordingError")).to_contain_text("The recording is empty")

    page.click("#record")
    page.clock.fast_forward("01:00")
    assert page.inner_text("#recordingTimer").startswith("1:")
    capture_frames(page, 8)
    page.click("#record")
    rgb = download_last_frame(page, tmp_path)
    assert rgb.shape == (270, 480, 3)
    assert np.flatnonzero(rgb[40:].mean((0, 2)) > 128).tolist() == [239, 240]
    red_minus_blue = rgb[:40, :, 0] - rgb[:40, :, 2]
    assert red_minus_blue[:, :100].max() > 40  # "Before" is orange.
    assert red_minus_blue[:, -100:].min() < -40  # "After" is blue.

    drag_divider(page, -0.01)
    page.click("#record")
    capture_frames(page, 8)
    page.evaluate("Object.assign(cameraCanvas, { width: 54, height: 96 })")
    rgb = download_last_frame(page, tmp_path)
    assert rgb.shape == (270, 480, 3)
    assert rgb.max() < 20

    page.click("#record")
    capture_frames(page, 8)
    page.clock.fast_forward("02:00")
    assert download_last_frame(page, tmp_path).shape == (96, 54, 3)
