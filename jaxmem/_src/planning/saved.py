"""Keep plans in the folder of JAX's persistent compilation cache, for later processes.

An entry is named by a digest of all that the search depends on. It holds the steps and their
figures, and a second digest of those and of the jaxpr that the steps gave. An entry that cannot be
read, or whose steps now give another jaxpr, is a miss.
"""

import contextlib
import dataclasses
import json
import uuid
from typing import Any, NamedTuple

from jaxmem._src import compat, version
from jaxmem._src.compat import Equation
from jaxmem._src.errors import optional
from jaxmem._src.jaxprs import hashing, primitives, walk
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.steps import apply
from jaxmem._src.rewrites.remedy import Rewrite, Step, Steps


class Result(NamedTuple):
    """All that a search has found out. The bytes are those of one run of the program."""

    steps: Steps
    peak_bytes: int
    confirmed: bool
    plain_peak_bytes: int | None
    relative_time: float | None
    notes: tuple[str, ...]


class Entry:
    """The cache file for one problem's plan. If the cache is off, nothing is loaded or saved."""

    def __init__(self, problem: Problem) -> None:
        self._problem, folder = problem, compat.cache_folder()
        key = folder and _key(problem)
        self._file = folder / f"jaxmem-plan-{key}.json" if folder and key else None

    def load(self) -> tuple[Result, Rewrite] | None:
        if self._file is None:
            return None
        # A remote file system has errors of its own, and damaged steps can raise anything.
        with contextlib.suppress(Exception):
            check, (steps, *figures) = _with_tuples(json.loads(self._file.read_bytes()))
            result = Result(tuple(Step(*step) for step in steps), *figures)
            if self._check(result, rewrite := apply(self._problem, result.steps)) == check:
                return result, rewrite
        return None

    def save(self, result: Result, rewrite: Rewrite) -> None:
        """Writes a draft and renames it, so that no other process sees a half-written file."""
        if self._file is None:
            return
        draft = self._file.with_suffix(f".{uuid.uuid4().hex}")
        with optional("save the plan", OSError):  # the folder may be read-only, or the disk full
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_text(json.dumps([self._check(result, rewrite), result]))
                draft.replace(self._file)
            finally:
                draft.unlink(missing_ok=True)

    def _check(self, result: Result, rewrite: Rewrite) -> str:
        program = self._problem.program
        rewritten = program.rewritten(rewrite.fn) if result.steps else program
        # Notes name the user's lines, which an edit can move without changing the jaxpr.
        found = walk.equations(program.jaxpr) if result.notes else ()
        places = sorted({each.place(program.user) for each in found})
        return hashing.portable(rewritten.jaxpr, json.dumps(result), places)


def _key(problem: Problem) -> str | None:
    """Returns the digest that names the problem's entry.

    Where an equation hides its derivative, the gradient's jaxpr is digested too. If there is then
    no gradient to trace, the result is None and the plan is not saved.
    """
    program, device = problem.program, problem.device
    jaxprs = [program.jaxpr]
    found = walk.equations(program.jaxpr) if problem.transform.parameters else ()
    if any(_hides_its_derivative(each.eqn) for each in found):
        if not problem.is_runnable:
            return None
        jaxprs.append(problem.unchanged.jaxpr)
    return hashing.portable(
        *jaxprs,
        (program.input_names, program.shardings, problem.transform, [*problem.donated]),
        (problem.budget, [remedy.action for remedy in problem.remedies], problem.saves_anyway),
        dataclasses.replace(device, platforms=frozenset(), handle=None),
        device.handle and device.handle.client.platform_version,
        version.VERSION,
    )


def _hides_its_derivative(eqn: Equation) -> bool:
    """Whether the gradient of this equation can change while its jaxpr stays the same."""
    if eqn.primitive.name in primitives.CUSTOM_CALLS:
        return not compat.is_jaxs_own_rule(eqn)
    return eqn.primitive.name.startswith("jaxmem_") or eqn.params.get("policy") is not None


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
