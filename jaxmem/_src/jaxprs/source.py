"""Which lines are the user's, and where an equation or an exception comes from."""

import functools
import linecache
import os
import re
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from jaxmem._src import compat
from jaxmem._src.compat import Traceback
from jaxmem._src.jaxprs.scopes import Site

_OWN_FOLDER = str(Path(__file__).parents[2]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# PyTensor, and so PyMC, runs the code that it generates from temporary files with no suffix.
_GENERATED = re.compile(re.escape(os.path.join(tempfile.gettempdir(), "tmp")) + r"\w{8}")
_PLUMBING = "jax", "jaxlib", "jaxtyping", "numpyro"  # NumPyro's work is named by site instead
_INSTALL_FOLDERS = ("site-packages", "dist-packages")
# Never the user's, even when checked out from source or when the inspected function is theirs.
_FRAMEWORKS = frozenset(
    "jax jaxlib numpyro funsor flax equinox optax diffrax blackjax haiku jaxtyping chex".split()
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{_cell_of(self.file) or os.path.basename(self.file)}:{self.line}"

    @property
    def text(self) -> str:
        """The source line, or "" where there is no source."""
        return linecache.getline(self.file, self.line).strip()


def _cell_of(file: str) -> str | None:
    """Returns "In[3]" for the code of a notebook's cell, and None for any other file."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    label = shell and shell.compile.format_code_name(file)
    return label[1] if label else None


Stack = tuple[Frame, ...]  # innermost first


class UserCode:
    """Tells the user's frames from those of libraries.

    Installed packages are libraries, but for the one that the inspected function comes from.

    Args:
      otherwise: the stack to return for tracebacks that have none of the user's frames.
    """

    def __init__(self, module: str = "", otherwise: Stack = ()) -> None:
        self._otherwise = otherwise
        self._package = module.partition(".")[0]
        self._stacks: dict[Traceback, Stack] = {}
        self.owns = functools.cache(self._owns)

    def stack(self, *tracebacks: Traceback) -> Stack:
        """The user's frames in tracebacks that are given innermost first.

        JAX cuts a traceback where a trace begins, so an equation needs those of its callers too.
        """
        frames: list[Frame] = []
        for each in tracebacks:
            if isinstance(each, Site):
                statement = self.stack(*each.tracebacks)
                frames = [*(frame for frame in frames if frame not in statement), *statement]
                continue
            if each not in self._stacks:
                self._stacks[each] = self._select(compat.code_locations(each))
            frames += self._stacks[each]
        return tuple(dict.fromkeys(frames)) or self._otherwise

    def owns_function(self, fn: Any) -> bool:
        while isinstance(fn, functools.partial):
            fn = fn.func
        code = getattr(fn, "__code__", None)
        return code is None or self.owns(code.co_filename)

    def current_stack(self) -> Stack:
        return self._select((f.f_code, line) for f, line in traceback.walk_stack(sys._getframe()))

    def stack_of_error(self, error: BaseException) -> Stack:
        """The user's frames where `error` was raised, or where its cause was traced."""
        seen: BaseException | None = error
        while seen is not None:
            steps = [(f.f_code, line) for f, line in traceback.walk_tb(seen.__traceback__)]
            if stack := self._select(reversed(steps)):
                return stack
            seen = seen.__cause__
        return ()

    def _select(self, locations: Iterable[tuple[Any, int]]) -> Stack:
        return tuple(
            Frame(code.co_filename, line, code.co_name)
            for code, line in locations
            # Methods that `dataclasses` generates have the file "<string>", as `python -c` does.
            if self.owns(code.co_filename) and not code.co_qualname.startswith("__create_fn__")
        )

    def _owns(self, file: str) -> bool:
        if os.path.basename(file).removesuffix(".exe") == "jaxmem":  # the command's launcher
            return False
        if file.startswith((_OWN_FOLDER, "<frozen", "<@beartype", *_framework_folders())):
            return False
        if _GENERATED.fullmatch(file):
            return False
        parts = Path(file).parts
        for folder in _INSTALL_FOLDERS:
            if folder in parts:
                return parts[parts.index(folder) + 1].removesuffix(".py") == self._package
        return not file.startswith(_STANDARD_LIBRARY)


def is_library(file: str) -> bool:
    """Whether code that is not the user's is worth naming: it is not JAX's, ours or Python's."""
    parts = Path(file).parts
    is_installed = not set(parts).isdisjoint(_INSTALL_FOLDERS)
    return is_installed and not is_own(file) and set(parts).isdisjoint(_PLUMBING)


def is_own(file: str) -> bool:
    return file.startswith(_OWN_FOLDER)


def module_of(fn: Callable[..., Any]) -> str:
    while hasattr(fn, "func"):  # a partial
        fn = fn.func
    return str(getattr(fn, "__module__", ""))


def _framework_folders() -> list[str]:
    modules = (sys.modules.get(name) for name in _FRAMEWORKS)
    return [folder + os.sep for module in modules for folder in getattr(module, "__path__", ())]


def summarise(error: BaseException) -> str:
    """An exception's type and first paragraph."""
    paragraph = str(error).strip().partition("\n\n")[0]
    if not paragraph and (frames := traceback.extract_tb(error.__traceback__)):
        paragraph = f"{frames[-1].line}, in {frames[-1].name}"  # a bare `assert` says nothing else
    return f"{type(error).__name__}: {paragraph}".removesuffix(": ")


def place(stack: Stack) -> str:
    """Returns the innermost frame's file and line, such as "model.py:12", for use in a sentence."""
    return str(stack[0]) if stack else "a line of library code"


def quote(stack: Stack) -> str:
    """The innermost line with its text, on an indented line of its own."""
    return f"\n  {stack[0]}  {stack[0].text}".rstrip() if stack else ""
