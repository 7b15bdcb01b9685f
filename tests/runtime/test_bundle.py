import json
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nndvs import ArgumentError, BundleError, NndvsError, Stabilizer
from nndvs.bundle.reader import Bundle, hash_file
from nndvs.runtime.loading import SHIPPED_BUNDLES

MANIFEST = (SHIPPED_BUNDLES / "live/manifest.json").read_text()
property_settings = settings(max_examples=80, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
json_values = st.sampled_from([None, True, -1, 0, 2, 10**12, 0.5, "", "x", "..", "warp", [], [1], {}, {"a": "b"}])


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(SHIPPED_BUNDLES / "live", tmp_path / "bundle")


def update_manifest(bundle, **fields):
    (bundle / "manifest.json").write_text(json.dumps(json.loads(MANIFEST) | fields))


def iterate_key_paths(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from iterate_key_paths(child, (*path, key))


@property_settings
@given(st.sampled_from(list(iterate_key_paths(json.loads(MANIFEST)))), json_values, st.booleans())
def test_mutated_manifest_works_or_raises_clear_error(bundle, key_path, value, delete):
    fields = json.loads(MANIFEST)
    node = fields
    for key in key_path[:-1]:
        node = node[key]
    if delete:
        del node[key_path[-1]]
    else:
        node[key_path[-1]] = value
    (bundle / "manifest.json").write_text(json.dumps(fields))
    try:
        stabilizer = Stabilizer(bundle)
    except NndvsError as error:
        assert str(bundle) in str(error)
    else:
        outputs = [stabilizer.process(np.full((9, 16, 3), 5, np.uint8)), *stabilizer.flush()]
        assert (outputs[-1] == 5).all()


@property_settings
@given(st.data())
def test_rejects_truncated_or_modified_file(bundle, data):
    file = bundle / data.draw(st.sampled_from(sorted(json.loads(MANIFEST)["sha256"])))
    content = file.read_bytes()
    offset = data.draw(st.integers(0, len(content) - 1))
    file.write_bytes(
        content[:offset] + data.draw(st.sampled_from([b"", bytes([content[offset] ^ 1]) + content[offset + 1 :]]))
    )
    with pytest.raises(BundleError, match="does not match its hash"):
        Bundle.open(bundle)
    file.write_bytes(content)


@pytest.mark.parametrize("text", [b"", b"[]", b"\xff\xfe\x00", MANIFEST[:500].encode(), b"[" * 10**5, b" " * 2**21])
def test_rejects_malformed_manifest(bundle, text):
    (bundle / "manifest.json").write_bytes(text)
    with pytest.raises(BundleError, match="is damaged"):
        Bundle.open(bundle)


@pytest.mark.parametrize("name", ["../outside.onnx", "a/../../outside.onnx", "{outside}", "..\\outside.onnx", "C:x"])
def test_rejects_path_outside_bundle(bundle, name):
    outside = shutil.copy(bundle / "smoother.onnx", bundle.parent / "outside.onnx")
    name = name.format(outside=outside)
    fields = json.loads(MANIFEST)
    files = fields["graph_files"] | {"smoother": name}
    update_manifest(bundle, graph_files=files, sha256=fields["sha256"] | {name: hash_file(outside)})
    with pytest.raises(BundleError, match=r"is invalid: .*\$\.graph_files"):
        Bundle.open(bundle)


def test_newer_format_version_requests_upgrade(bundle):
    update_manifest(bundle, format_version=3, contract=None)
    with pytest.raises(BundleError, match=r"format version 3.*Upgrade nndvs"):
        Bundle.open(bundle)


def test_reports_missing_file_or_directory(bundle):
    (bundle / "smoother.onnx").unlink()
    with pytest.raises(BundleError, match=r"smoother\.onnx is missing"):
        Bundle.open(bundle)
    with pytest.raises(BundleError, match="is not a bundle"):
        Bundle.open(bundle / "nothing")


def test_load_rejects_graphs_that_mismatch_manifest(bundle):
    update_manifest(bundle, graph_files={"estimator": "smoother.onnx", "smoother": "estimator.onnx"})
    with pytest.raises(BundleError, match="the estimator does not run"):
        Stabilizer(bundle)


def test_rejects_mode_other_than_exported(bundle):
    with pytest.raises(ArgumentError, match="exported for live mode"):
        Stabilizer(bundle, mode="buffered")
