import subprocess
import sys

import pytest

from nndvs.bundle.architectures import REGRESSORS, SMOOTHERS
from nndvs.bundle.reader import Bundle
from nndvs.models.smoothers.base import Smoother
from nndvs.models.weights import get_regressor_class, get_smoother_class, load_smoother
from nndvs.runtime.loading import SHIPPED_BUNDLES


@pytest.mark.parametrize("name", SMOOTHERS)
def test_smoother_entry_matches_its_class_weights_and_bundles(name):
    smoother_class = get_smoother_class(name)
    assert issubclass(smoother_class, Smoother)
    for lookahead, shipped in SMOOTHERS[name].shipped.items():
        assert type(load_smoother(None, lookahead, name)) is smoother_class
        contract = Bundle.open(SHIPPED_BUNDLES / shipped.bundle_name).manifest.contract
        assert (contract.smoother_name, contract.lookahead) == (name, lookahead)


@pytest.mark.parametrize("name", REGRESSORS)
def test_regressor_entry_matches_its_class(name):
    assert get_regressor_class(name).name == name


def test_registry_does_not_import_torch():
    code = "import sys, nndvs.bundle.architectures; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
