"""ONNX export."""

from pathlib import Path

from nndvs.errors import require_extra
from nndvs.export.base import Converter, Exporter
from nndvs.export.ops import Op


def _load_converter() -> Converter:
    with require_extra("onnx"):
        from nndvs.export.onnx import convert
    return convert


def _read_ops(path: Path) -> list[Op]:
    with require_extra("onnx"):
        from nndvs.export.onnx.readback import read_ops
    return read_ops(path)


EXPORTER = Exporter(load_converter=_load_converter, read_ops=_read_ops)
