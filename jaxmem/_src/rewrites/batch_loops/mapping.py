"""Put code under a `vmap` that its author did not ask for, and keep its derivatives."""

from collections.abc import Sequence

import jax

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import AlignedRules
from jaxmem._src.compat import Arrays, Jaxpr
from jaxmem._src.jaxprs import avals, effects, primitives, rules, splits, walk
from jaxmem._src.jaxprs.dependence import Dependence
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.jaxprs.source import UserCode

# What these do under `vmap` is their author's choice, and need not be what a loop would do.
_KNOW_OF_VMAP = primitives.OVER_THE_BATCH | primitives.names(
    "custom_vmap_call pure_callback ffi_call nonbatchable rng_bit_generator"
)


def why_not(jaxpr: Jaxpr, user: UserCode) -> str | None:
    """Returns why `vmap` might give other results than one call after another, or None."""
    if effect := effects.describe_first(jaxpr, user):
        return f"{effect} would happen in another order"
    for found in walk.equations(jaxpr):
        eqn, *around = found.outwards()
        name = eqn.primitive.name
        if name in _KNOW_OF_VMAP or rules.is_solver(eqn) or compat.axes_crossed(eqn):
            return f"the {name} at {found.place(user)} may act otherwise under vmap"
        keys = (atom for atom in eqn.invars if avals.is_key(atom.aval))
        if not all(map(splits.is_threefry, keys)):
            return f"the key at {found.place(user)} would draw other numbers under vmap"
        if name == "while" and any(each.primitive.name in ("cond", "while") for each in around):
            return f"the while_loop at {found.place(user)} would also run where it is skipped now"
    return None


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
