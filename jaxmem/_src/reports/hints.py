"""Hints for when the guess for `grad` may be wrong, or `jax.jit` is needed."""

from jaxmem._src import compat
from jaxmem._src.calls import reading
from jaxmem._src.calls.arguments import Call
from jaxmem._src.calls.tracing import Program
from jaxmem._src.cost.eager import eagerly
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.planning.problem import Problem
from jaxmem._src.sizes import format_size


def about_reading(call: Call, program: Program) -> list[str]:
    """Returns a note on how to ask for the gradient, if the function may be a loss after all."""
    if reading.looks_like_loss_with_aux(program):
        return ["If it returns (value, aux), pass has_aux=True for the gradient of the value."]
    if reading.has_one_real_result(program) and not reading.has_parameters(call):
        return [
            "Its first argument holds no floats, so no gradient is counted. Pass argnums for one."
        ]
    return []


def about_the_value(problem: Problem) -> list[str]:
    """Returns a note that suggests `grad=False`, for a gradient that is over the budget."""
    if problem.start.value_needs.peak_bytes > problem.budget:
        return ["The value alone is over the budget. If no gradient is taken, pass grad=False."]
    return (
        ["If no gradient is taken, pass grad=False."]
        if problem.program.output_avals[0].shape
        else []
    )


def about_no_jit(problem: Problem) -> list[str]:
    """Returns a note if a program that fits under `jax.jit` would be over the budget without it."""
    jaxpr, call = problem.unchanged.jaxpr, problem.call
    if call and compat.is_jitted(call.fn) and not problem.transform.parameters:
        return []
    if (
        walk.Tally(avals.bytes_made)(jaxpr) + problem.needs.peak_bytes <= problem.budget
        or problem.unchanged.needs_compiler
    ):
        return []
    if (peak := eagerly(jaxpr, problem.device).peak_bytes) <= problem.budget:
        return []
    size = format_size(problem.allowance.peak(peak))
    return [f"That holds under jax.jit. Without it, the call needs about {size}, which is over."]
