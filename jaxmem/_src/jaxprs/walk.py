"""Look inside jaxprs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

import jax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Atom, Equation, Jaxpr, Literal, Traceback, Var
from jaxmem._src.jaxprs import primitives, scopes, source

# The address of an equation: its index in `equations(jaxpr)`. Each further index picks an equation
# within the custom rule of the one before.
Path = tuple[int, ...]


class Located(NamedTuple):
    """An equation, and the call, loop or branch whose jaxpr it stands in."""

    eqn: Equation
    parent: "Located | None"

    def outwards(self) -> Iterator[Equation]:
        here: Located | None = self
        while here is not None:
            yield here.eqn
            here = here.parent

    def tracebacks(self) -> list[Traceback]:
        """Returns the tracebacks of the equation and its callers, to pass to `UserCode.stack`.

        The list also has their `Site`s, each of which stands for the tracebacks of its statement.
        """
        pairs = ((eqn.source_info.traceback, scopes.site_of(eqn)) for eqn in self.outwards())
        return [each for pair in pairs for each in pair if each is not None]

    def stack(self, user: source.UserCode) -> source.Stack:
        return user.stack(*self.tracebacks())

    def place(self, user: source.UserCode) -> str:
        """The user's file and line, for use in a sentence."""
        return source.place(self.stack(user))

    def describe_loop(self, user: source.UserCode) -> str:
        """Returns words such as "scan at model.py:12" for the outermost loop at or in here."""
        loop = next(each for each, _ in equations_of(self.eqn) if primitives.is_loop(each))
        here = self if loop is self.eqn else Located(loop, self)
        return f"{scopes.loop_name(loop)} at {here.place(user)}"


def place_of(eqn: Equation, user: source.UserCode) -> str:
    return Located(eqn, None).place(user)


def inner_jaxprs(eqn: Equation) -> list[Jaxpr]:
    return jaxprs_in(eqn.params)


def jaxprs_in(params: dict[str, Any]) -> list[Jaxpr]:
    if "branches" in params:
        return list(params["branches"])
    return [value for value in params.values() if compat.is_jaxpr(value)]


def equations(jaxpr: Jaxpr) -> Iterator[Located]:
    """Every equation at any depth. A jaxpr that is called from many places is entered once."""
    entered: set[int] = set()

    def visit(jaxpr: Jaxpr, parent: Located | None) -> Iterator[Located]:
        for eqn in jaxpr.eqns:
            here = Located(eqn, parent)
            yield here
            for inner in inner_jaxprs(eqn):
                if id(inner) not in entered:
                    entered.add(id(inner))
                    yield from visit(inner, here)

    return visit(jaxpr, None)


def equations_of(eqn: Equation) -> Iterator[Located]:
    """The equation, and those at any depth inside it."""
    return itertools.chain([Located(eqn, None)], *map(equations, inner_jaxprs(eqn)))


def find(jaxpr: Jaxpr, *primitives: str) -> list[Located]:
    return [found for found in equations(jaxpr) if found.eqn.primitive.name in primitives]


def holds_loop(eqn: Equation) -> bool:
    return any(primitives.is_loop(found.eqn) for found in equations_of(eqn))


def is_variable(atom: Atom) -> TypeGuard[Var]:
    return not isinstance(atom, Literal)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """Returns the atoms that are variables and not literals. Only variables can be hashed."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def unread_results(eqns: Sequence[Equation]) -> list[Var]:
    read = {var for eqn in eqns for var in variables(eqn.invars)}
    return [var for eqn in eqns for var in eqn.outvars if var not in read]


def free_variables(eqns: Sequence[Equation]) -> list[Var]:
    """Returns the variables that these equations read and do not make, each once."""
    made = {var for eqn in eqns for var in eqn.outvars}
    read = variables(atom for eqn in eqns for atom in eqn.invars)
    return [var for var in dict.fromkeys(read) if var not in made]


def live_equations(eqns: Sequence[Equation], outputs: Iterable[Atom]) -> list[Equation]:
    """Returns the equations that have effects or that `outputs` need, unchanged and in order."""
    needed, live = {*variables(outputs)}, []
    for eqn in reversed(eqns):
        if eqn.effects or needed.intersection(eqn.outvars):
            needed.update(variables(eqn.invars))
            live.append(eqn)
    return live[::-1]


def last_reads(eqns: Sequence[Equation], outputs: Iterable[Atom] = ()) -> dict[Var, int]:
    """The index of the last equation that reads each variable. An output is read after them all."""
    reads = {var: index for index, eqn in enumerate(eqns) for var in variables(eqn.invars)}
    return reads | dict.fromkeys(variables(outputs), len(eqns))


def holds_tracers(jaxpr: Jaxpr) -> bool:
    """Whether a tracer is among its constants, or among those of a jaxpr within it."""
    return any(isinstance(const, jax.core.Tracer) for const in constants(jaxpr))


def constants(jaxpr: Jaxpr) -> Iterator[Array]:
    """Yields the `consts` of the jaxpr and of those within it, and the values of their literals."""
    yield from compat.consts_of(jaxpr)
    for eqn, _ in equations(jaxpr):
        yield from (const for inner in inner_jaxprs(eqn) for const in compat.consts_of(inner))
        yield from (atom.val for atom in eqn.invars if isinstance(atom, Literal))


class Tally:
    """Counts the equations that pass a test, or adds up a figure, as if all calls were inlined."""

    def __init__(self, counts: Callable[[Equation], int] = lambda eqn: True) -> None:
        self._counts = counts
        self._known: dict[int, tuple[Jaxpr, int]] = {}  # the jaxpr is kept so that its id is too

    def __call__(self, jaxpr: Jaxpr) -> int:
        if id(jaxpr) not in self._known:
            self._known[id(jaxpr)] = jaxpr, sum(map(self.within, jaxpr.eqns))
        return self._known[id(jaxpr)][1]

    def within(self, eqn: Equation) -> int:
        return self._counts(eqn) + sum(map(self, inner_jaxprs(eqn)))


def longest_stretch(jaxpr: Jaxpr) -> int:
    """The most equations that XLA schedules together: those of the program or of a loop's body."""
    own: dict[int, int] = {}

    def length(jaxpr: Jaxpr) -> int:
        if id(jaxpr) not in own:
            calls = (eqn for eqn in jaxpr.eqns if eqn.primitive.name in primitives.CALLS)
            own[id(jaxpr)] = len(jaxpr.eqns) + sum(
                length(j) for e in calls for j in inner_jaxprs(e)
            )
        return own[id(jaxpr)]

    bodies = (each for found in equations(jaxpr) for each in inner_jaxprs(found.eqn))
    return max(map(length, (jaxpr, *bodies)))


def can_stand_alone(jaxpr: Jaxpr) -> bool:
    """Whether the jaxpr can be compiled outside the transformation that it was traced in."""
    return not holds_tracers(jaxpr) and not uses_outer_axis(jaxpr)


def uses_outer_axis(jaxpr: Jaxpr) -> bool:
    """Whether it names an axis of a `vmap` or a `shard_map` that lies outside it."""
    return compat.has_axis_effect(jaxpr) or outer_collective(jaxpr) is not None


def outer_collective(jaxpr: Jaxpr) -> Located | None:
    """Returns the first collective over an axis of an enclosing `vmap` or `shard_map`, or None.

    The jaxpr's effects are not enough to find it, because not every collective has one.
    """
    outer = compat.outer_axes()
    found = equations(jaxpr) if outer else ()
    return next((each for each in found if outer & compat.axes_crossed(each.eqn)), None)


def order_of(found: Located) -> int:
    """How many derivatives have been taken of an equation, by its names and its callers'."""
    return sum(compat.derivatives_in(eqn.source_info.name_stack) for eqn in found.outwards())
