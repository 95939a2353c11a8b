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


def custom_jvp(fn: FlatFunction, rule: Rule, *, maps_integers: bool = False) -> FlatFunction:
    """`fn`, with a rule that takes symbolic zeros.

    Once any input is mapped, so is every result that can have a tangent, along its first axis.

    Args:
      maps_integers: the other results too. Needed if the rule may map one that `fn` does not.
    """

    def aligned(results: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        (witness,) = _witness.bind(*inputs)
        return [
            _aligned.bind(x, *[witness] * (maps_integers or avals.is_inexact(x)))[0]
            for x in results
        ]

    def aligned_rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        results, pushed = rule(primals, tangents)  # JAX lays each tangent out like its result
        return aligned(results, primals), list(pushed)

    custom = jax.custom_jvp(functools.wraps(fn)(lambda *args: aligned(fn(*args), args)))
    custom.defjvp(aligned_rule, symbolic_zeros=True)
    return custom


def _witness_batched(args: Sequence[Any], axes: Sequence[Any], axis: compat.Axis) -> Any:
    if all(i is None for i in axes):
        return _witness.bind(*args), [None]
    return [lax.broadcast(_witness.bind(*args)[0], (axis.size,))], [0]


def _aligned_batched(args: Sequence[Any], axes: Sequence[Any], axis: compat.Axis) -> Any:
    x, *witness = args
    if all(i is None for i in axes):
        return _aligned.bind(*args), [None]
    x = lax.broadcast(x, (axis.size,)) if axes[0] is None else jnp.moveaxis(x, axes[0], 0)
    return _aligned.bind(x, *witness), [0]


def _no_tangent(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    (witness,) = _witness.bind(*primals)
    return [witness], [ad.Zero(jax.typeof(witness).to_tangent_aval())]


# A flag that is mapped if any operand is.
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
_aligned.def_abstract_eval(lambda x, *witness: [x])
compat.register_expansion(_aligned, lambda x, *witness: [x])
compat.register_batching(_aligned, _aligned_batched)
ad.primitive_jvps[_aligned] = lambda primals, tangents: (_aligned.bind(*primals), tangents[:1])
ad.primitive_transposes[_aligned] = lambda cotangents, x, *witness: [
    cotangents[0] if ad.is_undefined_primal(x) else None,
    *[None] * len(witness),
]
