"""Decide whether to plan for a function's gradient, or for the function as it is."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxmem._src import compat
from jaxmem._src.calls.arguments import Argnums, Call
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Equation, Jaxpr, Literal
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.source import Stack

_MOST_EQUATIONS_SEARCHED = 2000  # the limit on a search for the user's lines or a function's name


def is_loss(call: Call, program: Program, argnums: Argnums, has_aux: bool) -> bool:
    """The guess for `grad=None`: whether the function is a loss."""
    if has_aux or argnums != 0:
        return True
    if not has_one_real_result(program) or not has_parameters(call):
        return False
    if ends_with_derivative(program.jaxpr, 0) or _updates_by_gradient(program):
        return False
    # A scalar with a derivative in it is a loss with a gradient penalty, or the like.
    return not program.output_avals[0].shape or not holds_backward_pass(program)


def has_one_real_result(program: Program) -> bool:
    results = program.result_avals
    return len(results) == 1 and jax.dtypes.issubdtype(results[0].dtype, jnp.floating)


def has_parameters(call: Call) -> bool:
    return any(
        avals.is_inexact(x) for x, at in zip(call.arrays, call.owners, strict=True) if at == 0
    )


def looks_like_loss_with_aux(program: Program) -> bool:
    parts, first = program.outputs.children, program.result_avals[:1]
    is_pair = (
        len(parts) == 2 and parts[0].size == 1 and issubclass(program.outputs.kind, tuple | list)
    )
    is_loss = is_pair and not first[0].shape and jax.dtypes.issubdtype(first[0].dtype, jnp.floating)
    return is_loss and not holds_backward_pass(program)


def _updates_by_gradient(program: Program) -> bool:
    """Whether the program stores in its arguments an array that depends on a backward pass."""
    if not (updated := program.jaxpr.outvars[program.outputs.size :]):
        return False
    backward_equations, reached = walk.Tally(_is_backward), set[int]()
    for eqn in program.jaxpr.eqns:
        if backward_equations.within(eqn) or not reached.isdisjoint(map(id, eqn.invars)):
            reached.update(map(id, eqn.outvars))
    return not reached.isdisjoint(map(id, updated))


def holds_backward_pass(program: Program) -> bool:
    return any(_is_backward(found.eqn) for found in walk.equations(program.jaxpr))


def _is_backward(eqn: Equation) -> bool:
    return compat.is_transposed(eqn.source_info.name_stack)


def ends_with_derivative(jaxpr: Jaxpr, index: int) -> bool:
    """Whether this output is itself a gradient or a Jacobian."""
    output = jaxpr.outvars[index]
    for eqn in reversed(jaxpr.eqns):
        if isinstance(output, Literal) or output not in eqn.outvars:
            continue
        if _is_backward(eqn) or compat.is_part_of_jacobian(eqn):
            return True
        if eqn.primitive.name == "jit":
            return ends_with_derivative(walk.inner_jaxprs(eqn)[0], eqn.outvars.index(output))
        if eqn.primitive.name not in ("transpose", "reshape", "convert_element_type", "add_any"):
            break
        output = eqn.invars[0]
    return False


def own_donations(program: Program) -> list[int]:
    """Returns the indices of the inputs that the function's own `jax.jit` donates."""
    donated = {
        id(var)
        for eqn in program.jaxpr.eqns
        for var, is_donated in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
        if is_donated
    }
    return [index for index, var in enumerate(program.jaxpr.invars) if id(var) in donated]


def has_users_lines(program: Program) -> bool:
    return any(_stacks(program))


def outermost_function(program: Program, callers: Stack) -> str | None:
    """Returns the name of the outermost user function in the program, leaving out `callers`."""
    frames = (frame for stack in _stacks(program) for frame in reversed(stack))
    names = (frame.function for frame in frames if frame not in callers)
    return next(filter(str.isidentifier, names), None)


def _stacks(program: Program) -> Iterator[Stack]:
    located = itertools.islice(walk.equations(program.jaxpr), _MOST_EQUATIONS_SEARCHED)
    return (each.stack(program.user) for each in located)
