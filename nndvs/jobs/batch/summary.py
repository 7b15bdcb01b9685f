"""The result of each file in a batch. The field names are the keys of summary.json."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

FORMAT_VERSION = 1
Status = Literal["done", "skipped", "damaged", "failed", "stopped"]


@dataclass
class FileResult:
    """`input` and `output` are relative to their directories. `status` is "stopped" until the file has a result."""

    input: str
    output: str | None
    status: Status = "stopped"
    frames: int | None = None
    seconds: float | None = None
    message: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Summary:
    """The result of a batch. `ignored` has the relative paths that are not videos."""

    files: list[FileResult]
    ignored: list[str]
    interrupted: bool = False

    @property
    def counts(self) -> dict[Status, int]:
        return {status: sum(result.status == status for result in self.files) for status in get_args(Status)}

    @property
    def passed(self) -> bool:
        return all(result.status in ("done", "skipped") for result in self.files)

    def to_json(self) -> str:
        fields = {"format_version": FORMAT_VERSION, "passed": self.passed, "counts": self.counts, **asdict(self)}
        return json.dumps(fields, indent=2)
