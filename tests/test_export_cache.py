import pytest

from tests.export_cache import hash_export_source


@pytest.mark.parametrize(
    ("module", "affects_export"), [("export/onnx/convert.py", True), ("geometry.py", True), ("cli/main.py", False)]
)
def test_key_depends_only_on_export_source(tmp_path, module, affects_export):
    path = tmp_path / module
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("VALUE = 1")
    original_key = hash_export_source(tmp_path)
    path.write_text("VALUE = 2")
    assert (hash_export_source(tmp_path) != original_key) == affects_export
