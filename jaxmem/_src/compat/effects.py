"""The effects of a jaxpr: prints, callbacks, refs and named axes."""

from collections.abc import Hashable
from typing import Any

from jaxmem._src.compat.aliases import Equation, Jaxpr
from jaxmem._src.compat.private import core, debugging, pxla, state


def has_side_effects(code: Jaxpr | Equation) -> bool:
    """Whether it prints, calls out or touches a ref. The use of a named axis does not count."""
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in code.effects)


def only_prints(code: Jaxpr | Equation) -> bool:
    """Whether its side effects, if any, are those of `jax.debug`, which may be repeated."""
    harmless = core.NamedAxisEffect, debugging.DebugEffect, debugging.OrderedDebugEffect
    return all(isinstance(effect, harmless) for effect in code.effects)


def is_self_contained(jaxpr: Jaxpr) -> bool:
    """Whether its side effects, if any, are on refs that it makes itself."""
    harmless = core.NamedAxisEffect, core.InternalMutableArrayEffect
    return all(isinstance(effect, harmless) for effect in jaxpr.effects)


def uses_outer_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, state.RefEffect) for effect in jaxpr.effects)


def has_own_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, core.InternalMutableArrayEffect) for effect in jaxpr.effects)


def without_own_refs(closed: Jaxpr) -> Jaxpr:
    """Discharges the refs that the jaxpr makes itself into arrays. That drops its custom rules."""
    return pxla._discharge_internal_refs(closed) if has_own_refs(closed) else closed


def has_axis_effect(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, core.NamedAxisEffect) for effect in jaxpr.effects)


def without_axis(effects: Any, name: Hashable) -> Any:
    return frozenset(effects) - {core.NamedAxisEffect(name)}


def axes_crossed(eqn: Equation) -> set[Hashable]:
    """Returns the named axes along which a collective passes values.

    They are read from its parameters, because not every collective has a `NamedAxisEffect`.
    """
    if eqn.primitive.name in ("axis_index", "pvary"):
        return set()
    axes = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    return {axis for axis in (axes if isinstance(axes, tuple) else [axes]) if type(axis) is not int}
