"""A benchmark result in the format that is stored inside bundles."""

import json
from hashlib import sha256

MEASUREMENT = {
    "device": "Pixel",
    "engine": "wasm",
    "size": [640, 360],
    "load_ms": 5.0,
    "first_frame_ms": 9.0,
    "stages_ms": {stage: [1.0] for stage in ("resize", "estimator", "smoother", "warp")},
}


def write_bundled_result(bundle_directory):
    hashes = json.loads((bundle_directory / "manifest.json").read_text())["sha256"].values()
    digest = sha256("".join(sorted(hashes)).encode()).hexdigest()
    path = bundle_directory / "phones/0123456789abcdef.json"
    path.parent.mkdir()
    path.write_text(json.dumps({"measurement": MEASUREMENT, "golden_passed": True, "graphs_sha256": digest}))
    return path
