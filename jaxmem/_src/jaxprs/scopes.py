"""Facts that are attached to equations as named scopes, which survive every transformation."""

from contextlib import AbstractContextManager
from typing import TypeVar

import jax

from jaxmem._src import compat
from jaxmem._src.compat import Equation, Traceback

Mark = TypeVar("Mark", bound=str)

ASSUMED_STEPS = 100  # of a `while` of which nothing is known


def marks_of(eqn: Equation, kind: type[Mark]) -> list[Mark]:
    """The equation's scopes that are of this subclass of `str`, innermost first."""
    names = compat.scope_names(eqn.source_info.name_stack)
    return [name for name in reversed(names) if isinstance(name, kind)]


class Site(str):
    """A scope that names a NumPyro site and remembers the statement that declared it.

    The library does the site's work later, so that statement is not in the equations' tracebacks.
    """

    tracebacks: tuple[Traceback, ...] = ()  # of the statement, innermost first
    is_deterministic = False


def site_of(eqn: Equation) -> Site | None:
    return next(iter(marks_of(eqn, Site)), None)


class _Schedule(str):
    steps: float
    checkpoints: int


def in_schedule(steps: float, checkpoints: int = 0) -> AbstractContextManager[None]:
    """Mark the loops that are traced in this block as parts of a checkpoint schedule.

    Args:
      steps: how many steps each of the loops takes on average.
      checkpoints: how many carries they keep.
    """
    mark = _Schedule("schedule")
    mark.steps, mark.checkpoints = max(steps, 0), checkpoints
    return jax.named_scope(mark)


def is_in_schedule(loop: Equation) -> bool:
    return bool(marks_of(loop, _Schedule))


def checkpoints_of(loop: Equation) -> int:
    return next((mark.checkpoints for mark in marks_of(loop, _Schedule)), 0)


def steps_of(loop: Equation) -> float:
    marked = next((mark.steps for mark in marks_of(loop, _Schedule)), ASSUMED_STEPS)
    return loop.params.get("length", marked)


class _SeldomDear(str):
    pass


def seldom_dear() -> AbstractContextManager[None]:
    """Mark a `cond` that is traced in this block as one that mostly takes its cheapest branch."""
    return jax.named_scope(_SeldomDear("fallback"))


def is_seldom_dear(cond: Equation) -> bool:
    return bool(marks_of(cond, _SeldomDear))


def loop_name(loop: Equation) -> str:
    """Returns the name by which the user knows a loop, such as "scan" or "fori_loop".

    A `fori_loop` and a `map` can trace to the same equation as a `scan`, so the traceback decides.
    """
    if is_in_schedule(loop):
        return "checkpointed loop"
    name = "while_loop" if loop.primitive.name == "while" else "scan"
    for code, _ in compat.code_locations(loop.source_info.traceback):
        if "control_flow" in code.co_filename and code.co_name in ("fori_loop", "map"):
            name = code.co_name
    return name
