"""The progress bar of every long job."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column
from rich.text import Text

from nndvs.terminal import sanitize_text

_REFRESHES_PER_SECOND = 4
_STDERR_DESCRIPTOR = 2


class _DescriptionColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(sanitize_text(task.description))


def create_progress_bar(*, transient: bool = False) -> Progress:
    """Return a progress bar on stderr, so that stdout has only results. A `transient` bar is erased when it ends."""
    console = Console(stderr=True)
    return Progress(
        _DescriptionColumn(Column(no_wrap=True)),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        transient=transient,
        disable=transient and not console.is_terminal,
        refresh_per_second=_REFRESHES_PER_SECOND,
    )


def track_items[Item](items: Iterable[Item], description: str) -> Iterator[Item]:
    """Yield `items`, and count them in a transient progress bar."""
    with create_progress_bar(transient=True) as progress_bar:
        yield from progress_bar.track(items, description=description)


@contextmanager
def show_activity(description: str) -> Iterator[None]:
    """Show `description` and the elapsed time on a terminal, during a step whose progress cannot be counted.

    It writes to a duplicate of stderr, so it continues while the step redirects stderr itself.
    """
    with os.fdopen(os.dup(_STDERR_DESCRIPTOR), "w") as stream:
        console = Console(file=stream)
        with Progress(
            _DescriptionColumn(Column(no_wrap=True)),
            BarColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=_REFRESHES_PER_SECOND,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as progress_bar:
            progress_bar.add_task(description, total=None)
            yield
