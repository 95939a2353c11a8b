"""Run a script as Python would, and end as Python would."""

import builtins
import importlib.machinery
import os
import runpy
import sys
import types
from collections.abc import Iterator, Sequence

from jaxmem._src.errors import JaxmemError


def check(script: str, is_module: bool) -> None:
    if not is_module and not os.path.isfile(script):
        if os.path.isdir(script):
            raise JaxmemError(f"{script} is a folder. Name a Python file in it.")
        raise JaxmemError(f"{script} does not exist.")
    refuse_notebook(script)


def refuse_notebook(file: str) -> None:
    if file.lower().endswith(".ipynb"):
        raise JaxmemError(
            f"{file} is a notebook. Put the line `%load_ext jaxmem` into its first cell, which "
            "guards all the later ones. `%jaxmem --shrink` then takes the flags of jaxmem run."
        )


def execute(script: str, arguments: Sequence[str], is_module: bool) -> None:
    sys.argv = [script, *arguments]
    first = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    sys.path[: 0 if sys.flags.safe_path else 1] = [first]
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
        return
    # Not `runpy.run_path`, which takes `__main__` away before threads and exit handlers are done.
    path = os.path.abspath(script)
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))


def exit_status(error: BaseException | None) -> int:
    """Returns the exit status of a script that `error` ended, and prints what Python would."""
    if error is None or (isinstance(error, SystemExit) and error.code is None):
        return 0
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return error.code
        print(error.code, file=sys.stderr)
        return 1
    # Drop from the traceback the frames that start the script, and those that guard its calls.
    here = os.path.dirname(__file__)
    ours = here, os.path.join(os.path.dirname(here), "guard"), "<frozen runpy"
    traceback = None
    for step in reversed([*_steps(error.__traceback__)]):
        if not step.tb_frame.f_code.co_filename.startswith(ours):
            step.tb_next, traceback = traceback, step
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _steps(traceback: types.TracebackType | None) -> Iterator[types.TracebackType]:
    while traceback:
        yield traceback
        traceback = traceback.tb_next
