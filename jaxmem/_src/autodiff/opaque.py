"""A call that JAX cannot split, and that is mapped before it is differentiated.

When JAX differentiates a scan, it hoists out whatever does not change from step to step. To do so
it will cut an inner loop in two and stack the values that pass between the halves, which is the
very memory that jaxmem set out to save. It cannot cut a primitive that it does not know.

Under `grad(vmap(f))`, a `custom_vjp` on a value that the lanes share sees the sum of their
cotangents. Inside a `custom_jvp` of ours it would see each lane's alone, because JAX maps such a
rule as it stands. This call maps its jaxpr first, and makes its derivative from that.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad

from jaxmem._src import compat
from jaxmem._src.calls.gradient import restricted
from jaxmem._src.compat import Jaxpr
from jaxmem._src.jaxprs import avals
from jaxmem._src.jaxprs.evaluate import FlatFunction, evaluate, input_avals, retrace
from jaxmem._src.jaxprs.rules import Indices, jvp_with_zeros, moving_among

NAME = "jaxmem_opaque_call"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Derivative:
    """What JAX is to differentiate in the place of an opaque call. One of the two is given.

    Attributes:
      of_jaxpr: makes it from the call's jaxpr, as any `vmap` has left that.
      for_inputs: makes it for the inputs that are perturbed. Any `vmap` is applied afterwards.
    """

    of_jaxpr: Callable[[Jaxpr], FlatFunction] | None = None
    for_inputs: Callable[[Indices], FlatFunction] | None = None

    def __repr__(self) -> str:
        return "derivative"


def call_opaquely(jaxpr: Jaxpr, derivative: Derivative, *args: Any) -> list[Any]:
    """Run a jaxpr that has no side effects and holds no tracer."""
    return list(_opaque_call.bind(*args, jaxpr=jaxpr, derivative=derivative))


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Jaxpr, derivative: Derivative
) -> Any:
    """In the open, so that reverse mode can split it as usual."""
    moving = moving_among(tangents)
    fn = derivative.for_inputs(moving) if derivative.for_inputs else derivative.of_jaxpr(jaxpr)  # type: ignore[misc]
    outputs, pushed = jvp_with_zeros(
        retrace(fn, input_avals(jaxpr)), primals, {i: tangents[i] for i in moving}
    )
    types = (aval.to_tangent_aval() for aval in avals.of(outputs))
    return outputs, [pushed.get(k, ad.Zero(aval)) for k, aval in enumerate(types)]


def _batched(
    args: Sequence[Any], axes: Sequence[Any], axis: compat.Axis, *, jaxpr: Jaxpr, derivative: Any
) -> Any:
    mapped, out_axes = compat.batch_jaxpr(jaxpr, axes, axis)
    if derivative.of_jaxpr and any(map(_ends_lane_by_lane, mapped.eqns)):
        # Each lane then has a cotangent of its own at every step, and ours masks them better.
        fn = derivative.of_jaxpr(jaxpr)
        derivative = Derivative(for_inputs=lambda moving: fn)
    if make := derivative.for_inputs:

        def for_inputs(moving: Indices) -> FlatFunction:
            return jax.vmap(make(moving), tuple(axes), out_axes, axis.name, axis.size)

        derivative = Derivative(for_inputs=for_inputs)
    return call_opaquely(mapped, derivative, *args), out_axes


def _ends_lane_by_lane(eqn: compat.Equation) -> bool:
    return eqn.primitive.name == "while" and bool(eqn.params["cond_jaxpr"].outvars[0].aval.shape)


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Jaxpr, derivative: Any) -> Any:
    linear = [i for i, x in enumerate(args) if ad.is_undefined_primal(x)]
    along = restricted(functools.partial(evaluate, jaxpr), args, linear)
    transposed = jax.linear_transpose(along, *(args[i].aval for i in linear))
    found = dict(zip(linear, transposed([*map(ad.instantiate_zeros, cotangents)]), strict=True))
    return [found.get(i) for i in range(len(args))]


_opaque_call = core.Primitive(NAME)
_opaque_call.multiple_results = True
_opaque_call.def_effectful_abstract_eval(
    lambda *args, jaxpr, derivative: ([atom.aval for atom in jaxpr.outvars], jaxpr.effects)
)
compat.register_expansion(_opaque_call, lambda *args, jaxpr, derivative: evaluate(jaxpr, *args))
ad.primitive_jvps[_opaque_call] = _jvp
ad.primitive_transposes[_opaque_call] = _transpose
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
