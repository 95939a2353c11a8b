"""Print reports, or write them to a file."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from rich.console import Console

from jaxmem._src import files
from jaxmem._src.errors import JaxmemError

if TYPE_CHECKING:
    from jaxmem._src.reports.report import Report

FORMATS = ("text", "json", "html")

_WIDEST = 110


def check_writable(file: str | None) -> str | None:
    """Checks that a report can be written to `file`, and returns its absolute path.

    The path is absolute because the user's code may change the working directory.
    """
    if file is None:
        return None
    path = Path(file)
    if path.is_dir():
        raise JaxmemError(f"Cannot write to {file}: it is a folder.")
    if not path.parent.is_dir():
        raise JaxmemError(f"Cannot write to {file}: there is no folder {path.parent}.")
    if path.suffix == ".py":
        raise JaxmemError(f"Will not write a report over the Python file {file}.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise JaxmemError(f"Cannot write to {file}: permission denied.")
    return os.path.abspath(file)


def show(reports: "Sequence[Report]", stream: TextIO) -> None:
    """Prints the reports as text. Rich decides on colour, and on how wide the terminal is."""
    console = Console(file=stream)
    console.width = min(console.width, _WIDEST)
    for index, report in enumerate(reports):
        with console.capture() as text:
            console.print(report, crop=False)
        lines = map(str.rstrip, text.get().splitlines())  # tables are padded
        print(*[""] * 2 * bool(index), *lines, sep="\n", file=stream, flush=True)


def write(reports: "Sequence[Report]", form: str, file: str | None) -> None:
    if form == "json":
        text = json.dumps({"reports": [report.to_dict() for report in reports]}, indent=2)
    elif form == "html":
        from jaxmem._src.reports import html

        # Plain ASCII is right whatever the encoding of a pipe.
        text = html.page(reports).encode("ascii", "xmlcharrefreplace").decode()
    elif file is None:
        show(reports, sys.stdout)
        return
    else:
        text = "\n\n\n".join(map(str, reports))
    if file is None:
        print(text, flush=True)
        return
    try:
        if (path := Path(file)).exists() and not path.is_file():  # a pipe or a device
            path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
        else:
            files.replace_text(path.resolve(), text + "\n")
    except OSError as error:
        raise JaxmemError(f"Cannot write to {file}: {error.strerror}.") from error
