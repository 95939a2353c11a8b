"""Keep plans in the folder of JAX's persistent compilation cache, for later processes.

An entry is named by a digest of all that the search depends on. It holds the steps and their
figures, and a second digest of those and of the jaxpr that the steps gave. An entry that cannot be
read, or whose steps now give another jaxpr, is a miss.
"""

import contextlib
import dataclasses
import json
from typing import Any, NamedTuple

from jaxmem._src import compat
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import Equation
from jaxmem._src.cost import cache
from jaxmem._src.errors import optional
from jaxmem._src.jaxprs import fingerprints, primitives, walk
from jaxmem._src.planning.problem import Problem
from jaxmem._src.rewrites.steps import Rewrite, Step, Steps


class Result(NamedTuple):
    """All that a search has found out. The bytes are those of one run of the program."""

    steps: Steps
    peak_bytes: int
    confirmed: bool
    plain_peak_bytes: int | None
    relative_time: float | None
    notes: tuple[str, ...]
    measured: bool

    @classmethod
    def of_data(cls, data: Any) -> "Result":
        return cls(tuple(Step(*step) for step in data[0]), *data[1:])


_timed: dict[str, tuple[str, Result]] = {}  # each entry that was measured in this process


class Entry:
    """The place of one problem's plan in the cache.

    If the cache is off, only a measured plan is kept, and only in this process. To measure it again
    would take long, and might give another.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self.is_on_disk = problem, bool(compat.cache_folder())
        self._name = f"plan-{key(problem)}" if self.is_on_disk or problem.is_timed else ""
        self.was_timed_here = self._name in _timed

    def load(self) -> tuple[Result, Rewrite] | None:
        with contextlib.suppress(Exception):  # the steps may be those of another program
            if known := _timed.get(self._name) or cache.load(self._name):
                result = Result.of_data(known[1])
                rewrite = self._problem.start.apply(result.steps).rewrite
                return (result, rewrite) if self._check(result, rewrite) == known[0] else None
        return None

    def save(self, result: Result, rewrite: Rewrite) -> None:
        with optional("save the plan"):
            if self._name:
                entry = self._check(result, rewrite), result
                _timed.update({self._name: entry} if result.measured else {})
                cache.save(self._name, entry)

    def _check(self, result: Result, rewrite: Rewrite) -> str:
        program, transform = self._problem.program, self._problem.transform
        # The gradient is slow to trace, so it is digested only if the jaxpr does not decide it.
        is_hidden = any(_hides_its_derivative(each.eqn) for each in walk.equations(program.jaxpr))
        jaxpr = (transform if is_hidden else Transform()).trace(rewrite.fn, program)
        # Notes name the user's lines, which an edit can move without changing the jaxpr.
        found = walk.equations(program.jaxpr) if result.notes else ()
        places = sorted({each.place(program.user) for each in found})
        return fingerprints.portable(jaxpr, json.dumps(result), places)


def key(problem: Problem) -> str:
    """Returns a digest of all that the search depends on."""
    program, device = problem.program, problem.device
    return fingerprints.portable(
        program.jaxpr,
        (program.input_names, program.shardings, problem.transform, [*problem.donated]),
        (problem.budget, [remedy.action for remedy in problem.remedies]),
        (problem.saves_anyway, problem.is_timed),
        dataclasses.replace(device, platforms=frozenset(), handle=None),
        compat.version_of(device.handle),
    )


def _hides_its_derivative(eqn: Equation) -> bool:
    """Whether the gradient of this equation could change while its jaxpr stays the same."""
    if eqn.primitive.name in primitives.CUSTOM_CALLS:
        return not compat.is_jaxs_own_rule(eqn)
    takes_functions = eqn.primitive.name in ("custom_linear_solve", "linear_call")
    is_jaxs = compat.is_jaxs_own_primitive(eqn)
    return takes_functions or not is_jaxs or eqn.params.get("policy") is not None
