"""A custom derivative rule as a jaxpr."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.program import avals
from jaxmem._src.program.evaluate import bind, retrace
from jaxmem._src.program.gradient import restricted


def float_operands(eqn: Equation) -> tuple[int, ...]:
    return tuple(i for i, atom in enumerate(eqn.invars) if avals.is_inexact(atom.aval))


def float_results(eqn: Equation) -> tuple[int, ...]:
    return tuple(k for k, var in enumerate(eqn.outvars) if avals.is_inexact(var.aval))


def trace_jvp(eqn: Equation, moving: Sequence[int]) -> Jaxpr:
    """From the operands and the `moving` ones' tangents to the results and the floats' tangents."""
    count = len(eqn.invars)

    def push(*args: Any) -> list[Any]:
        call = restricted(lambda *operands: bind(eqn, *operands), args[:count], moving)
        outputs, tangents = jax.jvp(call, [args[i] for i in moving], list(args[count:]))
        return [*outputs, *filter(avals.is_inexact, tangents)]

    operands = [atom.aval for atom in eqn.invars]
    return retrace(push, operands + [operands[i].to_tangent_aval() for i in moving])


def trace_vjp(eqn: Equation, moving: Sequence[int]) -> Jaxpr:
    """From the operands and the floats' cotangents to the results and the `moving` ones'."""
    count, floats = len(eqn.invars), float_results(eqn)

    def pull(*args: Any) -> list[Any]:
        def call(*point: Any) -> tuple[list[Any], list[Any]]:
            outputs = restricted(lambda *operands: bind(eqn, *operands), args[:count], moving)(
                *point
            )
            return [outputs[k] for k in floats], outputs

        _, pullback, outputs = jax.vjp(call, *(args[i] for i in moving), has_aux=True)
        return [*outputs, *pullback(list(args[count:]))]

    return retrace(pull, [atom.aval for atom in (*eqn.invars, *(eqn.outvars[k] for k in floats))])


def with_zeros(outputs: Sequence[Any], of_floats: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """What a `custom_jvp` rule returns, from the outputs and the tangents of the floats."""
    pushed = iter(of_floats)
    return list(outputs), [
        next(pushed) if avals.is_inexact(aval) else SymbolicZero(aval.to_tangent_aval())
        for aval in map(jax.typeof, outputs)
    ]
