"""Give a rewritten function a custom rule of the same kind as the call that it replaces."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaxmem._src import compat
from jaxmem._src.autodiff import custom
from jaxmem._src.compat import Array, Arrays, Equation, FlatFunction, Indices, Jaxpr, Pushed, PyTree
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import avals, rules, walk
from jaxmem._src.jaxprs.evaluate import (
    evaluate,
    function_of,
    retrace,
)


def with_rule(
    eqn: Equation,
    fn: FlatFunction,
    derivative: Callable[[Indices], FlatFunction],
    is_aligned: bool = False,
    unused: Indices = (),
) -> FlatFunction:
    """Returns `fn` as a `custom_jvp` or a `custom_vjp` function, whichever `eqn` is.

    `fn` takes the operands of `eqn`, and may take further integer operands after them.

    Args:
      derivative: takes the indices of the perturbed operands, and returns the rule in the form that
        `rules.trace_rule` gives. For a `custom_vjp` that is its forward and backward pass together.
      is_aligned: whether to use `custom.aligned`. That is needed if `fn` and its rule may put the
        axis of a `vmap` in different places.
      unused: the results of a `custom_vjp` whose cotangents `derivative` ignores.
    """
    derivative, count = functools.cache(derivative), len(eqn.outvars)
    floats = rules.float_results(eqn)

    def aligned(results: Arrays, args: Arrays) -> Arrays:
        return custom.aligned(results, args) if is_aligned else results

    def jvp(primals: Arrays, tangents: Arrays) -> Pushed:
        perturbed = rules.perturbed_among(tangents)
        results = derivative(perturbed)(*primals, *(tangents[i] for i in perturbed))
        return rules.with_zeros(results[:count], dict(zip(floats, results[count:], strict=True)))

    def widened(perturbed: Indices) -> Indices:
        """Returns all the operands that the rule can differentiate, if it lets us ask for those.

        JAX remembers only the latest structure of residuals, so that must not depend on which
        operands are perturbed. A solver's own rule does depend on them.
        """
        if not rules.is_solver(eqn):
            with contextlib.suppress(JaxmemError):
                derivative(
                    every := tuple(sorted({*rules.differentiable_operands(eqn), *perturbed}))
                )
                return every
        return perturbed

    def forward(*primals: CustomVJPPrimal) -> tuple[Arrays, PyTree]:
        args = [primal.value for primal in primals]
        perturbed = widened(tuple(i for i in rules.float_operands(eqn) if primals[i].perturbed))
        shapes = jax.eval_shape(lambda: fn(*args))
        seeds = [jnp.zeros_like(shapes[k]) for k in floats]
        first, rest = _in_two_passes(
            retrace(derivative(perturbed), avals.of([*args, *seeds])), len(args), count
        )
        results = first(*args)
        return aligned(results[:count], args), (
            results[count:],
            _Backward(rest, perturbed, len(args)),
        )

    def backward(residuals: PyTree, cotangents: Arrays) -> tuple[Array, ...]:
        if not all(isinstance(cotangents[k], SymbolicZero) for k in unused):
            raise JaxmemError("a custom_vjp has a result that does not follow the tiles")
        seeds = [
            compat.zeros_like_aval(ct.aval) if isinstance(ct, SymbolicZero) else ct
            for ct in (cotangents[k] for k in floats)
        ]
        saved, own = residuals
        pulled = dict(zip(own.perturbed, own.run(*saved, *seeds), strict=True))
        return (*map(pulled.get, range(own.operands)),)

    if eqn.primitive.name == "custom_vjp_call":
        with_vjp = jax.custom_vjp(lambda *args: aligned(fn(*args), args))
        with_vjp.defvjp(forward, backward, symbolic_zeros=True)
        return with_vjp
    if is_aligned:
        return custom.custom_jvp(lambda *args: fn(*args), jvp)
    with_jvp = jax.custom_jvp(lambda *args: fn(*args))
    with_jvp.defjvp(jvp, symbolic_zeros=True)
    return with_jvp


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Backward:
    run: FlatFunction
    perturbed: Indices
    operands: int


def _in_two_passes(rule: Jaxpr, operands: int, results: int) -> tuple[FlatFunction, FlatFunction]:
    """Splits a `custom_vjp`'s rule, so that its backward pass need not compute the results again.

    The first function gives the results and then the residuals. The second takes those residuals
    and the results' cotangents.
    """
    inputs, seeds = [*rule.constvars, *rule.invars[:operands]], rule.invars[operands:]
    if any(eqn.effects for eqn in rule.eqns):  # refs tie the equations together unseen

        def whole(*args: Array) -> Arrays:
            zeros = (compat.zeros_like_aval(var.aval) for var in seeds)
            return [*evaluate(rule, *args, *zeros)[:results], *args]

        return whole, lambda *args: evaluate(rule, *args)[results:]
    first = walk.live_equations(rule.eqns, rule.outvars[:results])
    early = {*map(id, first)}
    rest = [eqn for eqn in rule.eqns if id(eqn) not in early]
    read = [*walk.free_variables(rest), *walk.variables(rule.outvars[results:])]
    made = {*seeds, *(var for eqn in rest for var in eqn.outvars)}
    saved = [var for var in dict.fromkeys(read) if var not in made]
    forward = function_of(first, inputs, [*rule.outvars[:results], *saved])
    return functools.partial(forward, *compat.consts_of(rule)), function_of(
        rest, [*saved, *seeds], rule.outvars[results:]
    )
