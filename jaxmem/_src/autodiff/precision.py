"""Add up in 32 bits what a rewrite has split over the steps of a loop.

The plain program sums the gradient of a 16-bit weight over all rows in one matrix product, which
accumulates in 32 bits and rounds once. A scan over tiles would lose that in two ways:

- It adds up its steps' parts in the weight's own type. In bfloat16 the sum stops growing once it is
  256 times a part. So each such value gets a float32 twin, which carries its derivative. The twin's
  own value is never read, so XLA does not make it.
- Each part is rounded, which shows where the parts cancel. So the product or the reduction that
  makes a part gives its result in float32.
"""

import functools
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxmem._src import compat
from jaxmem._src.autodiff.opaque import Derivative, call_opaquely, tie
from jaxmem._src.autodiff.recompute import recomputed
from jaxmem._src.compat import (
    Array,
    Arrays,
    BatchAxes,
    BatchAxis,
    Batched,
    Cotangents,
    Equation,
    FlatFunction,
    Indices,
    Jaxpr,
    Primitive,
    Pushed,
)
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.evaluate import as_function, bind, evaluate, retrace
from jaxmem._src.jaxprs.inlining import inlined
from jaxmem._src.jaxprs.rules import pull_back
from jaxmem._src.jaxprs.source import UserCode

_FLOAT32 = jnp.dtype("float32")
_SUMS = primitives.PRODUCTS | primitives.names("reduce_sum scatter-add")
# The primitives that may come between a sum over a tile's rows and the tile's output.
_AFTER_A_SUM = primitives.names("""
    add add_any sub neg mul div convert_element_type transpose reshape squeeze broadcast_in_dim rev
    pad concatenate
""")


def widened(x: Array) -> Array:
    """Returns `x` as float32 if it is a float with fewer than 32 bits, and otherwise as it is."""
    x = jnp.asarray(x)
    return x.astype(_FLOAT32) if avals.is_narrow(x) else x


def has_narrow_floats(eqns: Iterable[Equation]) -> bool:
    """Whether these equations, or any inside them, read or make a float of under 32 bits."""
    inner = (found.eqn for eqn in eqns for found in walk.equations_of(eqn))
    return any(avals.is_narrow(x.aval) for eqn in inner for x in (*eqn.invars, *eqn.outvars))


def shared_by_steps(values: Arrays) -> FlatFunction:
    """Returns a function through which a loop's body reads `values`, which all steps share.

    Call `shared_by_steps` outside the loop, and its result inside. The cotangents of `values` are
    then summed over the steps in 32 bits. A checkpointed body should pass the function some values
    of its own step, so that this holds for a second derivative too.
    """
    twins = _twins_of(values, range(len(values)))
    return lambda *own: _via_twins(values, _kept_in_loop(twins, own))


def on_batches(fn: FlatFunction, args: Arrays, shared: Collection[int]) -> FlatFunction:
    """Returns `fn` as the body of a loop in which each step takes a batch of rows.

    Call this outside the loop with any `args` of the right types, and call its result inside. The
    arguments at the indices `shared` have to be the same in both calls. Their cotangents are summed
    in 32 bits, within a batch and over the batches.
    """
    twins = _twins_of(args, shared)

    def with_twins(*inputs: Array) -> Arrays:
        own, others = inputs[: len(args)], inputs[len(args) :]
        return fn(*_via_twins(own, dict(zip(twins, others, strict=True))))

    def body(*own: Array) -> Arrays:
        inputs = *own, *_kept_in_loop(twins, own).values()
        jaxpr = retrace(with_twins, avals.of(inputs))
        if compat.has_side_effects(jaxpr) or walk.holds_tracers(jaxpr):
            return evaluate(jaxpr, *inputs)
        summed = {*shared, *range(len(args), len(inputs))}
        rule = Derivative(functools.partial(_with_wide_cotangents, summed), is_schedule=False)
        return call_opaquely(jaxpr, rule, *inputs)

    return body


def _with_wide_cotangents(summed: Collection[int], jaxpr: Jaxpr) -> FlatFunction:
    def pullback(args: Arrays, perturbed: Indices, cotangents: Cotangents) -> Arrays:
        def pull(*inputs: Array) -> Arrays:
            seeds = dict(zip(cotangents, inputs[len(args) :], strict=True))
            return pull_back(as_function(jaxpr), inputs[: len(args)], wanted, seeds)

        # A shared 16-bit value gets no cotangent of its own. Its float32 twin gets that.
        wanted = tuple(i for i in perturbed if not (i in summed and avals.is_narrow(args[i])))
        places = [k for k, i in enumerate(wanted) if i in summed]
        pulled = with_wide_sums(pull, places)(*args, *cotangents.values())
        return [*map(dict(zip(wanted, pulled, strict=True)).get, perturbed)]

    return recomputed(jaxpr, pullback)


def with_wide_sums(fn: FlatFunction, outputs: Collection[int]) -> FlatFunction:
    """Returns `fn`, changed so that its last sums reach `outputs` with no rounding to 16 bits."""

    def run(*args: Array) -> Arrays:
        jaxpr = inlined(retrace(fn, avals.of(args)), UserCode())
        needed, wide = {*walk.variables(jaxpr.outvars[k] for k in outputs)}, set()
        for eqn in reversed(jaxpr.eqns):
            name, made = eqn.primitive.name, eqn.outvars[:1]
            if (
                name in _SUMS | _AFTER_A_SUM
                and made[0] in needed
                and avals.is_inexact(made[0].aval)
            ):
                wide.add(id(eqn))
                needed.update(walk.variables(eqn.invars) if name in _AFTER_A_SUM else ())

        def apply(eqn: Equation, *args: Array) -> Arrays:
            if id(eqn) in wide and eqn.primitive.name == "scatter-add":  # its sum has a type too
                names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
                return [
                    jax.lax.scatter_add(*map(widened, args), **{k: eqn.params[k] for k in names})
                ]
            if id(eqn) in wide and eqn.primitive.name not in primitives.PRODUCTS:
                return bind(_with_wide_result(eqn, "new_dtype"), *map(widened, args))
            if id(eqn) in wide:
                eqn = _with_wide_result(eqn, "preferred_element_type")
                if not compat.has_every_widening_product():
                    return bind(eqn, *map(widened, args))
            return bind(eqn, *(narrowed(x, v.aval) for x, v in zip(args, eqn.invars, strict=True)))

        results = zip(evaluate(jaxpr, *args, apply=apply), jaxpr.outvars, strict=True)
        return [x if k in outputs else narrowed(x, v.aval) for k, (x, v) in enumerate(results)]

    return run


def narrowed(x: Array, aval: compat.Aval) -> Array:
    """Undoes `widened`: casts `x` back to the dtype of `aval`, if that has under 32 bits."""
    return jax.lax.convert_element_type(x, aval.dtype) if avals.is_narrow(aval) else x


def _with_wide_result(eqn: Equation, parameter: str) -> Equation:
    if parameter not in eqn.params or not avals.is_narrow(eqn.outvars[0].aval):
        return eqn
    return eqn.replace(params=eqn.params | {parameter: _FLOAT32})


def _twins_of(values: Arrays, shared: Iterable[int]) -> dict[int, Array]:
    narrow = (i for i in shared if avals.may_have_tangent(values[i]) and avals.is_narrow(values[i]))
    return {i: _twin.bind(values[i])[0] for i in narrow}


def _kept_in_loop(twins: dict[int, Array], of_step: Arrays) -> dict[int, Array]:
    """Ties the twins to values of the step, so that JAX cannot hoist `_via_twin` out of the loop.

    The first derivative would otherwise do so. The loop would then have a 16-bit constant, whose
    cotangent a second derivative would sum in 16 bits.
    """
    tied = tie(*twins.values(), *of_step) if twins else ()
    return dict(zip(twins, tied, strict=False))


def _via_twins(values: Arrays, twins: dict[int, Array]) -> list[Array]:
    return [_via_twin.bind(x, twins[i])[0] if i in twins else x for i, x in enumerate(values)]


def _via_twin_jvp(primals: Arrays, tangents: Arrays) -> Pushed:
    own, of_twin = tangents
    tangent = own if type(of_twin) is ad.Zero else of_twin.astype(primals[0].dtype)
    return _via_twin.bind(*primals), [tangent]


def _via_twin_batched(args: Arrays, axes: BatchAxes, axis: BatchAxis) -> Batched:
    if axes[0] == axes[1]:
        return _via_twin.bind(*args), axes[:1]
    pairs = zip(args, axes, strict=True)
    return _via_twin.bind(*(compat.batch_axis_first(x, place, axis) for x, place in pairs)), [0]


def _cast(cotangent: Any, dtype: Any) -> Array:
    return None if type(cotangent) is ad.Zero else cotangent.astype(dtype)


_twin: Primitive = compat.new_primitive(
    "jaxmem_twin",
    abstract_eval=lambda x: [x.update(dtype=_FLOAT32, weak_type=False)],
    expand=lambda x: [widened(x)],
    batched=lambda args, axes, axis: (_twin.bind(*args), axes),
    jvp=lambda primals, tangents: (_twin.bind(*primals), [widened(*tangents)]),
    transpose=lambda cotangents, x: [_cast(cotangents[0], x.aval.dtype)],
)

_via_twin: Primitive = compat.new_primitive(
    "jaxmem_via_twin",
    abstract_eval=lambda x, twin: [x],
    expand=lambda x, twin: [x],
    batched=_via_twin_batched,
    jvp=_via_twin_jvp,
    transpose=lambda cotangents, x, twin: [
        None,
        _cast(cotangents[0], _FLOAT32),
    ],
)
