"""Keys that tell whether a function has traced to the same program as before."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxmem._src import compat
from jaxmem._src.calls import statics
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.hashing import Likeness


def outline(jaxpr: compat.Jaxpr) -> Hashable:
    """Its primitives, shapes and lengths, which decide its memory, but none of its values."""
    numbers: dict[Hashable, int] = {}
    known: dict[int, int] = {}

    def step(eqn: compat.Equation) -> Hashable:
        types = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
        return eqn.primitive, eqn.params.get("length"), *types, *map(number, walk.inner_jaxprs(eqn))

    def number(jaxpr: compat.Jaxpr) -> int:
        if id(jaxpr) not in known:
            key = *map(step, jaxpr.eqns), *(atom.aval for atom in (*jaxpr.invars, *jaxpr.outvars))
            known[id(jaxpr)] = numbers.setdefault(key, len(numbers))
        return known[id(jaxpr)]

    number(jaxpr)
    return tuple(numbers)


def exact(jaxpr: compat.Jaxpr) -> Hashable | None:
    """All that decides its values and derivatives, or None if a custom rule cannot be replayed."""
    likeness = _Exact(with_rules=True)
    likeness.of_jaxpr(jaxpr)
    types = (atom.aval for atom in (*jaxpr.invars, *jaxpr.outvars))  # with their weak types
    return (*likeness.keys(), *types) if likeness.is_replayable else None


class _Exact(Likeness):
    """Its keys stay true after the jaxpr is gone, and after NumPy arrays have changed in place."""

    is_replayable = True

    def keys(self) -> list[Hashable]:
        return list(self._numbers)

    def _constant(self, value: Any) -> Hashable:
        if isinstance(value, int | float | complex | np.generic | np.ndarray):
            return statics.digest(np.asarray(value))
        self.is_replayable &= not isinstance(value, jax.core.Tracer)
        return statics.Identity(value)

    def _untraceable_rule(self) -> Hashable:
        self.is_replayable = False
        return None
