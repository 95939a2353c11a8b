"""Find a column of shape (N, 1) that is broadcast against a vector of shape (N,) by accident.

The broadcast is deliberate if the program itself gave the column its extra axis, as `x[:, None]`
does, if it wrote the vector as a row, or if the two are views of one array. That leaves the columns
that came out of a layer, or were passed in as data.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxmem._src import compat
from jaxmem._src.compat import Atom, Aval, Equation, Jaxpr, Literal, Var
from jaxmem._src.jaxprs import primitives, walk
from jaxmem._src.jaxprs.avals import elements

_SHORTEST = 32  # below this, equal lengths are as likely to be chance
_ADD_AXES = ("broadcast_in_dim", "reshape", "expand_dims")
_VIEWS = (*_ADD_AXES, "squeeze", "slice", "transpose", "convert_element_type")


class Accident(NamedTuple):
    where: walk.Located
    column: Aval
    result: Aval


def find(jaxpr: Jaxpr) -> list[Accident]:
    finder = _Finder()
    finder.visit(jaxpr, [False] * len(jaxpr.invars), None)
    return finder.accidents


class _Finder:
    def __init__(self) -> None:
        self.accidents: list[Accident] = []
        self._visited: dict[tuple[Any, ...], list[bool]] = {}

    def visit(self, jaxpr: Jaxpr, given: Sequence[bool], parent: walk.Located | None) -> list[bool]:
        """Records the accidents in `jaxpr`, and returns which outputs got an axis on purpose.

        `given` says the same of each input.
        """
        key = id(jaxpr), *given
        if key in self._visited:
            return self._visited[key]
        widened = {var for var, flag in zip(jaxpr.invars, given, strict=True) if flag}
        makers: dict[Var, Equation] = {}

        def is_widened(atom: Atom) -> bool:
            return elements(atom.aval) == 1 or (walk.is_variable(atom) and atom in widened)

        for eqn in jaxpr.eqns:
            name, flags = eqn.primitive.name, [is_widened(atom) for atom in eqn.invars]
            results = [False] * len(eqn.outvars)
            if name in _ADD_AXES:
                results = [flags[0] or _unit_axes(eqn.outvars[0]) > _unit_axes(eqn.invars[0])]
            elif name in primitives.ELEMENTWISE or name in _VIEWS or name in primitives.VIEWS:
                results = [all(flags)] * len(eqn.outvars)
            if name in primitives.ELEMENTWISE:
                column = _stray_column(eqn, makers)
                if column is not None and not is_widened(column):
                    where = walk.Located(eqn, parent)
                    self.accidents.append(Accident(where, column.aval, eqn.outvars[0].aval))
            for inner in walk.inner_jaxprs(eqn):
                # An inner jaxpr takes the last operands: a branch is not passed the index, nor a
                # `while` body the constants of its condition.
                passed = ([True] * len(inner.invars) + flags)[len(flags) :]
                returned = self.visit(inner, passed, walk.Located(eqn, parent))
                results = returned if len(returned) == len(results) else results
            widened.update(var for var, flag in zip(eqn.outvars, results, strict=True) if flag)
            if name in _VIEWS:
                makers[eqn.outvars[0]] = eqn
        self._visited[key] = [is_widened(atom) for atom in jaxpr.outvars]
        return self._visited[key]


def _unit_axes(atom: Atom) -> int:
    return atom.aval.shape.count(1)


def _stray_column(eqn: Equation, makers: dict[Var, Equation]) -> Any:
    """Returns the operand of shape (..., N, 1) if an unrelated one has shape (N,), or else None."""
    shape = eqn.outvars[0].aval.shape
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < _SHORTEST:
        return None
    passed = [_as_passed(var, eqn, makers) for var in walk.variables(eqn.invars)]
    for column in (var for var in passed if var.aval.shape[-2:] == (shape[-1], 1)):
        for row in (var for var in passed if var.aval.shape == shape[-1:]):
            if _viewed(row, makers) is not _viewed(column, makers):
                return column
    return None


def _as_passed(var: Var, eqn: Equation, makers: dict[Var, Equation]) -> Any:
    """Returns an operand of `eqn` as the user passed it, before that same call broadcast it."""
    while (maker := makers.get(var)) and not isinstance(maker.invars[0], Literal):
        site = compat.call_site(maker.source_info.traceback)
        if maker.primitive.name not in (*_ADD_AXES, "convert_element_type"):
            break
        if site != compat.call_site(eqn.source_info.traceback):
            break
        var = maker.invars[0]
    return var


def _viewed(var: Atom, makers: dict[Var, Equation]) -> Any:
    while walk.is_variable(var) and var in makers:
        var = makers[var].invars[0]
    return var
