"""The registry of export precisions. Their tolerances are in `nndvs.validation.tolerances`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True)
class PrecisionSpec:
    """How an export stores weights and activations. Converters test these fields, never `name`."""

    name: str
    weight_dtype: Literal["float32", "float16", "int8"]  # int8 applies only to the layers of a quantization plan
    quantizes_activations: bool = False
    supports_rgb: bool = True  # whether the RGB regressor can be exported in it

    @property
    def is_quantized(self) -> bool:
        return self.weight_dtype == "int8"


PRECISIONS: dict[str, PrecisionSpec] = {
    spec.name: spec
    for spec in (
        PrecisionSpec("fp32", "float32"),
        PrecisionSpec("fp16", "float16"),
        PrecisionSpec("w8", "int8", supports_rgb=False),
        PrecisionSpec("int8", "int8", quantizes_activations=True),
    )
}

# At run time these are literal types, from which msgspec and Typer take their choices.
if TYPE_CHECKING:
    Precision = str
    RgbPrecision = str
else:
    Precision = Literal[*PRECISIONS]
    RgbPrecision = Literal[*(name for name, spec in PRECISIONS.items() if spec.supports_rgb)]
