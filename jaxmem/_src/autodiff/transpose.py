"""Give a function a backward pass of its own, and keep forward mode.

A `custom_vjp` would lose `jvp`. Here the tangent is a linear primitive, which evaluates as the
ordinary tangent and transposes to the backward pass.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad

from jaxmem._src import compat
from jaxmem._src.autodiff import opaque
from jaxmem._src.autodiff.custom import custom_jvp, mapped_as_in
from jaxmem._src.calls.gradient import restricted
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.dependence import Dependence
from jaxmem._src.jaxprs.evaluate import FlatFunction, Rewriter, evaluate, input_avals, retrace
from jaxmem._src.jaxprs.rules import Indices, Jvp, jvp_with_zeros, moving_among

# From what was kept, and the cotangents of the outputs that have one, to those of `moving`.
Backward = Callable[[Sequence[Any], dict[int, Any]], Sequence[Any]]


class Reversal(Protocol):
    def __call__(
        self, args: Sequence[Any], moving: Indices, moved: Indices
    ) -> tuple[Sequence[Any], Sequence[Any], Backward]:
        """The outputs, what to keep, and the backward pass, which closes over no tracer.

        Args:
          moving: the inputs that are differentiated.
          moved: the outputs that depend on them.
        """


def with_reversal(
    jaxpr: compat.Jaxpr,
    reversal: Reversal,
    lift: Callable[..., Any],
    keeps_axes: bool = False,
    jvp: Jvp = compat.jvp_jaxpr,
    for_outputs: Callable[[Indices], compat.Jaxpr] | None = None,
) -> Any:
    """The function of `jaxpr`, reversed by `reversal`.

    Args:
      lift: makes the tangent's own function fit for reverse mode, should that be asked of it.
      keeps_axes: as for `custom_jvp`.
      jvp: how forward mode differentiates it.
      for_outputs: `jaxpr`, or another that JAX is to differentiate if only these outputs are used.
    """
    fn, results = functools.partial(evaluate, jaxpr), [atom.aval for atom in jaxpr.outvars]

    def choose(so_far: compat.Jaxpr, outputs: Indices) -> compat.Jaxpr:
        return for_outputs(outputs) if for_outputs and so_far is jaxpr else so_far

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moving = moving_among(tangents)
        moved = tuple(k for k in compat.jvp_jaxpr(jaxpr, moving)[1] if avals.is_inexact(results[k]))
        outputs, kept, backward = reversal(primals, moving, moved)
        outputs = [*map(compat.as_weak_as, outputs, results)]
        count, types = len(primals), [jax.typeof(out).to_tangent_aval() for out in outputs]

        def tangent_map(own: compat.Jaxpr, inputs: Indices, wanted: Indices) -> _Map:
            def apply(known: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
                given = dict(zip(inputs, tangents, strict=True))
                pushed = jvp_with_zeros(own, known[:count], given, jvp)[1]
                return [
                    pushed[k] if k in pushed else compat.zeros_like_aval(types[k]) for k in wanted
                ]

            def transpose(known: Sequence[Any], cotangents: dict[int, Any]) -> Sequence[Any]:
                given = {wanted[k]: ct for k, ct in cotangents.items()}
                if (chosen := choose(own, tuple(given))) is jaxpr:
                    pulled = dict(zip(moving, backward(known, given), strict=True))
                else:
                    used = _reaching([chosen], inputs, given)
                    found = pull_back(as_it_is(chosen), known[:count], used, given)
                    pulled = dict(zip(used, found, strict=True))
                return [*map(pulled.get, inputs)]

            def only(places: Sequence[int]) -> tuple[list[bool], _Map]:
                fewer = tuple(wanted[k] for k in places)
                chosen = choose(own, fewer)
                # Still fewer may be used in the end.
                used = _reaching([chosen, *(choose(chosen, (k,)) for k in fewer)], inputs, fewer)
                return [i in used for i in inputs], tangent_map(chosen, used, fewer)

            shapes = [types[k] for k in wanted]
            return _Map(apply, transpose, only, lift, count + len(kept), shapes, jaxpr.effects)

        linear = tangent_map(jaxpr, moving, moved)
        pushed = _linear.bind(*primals, *kept, *(tangents[i] for i in moving), linear=linear)
        found = dict(zip(moved, pushed, strict=True))
        return list(outputs), [found.get(k, SymbolicZero(aval)) for k, aval in enumerate(types)]

    def jaxmem_reversible(*args: Any) -> list[Any]:
        return fn(*args)

    custom = custom_jvp(jaxmem_reversible, rule, keeps_axes=keeps_axes)
    return custom if keeps_axes else lambda *args: mapped_as_in(jaxpr, args, custom(*args))


def _reaching(jaxprs: Sequence[compat.Jaxpr], inputs: Indices, outputs: Collection[int]) -> Indices:
    """Those of the inputs whose tangents reach one of the outputs in one of the jaxprs."""
    bits, found = tuple(1 << i for i in range(len(jaxprs[0].invars))), set()
    for each in {id(each): each for each in jaxprs}.values():
        marks = Dependence().outputs(each, bits)
        reached = functools.reduce(operator.or_, (marks[k] for k in outputs), 0)
        # What is read from a ref is marked as depending on every input.
        found |= {i for i in compat.inputs_used_for(each, outputs) if reached & bits[i]}
    return tuple(i for i in inputs if i in found)


def reversed_by(jaxpr: compat.Jaxpr, pull: Callable[..., Sequence[Any]]) -> FlatFunction:
    """Nothing is kept. The backward pass is `pull(inputs, moving, cotangents)`."""

    def reversal(args: Sequence[Any], moving: Indices, moved: Indices) -> Any:
        outputs = evaluate(as_differentiated(jaxpr, moving), *args)
        return outputs, [], lambda known, cotangents: pull(known, moving, cotangents)

    return with_reversal(jaxpr, reversal, as_it_is)


def mapped_first(jaxpr: compat.Jaxpr, rewrite: Callable[[Any], FlatFunction]) -> FlatFunction:
    """`rewrite(jaxpr)`, made after any `vmap` has been applied where the order matters.

    It does to a `custom_vjp`, and on an explicit mesh, over which JAX cannot map the cotangent of a
    Python scalar.
    """
    is_explicit = bool(jax.sharding.get_abstract_mesh().explicit_axes)
    if not (is_explicit or walk.find(jaxpr, "custom_vjp_call")):
        return rewrite(jaxpr)
    return functools.partial(opaque.call_opaquely, jaxpr, opaque.Derivative(of_jaxpr=rewrite))


def as_it_is(jaxpr: compat.Jaxpr) -> FlatFunction:
    """The `lift` for a function that JAX can reverse."""
    return functools.partial(evaluate, jaxpr)


def has_reversal(eqn: compat.Equation) -> bool:
    """Whether `with_reversal` left it, so that forward mode can take its jaxpr as it is."""
    if eqn.primitive.name == opaque.NAME:
        return eqn.params["derivative"].of_jaxpr is not None
    is_rule = eqn.primitive.name == "custom_jvp_call"
    return is_rule and compat.function_name(eqn.params["call_jaxpr"]) == "jaxmem_reversible"


def without_reversals(jaxpr: compat.Jaxpr) -> compat.Jaxpr:
    """For forward mode, which needs no checkpoints."""
    if not walk.Tally(has_reversal)(jaxpr):
        return jaxpr
    return retrace(_WithoutReversals().function(jaxpr), input_avals(jaxpr))


class _WithoutReversals(Rewriter):
    def is_target(self, eqn: compat.Equation) -> bool:
        return has_reversal(eqn)

    def replace(self, eqn: compat.Equation, *args: Any) -> Sequence[Any]:
        return self.function(walk.inner_jaxprs(eqn)[0])(*args)


def expansion_of(eqn: compat.Equation) -> compat.Jaxpr | None:
    """What the tangent of a function with a reversal evaluates to. None for any other equation."""
    if eqn.primitive is not _linear:
        return None
    return retrace(functools.partial(_apply, **eqn.params), [atom.aval for atom in eqn.invars])


def as_differentiated(jaxpr: compat.Jaxpr, moving: Sequence[int]) -> compat.Jaxpr:
    """A jaxpr as it runs under a derivative, where a custom rule stands in for its function."""
    rules = walk.find(jaxpr, "custom_jvp_call", "custom_vjp_call")
    if all(has_reversal(found.eqn) for found in rules):
        return jaxpr

    def forwards(*args: Any) -> list[Any]:
        along = restricted(as_it_is(jaxpr), args, moving)
        return jax.vjp(along, *(args[i] for i in moving))[0]

    return compat.without_dead_code(retrace(forwards, input_avals(jaxpr)))


def pull_back(
    fn: FlatFunction, args: Sequence[Any], moving: Indices, cotangents: dict[int, Any]
) -> list[Any]:
    """Ordinary reverse mode, from the outputs that have a cotangent."""

    def wanted(*point: Any) -> dict[int, Any]:
        outputs = restricted(fn, args, moving)(*point)
        return {k: outputs[k] for k in cotangents}

    return list(jax.vjp(wanted, *(args[i] for i in moving))[1](cotangents))


@dataclasses.dataclass(eq=False, repr=False)
class _Map:
    apply: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]
    transpose: Backward
    # From some of the outputs, to the tangents that they need and the map between those.
    only: "Callable[[Sequence[int]], tuple[list[bool], _Map]]"
    lift: Callable[[compat.Jaxpr], FlatFunction]
    known: int  # how many operands come before the tangents
    outputs: Sequence[compat.Aval]
    effects: Any

    def __repr__(self) -> str:
        return "tangent"


def _apply(*args: Any, linear: _Map) -> list[Any]:
    return list(linear.apply(args[: linear.known], args[linear.known :]))


def _transpose(cotangents: Sequence[Any], *args: Any, linear: _Map) -> list[Any]:
    given = {k: ct for k, ct in enumerate(cotangents) if type(ct) is not ad.Zero}
    if not given:
        return [None] * len(args)
    results = [*[None] * linear.known, *linear.transpose(args[: linear.known], given)]
    return [ct if ad.is_undefined_primal(x) else None for x, ct in zip(args, results, strict=True)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, linear: _Map) -> Any:
    moving = moving_among(tangents)
    lifted = linear.lift(retrace(functools.partial(_apply, linear=linear), avals.of(primals)))
    along = restricted(lifted, primals, moving)
    _, pushed = jax.jvp(along, [primals[i] for i in moving], [tangents[i] for i in moving])
    return _linear.bind(*primals, linear=linear), pushed


def _without_unused(used: list[bool], eqn: compat.Equation) -> tuple[list[bool], Any]:
    """So that JAX can drop the derivative of all that reaches only outputs that nobody reads."""
    linear = eqn.params["linear"]
    if not any(used):
        return [False] * len(eqn.invars), None
    tangents, fewer = linear.only([k for k, is_used in enumerate(used) if is_used])
    inputs = [True] * linear.known + tangents
    invars, outvars = itertools.compress(eqn.invars, inputs), itertools.compress(eqn.outvars, used)
    return inputs, eqn.replace(invars=[*invars], outvars=[*outvars], params={"linear": fewer})


def _batched(args: Sequence[Any], axes: Sequence[Any], axis: compat.Axis, *, linear: _Map) -> Any:
    tangents = [
        compat.batch_axis_first(x, i, axis)
        for x, i in zip(args[linear.known :], axes[linear.known :], strict=True)
    ]
    mapped = _vmapped(linear, list(axes[: linear.known]), axis)
    results = _linear.bind(*args[: linear.known], *tangents, linear=mapped)
    return results, [0] * len(results)


def _vmapped(linear: _Map, known_axes: list[Any], axis: compat.Axis) -> _Map:
    over = functools.partial(
        jax.vmap, in_axes=(known_axes, 0), axis_name=axis.name, axis_size=axis.size
    )

    def only(places: Sequence[int]) -> tuple[list[bool], _Map]:
        tangents, fewer = linear.only(places)
        return tangents, _vmapped(fewer, known_axes, axis)

    return dataclasses.replace(
        linear,
        apply=lambda known, tangents: over(linear.apply)(list(known), list(tangents)),
        transpose=lambda known, cotangents: over(linear.transpose)(list(known), cotangents),
        only=only,
        outputs=[compat.batched_aval(aval, axis) for aval in linear.outputs],
        effects=compat.without_axis(linear.effects, axis.name),
    )


_linear = core.Primitive("jaxmem_tangent")
_linear.multiple_results = True
_linear.def_effectful_abstract_eval(lambda *args, linear: (list(linear.outputs), linear.effects))
compat.register_expansion(_linear, _apply)
compat.register_batching(_linear, _batched)
ad.primitive_jvps[_linear] = _jvp
ad.primitive_transposes[_linear] = _transpose
compat.register_dce(_linear, _without_unused)
