"""Show what is going on, in a line on standard error that is wiped afterwards."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from jaxmem._src import progress


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    console = Console(stderr=True)
    columns = TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as line:
        task = line.add_task("Starting", total=None)
        with progress.listener.set_to(lambda activity: line.update(task, description=activity)):
            yield
