"""Cures that need no jaxmem. Each is applied as the user would apply it, and measured."""

import collections
import contextlib
import dataclasses
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxmem._src import compat, progress
from jaxmem._src.calls import reading, tracing
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.cost.device import MEMORY_SCHEDULER
from jaxmem._src.cost.holders import Holder, total_of
from jaxmem._src.errors import JaxmemError
from jaxmem._src.hooks import Hook
from jaxmem._src.jaxprs.source import Frame
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports import libraries, options
from jaxmem._src.reports.contents import Option

_MOST_FUNCTIONS = 2  # each costs a trace


def cures(problem: Problem, holders: Sequence[Holder], confirm: bool | None) -> list[Option]:
    """Returns those that make a program fit, which is over its budget as it is written."""
    tries: list[Callable[[], Option | None]] = [
        lambda: libraries.with_fewer_checkpoints(problem, confirm),
        lambda: libraries.without_history(problem, confirm),
        lambda: next(_checkpointed_functions(problem, holders, confirm), None),
        lambda: _with_another_scheduler(problem) if confirm is not False else None,
    ]
    found = []
    for attempt in tries:
        with contextlib.suppress(JaxmemError):  # the changed call may not be traceable
            found.append(attempt())
    return [each for each in found if each]


def _checkpointed_functions(
    problem: Problem, holders: Sequence[Holder], confirm: bool | None
) -> Iterator[Option]:
    call = problem.call
    if call is None or not (
        problem.transform.parameters or reading.holds_backward_pass(problem.program)
    ):
        return
    for module, name in _functions_that_hold(holders, problem.program.name)[:_MOST_FUNCTIONS]:
        progress.announce(f"Trying: jax.checkpoint on {name}")
        # Skip the function if `jax.checkpoint` fails on it, as when an argument has to be static.
        with contextlib.suppress(JaxmemError):
            with Hook(module, name).around(_checkpointed), compat.tracing_anew():
                program = tracing.trace(call, problem.program.user)
            changed = problem.with_program(program)
            if changed.is_runnable and options.fits_as_changed(changed, confirm):
                code = getattr(module, name).__code__
                place = Frame(code.co_filename, code.co_firstlineno, name)
                how = f"@jax.checkpoint  # on {name}, at {place}"
                yield options.by_hand(changed, f"checkpoint {name}", how, problem)


def _checkpointed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return jax.checkpoint(original)(*args, **kwargs)


def _functions_that_hold(holders: Sequence[Holder], but: str) -> list[tuple[Any, str]]:
    """Returns (module, name) for the module-level functions that hold much memory, largest first.

    A function counts if a quarter of the bytes or more are made under it. `but` is a name to skip.
    """
    held = collections.Counter[tuple[str, str]]()

    def count(holder: Holder) -> None:
        for part in holder.parts if any(part.stack for part in holder.parts) else ():
            count(part)
        if not any(part.stack for part in holder.parts):
            held.update(dict.fromkeys(((f.file, f.function) for f in holder.stack), holder.bytes))

    for holder in holders:
        count(holder)
    much = total_of(holders) / 4
    places = [place for place, nbytes in held.most_common() if nbytes >= much and place[1] != but]
    found = ((_module_of(*place), place[1]) for place in places)
    return [(module, name) for module, name in found if module]


def _module_of(file: str, name: str) -> types.ModuleType | None:
    for module in [*sys.modules.values()]:
        fn = vars(module).get(name) if type(module) is types.ModuleType else None
        is_own = isinstance(fn, types.FunctionType) and fn.__globals__ is vars(module)
        if is_own and fn.__code__.co_filename == file:  # type: ignore[union-attr]
            return module
    return None


def _with_another_scheduler(problem: Problem) -> Option | None:
    """Returns the option of XLA's memory-saving CPU scheduler, if the program fits with it.

    It compiles only if the estimate for that scheduler saves a fifth, and is within twice the
    budget.
    """
    device, stage = problem.device, problem.unchanged.stage
    if device.is_accelerator or device.schedules_for_memory or problem.unchanged.needs_compiler:
        return None
    device = device.compiling_with((MEMORY_SCHEDULER,))
    program = dataclasses.replace(problem.program, jaxpr=stage.jaxpr)
    other = Problem(program, Transform(), device, problem.allowance, problem.donated).unchanged
    if other.estimate.peak_bytes > min(2 * problem.budget, 0.8 * problem.needs.peak_bytes):
        return None
    # An older XLA has no such option, and then gives no figure.
    if not (problem.fits(other, confirm=True) and other.confirmed):
        return None
    how = 'jax.jit(..., compiler_options={{"{}": "{}"}})'.format(*MEMORY_SCHEDULER)
    summary = "without jaxmem: XLA's other scheduler"
    return Option((), summary, problem.whole_peak(other), how=how, confirmed=True)
