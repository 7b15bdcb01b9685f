"""Terminal output that contains text from file names, tags, manifests or devices."""

import re
from typing import TextIO

# C0 and C1 controls, Unicode line separators, bidirectional overrides, and the surrogates of undecodable bytes.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize_text(text: str, *, keep_newlines: bool = False) -> str:
    """Return `text` with "?" for each character that a terminal could interpret as a command."""
    lines = text.split("\n") if keep_newlines else [text]
    return "\n".join(_CONTROL_CHARACTERS.sub("?", line) for line in lines)


def print_line(text: str, file: TextIO | None = None) -> None:
    """Print `text` without control characters to `file`, by default stdout."""
    print(sanitize_text(text), file=file, flush=True)
