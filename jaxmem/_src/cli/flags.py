"""The flags and the exit status that the commands share."""

import argparse
import sys

from jaxmem._src.cli import output
from jaxmem._src.sizes import parse_size

EXIT_OVER_BUDGET = 3


def add_common(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--budget", metavar="SIZE", help="such as 2GiB or 50%% (default: 80%% of the device)")
    confirm = "whether to compile, for XLA's own figure (default: unless it surely fits)"
    add("--confirm", action=argparse.BooleanOptionalAction, help=confirm)
    add("--format", choices=output.FORMATS, help="default: text, or as the output file's suffix")
    add("-o", "--output", metavar="FILE", help="write the report there")
    add("--debug", action="store_true", help="show tracebacks")


def check_common(options: argparse.Namespace, default_format: str = "text") -> None:
    """Checks the shared flags before any slow work, and fills in the output's path and format.

    It does not import JAX, which the user's code may want to configure first.
    """
    if options.budget is not None:
        parse_size(options.budget, capacity=lambda: sys.maxsize)
    options.output = output.check_writable(options.output)
    suffix = (options.output or "").rpartition(".")[2].lower()
    default = "text" if options.output else default_format
    options.format = options.format or (suffix if suffix in output.FORMATS else default)


def add_for_guard(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shrink", action="store_true", help="apply the fix, instead of stopping")
    add("--watch", action="store_true", help="also report what grows over time")
    add_common(parser)
