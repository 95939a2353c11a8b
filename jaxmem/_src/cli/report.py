"""`jaxmem report`: inspect the functions of a file or a module."""

import argparse
import contextlib
import functools
import os
import sys
from typing import Any

from jaxmem._src import progress
from jaxmem._src.cli import flags, loading, output, script
from jaxmem._src.errors import JaxmemError

_EPILOG = """\
examples:
  jaxmem report model.py                  every function f that has a sibling f_args
  jaxmem report model.py:loss --args 'f32[1000,3]' 'i32[1000]' --budget 2GiB
  jaxmem report model.py --device h100    will it fit on that card?
  jaxmem report my_package.fit:prior.log_prob --args 'f32[8]'

exit status: 0 fits, 2 wrong usage or could not load or trace, 3 over the budget
"""


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="report on the gradient's memory of functions in a file or a module",
        description="Report how much memory a gradient needs, who holds it and what cures it.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("target", metavar="MODULE_OR_FILE[:NAME]", help="NAME may be dotted: prior.log_prob")
    several = functools.partial(add, nargs="+")
    shapes = "shapes such as 'f32[1000,3]', or Python literals"
    several("--args", action="extend", metavar="ARG", help=shapes)
    positions = "the arguments to differentiate (default: 0)"
    several("--argnums", type=int, default=[0], metavar="N", help=positions)
    add("--has-aux", action="store_true", help="the function returns (value, aux)")
    guess = "whether to differentiate it (default: if it looks like a loss)"
    add("--grad", action=argparse.BooleanOptionalAction, help=guess)
    add("--device", metavar="NAME", help="a card that need not be here, such as a100-40gb")
    add("--measure", action="store_true", help="run the options that fit, and give their times")
    flags.add_common(parser)
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    flags.check_common(options)
    if options.device:  # XLA warns of each program that is too large, which the report says better
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # What the user's code prints must not end up in the JSON.
    with progress.shown(), contextlib.redirect_stdout(sys.stderr):
        place, name = loading.split_target(options.target)
        script.refuse_notebook(place)
        module = loading.load(place)
        # Imported late because it imports JAX, which the user's module may configure first.
        from jaxmem._src.cli import reporting

        reports, failures = reporting.inspect_all(module, place, name, options)
    # If one function fails, the others' reports are still printed. They are not written to the
    # output file, where they might replace a complete report.
    if reports and not (failures and options.output):
        output.write(reports, options.format, options.output)
    if failures:
        raise JaxmemError("\n\n".join(failures))
    return flags.EXIT_OVER_BUDGET if any(report.fits is False for report in reports) else 0
