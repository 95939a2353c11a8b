"""A `custom_jvp` whose function and rule put the axis of a `vmap` in the same place.

JAX takes that for granted. If it maps a jitted function and differentiates it afterwards, it reads
the rule's results as if they were laid out like the function's: a scan and a loop that fills an
array are not, and the gradient is then an error or, where two axes have one length, wrong.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from jaxmem._src import compat
from jaxmem._src.program import avals
from jaxmem._src.program.evaluate import FlatFunction

Rule = Callable[[Sequence[Any], Sequence[Any]], tuple[Sequence[Any], Sequence[Any]]]


def custom_jvp(
    fn: FlatFunction, rule: Rule, *, maps_integers: bool = False, keeps_axes: bool = False
) -> FlatFunction:
    """`fn`, with a rule that takes symbolic zeros.

    Under a `vmap` that maps an input or has a name, every result that can have a tangent is mapped,
    along its first axis.

    Args:
      maps_integers: the other results too. Needed if the rule may map one that `fn` does not.
      keeps_axes: along whichever axis it is, which saves a copy. Only if the rule calls `fn`.
    """

    def aligned(results: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        (witness,) = _witness.bind(*inputs)
        align = functools.partial(_aligned.bind, keeps_axes=keeps_axes)
        return [
            (align(x, witness) if maps_integers or avals.is_inexact(x) else align(x))[0]
            for x in results
        ]

    def aligned_rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        results, pushed = rule(primals, tangents)  # JAX lays each tangent out like its result
        return aligned(results, primals), list(pushed)

    custom = jax.custom_jvp(functools.wraps(fn)(lambda *args: aligned(fn(*args), args)))
    custom.defjvp(aligned_rule, symbolic_zeros=True)
    return custom


def _witness_batched(args: Sequence[Any], axes: Sequence[Any], axis: compat.Axis) -> Any:
    return [lax.broadcast(_witness.bind(*args)[0], (axis.size,))], [0]


def _aligned_batched(
    args: Sequence[Any], axes: Sequence[Any], axis: compat.Axis, *, keeps_axes: bool
) -> Any:
    (x, *witness), place = args, axes[0]
    if place is None and any(i is not None for i in axes):
        x, place = lax.broadcast(x, (axis.size,)), 0
    elif place is not None and not keeps_axes:
        x, place = jnp.moveaxis(x, place, 0), 0
    return _aligned.bind(x, *witness, keeps_axes=keeps_axes), [place]


def _no_tangent(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    (witness,) = _witness.bind(*primals)
    return [witness], [ad.Zero(jax.typeof(witness).to_tangent_aval())]


# A flag that is mapped wherever the other primitives of this package map their results.
_witness = core.Primitive("jaxmem_witness")
_witness.multiple_results = True
_witness.def_abstract_eval(lambda *args: [jax.typeof(np.True_)])
compat.register_expansion(_witness, lambda *args: [jnp.ones((), bool)])
compat.register_batching(_witness, _witness_batched)
ad.primitive_jvps[_witness] = _no_tangent
ad.primitive_transposes[_witness] = lambda cotangents, *args: [None] * len(args)

# Its first operand, mapped along the first axis if that or a witness is mapped.
_aligned = core.Primitive("jaxmem_aligned")
_aligned.multiple_results = True
_aligned.def_abstract_eval(lambda x, *witness, keeps_axes: [x])
compat.register_expansion(_aligned, lambda x, *witness, keeps_axes: [x])
compat.register_batching(_aligned, _aligned_batched)
ad.primitive_jvps[_aligned] = lambda primals, tangents, **params: (
    _aligned.bind(*primals, **params),
    tangents[:1],
)
ad.primitive_transposes[_aligned] = lambda cotangents, x, *witness, keeps_axes: [
    cotangents[0] if ad.is_undefined_primal(x) else None,
    *[None] * len(witness),
]
