"""Lets slow work announce what it is doing, in a line on standard error that is later wiped."""

import contextlib
from collections.abc import Iterator

from jaxmem._src.hooks import PerThread

listener = PerThread()  # a function that takes the words


def announce(activity: str) -> None:
    if listener.value:
        listener.value(activity)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Shows what is announced in this block, in a terminal or a notebook."""
    if listener.value:
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    is_seen = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, disable=not is_seen) as line:
        task = line.add_task("Starting", total=None)
        with listener.set_to(lambda activity: line.update(task, description=activity)):
            yield
