"""`jaxmem report`: inspect the functions of a file or a module."""

import argparse
import contextlib
import sys
from typing import Any

from jaxmem._src.cli import loading, output, shapes, targets
from jaxmem._src.cli.activity import showing_progress
from jaxmem._src.diagnosis.inspect import inspect_call
from jaxmem._src.diagnosis.options import FunctionSpelling
from jaxmem._src.diagnosis.report import Report
from jaxmem._src.errors import JaxmemError
from jaxmem._src.memory import device
from jaxmem._src.program.arguments import Call
from jaxmem._src.sizes import parse_size

EXIT_OVER_BUDGET = 3

_EPILOG = """\
examples:
  jaxmem report model.py                  every function f that has a sibling f_args
  jaxmem report model.py:loss --args 'f32[1000,3]' 'i32[1000]' --budget 2GiB
  jaxmem report my_package.fit:prior.log_prob --args 'f32[8]'

exit status: 0 fits, 2 wrong usage or could not load or trace, 3 over the budget
"""
# The library's errors name its keywords. Here the same things are flags.
_FLAGS = {
    "has_aux=True": "--has-aux",
    "grad=False": "--no-grad",
    "grad=True": "--grad",
    "with argnums": "with --argnums",
}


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
    add(
        "--args",
        nargs="+",
        action="extend",
        metavar="ARG",
        help="shapes such as 'f32[1000,3]', or Python literals",
    )
    add(
        "--argnums",
        nargs="+",
        type=int,
        default=[0],
        metavar="N",
        help="the arguments to differentiate (default: 0)",
    )
    add("--has-aux", action="store_true", help="the function returns (value, aux)")
    add(
        "--grad",
        action=argparse.BooleanOptionalAction,
        help="whether to differentiate it (default: unless it is a gradient)",
    )
    add("--budget", metavar="SIZE", help="such as 2GiB or 50%% (default: 80%% of the device)")
    add("--confirm", action="store_true", help="also compile, for XLA's own figure")
    add("--format", choices=output.FORMATS, default="text")
    add("-o", "--output", metavar="FILE", help="write the report there")
    add("--debug", action="store_true", help="show tracebacks")
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    # Mistakes in the flags come out before the slow part. The device is not touched yet, since the
    # user's module may want to configure it.
    if options.budget is not None:
        parse_size(options.budget, capacity=lambda: sys.maxsize)
    given = None if options.args is None else tuple(map(shapes.parse, options.args))
    output.check_writable(options.output)

    reports, failures = [], []
    # What the user's code prints must not end up in the JSON.
    with showing_progress(), contextlib.redirect_stdout(sys.stderr):
        place, name = loading.split_target(options.target)
        module = loading.load(place)
        for target in targets.select(module, place, name, shapes.abstract(given)):
            try:
                reports.append(_inspect(target, options))
            except JaxmemError as error:
                if options.debug:
                    raise
                failures.append(_with_flags(str(error)))
    # One function's failure does not hide the others' reports, but it must not replace a full file.
    if reports and not (failures and options.output):
        output.write(reports, options.format, options.output)
    if failures:
        raise JaxmemError("\n\n".join(failures))
    return EXIT_OVER_BUDGET if any(report.fits is False for report in reports) else 0


def _inspect(target: targets.Target, options: argparse.Namespace) -> Report:
    args = target.make_args()
    if "numpyro" in sys.modules and options.grad is not False:
        from jaxmem._src.inference import inspect, subjects

        if targets.is_algorithm(target.fn) or subjects.is_model(target.fn, args):
            return inspect.inspect(target.fn, args, budget=options.budget, confirm=options.confirm)
    argnums = options.argnums[0] if len(options.argnums) == 1 else tuple(options.argnums)
    return inspect_call(
        Call.of(target.fn, args, {}, target.name),
        FunctionSpelling(target.name, argnums, options.has_aux),
        options.grad,
        donate_argnums=(),
        budget=device.budget_bytes(options.budget),
        confirm=options.confirm,
    )


def _with_flags(message: str) -> str:
    for keyword, flag in _FLAGS.items():
        message = message.replace(keyword, flag)
    return message
