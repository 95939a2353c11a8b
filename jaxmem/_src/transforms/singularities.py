"""Keep forward mode finite wherever reverse mode is.

Take a loop that starts from a constant zero and takes its square root. Reverse mode finds an
infinite derivative for that constant and drops it. Forward mode multiplies the infinity by the
constant's zero tangent, and the NaN spreads to the whole gradient. So at each operation that has
such a singularity, an element that does not move is made to contribute nothing.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, mlir

from jaxmem._src import compat
from jaxmem._src.compat import Equation
from jaxmem._src.program import avals
from jaxmem._src.program.evaluate import Rewriter, bind
from jaxmem._src.program.gradient import restricted
from jaxmem._src.transforms.linear import has_reversal

_SINGULAR = frozenset(
    "sqrt rsqrt cbrt log log2 log1p pow div asin acos acosh atanh atan2 erf_inv lgamma digamma "
    "igamma igammac".split()
)


class GuardSingularities(Rewriter):
    def is_target(self, eqn: Equation) -> bool:
        name = eqn.primitive.name
        if has_reversal(eqn):
            return True
        if name == "integer_pow":
            return bool(eqn.params["y"] < 0)
        if name not in _SINGULAR or not avals.is_inexact(eqn.outvars[0].aval):
            return False
        return not (name == "div" and isinstance(eqn.invars[1], core.Literal))

    def replace(self, eqn: Equation, *args: Any) -> Sequence[Any]:
        if has_reversal(eqn):  # forward mode needs no checkpoints, and has to guard what is inside
            return self.function(eqn.params["call_jaxpr"])(*args)

        def operation(*args: Any) -> Any:
            return bind(eqn, *args)[0]

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            terms = []
            for index, tangent in enumerate(tangents):
                if not isinstance(tangent, SymbolicZero) and avals.is_inexact(tangent):
                    along_one = restricted(operation, primals, [index])
                    _, term = jax.jvp(along_one, [primals[index]], [tangent])
                    terms.append(_clear_nan.bind(term, jnp.broadcast_to(tangent, term.shape)))
            result = operation(*primals)
            return result, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)

        guarded = jax.custom_jvp(operation)
        guarded.defjvp(rule, symbolic_zeros=True)
        return [guarded(*args)]


def _cleared(term: Any, tangent: Any) -> Any:
    return jnp.where(jnp.isnan(term) & (tangent == 0), jnp.zeros_like(term), term)


def _cleared_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return jax.jvp(
        lambda term: _cleared(term, primals[1]), [primals[0]], [ad.instantiate_zeros(tangents[0])]
    )


def _cleared_batched(args: Sequence[Any], axes: Sequence[Any], axis: compat.Axis) -> Any:
    if all(i is None for i in axes):
        return _clear_nan.bind(*args), None
    leading = [
        x[None] if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(args, axes, strict=True)
    ]
    return _clear_nan.bind(*jnp.broadcast_arrays(*leading)), 0


# A primitive, because JAX has to take it for linear should a guard be differentiated in reverse.
_clear_nan = core.Primitive("jaxmem_clear_nan")
_clear_nan.def_impl(_cleared)
_clear_nan.def_abstract_eval(lambda term, tangent: term)
mlir.register_lowering(_clear_nan, mlir.lower_fun(_cleared, multiple_results=False))
ad.primitive_jvps[_clear_nan] = _cleared_jvp
ad.primitive_transposes[_clear_nan] = lambda cotangent, term, tangent: [cotangent, None]
compat.register_batching(_clear_nan, _cleared_batched)
