"""Print reports as text."""

from collections.abc import Sequence
from typing import TextIO

_WIDEST = 110


def show(reports: Sequence[object], stream: TextIO) -> None:
    """Rich decides on colour, and on how wide the terminal is."""
    from rich.console import Console

    console = Console(file=stream, force_jupyter=False)
    console.width = min(console.width, _WIDEST)
    for index, report in enumerate(reports):
        with console.capture() as text:
            console.print(report, crop=False)
        lines = map(str.rstrip, text.get().splitlines())  # tables are padded
        print(*[""] * 2 * bool(index), *lines, sep="\n", file=stream, flush=True)
