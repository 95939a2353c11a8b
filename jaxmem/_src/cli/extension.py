"""`%load_ext jaxmem` and `%jaxmem`: guard each later cell. Only IPython imports this file."""

import argparse
import contextlib
import shlex
import sys
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

from jaxmem._src.cli import flags, importing
from jaxmem._src.errors import JaxmemError

_ending: dict[Any, contextlib.ExitStack] = {}  # for each shell, what takes its guard away


def load_ipython_extension(shell: Any) -> None:
    def jaxmem(line: str) -> None:
        if line.partition("#")[0].strip() == "off":
            unload_ipython_extension(shell)
        else:
            _begin(shell, _options(line))

    jaxmem.__doc__ = _parser().format_help()
    shell.register_magic_function(jaxmem, "line")
    shell.user_ns.setdefault("jaxmem", sys.modules["jaxmem"])  # a report's lines call it
    jaxmem("")


def unload_ipython_extension(shell: Any) -> None:
    _ending.pop(shell, contextlib.ExitStack()).close()


def _parser() -> argparse.ArgumentParser:
    description = "Stop or shrink each JAX program that would not fit. `%jaxmem off` ends that."
    parser = MagicArgumentParser("%jaxmem", description=description)
    flags.add_for_guard(parser)
    return parser


def _options(line: str) -> argparse.Namespace:
    try:
        options = _parser().parse_args(shlex.split(line, comments=True))
        flags.check_common(options, default_format="html")
    except (JaxmemError, ValueError) as error:
        raise UsageError(str(error)) from None
    return options


def _begin(shell: Any, options: argparse.Namespace) -> None:
    unload_ipython_extension(shell)
    ending = _ending[shell] = contextlib.ExitStack()

    def install() -> None:
        if _ending.get(shell) is ending:
            from jaxmem._src.cli import cell_guard

            ending.enter_context(cell_guard.guarding_cells(shell, options))

    importing.after_jax(install)
