"""Custom derivative rules as jaxprs, and tangents that may be symbolic zeros."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Equation, FlatFunction, Indices, Jaxpr, Pushed
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import avals, dependence, primitives, walk
from jaxmem._src.jaxprs.evaluate import bind, evaluate, restricted, retrace
from jaxmem._src.jaxprs.source import summarise

Jvp = Callable[[Jaxpr, Indices], tuple[Jaxpr, Indices]]


class RuleFailed(JaxmemError):
    """A custom derivative rule raised an error while jaxmem traced it.

    Some rules do so when given a tangent for an operand that the program never perturbs.
    """


def perturbed_among(tangents: Arrays) -> Indices:
    zeros = SymbolicZero, ad.Zero
    return tuple(
        i for i, t in enumerate(tangents) if not isinstance(t, zeros) and avals.is_inexact(t)
    )


def jvp_with_zeros(
    jaxpr: Jaxpr, primals: Arrays, tangents: Mapping[int, Array], jvp: Jvp = compat.jvp_jaxpr
) -> tuple[list[Array], dict[int, Array]]:
    """As `jax.jvp`, but only the inputs and outputs that are perturbed have a tangent."""
    perturbed, count = tuple(sorted(tangents)), len(jaxpr.outvars)
    pushed, nonzero_outputs = jvp(jaxpr, perturbed)
    given = (compat.as_varying_as(tangents[i], jax.typeof(primals[i])) for i in perturbed)
    results = evaluate(pushed, *primals, *given)
    pairs = zip(nonzero_outputs, results[count:], strict=True)
    return results[:count], {k: tangent for k, tangent in pairs if avals.is_inexact(tangent)}


def pull_back(
    fn: FlatFunction, args: Arrays, perturbed: Indices, cotangents: compat.Cotangents
) -> list[Array]:
    """As `jax.vjp`, but only the outputs that have a cotangent are differentiated."""

    def wanted(*point: Array) -> dict[int, Array]:
        outputs = restricted(fn, args, perturbed)(*point)
        return {k: outputs[k] for k in cotangents}

    return list(jax.vjp(wanted, *(args[i] for i in perturbed))[1](cotangents))


def float_operands(eqn: Equation) -> tuple[int, ...]:
    return tuple(i for i, atom in enumerate(eqn.invars) if avals.is_inexact(atom.aval))


def float_results(eqn: Equation) -> tuple[int, ...]:
    return tuple(k for k, var in enumerate(eqn.outvars) if avals.is_inexact(var.aval))


def trace_rule(eqn: Equation, perturbed: Sequence[int], unused: Indices = ()) -> Jaxpr:
    """Returns the derivative rule of a custom call, traced to one jaxpr.

    For a `custom_jvp`, it maps the operands and the tangents of the perturbed operands to the
    results and the tangents of the floating results. For a `custom_vjp`, it maps the operands and
    the cotangents of the floating results to the results and the cotangents of the perturbed
    operands, and it ignores the cotangents of the `unused` results.
    """
    count, floats = len(eqn.invars), float_results(eqn)
    call, types = functools.partial(bind, eqn), [atom.aval for atom in eqn.invars]

    def push(*args: Array) -> Arrays:
        point = [args[i] for i in perturbed]
        outputs, pushed = jax.jvp(restricted(call, args[:count], perturbed), point, [*args[count:]])
        return [*outputs, *filter(avals.is_inexact, pushed)]

    def used(*args: Array) -> Arrays:
        return [jax.lax.stop_gradient(x) if k in unused else x for k, x in enumerate(call(*args))]

    def pull(*args: Array) -> Arrays:
        outputs, pullback = vjp_of_floats(used, args[:count], perturbed)
        return [*outputs, *pullback([*args[count:]])]

    try:
        if eqn.primitive.name == "custom_jvp_call":
            return retrace(push, types + [types[i].to_tangent_aval() for i in perturbed])
        return retrace(pull, types + [eqn.outvars[k].aval for k in floats])
    except JaxmemError:
        raise
    except Exception as error:
        raise RuleFailed(f"a custom derivative rule raised {summarise(error)}") from error


def vjp_of_floats(fn: FlatFunction, args: Arrays, perturbed: Sequence[int]) -> tuple[Arrays, Any]:
    """All the outputs, and the pullback from the floating ones to the perturbed inputs."""

    def floats(*point: Array) -> tuple[Arrays, Arrays]:
        outputs = restricted(fn, args, perturbed)(*point)
        return [*filter(avals.is_inexact, outputs)], outputs

    _, pullback, outputs = jax.vjp(floats, *(args[i] for i in perturbed), has_aux=True)
    return outputs, pullback


def holds_custom_vjp(eqn: Equation) -> bool:
    return any(found.eqn.primitive.name == "custom_vjp_call" for found in walk.equations_of(eqn))


def is_solver(eqn: Equation) -> bool:
    """Whether it is a `custom_vjp` with `symbolic_zeros=True` around a `while_loop`.

    Such a rule sees which operands are perturbed, and must not be traced just to look at it. JAX
    remembers only the last structure of its residuals, so a trace with other operands perturbed
    would break the user's own gradient afterwards.
    """
    asks = eqn.primitive.name == "custom_vjp_call" and eqn.params["symbolic_zeros"]
    return bool(asks and walk.find(eqn.params["call_jaxpr"], "while"))


def may_be_nonlinear(eqn: Equation) -> bool:
    """Whether it is a `custom_vjp` that may give another gradient if its cotangent comes in parts.

    A rule that clips or normalises its cotangent does. The rule of a library's solver is linear up
    to its tolerance. Any other rule is taken to be nonlinear unless its jaxpr is plainly linear.
    """
    if eqn.primitive.name != "custom_vjp_call" or compat.is_librarys_solver(eqn):
        return False
    if is_solver(eqn):
        return True
    try:
        rule = trace_rule(eqn, differentiable_operands(eqn))
    except RuleFailed:
        return True
    cotangents = dependence.marks_at(range(len(eqn.invars), len(rule.invars)), len(rule.invars))
    steps = dependence.Dependence().equations(rule, cotangents)
    return not all(_is_linear(step, operands) for step, operands in steps if any(operands))


def differentiable_operands(eqn: Equation) -> Indices:
    """Returns the indices of the floating operands, except those that a custom call closes over."""
    closed_over = eqn.params["num_consts"] if eqn.primitive.name in primitives.CUSTOM_CALLS else 0
    return tuple(i for i in float_operands(eqn) if i >= closed_over)


def _is_linear(eqn: Equation, operands: dependence.Marks) -> bool:
    name = eqn.primitive.name
    if name in ("add", "add_any", "sub"):
        return all(operands)
    if name in ("mul", "dot_general", "conv_general_dilated"):
        return not all(operands)
    if name == "div":
        return not operands[1]
    if name in primitives.TRANSPARENT:  # what is inside it is looked at too
        return True
    if name in ("eq", "ne", "is_finite"):  # as in `nan_to_num`, which leaves numbers as they are
        return True
    keeps_floats = len(float_results(eqn)) == len(eqn.outvars)
    return keeps_floats and compat.is_transposable(eqn.primitive) and not name.startswith("custom_")


def with_zeros(outputs: Arrays, tangents: Mapping[int, Array], zero: Any = SymbolicZero) -> Pushed:
    """What a JVP rule returns: the outputs, and their tangents with symbolic zeros in the gaps."""
    types = (jax.typeof(output).to_tangent_aval() for output in outputs)
    return [*outputs], [tangents.get(k, zero(aval)) for k, aval in enumerate(types)]


def jvp_of(fn: FlatFunction, primals: Arrays, tangents: Arrays, zero: Any = SymbolicZero) -> Pushed:
    """The JVP rule that differentiates `fn`."""
    given = {i: tangents[i] for i in perturbed_among(tangents)}
    return with_zeros(*jvp_with_zeros(retrace(fn, avals.of(primals)), primals, given), zero)
