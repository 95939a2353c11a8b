"""Guard each program at the point where JAX compiles it.

There the jaxpr is complete, and the user's code has already been traced.
"""

import dataclasses
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from jaxmem._src import compat
from jaxmem._src.cli import output
from jaxmem._src.cli.guard import live
from jaxmem._src.cli.guard.dispatch import Dispatch
from jaxmem._src.cli.guard.guard import Entry, Guard, say
from jaxmem._src.compat import Jaxpr
from jaxmem._src.compat.lowering import Lowering, intercept_lowering, ready_to_lower
from jaxmem._src.cost import xla
from jaxmem._src.cost.device import default_device, of_handle
from jaxmem._src.hooks import PerThread
from jaxmem._src.jaxprs import meshes, source
from jaxmem._src.jaxprs.evaluate import input_avals, retrace
from jaxmem._src.reports.contents import decisive_bytes


class _Seen(NamedTuple):
    dispatch: Dispatch  # without its jaxpr, which would keep the jaxpr's constants alive
    all_bytes: float
    replacement: Jaxpr | None


class Compiles:
    """Passes each program that JAX compiles to the guard, from the moment that it is constructed.

    Attributes:
      also: an extra check for this thread, which sees each new `Dispatch` before the guard.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard, self.also = guard, PerThread()
        # Decisions are cached, since a program with effects is lowered again at each call.
        self._seen: weakref.WeakKeyDictionary[Jaxpr, dict[object, _Seen]]
        self._seen = weakref.WeakKeyDictionary()
        intercept_lowering(self._to_lower, may_wait=not guard.shrinks)

    def _to_lower(self, lowering: Lowering) -> Jaxpr:
        jaxpr = lowering.jaxpr
        if self._guard.is_at_work or xla.is_being_asked():
            return jaxpr
        variants = self._seen.setdefault(jaxpr, {})
        key = lowering.donated, lowering.shardings, lowering.compiler_options
        if key not in variants:
            dispatch = self._dispatch(lowering)
            check: Callable[[Dispatch], None] | None = self.also.value
            if check:
                check(dispatch)
            replacement = None
            if solution := self._guard.admit(dispatch):
                with self._guard.stopping_on_failure(dispatch):
                    rewritten = retrace(solution.rewrite.fn, input_avals(jaxpr))
                    replacement = ready_to_lower(rewritten, like=jaxpr)
            variants[key] = _Seen(
                dataclasses.replace(dispatch, jaxpr=cast(Jaxpr, None)),
                dispatch.all_bytes,
                replacement,
            )
        return variants[key].replacement or jaxpr

    def _dispatch(self, lowering: Lowering) -> Dispatch:
        user, handle = self._guard.user, lowering.device
        # In a backward pass, JAX knows the line of the operation that is being transposed.
        stack = user.stack(compat.current_traceback()) or user.current_stack()
        device = of_handle(handle) if handle else default_device()
        shardings = [*map(meshes.if_spread, lowering.shardings)]
        dispatch = Dispatch(
            lowering.name, lowering.jaxpr, stack, device, lowering.donated, shardings
        )
        return dataclasses.replace(dispatch, compiler_options=lowering.compiler_options)

    def explain_failure(self, error: BaseException) -> None:
        """Report on the program that most likely ran out of memory, with what is live now."""
        stack = self._guard.user.stack_of_error(error)
        with self._guard.at_work(stack, "the failure"):
            if entry := self._likeliest_to_have_failed():
                assert entry.report is not None
                note = (
                    "There was less memory than the budget allows. This is the largest program so "
                    f"far, from {source.place(entry.stack)}."
                )
                changes: Any = {"fits": False, "budget_bytes": None}
                report = dataclasses.replace(
                    entry.report, notes=(note, *entry.report.notes), **changes
                )
                self._guard.note(Entry(entry.stack, entry.name, report, "ran out of memory"))
                say(f"out of memory at {source.place(stack)}.\n", start="\n")
                output.show([report], sys.stderr)

    def _likeliest_to_have_failed(self) -> Entry | None:
        """Returns an entry for the largest program so far, which most likely ran out of memory.

        JAX dispatches asynchronously, so the line that raised the error may not be the one at
        fault.
        """
        known = [(jaxpr, seen) for jaxpr, each in self._seen.items() for seen in each.values()]
        if not known:
            return self._guard.largest
        jaxpr, seen = max(known, key=lambda pair: pair[1].all_bytes)
        dispatch = dataclasses.replace(seen.dispatch, jaxpr=seen.replacement or jaxpr)
        beside = live.holders(dispatch.others(), self._guard.user)
        peak = decisive_bytes(dispatch.report(self._guard.budget_on(dispatch.device), beside)) or 0
        # JAX may have freed the largest program's jaxpr. The guard's report is then all that is
        # left.
        if peak < self._guard.largest_bytes / 2:
            return self._guard.largest
        # We do not know how much memory was free, so the advice aims at half of the peak.
        return Entry(
            dispatch.stack, dispatch.name, dispatch.report(peak // 2, beside, with_advice=True)
        )
