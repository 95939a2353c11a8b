"""Put code under a `vmap` that its author did not ask for, and keep its derivatives."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

import jax

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import AlignedRules, is_users_rule
from jaxmem._src.compat import Arrays, Equation, Jaxpr
from jaxmem._src.jaxprs import avals, effects, primitives, rules, splits, walk
from jaxmem._src.jaxprs.dependence import Dependence
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.jaxprs.source import UserCode

# What these do under `vmap` is their author's choice, and need not be what a loop would do.
_KNOW_OF_VMAP = primitives.OVER_THE_BATCH | primitives.names(
    "custom_vmap_call pure_callback ffi_call nonbatchable rng_bit_generator"
)


def why_not(unit: Equation, user: UserCode) -> str | None:
    """Returns why `vmap` might give other results than one call after another, or None."""
    for jaxpr in (jaxprs := [*_with_rules(unit)]):
        if effect := effects.describe_first(jaxpr, user):
            return f"{effect} would happen in another order"
    for found in itertools.chain([walk.Located(unit, None)], *map(walk.equations, jaxprs)):
        eqn, name, place = found.eqn, found.eqn.primitive.name, functools.partial(found.place, user)
        if name in _KNOW_OF_VMAP or rules.is_solver(eqn) or compat.axes_crossed(eqn):
            return f"the {name} at {place()} may act otherwise under vmap"
        if not all(splits.is_threefry(atom) for atom in eqn.invars if avals.is_key(atom.aval)):
            return f"the key at {place()} would draw other numbers under vmap"
        if name == "cond" and compat.varying_axes(eqn.invars[0].aval):
            return f"JAX cannot always map the cond at {place()}, which differs between devices"
        if name in ("cond", "while") and holds_while(eqn):
            return f"a while_loop in the {name} at {place()} would also run where it is skipped now"
    return None


def holds_while(eqn: Equation) -> bool:
    """Whether a loop inside the equation might not end on values that it was not meant to see."""
    return any(walk.find(jaxpr, "while") for jaxpr in _with_rules(eqn))


def _with_rules(eqn: Equation) -> Iterator[Jaxpr]:
    """Yields the equation's own jaxprs, and the traces of the user's custom rules within it."""
    yield from walk.inner_jaxprs(eqn)
    for own, _ in walk.equations_of(eqn):
        if is_users_rule(own) and not rules.is_solver(own):
            with contextlib.suppress(rules.RuleFailed):
                yield rules.trace_rule(own, rules.differentiable_operands(own))


def mapped(
    jaxpr: Jaxpr, args: Arrays, is_mapped: Sequence[bool], size: int, is_differentiated: bool
) -> tuple[Arrays, Sequence[int]]:
    """Runs the jaxpr for each row of the arguments that are mapped.

    Returns its results, and which of those have a first axis of rows.
    """
    if is_differentiated:
        if any(rules.may_be_nonlinear(found.eqn) for found in walk.equations(jaxpr)):
            # A rule on a value that the rows share would get the sum of their cotangents.
            shared = [
                avals.is_inexact(x) and not own for x, own in zip(args, is_mapped, strict=True)
            ]
            args = [
                jax.lax.broadcast(x, [size]) if s else x for x, s in zip(args, shared, strict=True)
            ]
            is_mapped = [*map(max, is_mapped, shared)]
        jaxpr = AlignedRules().jaxpr(jaxpr)
    has_rows = Dependence(of_values=True).outputs(jaxpr, tuple(map(int, is_mapped)))
    in_axes, out_axes = ([0 if each else None for each in flags] for flags in (is_mapped, has_rows))
    return jax.vmap(as_function(jaxpr), tuple(in_axes), out_axes, axis_size=size)(*args), has_rows
