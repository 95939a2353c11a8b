"""The one search over a size: the parameters in a pass, the rows in a batch, or the checkpoints."""

import dataclasses
import functools
from collections.abc import Iterator

from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform, Vjp
from jaxmem._src.compat import Indices, Jaxpr
from jaxmem._src.cost import xla
from jaxmem._src.cost.device import Device
from jaxmem._src.errors import BudgetError
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.problem import Candidate, Problem
from jaxmem._src.rewrites.remedy import Sizes, share_that_fits
from jaxmem._src.sizes import format_budget, format_size


def descend(problem: Problem, sizes: Sizes, aim: int) -> Iterator[Candidate]:
    """Ever smaller sizes from the largest. Each is the one that the last suggests for `aim` bytes.

    It starts large because fixed costs dominate at small sizes, and hide what each unit adds.
    """
    size = sizes.most
    while True:
        yield (candidate := problem.measure(dataclasses.replace(sizes.build(size), size=size)))
        if size <= sizes.least:
            return
        peak = candidate.peak_bytes  # XLA's, if the caller has asked for it meanwhile
        if sizes.bytes_each:
            smaller = size + (aim - peak) // sizes.bytes_each
        else:  # a quarter less at the least, since each size costs a trace
            smaller = min(int(size * share_that_fits(peak, sizes.fixed_bytes, aim)), size * 3 // 4)
        size = max(sizes.least, min(smaller, size - 1))


def size_that_fits(problem: Problem, sizes: Sizes, smallest: str, aim: int | None = None) -> int:
    """The first size on the way down that needs at most `aim` bytes.

    Args:
      smallest: the least size in words, for the `BudgetError`.
      aim: the default is the budget. The least size only has to fit the budget.
    """
    aim = problem.budget if aim is None else aim
    for candidate in descend(problem, sizes, aim):
        size = candidate.rewrite.size
        is_small = candidate.estimate.peak_bytes <= aim or size <= sizes.least
        if is_small and problem.fits_when_compiled(candidate, unless_sure=True):
            return size
    name, least = problem.program.name, candidate.peak_bytes
    subject = f"The gradient of {name}" if problem.transform.parameters else name
    message = (
        f"{subject} does not fit in {format_size(problem.budget)}. With {smallest}, its arguments "
        f'and its results, it needs {format_size(least)}. Raise the budget to "'
        f'{format_budget(least)}" at least.'
    )
    raise BudgetError(message, problem.budget, least)


def batch_size(problem: Problem, sizes: Sizes, smallest: str) -> int:
    """A size that keeps the device busy, and takes at most half of the room that there is."""
    sizes = dataclasses.replace(sizes, build=functools.cache(sizes.build))
    floor = problem.estimate(sizes.build(sizes.least)).peak_bytes
    room = min(max(problem.budget - floor, 0) // 2, problem.device.working_set_bytes)
    return size_that_fits(
        problem, dataclasses.replace(sizes, fixed_bytes=floor), smallest, floor + room
    )


_confirmer = xla.Confirmer()  # a loop or a map outside `jax.jit` is sized again on each call


def part_of_program(
    name: str, jaxpr: Jaxpr, perturbed: Indices, budget: int, device: Device
) -> Problem:
    """The problem of a loop or a map, whose results may all get cotangents."""
    transform = Vjp(perturbed) if perturbed else Transform()
    return Problem(
        Program.of_jaxpr(name, jaxpr), transform, device, Allowance(budget), confirmer=_confirmer
    )
