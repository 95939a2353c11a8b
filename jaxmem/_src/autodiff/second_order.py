"""Refuse a second derivative that a rewrite would get wrong."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from jaxmem._src import compat
from jaxmem._src.autodiff.opaque import transpose_identity
from jaxmem._src.autodiff.recompute import as_differentiated
from jaxmem._src.compat import Array, Arrays, Equation, Indices, Jaxpr, Primitive, Pushed
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import avals, dependence, primitives, rules, walk
from jaxmem._src.jaxprs.evaluate import evaluate, input_avals, retrace
from jaxmem._src.jaxprs.source import UserCode

Check = Callable[[Indices, Indices], None]


def checked(args: Arrays, check: Check) -> list[Array]:
    """Returns `args` unchanged, but so that a second derivative calls `check(first, second)`.

    `first` and `second` are the indices of the arguments that each of the two derivatives perturbs.
    """
    places = tuple(i for i, x in enumerate(args) if avals.may_have_tangent(x))
    passed = (
        _checked.bind(*(args[i] for i in places), state=_State(check, places)) if places else ()
    )
    return [*map(dict(zip(places, passed, strict=True)).get, range(len(args)), args)]


def with_whole_cotangents(jaxpr: Jaxpr, args: Arrays) -> Arrays:
    """Returns `args`, with a check that refuses a second derivative that would be wrong.

    It is for a rewrite that recomputes `jaxpr` in its backward pass. A `custom_vjp` that remains
    after the first derivative is then in both passes. A second reverse pass gives each copy a part
    of the cotangent, but a nonlinear rule, such as one that clips, needs the whole of it.

    Args:
      args: the jaxpr's inputs, which may begin with its constants.
    """
    if not walk.find(jaxpr, "custom_vjp_call"):
        return args
    count = len(args) - len(jaxpr.invars)
    types = avals.of(args[:count]) + input_avals(jaxpr)

    def whole(*xs: Array) -> Arrays:
        return evaluate(jaxpr, *xs[count:], consts=xs[:count] if count else None)

    def check(first: Indices, second: Indices) -> None:
        left = as_differentiated(retrace(whole, types), first)
        marks = dependence.marks_at(second, len(types))
        for eqn, operands in dependence.Dependence().equations(left, marks):
            if any(operands) and rules.may_be_nonlinear(eqn):
                raise JaxmemError(
                    f"The custom_vjp at {walk.Located(eqn, None).place(UserCode())} is not linear "
                    "in its cotangent, and a second derivative of code that is computed twice "
                    "would give it that in parts. Take the first derivative of the plain function, "
                    "and shrink the function that takes the second."
                )

    return checked(args, check)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _State(primitives.Derived):
    """The parameter of the `_checked` primitive.

    Attributes:
      places: the index of each operand among the arguments of `checked`.
      first: the places that the first derivative has perturbed, once it has been taken.
    """

    check: Check
    places: Indices
    first: Indices | None = None

    def __repr__(self) -> str:
        return "check"


def _jvp(primals: Arrays, tangents: Arrays, *, state: _State) -> Pushed:
    perturbed = tuple(state.places[i] for i in rules.perturbed_among(tangents))
    if state.first is None:
        state = dataclasses.replace(state, first=perturbed)
    else:
        state.check(state.first, perturbed)
    return _checked.bind(*primals, state=state), tangents


def _without_unused(used: list[bool], eqn: Equation) -> tuple[list[bool], Any]:
    invars: list[Any] = [*itertools.compress(eqn.invars, used)]
    outvars: list[Any] = [*itertools.compress(eqn.outvars, used)]
    places = [*itertools.compress(eqn.params["state"].places, used)]
    params = {"state": dataclasses.replace(eqn.params["state"], places=tuple(places))}
    return used, eqn.replace(invars=invars, outvars=outvars, params=params) if places else None


_checked: Primitive = compat.new_primitive(
    "jaxmem_checked",
    abstract_eval=lambda *args, state: args,
    expand=lambda *args, state: args,
    batched=lambda args, axes, axis, state: (_checked.bind(*args, state=state), axes),
    jvp=_jvp,
    transpose=transpose_identity,
    dce=_without_unused,
)
