"""What `shrink` adds to a BudgetError: why the batch stays whole, and what else to type."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from jaxmem._src.api import maps
from jaxmem._src.calls import tracing
from jaxmem._src.calls.arguments import Call
from jaxmem._src.compat import Arrays, PyTree
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.cost.graph import Value
from jaxmem._src.cost.holders import Titles, find_holders
from jaxmem._src.cost.shares import at_peak
from jaxmem._src.errors import BudgetError, JaxmemError
from jaxmem._src.jaxprs import source
from jaxmem._src.planning import choice
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports import cures, findings, hints, large_arguments
from jaxmem._src.reports.spelling import Spelling
from jaxmem._src.rewrites.tile import coupling
from jaxmem._src.rewrites.tile.coupling import Cause, Coupling
from jaxmem._src.rewrites.tile.remedy import TILE
from jaxmem._src.sizes import format_size

_REASONS = {
    Cause.WORKS_ACROSS_ROWS: "its {} works across them",
    Cause.REDUCES_ROWS: "it reduces over them, and each then needs the result",
    Cause.CUSTOM_RULE: "its custom derivative rule needs them all at once",
    Cause.RANDOM_DRAW: "only a partitionable threefry key, JAX's default, can draw a part",
    Cause.UNKNOWN_PRIMITIVE: "jaxmem cannot see whether its {} keeps them apart",
}


def explained(
    error: BudgetError, problem: Problem, call: Call, spelling: Spelling, is_guess: bool
) -> BudgetError:
    if finding := large_arguments.over_budget(problem):
        return BudgetError(f"{finding.message}\n{error}", error.budget_bytes, error.smallest_bytes)
    *lines, raising = str(error).splitlines()
    if TILE in problem.remedies:
        lines += _about_the_batch(problem, call, spelling.name)
    if problem.transform.parameters:
        lines += hints.about_the_value(problem) if is_guess else []
    lines += _cures(problem, spelling)
    return BudgetError("\n".join([*lines, raising]), error.budget_bytes, error.smallest_bytes)


def _cures(problem: Problem, spelling: Spelling) -> Iterator[str]:
    """Yields the cures that a report would show, now that no rewrite fits."""
    if not problem.is_runnable:
        return
    problem.unchanged.confirm()
    as_run, program = problem.unchanged, problem.program
    holders = find_holders(
        as_run.estimate, at_peak(as_run.estimate), as_run.peak_bytes, program, Titles()
    )
    options, found = cures.beside((), problem, holders, spelling, None)
    yield from (each.message for each in findings.accidental_broadcasts(program))
    yield from () if options else (each.message for each in found)
    for each in options:
        summary = each.summary.removeprefix("without jaxmem: ")
        yield f"This fits, in {format_size(each.peak_bytes or 0)} ({summary}):\n  {each.how}"
        yield from (f"  {reason}" for reason in each.reasons)


def _about_the_batch(problem: Problem, call: Call, name: str) -> Iterator[str]:
    program = problem.program
    found = coupling.find(program, problem.transform.parameters, problem.budget // 4)
    if not (found and _is_to_blame(found, problem)):
        return
    names = " and ".join(dict.fromkeys(program.input_names[i] for i in found.inputs))
    reason = _REASONS[found.cause].format(found.at.eqn.primitive.name)
    yield (
        f"The {found.rows:,} rows of {names} cannot be taken a few at a time. This line couples "
        f"them, because {reason}:{source.quote(found.at.stack(program.user))}"
    )
    if found.cause is Cause.UNKNOWN_PRIMITIVE:
        with contextlib.suppress(JaxmemError):  # the function may insist on its whole batch
            yield from _as_a_map(problem, call, found, name)


def _is_to_blame(found: Coupling, problem: Problem) -> bool:
    """Whether it would fit without the temporaries that have all the rows.

    The smallest plan may hold those as stacks of tiles, so the program as written is asked too.
    """

    def has_all_rows(value: Value) -> bool:
        is_temporary = value.node is not None and not value.is_output
        return is_temporary and found.rows in getattr(value.aval, "shape", ())

    def would_fit(needs: Estimate) -> bool:
        whole = sum(share.nbytes for share in at_peak(needs) if has_all_rows(share.value))
        return needs.peak_bytes - whole <= problem.budget < needs.peak_bytes

    smallest = choice.least(problem)[1].estimate
    return would_fit(smallest) or (problem.is_runnable and would_fit(problem.needs))


def _as_a_map(problem: Problem, call: Call, found: Coupling, name: str) -> Iterator[str]:
    """Yields advice to use `jaxmem.map` or `sum_map` over the rows, if a trial of that fits."""
    (args, kwargs), results = call.arguments, problem.program.output_avals
    positions: list[Any] = [call.owners[i] for i in found.inputs if i < len(call.arrays)]
    is_plain = not kwargs and all(hasattr(args[at], "shape") for at in positions)
    if not (is_plain and len(positions) == len(found.inputs) and len(results) == 1):
        return
    is_stacked = results[0].shape[:1] == (found.rows,)
    over_rows = maps.map if is_stacked else maps.sum_map

    def by_rows(size: int, *args: PyTree) -> PyTree:
        def of_one(row: Arrays) -> PyTree:
            batch = dict(zip(positions, (x[None] for x in row), strict=True))
            result = call.fn(*(batch.get(at, arg) for at, arg in enumerate(args)))
            return result[0] if is_stacked else result

        return over_rows(of_one, [args[at] for at in positions], batch_size=size)

    guess = max(int(found.rows * problem.budget / (4 * problem.unchanged_peak)), 1)
    for size in 2 ** (guess.bit_length() - 1), 1:
        program = tracing.trace(dataclasses.replace(call, fn=functools.partial(by_rows, size)))
        mapped = problem.with_program(program)
        if mapped.is_runnable and mapped.fits(mapped.unchanged, confirm=True):
            break
    else:
        return
    names = dict(zip(call.owners, call.argument_names(), strict=True))
    rows = {
        at: f"row[{k}][None]" if positions[1:] else "row[None]" for k, at in enumerate(positions)
    }
    spelled = ", ".join(rows.get(at) or names.get(at, repr(arg)) for at, arg in enumerate(args))
    xs = ", ".join(names[at] for at in positions)
    yield (
        f"If the rows are independent, this takes {format_size(mapped.unchanged_peak)}"
        f"{'' if is_stacked else '. It is their sum, so divide it for a mean'}:\n"
        f"  jaxmem.{over_rows.__name__}(lambda row: {name}({spelled}){'[0]' * is_stacked}, "
        f"{f'({xs})' if positions[1:] else xs}, batch_size={size})"
    )
