"""Print reports, or write them to a file."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from jaxmem._src.diagnosis.report import Report
from jaxmem._src.errors import JaxmemError

FORMATS = ("text", "json")

_WIDEST = 110


def check_writable(file: str | None) -> None:
    if file is None:
        return
    path = Path(file)
    if path.is_dir():
        raise JaxmemError(f"Cannot write to {file}: it is a folder.")
    if not path.parent.is_dir():
        raise JaxmemError(f"Cannot write to {file}: there is no folder {path.parent}.")
    if path.suffix == ".py":
        raise JaxmemError(f"Will not write a report over the Python file {file}.")


def write(reports: Sequence[Report], form: str, file: str | None) -> None:
    if file is None and form == "text" and sys.stdout.isatty():
        console = Console()
        console.width = min(console.width, _WIDEST)
        for index, report in enumerate(reports):
            console.print(*(["\n"] if index else []), report, crop=False)
        return
    if form == "json":
        text = json.dumps({"reports": [report.to_dict() for report in reports]}, indent=2)
    else:
        text = "\n\n\n".join(map(str, reports))
    if file is None:
        print(text, flush=True)
        return
    try:
        _replace(Path(file), text + "\n")
    except OSError as error:
        raise JaxmemError(f"Cannot write to {file}: {error.strerror}.") from error


def _replace(path: Path, text: str) -> None:
    """An existing file survives a failed write."""
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
