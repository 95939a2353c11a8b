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
from jax.interpreters import ad

from jaxmem._src import compat
from jaxmem._src.autodiff.custom import custom_jvp, mapped_as_in
from jaxmem._src.compat import (
    Array,
    Arrays,
    BatchAxes,
    BatchAxis,
    Batched,
    Indices,
    Jaxpr,
    Primitive,
)
from jaxmem._src.jaxprs import avals, primitives
from jaxmem._src.jaxprs.dependence import Dependence
from jaxmem._src.jaxprs.evaluate import as_function, evaluate, restricted, retrace
from jaxmem._src.jaxprs.rules import Jvp, jvp_with_zeros, perturbed_among, pull_back, with_zeros

# Takes the inputs followed by the residuals, and the outputs' cotangents. Returns the cotangents of
# the perturbed inputs.
BackwardPass = Callable[[Arrays, compat.Cotangents], Arrays]


class ForwardPass(Protocol):
    def __call__(
        self, args: Arrays, perturbed: Indices, nonzero_outputs: Indices
    ) -> tuple[Arrays, Arrays, BackwardPass]:
        """Returns the outputs, the residuals and a backward pass that closes over no tracer.

        Args:
          perturbed: the inputs that are differentiated.
          nonzero_outputs: the outputs whose tangents depend on them.
        """


def custom_transpose(
    jaxpr: Jaxpr,
    forward: ForwardPass,
    make_reversible: Callable[[Jaxpr], compat.FlatFunction],
    keeps_axes: bool = False,
    jvp: Jvp = compat.jvp_jaxpr,
    for_outputs: Callable[[Indices], Jaxpr] | None = None,
) -> compat.FlatFunction:
    """Returns `jaxpr` as a function whose forward and backward passes come from `forward`.

    Args:
      make_reversible: turns the tangent's jaxpr into a function that reverse mode can pass
        through, for higher derivatives.
      keeps_axes: as for `custom_jvp`.
      jvp: makes the JVP of a jaxpr, for forward mode.
      for_outputs: takes the indices of the outputs that are used, and returns the jaxpr to
        differentiate for them. That may be `jaxpr` itself.
    """
    results, zeros = [atom.aval for atom in jaxpr.outvars], compat.zeros_like_aval

    def choose(so_far: Jaxpr, outputs: Indices) -> Jaxpr:
        return for_outputs(outputs) if for_outputs and so_far is jaxpr else so_far

    def rule(primals: Arrays, tangents: Arrays) -> compat.Pushed:
        perturbed = perturbed_among(tangents)
        reached = compat.jvp_jaxpr(jaxpr, perturbed)[1]
        nonzero_outputs = tuple(k for k in reached if avals.is_inexact(results[k]))
        outputs, residuals, backward = forward(primals, perturbed, nonzero_outputs)
        outputs = [*map(compat.as_weak_as, outputs, results)]
        count, types = len(primals), [jax.typeof(out).to_tangent_aval() for out in outputs]

        def tangent_map(own: Jaxpr, inputs: Indices, wanted: Indices) -> _LinearMap:
            def apply(known: Arrays, tangents: Arrays) -> list[Array]:
                given = dict(zip(inputs, tangents, strict=True))
                pushed = jvp_with_zeros(own, known[:count], given, jvp)[1]
                return [pushed[k] if k in pushed else zeros(types[k]) for k in wanted]

            def transpose(known: Arrays, cotangents: compat.Cotangents) -> Arrays:
                given = {wanted[k]: ct for k, ct in cotangents.items()}
                if (chosen := choose(own, tuple(given))) is jaxpr:
                    pulled = dict(zip(perturbed, backward(known, given), strict=True))
                else:
                    used = _reaching([chosen], inputs, given)
                    found = pull_back(as_function(chosen), known[:count], used, given)
                    pulled = dict(zip(used, found, strict=True))
                return [*map(pulled.get, inputs)]

            def only(places: Sequence[int]) -> tuple[list[bool], _LinearMap]:
                fewer = tuple(wanted[k] for k in places)
                chosen = choose(own, fewer)
                # Dead code is removed in several rounds, and a later one may keep only one output.
                used = _reaching([chosen, *(choose(chosen, (k,)) for k in fewer)], inputs, fewer)
                return [i in used for i in inputs], tangent_map(chosen, used, fewer)

            known, shapes = count + len(residuals), [types[k] for k in wanted]
            return _LinearMap(apply, transpose, only, make_reversible, known, shapes, jaxpr.effects)

        linear = tangent_map(jaxpr, perturbed, nonzero_outputs)
        operands = *primals, *residuals, *(tangents[i] for i in perturbed)
        pushed = _linear.bind(*operands, linear=linear)
        return with_zeros(outputs, dict(zip(nonzero_outputs, pushed, strict=True)))

    def jaxmem_reversible(*args: Array) -> Arrays:
        return evaluate(jaxpr, *args)

    custom = custom_jvp(jaxmem_reversible, rule, keeps_axes=keeps_axes)
    return custom if keeps_axes else lambda *args: mapped_as_in(jaxpr, args, custom(*args))


def _reaching(jaxprs: Sequence[Jaxpr], inputs: Indices, outputs: Collection[int]) -> Indices:
    """Returns the `inputs` whose tangents reach one of `outputs` in at least one of `jaxprs`."""
    bits, found = tuple(1 << i for i in range(len(jaxprs[0].invars))), set()
    for each in {id(each): each for each in jaxprs}.values():
        marks = Dependence().outputs(each, bits)
        reached = functools.reduce(operator.or_, (marks[k] for k in outputs), 0)
        # What is read from a ref is marked as depending on every input.
        found |= {i for i in compat.inputs_used_for(each, outputs) if reached & bits[i]}
    return tuple(i for i in inputs if i in found)


def has_custom_transpose(eqn: compat.Equation) -> bool:
    """Whether `eqn` is one of our own calls whose rule only arranges the backward pass."""
    if eqn.primitive.name == primitives.OPAQUE_CALL:
        return eqn.params["derivative"].of_jaxpr is not None
    is_rule = eqn.primitive.name == "custom_jvp_call"
    return is_rule and compat.function_name(eqn.params["call_jaxpr"]) == "jaxmem_reversible"


def is_schedule(eqn: compat.Equation) -> bool:
    """Whether it `has_custom_transpose`, and nothing is lost if another schedule replaces that."""
    is_opaque = eqn.primitive.name == primitives.OPAQUE_CALL
    return has_custom_transpose(eqn) and (not is_opaque or eqn.params["derivative"].is_schedule)


def expansion_of(eqn: compat.Equation) -> Jaxpr | None:
    """Returns the jaxpr that a `custom_transpose` tangent evaluates. None for other equations."""
    if eqn.primitive is not _linear:
        return None
    return retrace(functools.partial(_apply, **eqn.params), [atom.aval for atom in eqn.invars])


@dataclasses.dataclass(eq=False, repr=False)
class _LinearMap(primitives.Derived):
    """The tangent of a call, as the parameter of our linear primitive."""

    apply: Callable[[Arrays, Arrays], Arrays]
    transpose: BackwardPass
    # Takes the indices of some outputs. Returns a mask of the tangents that they need, and the
    # linear map from those tangents to those outputs.
    only: "Callable[[Sequence[int]], tuple[list[bool], _LinearMap]]"
    make_reversible: Callable[[Jaxpr], compat.FlatFunction]
    known: int  # how many operands come before the tangents
    outputs: Sequence[compat.Aval]
    effects: Any

    def __repr__(self) -> str:
        return "tangent"


def _apply(*args: Array, linear: _LinearMap) -> list[Array]:
    return list(linear.apply(args[: linear.known], args[linear.known :]))


def _transpose(cotangents: Arrays, *args: Array, linear: _LinearMap) -> list[Array]:
    given = {k: ct for k, ct in enumerate(cotangents) if type(ct) is not ad.Zero}
    if not given:
        return [None] * len(args)
    results = [*[None] * linear.known, *linear.transpose(args[: linear.known], given)]
    return [ct if ad.is_undefined_primal(x) else None for x, ct in zip(args, results, strict=True)]


def _jvp(primals: Arrays, tangents: Arrays, *, linear: _LinearMap) -> compat.Pushed:
    perturbed = perturbed_among(tangents)
    tangent = retrace(functools.partial(_apply, linear=linear), avals.of(primals))
    along = restricted(linear.make_reversible(tangent), primals, perturbed)
    _, pushed = jax.jvp(along, [primals[i] for i in perturbed], [tangents[i] for i in perturbed])
    return _linear.bind(*primals, linear=linear), pushed


def _without_unused(used: list[bool], eqn: compat.Equation) -> tuple[list[bool], Any]:
    """The rule for dead code elimination. It drops unused outputs, and tangents only they need."""
    linear = eqn.params["linear"]
    if not any(used):
        return [False] * len(eqn.invars), None
    tangents, fewer = linear.only([k for k, is_used in enumerate(used) if is_used])
    inputs = [True] * linear.known + tangents
    invars, outvars = itertools.compress(eqn.invars, inputs), itertools.compress(eqn.outvars, used)
    return inputs, eqn.replace(invars=[*invars], outvars=[*outvars], params={"linear": fewer})


def _batched(args: Arrays, axes: BatchAxes, axis: BatchAxis, *, linear: _LinearMap) -> Batched:
    pairs = zip(args[linear.known :], axes[linear.known :], strict=True)
    tangents = [compat.batch_axis_first(x, place, axis) for x, place in pairs]
    mapped = _vmapped(linear, list(axes[: linear.known]), axis)
    results = _linear.bind(*args[: linear.known], *tangents, linear=mapped)
    return results, [0] * len(results)


def _vmapped(linear: _LinearMap, known_axes: BatchAxes, axis: BatchAxis) -> _LinearMap:
    over = functools.partial(
        jax.vmap, in_axes=(known_axes, 0), axis_name=axis.name, axis_size=axis.size
    )

    def only(places: Sequence[int]) -> tuple[list[bool], _LinearMap]:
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


_linear: Primitive = compat.new_primitive(
    "jaxmem_tangent",
    lambda *args, linear: linear.outputs,
    _apply,
    _batched,
    jvp=_jvp,
    transpose=_transpose,
    dce=_without_unused,
)
