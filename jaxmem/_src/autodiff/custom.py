"""A `custom_jvp` whose function and rule put the axis of a `vmap` in the same place.

JAX takes that for granted. If it maps a jitted function and differentiates it afterwards, it reads
the rule's results as if they were laid out like the function's: a scan and a loop that fills an
array are not, and the gradient is then an error or, where two axes have one length, wrong.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jaxmem._src import compat
from jaxmem._src.compat import (
    Array,
    Arrays,
    BatchAxes,
    BatchAxis,
    Batched,
    FlatFunction,
    Primitive,
    Pushed,
)
from jaxmem._src.jaxprs import avals, meshes, walk
from jaxmem._src.jaxprs.dependence import Dependence

Rule = Callable[[Arrays, Arrays], Pushed]


def custom_jvp(
    fn: FlatFunction, rule: Rule, *, maps_integers: bool = False, keeps_axes: bool = False
) -> FlatFunction:
    """Returns `fn` as a `jax.custom_jvp` function whose rule is `rule`, with symbolic zeros.

    Under a `vmap` that maps an input or has an axis name, every result that can have a tangent is
    mapped along its first axis.

    Args:
      maps_integers: whether to map the results that have no tangent too. That is needed if the
        rule may map such a result where `fn` does not.
      keeps_axes: whether to leave each mapped axis where it is, which saves a copy. That is safe
        only if the rule gets its results by calling `fn`.
    """

    align = functools.partial(aligned, maps_integers=maps_integers, keeps_axes=keeps_axes)

    @compat.tracing_openly()
    def aligned_rule(primals: Arrays, tangents: Arrays) -> Pushed:
        results, pushed = rule(primals, tangents)  # JAX lays each tangent out like its result
        return align(results, primals), list(pushed)

    custom: Any = jax.custom_jvp(functools.wraps(fn)(lambda *args: align(fn(*args), args)))
    custom.defjvp(aligned_rule, symbolic_zeros=True)
    return compat.tracing_openly()(custom)


def aligned(
    results: Arrays, inputs: Arrays, maps_integers: bool = False, keeps_axes: bool = False
) -> list[Array]:
    """Returns the results of a function or of its rule, laid out as `custom_jvp` above says."""
    (witness,) = _witness.bind(*inputs)
    align = functools.partial(_aligned.bind, keeps_axes=keeps_axes)
    return [
        (align(x, witness) if maps_integers or avals.is_inexact(x) else align(x))[0]
        for x in results
    ]


def mapped_as_in(jaxpr: compat.Jaxpr, inputs: Arrays, results: Arrays) -> list[Array]:
    """Returns `results`, mapped by a `vmap` only where the outputs of `jaxpr` would be.

    `custom_jvp` above maps every floating result. If that were not undone, `out_axes=None` would
    fail, and a `custom_vjp` that reads an unmapped result would see each cotangent of the batch
    alone, and not their sum.
    """
    if walk.uses_outer_axis(jaxpr):
        return list(results)
    # `inputs` may begin with the jaxpr's constants.
    marks = Dependence(of_values=True).outputs(jaxpr, tuple(1 << i for i in range(len(inputs))))
    return [
        _shared.bind(x, *(each for i, each in enumerate(inputs) if mark >> i & 1))[0]
        for x, mark in zip(results, marks, strict=True)
    ]


def _shared_batched(args: Arrays, axes: BatchAxes, axis: BatchAxis) -> Batched:
    (x, *sources), place = args, axes[0]
    if place is not None and axis.size and all(i is None for i in axes[1:]):
        x, place = lax.index_in_dim(meshes.whole_along(x, place), 0, place, keepdims=False), None
    return _shared.bind(x, *sources), [place]


def _witness_batched(args: Arrays, axes: BatchAxes, axis: BatchAxis) -> Batched:
    return [compat.batch_axis_first(_witness.bind(*args)[0], None, axis)], [0]


def _aligned_batched(
    args: Arrays, axes: BatchAxes, axis: BatchAxis, *, keeps_axes: bool
) -> Batched:
    (x, *witness), place = args, axes[0]
    if place is None and any(i is not None for i in axes):
        x, place = compat.batch_axis_first(x, None, axis), 0
    elif place is not None and not keeps_axes:
        x, place = jnp.moveaxis(x, place, 0), 0
    return _aligned.bind(x, *witness, keeps_axes=keeps_axes), [place]


def _no_tangent(primals: Arrays, tangents: Arrays) -> Pushed:
    (witness,) = _witness.bind(*primals)
    return [witness], [ad.Zero(jax.typeof(witness).to_tangent_aval())]


# Returns a dummy value that is mapped if any operand is, or if the `vmap` has an axis name. That
# tells `_aligned` whether to map a result.
_witness: Primitive = compat.new_primitive(
    "jaxmem_witness",
    abstract_eval=lambda *args: [jax.typeof(np.True_)],
    expand=lambda *args: [jnp.ones((), bool)],
    batched=_witness_batched,
    jvp=_no_tangent,
    transpose=lambda cotangents, *args: [None] * len(args),
)


def _first(x: Array, *others: Array, **params: Any) -> list[Array]:
    return [x]


def _identity(name: str, batched: Callable[..., Any]) -> Primitive:
    """A primitive that returns its first operand. The others matter only to its batching rule."""
    primitive: Primitive = compat.new_primitive(
        name,
        _first,
        _first,
        batched,
        jvp=lambda primals, tangents, **params: (
            primitive.bind(*primals, **params),
            tangents[:1],
        ),
        transpose=lambda cotangents, x, *others, **params: [
            cotangents[0] if ad.is_undefined_primal(x) else None,
            *[None] * len(others),
        ],
    )
    return primitive


# The result of `_aligned` is mapped if its first operand or the witness is. The result of `_shared`
# is mapped only if one of its sources, the other operands, is.
_aligned = _identity("jaxmem_aligned", _aligned_batched)
_shared = _identity("jaxmem_shared", _shared_batched)
