"""Name the causes of a program's memory use. Their cures are measured in `options.py`."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxmem._src import compat
from jaxmem._src.calls.tracing import Program
from jaxmem._src.cost import holders
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.cost.shares import Share, at_peak, forward_order_of, nodes_in, of_results
from jaxmem._src.cost.xla import Confirmed
from jaxmem._src.jaxprs import avals, primitives, scopes, walk
from jaxmem._src.jaxprs.limit import MANY_EQUATIONS
from jaxmem._src.jaxprs.source import Stack, UserCode, place
from jaxmem._src.reports import broadcasts, libraries, unrolled
from jaxmem._src.reports.contents import Finding
from jaxmem._src.sizes import MIB, format_size, plural

# The findings that a rewrite may cure.
CURABLE = ("loop-residuals", "while-not-reversible", "unrolled-loop", "large-intermediate")

_LARGE = 16 * MIB
_LARGE_CONSTANT = 8 * MIB
_HUGE_CONSTANT = 128 * MIB
_LARGE_SHARE = 0.2  # this share of the peak counts as large
_MUCH_MORE = 1.2
_MOST_OF_A_KIND = 3
_IN_PLACE_OF = {
    "triangle": 'jaxmem.pairwise_sum(term, xs, pairs="i<=j"), or with "i<j"',
    "pairs": "jaxmem.pairwise_sum(term, xs, ys)",
    "sum": "jaxmem.sum_map(term, xs), or as jaxmem.map to keep each result",
    "recurrence": "jaxmem.scan(step, carry, xs)",
}


class _Peak(NamedTuple):
    program: Program
    estimate: Estimate
    budget: int  # the budget if the program fits, and otherwise zero
    shares: list[Share]
    figures: Estimate | Confirmed  # the figures whose peak `shares` divides up

    def matters(self, nbytes: int, times_the_data: int) -> bool:
        """Whether `nbytes` is a large share of the peak, and deserves a finding.

        It does if the program is over its budget, or if it is large beside the arguments and
        results (`times_the_data` times their size) or beside the budget.
        """
        peak = self.figures.peak_bytes
        if nbytes < _LARGE_SHARE * peak:
            return False
        data = peak - self.figures.temp_bytes
        large = max(_LARGE, min(times_the_data * data, self.budget / 4))
        return peak > self.budget or nbytes >= large


def diagnose(
    program: Program,
    estimate: Estimate,
    shares: list[Share],
    figures: Estimate | Confirmed,
    budget: int,
    fits: bool,
) -> list[Finding]:
    at = _Peak(program, estimate, budget * fits, shares, figures)
    mistakes = list(accidental_broadcasts(program))
    found = [*mistakes, *_loop_residuals(at), *_unrolled_loops(at), *_stacked_outputs(at)]
    if not mistakes:  # an accidental broadcast already explains the large arrays
        found += _large_intermediates(at, explained=bool(found))
    return [*found, *_large_constants(at)]


def irreversible_loops(program: Program, loops: Sequence[walk.Located]) -> Iterator[Finding]:
    names = {loop.stack(program.user): scopes.loop_name(loop.eqn) for loop in loops}
    for stack, name in names.items():
        cause = f"the while_loop at {place(stack)} has no fixed length"
        cure = "write it as a scan of fixed length"
        if name == "fori_loop":
            cause = f"a bound of the fori_loop at {place(stack)} is traced"
            cure = "make its bounds Python ints"
        message = f"Reverse mode raises an error, because {cause}. Use jaxmem.{name}, or {cure}."
        yield Finding("while-not-reversible", message, None, stack)


def accidental_broadcasts(program: Program) -> Iterator[Finding]:
    stacks: dict[Stack, broadcasts.Accident] = {}
    for accident in broadcasts.find(program.jaxpr):
        stacks.setdefault(accident.where.stack(program.user), accident)
    for stack, (_, column, result) in list(stacks.items())[:_MOST_OF_A_KIND]:
        message = (
            f"At {place(stack)} an array of shape {column.shape} meets one of shape "
            f"{result.shape[-1:]}, which makes {avals.describe(result)}: every row is paired with "
            "every other. If rows were meant to match one to one, the result is wrong as well as "
            "large. Drop the extra axis with .squeeze(-1)."
        )
        yield Finding("accidental-broadcast", message, avals.nbytes(result), stack)


def _loop_residuals(at: _Peak) -> Iterator[Finding]:
    kept = [share for share in at.shares if share.is_loop_residual]
    if not at.matters(sum(share.nbytes for share in kept), times_the_data=2):
        return
    user = at.program.user
    loops = holders.group([_from_its_loop(share, user) for share in kept], user)
    twice = _differentiated_again(at)
    lines = dict.fromkeys(loop.stack[:1] for loop in loops if loop.stack[:1] in twice)
    for line in [*lines][:_MOST_OF_A_KIND]:
        own = [loop for loop in loops if loop.stack[:1] == line]
        nbytes = holders.total_of(own)
        message = (
            f"The loop at {place(line)} is differentiated {twice[line]}. Each derivative keeps "
            f"every step of it, and of the derivative before: {format_size(nbytes)} in all."
        )
        yield Finding("loop-residuals", message, nbytes, own[0].stack)
    for loop in loops[:_MOST_OF_A_KIND]:
        if loop.bytes >= loops[0].bytes / 4 and loop.stack[:1] not in twice:
            copies = f", in each of its {loop.count} runs" if loop.count > 1 else ""
            message = (
                f"The gradient keeps every step of the loop at {place(loop.stack)}{copies}, until "
                f"it has gone back through them: {format_size(loop.bytes)} in all."
            )
            yield Finding("loop-residuals", message, loop.bytes, loop.stack)


def _from_its_loop(share: Share, user: UserCode) -> Share:
    """Leaves out the loops around the user's own, such as a solver's, which are not to blame."""
    loop = share.saved_by
    if loop in share.trail and loop and loop.origin.where.stack(user):
        return dataclasses.replace(share, trail=share.trail[share.trail.index(loop) :])
    return share


def _differentiated_again(at: _Peak) -> dict[Stack, str]:
    """Maps each line that is differentiated more than once to how often, in words.

    It goes by loops and products, since JAX's rules for others, such as `cumprod`, call `jax.jvp`.
    """
    orders: dict[Stack, int] = {}
    for node, trail in nodes_in(at.estimate.main):
        is_telling = node.op == "scan" or node.op in primitives.PRODUCTS
        if is_telling and (order := forward_order_of(node, trail)) > 1:
            line = holders.stack_of(node, trail, at.program.user)[:1]
            orders[line] = max(order, orders.get(line, 0))
    return {line: "twice" if order == 2 else f"{order} times" for line, order in orders.items()}


def _unrolled_loops(at: _Peak) -> Iterator[Finding]:
    loose = [share for share in at.shares if not share.stacked_by]
    lines = holders.group(loose, at.program.user)
    for loop in unrolled.find(at.program)[:_MOST_OF_A_KIND]:
        held = sum(line.bytes for line in lines if loop.lines.intersection(line.stack))
        costs = []
        if loop.equations >= MANY_EQUATIONS:
            costs.append(f"XLA has {plural(loop.equations, 'operation')} to compile")
        if at.matters(held, times_the_data=8):
            costs.append(f"the arrays add up to {format_size(held)}")
        if costs:
            message = (
                f"Tracing unrolls the Python loop at {loop.head} into {loop.repeats:,} copies of "
                f"its body: {', and '.join(costs)}. Written as {_IN_PLACE_OF[loop.pattern]}, "
                "its body is compiled once."
            )
            yield Finding("unrolled-loop", message, held, (loop.head,))


def _large_intermediates(at: _Peak, explained: bool) -> Iterator[Finding]:
    loose = [s for s in at.shares if not (s.is_loop_residual or (explained and s.is_zero_fill))]
    if not loose or not at.matters(sum(share.nbytes for share in loose), times_the_data=8):
        return
    largest = max(loose, key=lambda share: share.nbytes)
    if explained and largest.nbytes < at.figures.peak_bytes / 20:
        return
    stack = holders.stack_of(largest.value.node, largest.trail, at.program.user)
    steps = math.prod(loop.origin.eqn.params["length"] for loop in largest.stacked_by)
    own = min(steps * avals.nbytes(largest.value.aval), largest.nbytes)
    size = format_size(own)
    if largest.nbytes > _MUCH_MORE * own:
        size += f", or {format_size(largest.nbytes)} with XLA's working copies"
    alike = sum(share.nbytes == largest.nbytes for share in loose)
    others = f", and {alike:,} arrays of that size are held at once" if alike > 1 else ""
    times = _differentiated_again(at).get(stack[:1])
    sentences = (
        f"At {place(stack)}, {holders.describe(largest)} takes {size}{others}.",
        libraries.about(largest, loose)
        # XLA may give a loop's carry to the line that made its first value.
        or libraries.about(largest, at_peak(at.estimate))
        or _origin_of_shape(largest, at.program),
        times and f"That line is differentiated {times}, and each derivative keeps its own arrays.",
    )
    message = " ".join(filter(None, sentences))
    yield Finding("large-intermediate", message, alike * largest.nbytes, stack)


def _origin_of_shape(share: Share, program: Program) -> str:
    if share.stacked_by:
        return "A loop stacks it, one row in each step."
    shape = share.value.aval.shape
    inputs = zip(program.input_names, program.input_avals, strict=False)
    shapes = {
        aval.shape: name
        for name, aval in inputs
        if aval.shape and name.isidentifier() and name != compat.NAMELESS
    }
    rows = {each[0]: name for each, name in shapes.items()}
    if len(shape) < 2 or shape[0] != max(shape) or shape[0] not in rows:
        return ""
    each_row = f"each of the {shape[0]:,} rows of {rows[shape[0]]}"
    if share.is_carry and len(shape) > 2 and shape[1:] in shapes:
        return f"That is an array as large as {shapes[shape[1:]]} for {each_row}."
    return f"That is {plural(math.prod(shape[1:]), 'number')} for {each_row}."


def _stacked_outputs(at: _Peak) -> Iterator[Finding]:
    if len(at.estimate.main.graph.outputs) != len(at.program.output_avals):
        return  # the estimate's outputs are those of the gradient, not the function's own
    stacks = {k: share for k, share in of_results(at.estimate).items() if share.stacked_by}
    total = sum(share.nbytes for share in stacks.values())
    if not total or not at.matters(total, times_the_data=8):
        return
    index, largest = max(stacks.items(), key=lambda item: item[1].nbytes)
    loop = largest.stacked_by[0]
    stack = holders.stack_of(loop, (), at.program.user)
    steps, name = loop.origin.eqn.params["length"], scopes.loop_name(loop.origin.eqn)
    own = sum(share.nbytes for share in stacks.values() if share.stacked_by[0] is loop)
    path = at.program.result_paths().get(index, "an updated argument")
    sentences = (
        f"The {name} at {place(stack)} returns {format_size(own / steps)} from each of its "
        f"{plural(steps, 'step')}: {format_size(own)} in all.",
        f"The largest part is {path}." if len(stacks) > 1 else "",
        "No rewrite makes a result smaller.",
        libraries.about(largest, [*stacks.values()]),
    )
    yield Finding("stacked-outputs", " ".join(filter(None, sentences)), own, stack)


def _large_constants(at: _Peak) -> Iterator[Finding]:
    total = at.estimate.constant_bytes
    is_much = total >= max(_LARGE_CONSTANT, _LARGE_SHARE * at.figures.peak_bytes)
    if is_much or total >= _HUGE_CONSTANT:
        largest = max(at.estimate.constants, key=lambda value: value.nbytes)
        stack = holders.first_use(largest, at.program.user)
        message = (
            f"{at.program.name} closes over {format_size(total)} of arrays, such as the "
            f"{avals.describe(largest.aval)} used at {place(stack)}. JAX may copy them into the "
            "compiled program, which costs memory and compile time. Pass them as arguments."
        )
        yield Finding("large-constant", message, total, stack)
