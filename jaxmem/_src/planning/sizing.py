"""The size at which one of jaxmem's own loops or maps fits its budget."""

import functools
from collections.abc import Callable

from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform, Vjp
from jaxmem._src.compat import FlatFunction, Indices, Jaxpr
from jaxmem._src.cost.device import Device
from jaxmem._src.errors import BudgetError
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.problem import Problem
from jaxmem._src.rewrites.remedy import Rewrite
from jaxmem._src.rewrites.sizes import Sizes
from jaxmem._src.sizes import format_budget, format_size

Build = Callable[[int], FlatFunction]  # from a size to the function that has it


def size_that_fits(
    problem: Problem, build: Build, sizes: Sizes, smallest: str, aim: int | None = None
) -> int:
    """Tries ever smaller sizes, and returns the first that needs at most `aim` bytes and fits.

    Args:
      smallest: a description of the least size, for the message of the `BudgetError`.
      aim: the peak to aim for, by default the budget. The least size only has to fit the budget.
    """
    aim = problem.budget if aim is None else aim
    at = functools.cache(lambda size: problem.cost(Rewrite(build(size))))
    for size in sizes.descending(lambda size: at(size).peak_bytes, aim):
        is_small = at(size).estimate.peak_bytes <= aim or size <= sizes.least
        if is_small and at(size).fits_when_compiled(problem.budget, unless_sure=True):
            return size
    name, least = problem.program.name, at(size).peak_bytes
    subject = f"The gradient of {name}" if problem.transform.parameters else name
    message = (
        f"{subject} does not fit in {format_size(problem.budget)}. With {smallest}, its arguments "
        f'and its results, it needs {format_size(least)}. Raise the budget to "'
        f'{format_budget(least)}" at least.'
    )
    raise BudgetError(message, problem.budget, least)


def batch_size(problem: Problem, build: Build, sizes: Sizes, smallest: str) -> int:
    """Returns a size that keeps the device busy, and uses at most half of the spare budget."""
    build = functools.cache(build)
    floor = problem.cost(Rewrite(build(sizes.least))).estimate.peak_bytes
    room = min(max(problem.budget - floor, 0) // 2, problem.device.working_set_bytes)
    return size_that_fits(problem, build, sizes._replace(fixed_bytes=floor), smallest, floor + room)


def part_of_program(
    name: str, jaxpr: Jaxpr, perturbed: Indices, budget: int, device: Device
) -> Problem:
    """Returns the problem for a loop or a map in a larger program. All results get cotangents."""
    transform = Vjp(perturbed) if perturbed else Transform()
    return Problem(Program.of_jaxpr(name, jaxpr), transform, device, Allowance(budget))
