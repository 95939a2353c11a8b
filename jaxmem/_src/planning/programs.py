"""Put a plan in the place of a program that is run as it is, such as a train step."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence

from jaxmem._src import compat
from jaxmem._src.autodiff.substitute import substituted
from jaxmem._src.calls import reading, wrapping
from jaxmem._src.calls.arguments import Call
from jaxmem._src.calls.transforms import ValueAndGrad, find_parameters
from jaxmem._src.compat import FlatFunction, Indices
from jaxmem._src.errors import BudgetError, JaxmemError
from jaxmem._src.planning import ranking
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.plan import Solution, solve
from jaxmem._src.planning.problem import Problem
from jaxmem._src.rewrites.remedy import Remedy


def replacement_for(
    solution: Solution, remedies: Sequence[Remedy], saves_anyway: bool, is_guess: bool
) -> wrapping.Replacement:
    """It is jitted even if nothing is rewritten, because the budget holds only under `jit`.

    Args:
      is_guess: whether the user did not say `grad=False`. A function that could be a loss then
        gets its gradient planned too, if one is taken.
    """
    plan, chosen, problem = solution
    program = problem.program
    is_loss_like = reading.has_one_real_result(program) or reading.looks_like_loss_with_aux(program)
    may_be_loss = is_guess and is_loss_like

    def gradient_problem(perturbed: Indices) -> Problem:
        return dataclasses.replace(
            problem, transform=ValueAndGrad(perturbed), donated=(), call=None
        )

    @functools.cache
    def derivative(perturbed: Indices) -> FlatFunction:
        return (
            _planned_if_possible(gradient_problem(perturbed), remedies, saves_anyway)
            if may_be_loss
            else program
        )

    if not plan.remedies and (not may_be_loss or compat.uses_outer_refs(program.jaxpr)):
        return wrapping.replacement(program, program, plan, problem.donated)
    if (
        not plan.remedies
        and not problem.donated
        and problem.call
        and reading.has_one_real_result(program)
    ):
        limit = ranking.SMALLEST_SAVING if saves_anyway else problem.budget
        if _gradient_is_below(problem, problem.call, limit):
            return wrapping.Replacement(program, None, plan)  # as any loss that fits is left alone
    fn = substituted(program.jaxpr, chosen.rewrite.fn, derivative)
    return wrapping.replacement(program, fn, plan, problem.donated)


def _gradient_is_below(problem: Problem, call: Call, limit: int) -> bool:
    try:
        transform = ValueAndGrad(find_parameters(call, 0))
        return dataclasses.replace(problem, transform=transform).unchanged_peak <= limit
    except JaxmemError:  # it has none
        return False


def _planned_if_possible(
    problem: Problem, remedies: Sequence[Remedy], saves_anyway: bool
) -> FlatFunction:
    """The budget was met for the function itself, so a derivative that misses it is no error."""
    try:
        return solve(problem, remedies, saves_anyway).chosen.rewrite.fn
    except BudgetError as error:
        message = f"jaxmem: {problem.program.name} is differentiated after all. {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        least = problem.within(Allowance(error.smallest_bytes))
        return solve(least, remedies).chosen.rewrite.fn
    except JaxmemError:  # JAX itself will raise, or it wants only forward mode
        return problem.program
