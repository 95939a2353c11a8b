"""Find the values that a function reaches besides its arguments, and the numbers that change."""

import contextlib
import functools
import inspect
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxmem._src import compat
from jaxmem._src.compat import Array, Equation, Jaxpr, Literal
from jaxmem._src.jaxprs import hashing
from jaxmem._src.jaxprs.evaluate import bind, evaluate, input_avals, retrace

Place = tuple[int, int]  # the index of an equation, and which of its operands

_DEEPEST = 3  # how many levels of functions that hold other functions are followed


def reached_by(fn: Any, depth: int = _DEEPEST) -> list[Any]:
    """Returns the values that `fn` holds, is bound to, closes over or names as globals."""
    values = [getattr(fn, name, None) for name in ("func", "__self__", "__defaults__")]
    if isinstance(fn, functools.partial):
        values += [*fn.args, *fn.keywords.values()]
    for cell in getattr(fn, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            values.append(cell.cell_contents)
    if inspect.isfunction(fn):
        values += [fn.__globals__.get(name) for name in fn.__code__.co_names]
    for owner in None if inspect.isfunction(fn) else fn, getattr(fn, "__self__", None):
        values += getattr(owner, "__dict__", {}).values()
    inner = [v for v in values if inspect.isfunction(v) or isinstance(v, functools.partial)]
    return values + [value for each in inner if depth for value in reached_by(each, depth - 1)]


class Numbers:
    """The literals of a trace, and the layout of its equations. It keeps no array alive."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._layout = [
            (eqn.primitive, *((type(atom), atom.aval) for atom in eqn.invars)) for eqn in jaxpr.eqns
        ]
        self._values = {
            (index, k): hashing.constant_key(atom.val)
            for index, eqn in enumerate(jaxpr.eqns)
            for k, atom in enumerate(eqn.invars)
            if isinstance(atom, Literal) and isinstance(atom.val, compat.HOST_VALUES)
        }

    def changed_since(self, before: "Numbers") -> set[Place] | None:
        """Returns the places of the literals that have changed, or None if the equations differ."""
        if self._layout != before._layout:
            return None
        return {at for at, value in self._values.items() if value != before._values.get(at)}


def with_numbers_as_inputs(jaxpr: Jaxpr, places: Collection[Place]) -> tuple[Jaxpr, list[Any]]:
    """Turns the literals at `places` into further inputs. Returns the jaxpr and their values."""
    literals: dict[Place, Any] = {
        (id(jaxpr.eqns[i]), k): jaxpr.eqns[i].invars[k] for i, k in sorted(places)
    }
    own = len(jaxpr.invars)

    def lifted(*inputs: Array) -> list[Array]:
        types = (atom.aval for atom in literals.values())
        given = dict(zip(literals, map(compat.as_weak_as, inputs[own:], types), strict=True))

        def apply(eqn: Equation, *args: Array) -> list[Array]:
            return bind(eqn, *(given.get((id(eqn), k), x) for k, x in enumerate(args)))

        return evaluate(jaxpr, *inputs[:own], apply=apply)

    values = [np.asarray(atom.val, atom.aval.dtype) for atom in literals.values()]
    return retrace(lifted, input_avals(jaxpr) + values) if values else jaxpr, values
