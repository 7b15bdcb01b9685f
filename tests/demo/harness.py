"""Runs `nndvs demo` and Chromium with a fake camera, for the tests and for benchmarks/browser.py."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import cv2
import numpy as np

from nndvs.synthetic.clip import generate_frames

DEMO_COMMAND = [sys.executable, "-m", "nndvs", "demo"]
PHONE_CONTEXT_OPTIONS = {"viewport": {"width": 390, "height": 780}, "has_touch": True}
NO_BROWSER = "Chromium not found. Install it (apt-get install chromium), or set NNDVS_CHROMIUM to its executable."


@dataclass
class DemoServer:
    process: subprocess.Popen
    url: str  # The loopback URL, including the token.
    banner: str  # The output up to the point where the server is ready.

    @property
    def origin(self):
        return self.url.rsplit("/", 2)[0]

    @property
    def token(self):
        return self.url.rsplit("/", 2)[1]

    @property
    def port(self):
        return int(self.origin.rpartition(":")[2])

    def stop(self):
        """Terminate the server, and return its output after the banner."""
        self.process.terminate()
        return self.process.stdout.read()


@contextmanager
def start_server(*arguments, **environment):
    """Run `nndvs demo` on a free port, with additional command-line `arguments` and `environment` variables."""
    command = [*DEMO_COMMAND, "--port", "0", *map(str, arguments)]
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
    ) as process:
        try:
            banner = ""
            while "Ctrl+C" not in banner:
                line = process.stdout.readline()
                assert line, banner
                banner += line
            yield DemoServer(process, re.search(r"On this computer, open (\S+)", banner)[1], banner)
        finally:
            process.kill()


def find_chromium():
    return shutil.which(os.environ.get("NNDVS_CHROMIUM", "chromium"))


def launch_chromium(playwright, camera_file):
    """Launch Chromium with the .y4m `camera_file` as its camera, or with no camera if None. Never use a real one."""
    if camera_file:
        camera_flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-video-capture={camera_file}"]
    else:
        camera_flags = ["--use-fake-device-for-media-stream=device-count=0"]
    return playwright.chromium.launch(
        executable_path=find_chromium(),
        args=[
            *camera_flags,
            "--use-angle=swiftshader",
            "--enable-unsafe-swiftshader",
            "--disable-gpu-compositing",
            "--disable-accelerated-2d-canvas",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ],
    )


def generate_jittered_frames(frame_count, width, height):
    """Yield a static scene under an independent random transform per frame, so dropped frames do not change jitter."""
    scene = next(generate_frames(1, width, height, seed=2))
    rng = np.random.default_rng(0)
    for _ in range(frame_count):
        transform = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-0.3, 0.3), 1)
        transform[:, 2] += rng.uniform(-0.01, 0.01, 2) * (width, height)
        yield cv2.warpAffine(scene, transform, (width, height), borderMode=cv2.BORDER_REFLECT)


def write_y4m(path, rgb_frames):
    frames = list(rgb_frames)
    height, width = frames[0].shape[:2]
    header = f"YUV4MPEG2 W{width} H{height} F30:1 Ip A1:1 C420jpeg\n".encode()
    records = (b"FRAME\n" + cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420).tobytes() for rgb in frames)
    path.write_bytes(header + b"".join(records))
    return path
