"""The size at which one of jaxmem's own loops or maps fits its budget."""

import functools
from collections.abc import Callable

from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform, Vjp
from jaxmem._src.compat import FlatFunction, Indices
from jaxmem._src.cost.device import Device
from jaxmem._src.errors import BudgetError
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.hosts import least_budget
from jaxmem._src.planning.problem import Problem
from jaxmem._src.rewrites.sizes import Sizes
from jaxmem._src.sizes import Budget, format_budget, format_need, format_size


def size_that_fits(
    program: Program,
    perturbed: Indices,
    budget: Budget | None,
    device: Device,
    build: Callable[[int], FlatFunction],
    sizes: Sizes,
    smallest: str,
) -> int:
    """Tries ever smaller sizes, and returns the first at which the loop or the map fits.

    A number of checkpoints, whose `sizes.bytes_each` is known, may use the whole budget. A batch
    uses what keeps the device busy, and at most half of what the least batch leaves of the budget.

    Args:
      perturbed: the inputs that are differentiated. All the results then get cotangents.
      build: takes a size, and returns the function that stands in for `program`.
      smallest: a description of the least size, for the message of the `BudgetError`.
    """
    transform = Vjp(perturbed) if perturbed else Transform()
    limit = least_budget(program.name, program.input_avals, device.budget_bytes(budget))
    problem, aim = Problem(program, transform, device, Allowance(limit)), limit
    at = functools.cache(lambda size: Candidate(problem.start.with_function(build(size))))
    if not sizes.bytes_each:
        sizes = sizes._replace(fixed_bytes=(floor := at(sizes.least).estimate.peak_bytes))
        aim = floor + min(max(limit - floor, 0) // 2, device.working_set_bytes)
    for size in sizes.descending(lambda size: at(size).peak_bytes, aim):
        is_small = at(size).estimate.peak_bytes <= aim or size <= sizes.least
        if is_small and (at(size).upper_bound <= limit or problem.fits(at(size), confirm=True)):
            return size
    subject = f"The gradient of {program.name}" if perturbed else program.name
    least = at(size).peak_bytes
    message = (
        f"{subject} does not fit in {format_size(limit)}. With {smallest}, its arguments and its "
        f"results, it needs {format_need(least, limit)}. "
        f'Raise the budget to "{format_budget(least)}" at least.'
    )
    raise BudgetError(message, limit, least)
