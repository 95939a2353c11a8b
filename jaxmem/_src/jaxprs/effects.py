"""Find what makes code unsafe to run a second time."""

import functools

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Equation, Jaxpr
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import primitives, source, walk
from jaxmem._src.jaxprs.evaluate import (
    bind,
    evaluate,
    in_place_of,
    input_avals,
    retrace,
    with_jaxprs,
)

_DESCRIPTIONS = {
    "debug_print": "the debug print",
    "debug_callback": "the debug callback",
    "io_callback": "the io_callback",
    "rng_uniform": "the stateful random draw",
    **dict.fromkeys(["new_ref", "get", "swap", "addupdate", "freeze"], "the use of a mutable ref"),
}


def describe_first(jaxpr: Jaxpr, user: source.UserCode, but_prints: bool = False) -> str | None:
    """Describes the first side effect, as in "the debug print at model.py:12", or returns None.

    With `but_prints`, prints are not counted.
    """
    for found in walk.equations(jaxpr):
        eqn = found.eqn
        name = eqn.primitive.name
        is_inherited = any(map(compat.has_side_effects, walk.inner_jaxprs(eqn)))
        # A kernel's use of its own refs does not show outside it.
        shows = not is_inherited and all(map(compat.has_side_effects, found.outwards()))
        if (shows and not (but_prints and compat.only_prints(eqn))) or name == "rng_uniform":
            what = _DESCRIPTIONS.get(name, f"the side effect of {name}")
            return f"{what} at {found.place(user)}"
    return None


def has_effects(eqn: Equation) -> bool:
    """Whether an equation has a side effect at any depth, so that repeating it would be noticed.

    `rng_uniform` counts too: JAX gives it no effect, but it has state.
    """
    inner = (found.eqn for found in walk.equations_of(eqn))
    return compat.has_side_effects(eqn) or any(e.primitive.name == "rng_uniform" for e in inner)


def refuse_unrepeatable(jaxpr: Jaxpr, caller: str, instead: str) -> None:
    """Raises if the jaxpr has a side effect that must not be repeated.

    Prints may be repeated, as under `jax.checkpoint`. Other effects would change the result.
    """
    if effect := describe_first(jaxpr, source.UserCode(), but_prints=True):
        raise JaxmemError(
            f"{caller} computes its function again for the gradient, so {effect} would be "
            f"repeated. Move it out, or use {instead}."
        )


def without_prints(jaxpr: Jaxpr) -> Jaxpr:
    """Returns the jaxpr without its debug prints and debug callbacks, at any depth."""
    if not compat.has_side_effects(jaxpr):
        return jaxpr

    def apply(eqn: Equation, *args: Array) -> Arrays:
        if eqn.primitive.name in ("debug_print", "debug_callback"):
            return []
        if eqn.primitive.name in primitives.CALLS - {"shard_map"} and eqn.effects:
            return evaluate(walk.inner_jaxprs(eqn)[0], *args, apply=apply)
        return bind(with_jaxprs(eqn, without_prints) if eqn.effects else eqn, *args)

    return in_place_of(
        jaxpr, retrace(functools.partial(evaluate, jaxpr, apply=apply), input_avals(jaxpr))
    )
