"""Keep plans in the folder of JAX's persistent compilation cache, for later processes.

An entry is named by a digest of all that the search depends on. It holds the steps and their
figures, and a second digest of those and of the jaxpr that the steps gave. An entry that cannot be
read, or whose steps now give another jaxpr, is a miss.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from jaxmem._src import compat, files
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import Equation
from jaxmem._src.errors import optional
from jaxmem._src.jaxprs import fingerprints, primitives, walk
from jaxmem._src.planning.problem import Problem
from jaxmem._src.rewrites.steps import Rewrite, Step, Steps
from jaxmem._src.version import VERSION


class Result(NamedTuple):
    """All that a search has found out. The bytes are those of one run of the program."""

    steps: Steps
    peak_bytes: int
    confirmed: bool
    plain_peak_bytes: int | None
    relative_time: float | None
    notes: tuple[str, ...]
    measured: bool


_timed: dict[str, str] = {}  # the text of each entry that was measured in this process


class Entry:
    """The cache file for one problem's plan.

    If the cache is off, only a measured plan is kept, and only in this process. To measure it again
    would take long, and might give another.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, folder = problem, compat.cache_folder()
        self._key = _key(problem) if folder or problem.is_timed else ""
        self.file = folder and folder / f"jaxmem-plan-{self._key}.json"

    def load(self) -> tuple[Result, Rewrite] | None:
        if not (self.file or self._key in _timed):
            return None
        # A remote file system has errors of its own, and damaged steps can raise anything.
        with contextlib.suppress(Exception):
            text = _timed.get(self._key) or self.file.read_bytes()  # type: ignore[union-attr]
            check, (steps, *figures) = _with_tuples(json.loads(text))
            result = Result(tuple(Step(*step) for step in steps), *figures)
            rewrite = self._problem.start.apply(result.steps).rewrite
            return (result, rewrite) if self._check(result, rewrite) == check else None
        return None

    def save(self, result: Result, rewrite: Rewrite) -> None:
        with optional("save the plan", OSError):  # the folder may be read-only, or the disk full
            text = self._key and json.dumps([self._check(result, rewrite), result])
            _timed.update({self._key: text} if result.measured else {})
            if self.file:
                self.file.parent.mkdir(parents=True, exist_ok=True)
                files.replace_text(self.file, text)

    def _check(self, result: Result, rewrite: Rewrite) -> str:
        program, transform = self._problem.program, self._problem.transform
        # The gradient is slow to trace, so it is digested only if the jaxpr does not decide it.
        is_hidden = any(_hides_its_derivative(each.eqn) for each in walk.equations(program.jaxpr))
        jaxpr = (transform if is_hidden else Transform()).trace(rewrite.fn, program)
        # Notes name the user's lines, which an edit can move without changing the jaxpr.
        found = walk.equations(program.jaxpr) if result.notes else ()
        places = sorted({each.place(program.user) for each in found})
        return fingerprints.portable(jaxpr, json.dumps(result), places)


def _key(problem: Problem) -> str:
    program, device = problem.program, problem.device
    return fingerprints.portable(
        program.jaxpr,
        (program.input_names, program.shardings, problem.transform, [*problem.donated]),
        (problem.budget, [remedy.action for remedy in problem.remedies]),
        (problem.saves_anyway, problem.is_timed),
        dataclasses.replace(device, platforms=frozenset(), handle=None),
        device.handle and device.handle.client.platform_version,
        _digest_of_jaxmem(),
    )


@functools.cache
def _digest_of_jaxmem() -> str:
    """An install from git changes its code and keeps its version, so the code is digested."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join([VERSION.encode(), *map(Path.read_bytes, sources)])).hexdigest()


def _hides_its_derivative(eqn: Equation) -> bool:
    """Whether the gradient of this equation could change while its jaxpr stays the same."""
    if eqn.primitive.name in primitives.CUSTOM_CALLS:
        return not compat.is_jaxs_own_rule(eqn)
    takes_functions = eqn.primitive.name in ("custom_linear_solve", "linear_call")
    is_jaxs = compat.is_jaxs_own_primitive(eqn)
    return takes_functions or not is_jaxs or eqn.params.get("policy") is not None


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
