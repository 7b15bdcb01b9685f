"""TFLite export."""

import sys
from pathlib import Path

from nndvs.errors import DependencyError, require_extra
from nndvs.export.base import Converter, Exporter
from nndvs.export.ops import Op
from nndvs.export.tflite.rules import RULES


def _load_converter() -> Converter:
    if sys.platform != "linux":
        raise DependencyError("LiteRT's converter runs on Linux only. Export on Linux, or in a Linux container.")
    with require_extra("tflite"):
        from nndvs.export.tflite import convert
    return convert


def _read_ops(path: Path) -> list[Op]:
    from nndvs.export.tflite.readback import read_ops

    return read_ops(path)


EXPORTER = Exporter(load_converter=_load_converter, read_ops=_read_ops, placement_rules=RULES)
