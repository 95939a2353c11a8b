"""Put a plan in the place of a function: a loss, or a program that is run as it is."""

import functools

from jaxmem._src import compat
from jaxmem._src.autodiff.substitute import substituted
from jaxmem._src.calls import reading, wrapping
from jaxmem._src.compat import FlatFunction, Indices
from jaxmem._src.planning.derivatives import for_any_derivative, planned_gradient
from jaxmem._src.planning.plan import Solution


def for_loss(solution: Solution) -> wrapping.Replacement:
    plan, problem = solution.plan, solution.problem
    if not plan.remedies:
        return wrapping.Replacement(problem.program, None, plan, not problem.is_rewritable)
    return wrapping.replacement(problem.program, for_any_derivative(solution), plan, is_loss=True)


def for_program(solution: Solution, is_guess: bool) -> wrapping.Replacement:
    """Returns the replacement for a function whose budget is for one call, not for its gradient.

    It is jitted even if nothing is rewritten, because the budget holds only under `jit`.

    Args:
      is_guess: whether jaxmem only guessed that no gradient is taken. A function that could be a
        loss then gets its gradient planned too, if one is taken after all.
    """
    plan, program = solution.plan, solution.problem.program
    problem = solution.problem.with_program(program)
    is_loss_like = reading.has_one_real_result(program) or reading.looks_like_loss_with_aux(program)
    may_be_loss = is_guess and is_loss_like

    @functools.cache
    def derivative(perturbed: Indices) -> FlatFunction:
        return planned_gradient(problem, perturbed) if may_be_loss else program

    if not plan.remedies and (not may_be_loss or compat.uses_outer_refs(program.jaxpr)):
        return wrapping.replacement(program, program, plan, problem.donated)
    fn = substituted(program.jaxpr, solution.rewrite.fn, derivative)
    return wrapping.replacement(program, fn, plan, problem.donated)
