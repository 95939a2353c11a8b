"""Keep a planned loss right under derivatives that its plan was not made for."""

import dataclasses
import functools
import warnings

from jaxmem._src.autodiff import second_order
from jaxmem._src.autodiff.opaque import Derivative, call_opaquely
from jaxmem._src.calls.transforms import ValueAndGrad
from jaxmem._src.compat import Array, Arrays, FlatFunction, Indices
from jaxmem._src.errors import BudgetError, JaxmemError
from jaxmem._src.jaxprs.evaluate import retrace
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.plan import Solution, solve
from jaxmem._src.planning.problem import Problem


def for_any_derivative(solution: Solution) -> FlatFunction:
    """Returns the chosen rewrite as a function that can be differentiated by any of its inputs.

    A derivative that perturbs only a part of a set in `Rewrite.stacked` gets a plan of its own.
    """
    problem, rewrite = solution.problem.with_program(solution.problem.program), solution.rewrite
    program, count = problem.program, len(problem.program.output_avals)
    if not rewrite.remedies:
        return rewrite.fn

    def divides_a_stack(perturbed: Indices) -> bool:
        return any(0 < len(stack & {*perturbed}) < len(stack) for stack in rewrite.stacked)

    def check(first: Indices, second: Indices) -> None:
        if divides_a_stack(second) and not divides_a_stack(first):
            raise JaxmemError(
                f"A Python loop of {program.name} has been rolled into a scan, and a second "
                "derivative is taken by the parameters of only some of its passes. That could give "
                'NaN. Leave "roll-loop" out of the remedies, or shrink the outermost function.'
            )

    @functools.cache
    def derivative(perturbed: Indices) -> FlatFunction:
        if not divides_a_stack(inputs := tuple(i - count for i in perturbed if i >= count)):
            return lambda *results_and_inputs: [*results_and_inputs[:count]]
        fn = planned_gradient(problem, inputs)
        return lambda *results_and_inputs: [*fn(*results_and_inputs[count:])]

    def run(*args: Array) -> Arrays:
        inputs = second_order.with_whole_cotangents(program.jaxpr, args)
        if not rewrite.stacked:
            return rewrite.fn(*inputs)
        # The rewrite runs outside the opaque call, so its gradient is the one that XLA confirmed.
        results = rewrite.fn(*second_order.checked(inputs, check))
        passed_on = retrace(lambda *xs: xs[:count], program.output_avals + program.input_avals)
        return call_opaquely(passed_on, Derivative(for_inputs=derivative), *results, *args)

    return run


def planned_gradient(problem: Problem, perturbed: Indices) -> FlatFunction:
    """Returns the program, planned again for its gradient with respect to the `perturbed` inputs.

    The budget was not given for this gradient. So if it does not fit, we warn and take the smallest
    plan.
    """
    problem = dataclasses.replace(problem, transform=ValueAndGrad(perturbed), donated=())
    try:
        solution = solve(problem)
    except BudgetError as error:
        message = f"jaxmem: {problem.program.name} is differentiated after all. {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        solution = solve(
            problem.changing(allowance=Allowance(error.smallest_bytes), saves_anyway=False)
        )
    except JaxmemError:  # no reverse mode: JAX will raise, unless only forward mode is used
        return problem.program
    return for_any_derivative(solution)
