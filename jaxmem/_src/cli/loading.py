"""Import the user's file or module, as Python would."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from jaxmem._src import progress
from jaxmem._src.errors import JaxmemError

_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")


def split_target(target: str) -> tuple[str, str | None]:
    """Splits "FILE:NAME" or "MODULE:NAME" into its two parts. The name is None if there is none."""
    place, colon, name = target.rpartition(":")
    if not colon or os.path.exists(target) or "/" in name or "\\" in name:
        return target, None
    if not place or not _DOTTED_NAME.fullmatch(name):
        raise JaxmemError(f"Cannot read {target!r}. Write FILE.py:NAME or MODULE:NAME.")
    return place, name


def load(place: str) -> ModuleType:
    progress.announce(f"Importing {place}")
    path = Path(place)
    if path.is_dir() and (path / "__init__.py").is_file():
        path /= "__init__.py"
    if path.is_file():
        return _load_file(path.resolve(), place)
    if path.is_dir():
        raise JaxmemError(f"{place} is a folder. Name a Python file in it.")
    if place.endswith(".py") or not _DOTTED_NAME.fullmatch(place):
        raise JaxmemError(f"There is no file {place}.")
    sys.path.insert(0, os.getcwd())
    with running_user_code(f"Cannot import {place}", place):
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            if error.name is None or not f"{place}.".startswith(f"{error.name}."):
                raise
    raise JaxmemError(f"There is no file or module {place}, here or among the installed packages.")


def _load_file(path: Path, place: str) -> ModuleType:
    # A file in a package is imported as part of it, so that its relative imports work.
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    sys.path[:0] = [str(root), os.getcwd()]
    with running_user_code(f"Cannot import {place}", place):
        name = ".".join(parts)
        if root != path.parent and _DOTTED_NAME.fullmatch(name) and parts[0] not in sys.modules:
            return importlib.import_module(name)
        # The file may be called random.py, which must not replace the module of that name.
        name = f"_jaxmem_{path.stem}" if path.stem in sys.modules else path.stem
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module


@contextlib.contextmanager
def running_user_code(failure: str, program: str) -> Iterator[None]:
    """Turn whatever the block raises into one message that points at the user's line."""
    own_argv, sys.argv = sys.argv, [program]  # a script may parse its arguments on import
    try:
        yield
    except (Exception, SystemExit) as error:
        from jaxmem._src.jaxprs import source

        if isinstance(error, SyntaxError):
            stack = (source.Frame(error.filename, error.lineno or 1, ""),) if error.filename else ()
            message = f"{failure}:{source.quote(stack)}\nSyntaxError: {error.msg}"
            raise JaxmemError(message) from error
        where = source.quote(source.UserCode().stack_of_error(error))
        reason = source.summarise(error)
        if isinstance(error, SystemExit):
            reason = 'It exits here. Put the script\'s work under `if __name__ == "__main__":`.'
        raise JaxmemError(f"{failure}:{where}\n{reason}") from error
    finally:
        sys.argv = own_argv
