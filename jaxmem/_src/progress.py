"""Lets slow work announce what it is doing, in a line on standard error that is later wiped."""

import contextlib
import os
import sys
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
    with contextlib.ExitStack() as stack:
        if console.is_terminal and console.file is sys.__stderr__:
            # Standard error itself is held back while XLA compiles.
            console.file = stack.enter_context(open(os.dup(2), "w", encoding=console.encoding))
        line = Progress(*columns, console=console, transient=True, disable=not is_seen)
        stack.enter_context(line)
        task = line.add_task("Starting", total=None)
        with listener.set_to(lambda activity: line.update(task, description=activity)):
            yield
