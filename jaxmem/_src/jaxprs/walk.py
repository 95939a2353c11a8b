"""Look inside jaxprs."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

from jaxmem._src import compat
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.numpyro import sites


class Located(NamedTuple):
    """An equation, and the call, loop or branch whose jaxpr it stands in."""

    eqn: Equation
    parent: "Located | None"

    def outwards(self) -> Iterator[Equation]:
        here: Located | None = self
        while here is not None:
            yield here.eqn
            here = here.parent

    def tracebacks(self) -> list[compat.Traceback]:
        """For `UserCode.stack`. A site stands for the tracebacks of its statement."""
        pairs = ((eqn.source_info.traceback, sites.of(eqn)) for eqn in self.outwards())
        return [each for pair in pairs for each in pair if each is not None]


def inner_jaxprs(eqn: Equation) -> list[Jaxpr]:
    if "branches" in eqn.params:
        return list(eqn.params["branches"])
    return [value for value in eqn.params.values() if compat.is_jaxpr(value)]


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


def live_equations(jaxpr: Jaxpr) -> list[Equation]:
    """Those that the outputs need, as they stand."""
    needed, live = {id(atom) for atom in jaxpr.outvars}, []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or any(id(var) in needed for var in eqn.outvars):
            needed.update(map(id, eqn.invars))
            live.append(eqn)
    return live[::-1]


def holds_tracers(jaxpr: Jaxpr) -> bool:
    """Whether a tracer is among its constants, or among those of a jaxpr within it."""
    nested = (inner for found in equations(jaxpr) for inner in inner_jaxprs(found.eqn))
    return any(
        isinstance(const, jax.core.Tracer)
        for each in itertools.chain([jaxpr], nested)
        for const in compat.consts_of(each)
    )


class Tally:
    """Counts the equations that pass a test, as if every call were inlined."""

    def __init__(self, counts: Callable[[Equation], bool] = lambda eqn: True) -> None:
        self._counts = counts
        self._known: dict[int, tuple[Jaxpr, int]] = {}  # the jaxpr is kept so that its id is too

    def __call__(self, jaxpr: Jaxpr) -> int:
        if id(jaxpr) not in self._known:
            self._known[id(jaxpr)] = jaxpr, sum(map(self.within, jaxpr.eqns))
        return self._known[id(jaxpr)][1]

    def within(self, eqn: Equation) -> int:
        return self._counts(eqn) + sum(map(self, inner_jaxprs(eqn)))


ASSUMED_STEPS = 100  # of a `while` of which nothing is known


class _About(str):
    steps: float
    checkpoints: int


def about(steps: float, checkpoints: int = 0) -> AbstractContextManager[None]:
    """Marks the loops that are traced in this block as parts of a checkpoint schedule.

    Args:
      steps: how many they take on average.
      checkpoints: how many carries they keep.
    """
    mark = _About("schedule")
    mark.steps, mark.checkpoints = max(steps, 0), checkpoints
    return jax.named_scope(mark)


def _mark(eqn: Equation) -> _About | None:
    names = compat.scope_names(eqn.source_info.name_stack)
    return next((name for name in reversed(names) if isinstance(name, _About)), None)


def checkpoints_of(eqn: Equation) -> int:
    mark = _mark(eqn)
    return mark.checkpoints if mark else 0


def steps_of(eqn: Equation) -> float:
    mark = _mark(eqn)
    return eqn.params.get("length", ASSUMED_STEPS if mark is None else mark.steps)


def loop_name(eqn: Equation) -> str:
    """What the user called: a `fori_loop` and a `map` leave the same equation as a `scan`."""
    if _mark(eqn):
        return "checkpointed loop"
    name = "while_loop" if eqn.primitive.name == "while" else "scan"
    for code, _ in compat.code_locations(eqn.source_info.traceback):
        if "control_flow" in code.co_filename and code.co_name in ("fori_loop", "map"):
            name = code.co_name
    return name
