"""Where benchmark results are stored, and which ones a bundle shows."""

import json
import shutil

import pytest

from nndvs.bundle.reader import Bundle
from nndvs.errors import NndvsError
from nndvs.export.destination import check_destination, prepare_destination
from nndvs.profiling.phones import PhoneMeasurement, load_phone_results, save_phone_result
from nndvs.runtime.loading import SHIPPED_BUNDLES
from tests.evaluation.phone_results import MEASUREMENT, write_bundled_result

PHONE = PhoneMeasurement.from_json(json.dumps(MEASUREMENT))


@pytest.fixture
def bundle(tmp_path, data_directory):
    ignore = shutil.ignore_patterns("phones")
    return Bundle.open(shutil.copytree(SHIPPED_BUNDLES / "live", tmp_path / "bundle", ignore=ignore))


def list_golden_results(bundle):
    return [result.golden_passed for result in load_phone_results(bundle)]


def test_result_is_stored_outside_bundle_by_graph_hash(bundle, data_directory):
    files = set(bundle.path.rglob("*"))
    assert save_phone_result(bundle, PHONE, golden_passed=True).is_relative_to(data_directory)
    assert set(bundle.path.rglob("*")) == files
    assert list_golden_results(Bundle.open(SHIPPED_BUNDLES / "live")) == [True]
    assert list_golden_results(Bundle.open(SHIPPED_BUNDLES / "buffered")) == []


def test_saved_result_overrides_bundled_result(bundle):
    write_bundled_result(bundle.path)
    assert list_golden_results(bundle) == [True]
    save_phone_result(bundle, PHONE, golden_passed=False)
    assert list_golden_results(bundle) == [False]


def test_bundled_result_survives_bundle_replacement(bundle):
    write_bundled_result(bundle.path)
    prepare_destination(bundle.path, force=True)
    shutil.rmtree(bundle.path)
    assert list_golden_results(Bundle.open(SHIPPED_BUNDLES / "live")) == [True]


@pytest.mark.parametrize("name", ["notes.txt", "notes.json"])
def test_unexpected_file_in_results_prevents_replacement(bundle, name):
    write_bundled_result(bundle.path).with_name(name).write_text("{}")
    with pytest.raises(NndvsError, match=f"unexpected entry 'phones/{name}"):
        check_destination(bundle.path, force=True)
