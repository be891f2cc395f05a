"""What the commands print."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LOG_LINES = 30


def say(text: str, style: str | None = None) -> None:
    Console(markup=False, highlight=False, emoji=False, soft_wrap=True).print(text, style=style)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """A bar on a terminal; in a log, a line now and then. Both give the time left."""
    console = Console(stderr=True)
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("left")
    shares_screen = Console().is_terminal
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=shares_screen, disable=not console.is_terminal
    ) as bar:
        task, logged = bar.add_task(label, total=total, completed=done), time.monotonic()

        def advance() -> None:
            nonlocal logged
            bar.advance(task)
            if not console.is_terminal and time.monotonic() - logged > _SECONDS_BETWEEN_LOG_LINES:
                logged, state = time.monotonic(), bar.tasks[0]
                console.print(
                    f"{label} {state.completed:.0f}/{total}, {timedelta(seconds=state.time_remaining or 0)} left"
                )

        yield advance
