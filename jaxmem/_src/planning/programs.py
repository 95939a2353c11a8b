"""Put a plan in the place of a function: a loss, or a program that is run as it is."""

import functools
from collections.abc import Sequence

from jaxmem._src import compat
from jaxmem._src.autodiff.substitute import substituted
from jaxmem._src.calls import reading, wrapping
from jaxmem._src.compat import FlatFunction, Indices
from jaxmem._src.planning.derivatives import for_any_derivative, planned_gradient
from jaxmem._src.planning.plan import Solution
from jaxmem._src.rewrites.remedy import Remedy


def for_loss(
    solution: Solution, remedies: Sequence[Remedy], saves_anyway: bool
) -> wrapping.Replacement:
    plan, _, problem = solution
    if not plan.remedies:
        return wrapping.Replacement(problem.program, None, plan, not problem.is_rewritable)
    fn = for_any_derivative(solution, remedies, saves_anyway)
    return wrapping.replacement(problem.program, fn, plan, is_loss=True)


def for_program(
    solution: Solution, remedies: Sequence[Remedy], saves_anyway: bool, is_guess: bool
) -> wrapping.Replacement:
    """It is jitted even if nothing is rewritten, because the budget holds only under `jit`.

    Args:
      is_guess: whether the user did not say `grad=False`. A function that could be a loss then
        gets its gradient planned too, if one is taken.
    """
    plan, chosen, problem = solution.plan, solution.chosen, solution.problem.without_call()
    program = problem.program
    is_loss_like = reading.has_one_real_result(program) or reading.looks_like_loss_with_aux(program)
    may_be_loss = is_guess and is_loss_like

    @functools.cache
    def derivative(perturbed: Indices) -> FlatFunction:
        if may_be_loss:
            return planned_gradient(problem, perturbed, remedies, saves_anyway)
        return program

    if not plan.remedies and (not may_be_loss or compat.uses_outer_refs(program.jaxpr)):
        return wrapping.replacement(program, program, plan, problem.donated)
    fn = substituted(program.jaxpr, chosen.rewrite.fn, derivative)
    return wrapping.replacement(program, fn, plan, problem.donated)
