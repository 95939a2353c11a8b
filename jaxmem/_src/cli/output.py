"""Print reports, or write them to a file."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxmem._src import files, terminal
from jaxmem._src.errors import JaxmemError

if TYPE_CHECKING:
    from jaxmem._src.reports.report import Report

FORMATS = ("text", "json", "html")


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


def write(reports: "Sequence[Report]", form: str, file: str | None) -> None:
    if form == "json":
        text = json.dumps({"reports": [report.to_dict() for report in reports]}, indent=2)
    elif form == "html":
        from jaxmem._src.reports import html

        # Plain ASCII is right whatever the encoding of a pipe.
        text = html.page(reports).encode("ascii", "xmlcharrefreplace").decode()
    elif file is None:
        terminal.show(reports, sys.stdout)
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
