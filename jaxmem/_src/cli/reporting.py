"""Inspect what `jaxmem report` has found in a module."""

import argparse
import dataclasses
import sys
from types import ModuleType

from jaxmem._src.calls.arguments import Call
from jaxmem._src.cli import shapes, targets
from jaxmem._src.cost.device import check_target
from jaxmem._src.errors import JaxmemError
from jaxmem._src.reports.inspect import inspect_call
from jaxmem._src.reports.report import Report
from jaxmem._src.reports.spelling import Spelling

# The library's messages name keyword arguments. This maps them to the command's flags.
_FLAGS = {
    "has_aux=True": "--has-aux",
    "grad=False": "--no-grad",
    "grad=True": "--grad",
    "with argnums": "with --argnums",
    "Pass argnums": "Pass --argnums",
}


def inspect_all(
    module: ModuleType, place: str, name: str | None, options: argparse.Namespace
) -> tuple[list[Report], list[str]]:
    """Returns the reports, and an error message for each function that could not be inspected."""
    check_target(options.device)
    given = None if options.args is None else tuple(map(shapes.parse, options.args))
    reports, failures = [], []
    for target in targets.select(module, place, name, given):
        try:
            reports.append(_inspect(target, options))
        except JaxmemError as error:
            if options.debug:
                raise
            failures.append(_with_flags(str(error)))
    return reports, failures


def _inspect(target: targets.Selected, options: argparse.Namespace) -> Report:
    args = target.make_args()
    if "numpyro" in sys.modules and options.grad is not False:
        from jaxmem._src.numpyro import inspect, subjects

        if targets.is_algorithm(target.fn) or subjects.is_model(target.fn, args):
            chosen = {
                name: getattr(options, name) for name in ("budget", "confirm", "device", "measure")
            }
            return inspect.inspect(target.fn, args, **chosen)
    argnums = options.argnums[0] if len(options.argnums) == 1 else tuple(options.argnums)
    call = Call.of(target.fn, args, {}, target.name)
    spelling = Spelling(
        target.name, argnums, options.has_aux, options.grad, (), options.device, options.measure
    )
    report = inspect_call(call, spelling, options.budget, options.confirm)
    return dataclasses.replace(report, notes=tuple(map(_with_flags, report.notes)))


def _with_flags(message: str) -> str:
    for keyword, flag in _FLAGS.items():
        message = message.replace(keyword, flag)
    return message
