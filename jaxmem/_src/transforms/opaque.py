"""A call that JAX cannot split.

When JAX differentiates a scan, it hoists out whatever does not change from step to step. To do so
it will cut an inner loop in two and stack the values that pass between the halves, which is the
very memory that jaxmem set out to save. It cannot cut a primitive that it does not know.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad

from jaxmem._src import compat
from jaxmem._src.program import avals
from jaxmem._src.program.evaluate import FlatFunction, evaluate, retrace
from jaxmem._src.program.gradient import restricted
from jaxmem._src.transforms.linear import moving_among


def call_opaquely(fn: FlatFunction, *args: Any) -> list[Any]:
    """`fn(*args)`, where `fn` has no side effects and closes over no tracer."""
    return list(_opaque_call.bind(*args, jaxpr=retrace(fn, [jax.typeof(x) for x in args])))


def _run(*args: Any, jaxpr: compat.Jaxpr) -> list[Any]:
    return evaluate(jaxpr, *args)


def _abstract(*args: Any, jaxpr: compat.Jaxpr) -> tuple[list[compat.Aval], Any]:
    return [atom.aval for atom in jaxpr.outvars], jaxpr.effects


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: compat.Jaxpr) -> Any:
    """In the open, so that reverse mode can split it as usual."""
    moving = moving_among(tangents)
    along = restricted(lambda *args: evaluate(jaxpr, *args), primals, moving)
    outputs, pushed = jax.jvp(along, [primals[i] for i in moving], [tangents[i] for i in moving])
    return outputs, [t if avals.is_inexact(t) else ad.Zero(jax.typeof(t)) for t in pushed]


def _batched(
    args: Sequence[Any], axes: Sequence[Any], axis: compat.Axis, *, jaxpr: compat.Jaxpr
) -> Any:
    mapped = jax.vmap(
        lambda *args: evaluate(jaxpr, *args), tuple(axes), axis_name=axis.name, axis_size=axis.size
    )
    outputs = call_opaquely(mapped, *args)
    return outputs, [0] * len(outputs)


_opaque_call = core.Primitive("jaxmem_opaque_call")
_opaque_call.multiple_results = True
_opaque_call.def_effectful_abstract_eval(_abstract)
compat.register_expansion(_opaque_call, _run)
ad.primitive_jvps[_opaque_call] = _jvp
compat.register_batching(_opaque_call, _batched)


def tie(*args: Any) -> tuple[Any, ...]:
    """The same values, none of which JAX takes to be constant in a loop unless all are."""
    return tuple(_tie.bind(*args))


_tie = core.Primitive("jaxmem_tie")
_tie.multiple_results = True
_tie.def_abstract_eval(lambda *avals: avals)
compat.register_expansion(_tie, lambda *args: args)
compat.register_batching(_tie, lambda args, axes, _: (tie(*args), axes))
ad.primitive_jvps[_tie] = lambda primals, tangents: (tie(*primals), tangents)
ad.primitive_transposes[_tie] = lambda cotangents, *args: [
    ct if ad.is_undefined_primal(x) else None for x, ct in zip(args, cotangents, strict=True)
]
