"""Keep plain data in the folder of JAX's persistent compilation cache, for later processes."""

import contextlib
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from jaxmem._src import compat, files
from jaxmem._src.errors import optional
from jaxmem._src.version import VERSION


def load(name: str) -> Any:
    """Returns what was saved under `name`, or None if that is missing or damaged."""
    with contextlib.suppress(Exception):  # a remote file system has errors of its own
        if file := _file(name):
            check, text = json.loads(file.read_bytes())
            return decoded(text) if check == _check(text) else None
    return None


def save(name: str, data: Any) -> None:
    with optional("write to the cache", OSError):  # the folder may be read-only, or the disk full
        if file := _file(name):
            file.parent.mkdir(parents=True, exist_ok=True)
            files.replace_text(file, json.dumps([_check(text := json.dumps(data)), text]))


def decoded(text: str) -> Any:
    """Parses JSON, with tuples for its lists."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return frozen(json.loads(text))


def _file(name: str) -> Path | None:
    folder = compat.cache_folder()
    return folder and folder / f"jaxmem-{name}.json"


def _check(text: str) -> str:
    return hashlib.sha256(_digest_of_jaxmem() + text.encode()).hexdigest()


@functools.cache
def _digest_of_jaxmem() -> bytes:
    """An install from git changes its code and keeps its version, so the code is digested."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join([VERSION.encode(), *map(Path.read_bytes, sources)])).digest()
