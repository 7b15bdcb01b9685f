"""The base class of typed JSON documents."""

from typing import Any, Self

import msgspec


class Record(msgspec.Struct, frozen=True):
    """Field types and `Meta` constraints are checked by `from_json`. The constructor runs only `__post_init__`."""

    @classmethod
    def from_json(cls, document: bytes | str) -> Self:
        """Raise `ValueError` unless `document` is valid JSON that matches the fields. Unknown keys are ignored."""
        try:
            return msgspec.json.decode(document, type=cls)
        except RecursionError as error:
            raise ValueError("arrays or objects are nested too deeply") from error

    def to_json(self, indent: int = -1) -> bytes:
        """Return UTF-8 JSON with a final newline. A negative `indent` gives one line with no whitespace."""
        return msgspec.json.format(msgspec.json.encode(self), indent=indent) + b"\n"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as built-in types, with nested records converted too."""
        return dict(msgspec.to_builtins(self))
