import json
import math
import os
from pathlib import Path

import pytest

from nndvs.bundle.any_bundle import open_bundle
from nndvs.bundle.manifest import PairManifest
from nndvs.jobs.batch.records import FileFingerprint, Record, read_record, write_record
from nndvs.profiling.phones import PhoneMeasurement
from nndvs.runtime.loading import SHIPPED_BUNDLES

MEASUREMENT = {
    "device": "Pixel",
    "engine": "wasm",
    "size": [640, 360],
    "load_ms": 1,
    "first_frame_ms": 2.5,
    "stages_ms": {"resize": [1], "estimator": [1], "smoother": [1], "warp": [1]},
}


@pytest.mark.parametrize("name", ["buffered", "live", "rgb", "unet"])
def test_shipped_manifest_round_trips_byte_for_byte(name):
    directory = SHIPPED_BUNDLES / name
    assert open_bundle(directory).manifest.to_json(indent=1) == (directory / "manifest.json").read_bytes()


@pytest.mark.parametrize(
    "hashes", [{"a\n": "0" * 64}, {"a": "0" * 64 + "\n"}, {"../a": "0" * 64}, {"/a": "0" * 64}, {"a": "0" * 63}]
)
def test_patterns_match_whole_keys_and_values(hashes):
    fields = json.loads((SHIPPED_BUNDLES / "live" / "manifest.json").read_bytes())
    with pytest.raises(ValueError, match="sha256"):
        PairManifest.from_json(json.dumps(fields | {"sha256": hashes}))


@pytest.mark.parametrize(
    "change",
    [
        *({"load_ms": value} for value in (math.nan, math.inf, -1, 10**400, "1", True, None)),
        *({"size": value} for value in ([0, 1], [1.0, 1], [1], [1, 1, 1])),
        *({"device": value} for value in ("", "x" * 201, "\udcff")),
        {"stages_ms": {"resize": [1]}},
        {"stages_ms": MEASUREMENT["stages_ms"] | {"warp": []}},
    ],
)
def test_invalid_value_raises_value_error(change):
    assert PhoneMeasurement.from_json(json.dumps(MEASUREMENT)).size == (640, 360)
    with pytest.raises(ValueError):
        PhoneMeasurement.from_json(json.dumps(MEASUREMENT | change))


def test_deep_nesting_raises_value_error():
    with pytest.raises(ValueError, match="nested too deeply"):
        PhoneMeasurement.from_json('{"unknown":' + "[" * 10**6)


def test_batch_record_round_trips_non_utf8_file_name(tmp_path):
    name = os.fsdecode(b"caf\xe9.mp4")
    fingerprint = FileFingerprint(1, 2, "0" * 64)
    record = Record(name, fingerprint, {"crop": 0.9}, fingerprint, None, 3, [f"{name} has a note"], None)
    write_record(tmp_path, Path(name), record, [])
    assert read_record(tmp_path, Path(name)) == record
