"""Core ML export."""

from pathlib import Path

from nndvs.bundle.precisions import PrecisionSpec
from nndvs.errors import require_extra
from nndvs.export.base import Converter, Exporter
from nndvs.export.coreml.rules import RULES
from nndvs.export.ops import Op

_IOS_VERSIONS = (16, 17, 18, 26)
_MIN_IOS_FOR_QUANTIZED_ACTIVATIONS = 17


def _load_converter() -> Converter:
    with require_extra("coreml"):
        from nndvs.export.coreml import convert
    return convert


def _read_ops(path: Path) -> list[Op]:
    from nndvs.export.coreml.readback import read_ops

    return read_ops(path)


def _list_ios_versions(precision: PrecisionSpec) -> tuple[int, ...]:
    min_ios = _MIN_IOS_FOR_QUANTIZED_ACTIVATIONS if precision.quantizes_activations else 0
    return tuple(version for version in _IOS_VERSIONS if version >= min_ios)


EXPORTER = Exporter(
    load_converter=_load_converter, read_ops=_read_ops, placement_rules=RULES, list_ios_versions=_list_ios_versions
)
