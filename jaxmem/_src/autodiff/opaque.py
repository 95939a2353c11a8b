"""A call that JAX cannot split, and that is mapped before it is differentiated.

When JAX differentiates a scan, it hoists out whatever does not change from step to step. To do so
it will cut an inner loop in two and stack the values that pass between the halves, which is the
very memory that jaxmem set out to save. It cannot cut a primitive that it does not know.

Under `grad(vmap(f))`, a `custom_vjp` on an unmapped value sees the sum of the cotangents over the
batch. Inside a `custom_jvp` of ours it would see each one alone, because JAX maps such a
rule as it stands. This call maps its jaxpr first, and makes its derivative from that.
"""

import dataclasses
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
    Equation,
    FlatFunction,
    Indices,
    Jaxpr,
    Primitive,
    Pushed,
)
from jaxmem._src.jaxprs import primitives, walk
from jaxmem._src.jaxprs.evaluate import as_function, evaluate, restricted, retrace
from jaxmem._src.jaxprs.rules import jvp_of, perturbed_among


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Derivative(primitives.Derived):
    """The function that JAX differentiates in place of an opaque call.

    Either `of_jaxpr` or `for_inputs` is given.

    Attributes:
      of_jaxpr: makes the function from the call's jaxpr, after any `vmap` has mapped that jaxpr.
      for_inputs: makes the function from the indices of the perturbed inputs. Any `vmap` is
        applied to the function afterwards.
      finish: transforms the function last of all, after any `vmap`.
      is_schedule: whether `of_jaxpr` only schedules the backward pass, so that another schedule
        may take its place.
    """

    of_jaxpr: Callable[[Jaxpr], FlatFunction] | None = None
    for_inputs: Callable[[Indices], FlatFunction] | None = None
    finish: Callable[[FlatFunction], FlatFunction] | None = None
    is_schedule: bool = True

    def __repr__(self) -> str:
        return "derivative"


def call_opaquely(jaxpr: Jaxpr, derivative: Derivative, *args: Array) -> list[Array]:
    """Runs `jaxpr` as a single primitive. The jaxpr must use no ref and hold no tracer."""
    return list(_opaque_call.bind(*args, jaxpr=jaxpr, derivative=derivative))


def _jvp(primals: Arrays, tangents: Arrays, *, jaxpr: Jaxpr, derivative: Any) -> Pushed:
    """The JVP rule. It emits ordinary equations, so reverse mode can linearise them as usual."""
    make = derivative.for_inputs
    fn = make(perturbed_among(tangents)) if make else derivative.of_jaxpr(jaxpr)
    return jvp_of(derivative.finish(fn) if derivative.finish else fn, primals, tangents, ad.Zero)


def _in_turn(jaxpr: Jaxpr, args: Arrays, axes: compat.BatchAxes) -> Jaxpr:
    """Maps the jaxpr by a loop. `vmap` makes a gather of a tile's slice, and cannot shard that."""

    places = {i: at for i, at in enumerate(axes) if at is not None}

    def mapped(*args: Array) -> Arrays:
        one = restricted(as_function(jaxpr), args, [*places])
        return lax.map(lambda own: one(*own), [jnp.moveaxis(args[i], places[i], 0) for i in places])

    return retrace(mapped, [*map(jax.typeof, args)])


def _batched(
    args: Arrays,
    axes: compat.BatchAxes,
    axis: compat.BatchAxis,
    *,
    jaxpr: Jaxpr,
    derivative: Any,
) -> compat.Batched:
    try:
        mapped, out_axes = compat.batch_jaxpr(jaxpr, axes, axis)
    except Exception as error:
        if not compat.is_sharding_type_error(error):
            raise
        mapped, out_axes = _in_turn(jaxpr, args, axes), [0] * len(jaxpr.outvars)
    if derivative.of_jaxpr and any(map(_has_batched_test, mapped.eqns)):
        # Rewrite first and map afterwards: our schedule itself masks the elements that have ended.
        fn = derivative.of_jaxpr(jaxpr)
        derivative = Derivative(for_inputs=lambda perturbed: fn, finish=derivative.finish)
    if make := derivative.for_inputs:

        def for_inputs(perturbed: Indices) -> FlatFunction:
            return jax.vmap(make(perturbed), tuple(axes), out_axes, axis.name, axis.size)

        derivative = dataclasses.replace(derivative, for_inputs=for_inputs)
    return call_opaquely(mapped, derivative, *args), out_axes


def _has_batched_test(eqn: Equation) -> bool:
    return eqn.primitive.name == "while" and bool(eqn.params["cond_jaxpr"].outvars[0].aval.shape)


def _transpose(cotangents: Arrays, *args: Array, jaxpr: Jaxpr, derivative: Any) -> Any:
    linear = [i for i, x in enumerate(args) if ad.is_undefined_primal(x)]
    along = restricted(as_function(jaxpr), args, linear)
    transposed = jax.linear_transpose(along, *(args[i].aval for i in linear))
    found = dict(zip(linear, transposed([*map(ad.instantiate_zeros, cotangents)]), strict=True))
    return [found.get(i) for i in range(len(args))]


_opaque_call: Primitive = compat.new_primitive(
    primitives.OPAQUE_CALL,
    abstract_eval=lambda *args, jaxpr, derivative: [atom.aval for atom in jaxpr.outvars],
    expand=lambda *args, jaxpr, derivative: evaluate(jaxpr, *args),
    batched=_batched,
    jvp=_jvp,
    transpose=_transpose,
)


def mapped_first(jaxpr: Jaxpr, rewrite: Callable[[Jaxpr], FlatFunction]) -> FlatFunction:
    """Returns `rewrite(jaxpr)`. Where the order matters, any `vmap` maps the jaxpr first.

    The order matters if the jaxpr holds a `custom_vjp`. It also matters on a mesh with explicit
    axes, over which JAX cannot map the cotangent of a Python scalar.
    """
    is_explicit = bool(jax.sharding.get_abstract_mesh().explicit_axes)
    if not (is_explicit or walk.find(jaxpr, "custom_vjp_call")):
        return rewrite(jaxpr)
    return functools.partial(call_opaquely, jaxpr, Derivative(of_jaxpr=rewrite))


def tie(*args: Array) -> tuple[Array, ...]:
    """Returns `args` unchanged, but so that JAX hoists either all or none of them out of a loop."""
    return tuple(_tie.bind(*args))


def transpose_identity(cotangents: Arrays, *args: Array, **params: Any) -> Arrays:
    """The transpose rule of a primitive that returns its operands."""
    return [
        ct if ad.is_undefined_primal(x) else None for x, ct in zip(args, cotangents, strict=True)
    ]


_tie: Primitive = compat.new_primitive(
    "jaxmem_tie",
    abstract_eval=lambda *avals: avals,
    expand=lambda *args: args,
    batched=lambda args, axes, axis: (tie(*args), axes),
    # A tangent can be a Python float, which JAX fails to pass into a call within a scan.
    jvp=lambda primals, tangents: (
        tie(*primals),
        [jax.numpy.asarray(t) if type(t) is float else t for t in tangents],
    ),
    transpose=transpose_identity,
)


def stored(x: Array) -> Array:
    """Returns `x`, in a form that XLA computes once and does not fuse into its readers."""
    return _stored.bind(x)[0]


def _beyond_fusion(x: Array) -> list[Array]:
    if compat.cpu_keeps_checkpoint_barriers():
        return [lax.optimization_barrier(x)]
    return [lax.cond(lax.optimization_barrier(np.True_), lambda x: x, lax.neg, x)]


_stored: Primitive = compat.new_primitive(
    "jaxmem_stored",
    abstract_eval=lambda aval: [aval],
    expand=_beyond_fusion,
    batched=lambda args, axes, axis: ([stored(*args)], axes),
    jvp=lambda primals, tangents: ([stored(*primals)], tangents),
    transpose=lambda cotangents, x: cotangents,
)
