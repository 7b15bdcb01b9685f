import pytest

from nndvs.backends.registry import list_backends
from nndvs.bundle.formats import FORMATS
from nndvs.bundle.precisions import PRECISIONS
from nndvs.export.base import Exporter, get_exporter
from nndvs.validation.tolerances import MIN_PSNR_DB, TOLERANCE_PX


@pytest.mark.parametrize("format", FORMATS)
def test_format_entry_is_complete(format):
    assert isinstance(get_exporter(format), Exporter)
    assert callable(FORMATS[format].load_simulator())
    assert not PRECISIONS[FORMATS[format].default_precision].is_quantized
    assert any(backend.is_default for backend in list_backends(format))


def test_every_precision_has_tolerances():
    assert set(TOLERANCE_PX) == set(PRECISIONS)
    assert set(MIN_PSNR_DB) == {name for name, spec in PRECISIONS.items() if spec.supports_rgb}
