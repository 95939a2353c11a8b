"""Plan the backward pass of a loss as a program of its own, at the price of a second forward pass.

In that program custom rules and inner derivatives are ordinary equations. So the remedies for
differentiated programs reach a loop in a `custom_vjp` or a solver, and those of a gradient penalty.
"""

import dataclasses
import functools
from typing import Any

from jaxmem._src import compat
from jaxmem._src.autodiff.opaque import Derivative, call_opaquely, mapped_first
from jaxmem._src.autodiff.recompute import as_differentiated
from jaxmem._src.autodiff.rewriter import is_users_rule
from jaxmem._src.autodiff.solvers import has_scan_in_solver
from jaxmem._src.autodiff.substitute import substituted
from jaxmem._src.autodiff.transpose import custom_transpose
from jaxmem._src.calls import reading
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import Array, Arrays, Cotangents, FlatFunction, Indices, Jaxpr
from jaxmem._src.jaxprs import effects, walk
from jaxmem._src.jaxprs.evaluate import as_function, evaluate, input_avals, retrace
from jaxmem._src.jaxprs.rules import may_be_nonlinear, pull_back
from jaxmem._src.rewrites.checkpoint_loop.reversal import in_both_modes
from jaxmem._src.rewrites.remedy import Goal, Proposal, Proposals, Remedy, Role
from jaxmem._src.rewrites.steps import Rewrite, Stage, Step, Steps

_ACTION = "whole-gradient"


def propose(start: Stage, goal: Goal) -> Proposals:
    program, transform = start.program, start.transform
    if not transform.parameters or transform.values != 1 or not goal.steps_for:
        return
    is_hidden = (
        walk.find(program.jaxpr, "custom_vjp_call")
        or reading.holds_backward_pass(program)
        or has_scan_in_solver(program.jaxpr)
    )
    if is_hidden and not effects.describe_first(program.jaxpr, program.user):
        whole = start.once(_as_a_program)
        if not effects.describe_first(whole.original.jaxpr, program.user):  # in a backward rule
            yield from (Proposal((Step(_ACTION, steps),)) for steps in goal.steps_for(whole))


def _as_a_program(start: Stage) -> Stage:
    """Its inputs are those of the loss and a cotangent. It gives the outputs and the gradients."""
    program, parameters = start.program, start.transform.parameters
    forwards = as_differentiated(program.jaxpr, parameters)

    def both(*args: Array) -> Arrays:
        *inputs, cotangent = args
        return [
            *evaluate(forwards, *inputs),
            *pull_back(program, inputs, parameters, {0: cotangent}),
        ]

    jaxpr = retrace(both, [*program.input_avals, program.output_avals[0].to_tangent_aval()])
    whole = dataclasses.replace(
        program, jaxpr=jaxpr, input_names=[*program.input_names, "cotangent"]
    )
    return Stage(whole, Transform(), start.device, (), start.remedies, Rewrite(whole))


def apply(start: Stage, steps: Steps) -> Rewrite:
    loss, parameters = start.program.jaxpr, start.transform.parameters
    plain = start.once(_as_a_program)
    stage = plain.apply(tuple(Step(*step) for step in steps[0].params))
    count, types = len(loss.outvars), input_avals(plain.original.jaxpr)

    def value(jaxpr: Jaxpr, *args: Array) -> Arrays:
        return evaluate(jaxpr, *args, compat.zeros_like_aval(types[-1]))[:count]

    def gradients(jaxpr: Jaxpr, *args: Array) -> Arrays:
        return evaluate(jaxpr, *args)[count:]

    def small(part: Any, inputs: Any) -> FlatFunction:
        """Returns that part of the rewritten program, with the derivatives of the plain one."""
        jaxpr = compat.without_dead_code(
            retrace(functools.partial(part, stage.program.jaxpr), inputs)
        )
        derivative = Derivative(for_inputs=lambda _: functools.partial(part, plain.original.jaxpr))
        return functools.partial(call_opaquely, jaxpr, derivative)

    forwards, backwards = small(value, types[:-1]), small(gradients, types)

    def forward(args: Arrays, perturbed: Indices, nonzero_outputs: Indices) -> Any:
        is_planned = {*perturbed} <= {*parameters}

        def backward(known: Arrays, cotangents: Cotangents) -> Arrays:
            if not is_planned or [*cotangents] != [0]:
                return pull_back(as_function(loss), known, perturbed, cotangents)
            found = dict(zip(parameters, backwards(*known, cotangents[0]), strict=True))
            return [found[i] for i in perturbed]

        fn = forwards if is_planned else as_function(as_differentiated(loss, perturbed))
        return fn(*args), [], backward

    fn = transposable = custom_transpose(loss, forward, in_both_modes)
    users_rules = [eqn for eqn, _ in walk.equations(loss) if is_users_rule(eqn)]
    if any(map(may_be_nonlinear, users_rules)):
        # Under a `vmap` such a rule has to see the sum over the batch, so the plan is not used.
        fn = mapped_first(loss, lambda own: transposable if own is loss else as_function(own))
    elif not users_rules:  # a rule's forward pass need not give the value of its function
        fn = substituted(loss, forwards, lambda perturbed: transposable)
    own = stage.rewrite
    details = *own.details, "the backward pass computes the loss again"
    return Rewrite(fn, own.summary, details, remedies=own.remedies, micro_batch=own.micro_batch)


WHOLE_GRADIENT = Remedy(
    "checkpoint-loop", _ACTION, propose, apply, lambda start, goal: False, Role.ALONE
)
