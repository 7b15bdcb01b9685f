"""The HTML report: tables and plots in one file, with no script and no external resource."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nndvs.errors import require_extra
from nndvs.files import atomic_write
from nndvs.reporting.table import Table


@dataclass(frozen=True)
class Plot:
    title: str
    svg: bytes
    notes: Sequence[str] = ()

    @property
    def data_url(self) -> str:
        return f"data:image/svg+xml;base64,{b64encode(self.svg).decode()}"


def require_report_extra() -> None:
    """Raise `DependencyError` unless the packages that a report needs are installed."""
    with require_extra("report"):
        import jinja2  # noqa: F401
        import matplotlib  # noqa: F401


def write_page(
    path: Path, title: str, summary: Sequence[str], sections: Sequence[Table | Plot], inputs: Sequence[Path] = ()
) -> None:
    """Write an HTML report to `path`, replacing any file there. Every string is escaped.

    `summary` has the paragraphs below `title`. The file is no more readable than the files in `inputs`.
    """
    with require_extra("report"):
        from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("nndvs.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.tests["plot"] = lambda section: isinstance(section, Plot)
    html = environment.get_template("report.html").render(title=title, summary=summary, sections=sections)
    with atomic_write(path, inputs) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="replace")
