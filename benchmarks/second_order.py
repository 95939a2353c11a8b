"""Second derivatives as `shrink` rewrites them, beside their cures by hand."""

import functools
from collections.abc import Iterator

import jaxmem
from benchmarks.measuring import (
    MIB,
    best_seconds,
    compile_call,
    compile_gradient,
    peak_mib,
    relative_error,
)
from benchmarks.subjects.second_order import PROGRAMS
from benchmarks.tables import ERROR, RATIO, TENTHS, TEXT, WHOLE, Row, benchmark


@benchmark(
    {"Program": TEXT, "Plain": WHOLE, "By hand": TENTHS, "Shrunk": TENTHS}
    | {"Run": RATIO, "Error": ERROR}
)
def second_order() -> Iterator[Row]:
    for name, (fn, is_loss, make_args, budget) in PROGRAMS.items():
        args, small = make_args(), jaxmem.shrink(fn, budget * MIB, grad=is_loss)
        ways = fn, functools.partial(fn, by_hand=True), small
        plain, hand, ours = ((compile_gradient if is_loss else compile_call)(f, args) for f in ways)
        seconds = best_seconds([ours, hand], args)
        error = relative_error(ours(*args), plain(*args))
        yield name, *map(peak_mib, (plain, hand, ours)), seconds[0] / seconds[1], error
