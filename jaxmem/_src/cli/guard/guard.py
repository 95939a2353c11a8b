"""Let each program of a running script pass, shrink it, or stop the script before it runs."""

import contextlib
import dataclasses
import gc
import sys
from collections.abc import Iterator
from typing import NoReturn

from jaxmem._src.cli import output
from jaxmem._src.cli.guard import live
from jaxmem._src.cli.guard.dispatch import SHRINK_COMMAND, Dispatch
from jaxmem._src.cost.device import Device
from jaxmem._src.errors import BudgetError, JaxmemError, describe_bug, is_strict
from jaxmem._src.hooks import PerThread
from jaxmem._src.jaxprs import source
from jaxmem._src.planning.plan import Solution, solve
from jaxmem._src.reports.contents import Finding, decisive_bytes
from jaxmem._src.reports.report import Report
from jaxmem._src.sizes import Budget, format_size, plural

# A program becomes the summary's largest only if it needs this many times the largest so far.
_LARGER = 1.1


class OverBudget(BaseException):
    """Stops the script. It is a `BaseException`, so that `except Exception` lets it through."""


@dataclasses.dataclass
class Entry:
    """A program that the summary names."""

    stack: source.Stack
    name: str
    report: Report | None = None
    remark: str | None = None  # what was done about it, or why there is no report
    refusal: str | None = None  # why it could not be shrunk

    def __str__(self) -> str:
        peak = decisive_bytes(self.report) if self.report else None
        about = "" if self.report and self.report.confirmed else "about "
        words = filter(None, [about + format_size(peak) if peak else None, self.remark])
        return f"{source.place(self.stack)}  {self.name}: {'; '.join(words)}"


class Guard:
    def __init__(
        self, budget: Budget | None, shrinks: bool, confirm: bool | None, is_debugging: bool
    ) -> None:
        self.budget, self.shrinks, self.confirm = budget, shrinks, confirm
        self.user = source.UserCode()
        self.stopped_by: Entry | None = None
        self._is_debugging, self._is_at_work = is_debugging, PerThread()
        self._budgets: dict[str, int] = {}
        self._entries: dict[str, Entry] = {}  # keyed by their text, since a loop may repeat one
        self._mistakes: dict[source.Stack, Finding] = {}
        self.largest: Entry | None = None
        self.largest_bytes = self._programs = 0

    def budget_on(self, device: Device) -> int:
        if device.name not in self._budgets:
            self._budgets[device.name] = device.budget_bytes(self.budget)
        return self._budgets[device.name]

    @property
    def is_at_work(self) -> bool:
        """Whether what this thread traces and compiles is jaxmem's own doing."""
        return bool(self._is_at_work.value)

    def unguarded(self) -> contextlib.AbstractContextManager[None]:
        return self._is_at_work.set_to(True)

    @contextlib.contextmanager
    def at_work(self, stack: source.Stack, name: str) -> Iterator[None]:
        """Runs jaxmem's own work unguarded. A failure is reported, and the script goes on."""
        try:
            with self.unguarded():
                yield
        except Exception as error:
            entry = Entry(stack, name, Report(name, "program"), "not judged")
            is_new, reason = self.note(entry), self._reason_for(error)
            entry.report = Report(name, "program", notes=(reason,))
            if is_new:
                say(f"{source.place(stack)}  {name} is not judged, and runs as it is. {reason}")

    @contextlib.contextmanager
    def stopping_on_failure(self, dispatch: Dispatch) -> Iterator[None]:
        """Runs jaxmem's own work unguarded, and stops the script if that work fails.

        It is for a program that is known to be over the budget, and so must not run as it is.
        """
        try:
            with self.unguarded():
                yield
        except Exception as error:
            self.stop(Entry(dispatch.stack, dispatch.name, refusal=self._reason_for(error)))

    def _reason_for(self, error: Exception) -> str:
        """Returns the reason to show the user for `error`. In strict mode it raises the error."""
        if self._is_debugging:
            sys.excepthook(type(error), error, error.__traceback__)
        if isinstance(error, JaxmemError) and not is_strict():
            return str(error)
        return f"When jaxmem looked at it, {describe_bug(error)}."

    def admit(self, dispatch: Dispatch) -> Solution | None:
        """Returns the solution to run in place of `dispatch`, or None if it is to run as it is.

        Raises OverBudget if the dispatch is over the budget and may not, or cannot, be shrunk.
        """
        if (verdict := self.fits(dispatch)) is False:
            gc.collect()  # arrays that only garbage still refers to are no reason to stop
            verdict = self.fits(dispatch)
        if self.shrinks and False in dispatch.hosts().gather(verdict):
            verdict = False
        if verdict:
            self.look_at(dispatch)
        return self._shrink_or_stop(dispatch) if verdict is False else None

    def stop_if_over(self, dispatch: Dispatch) -> None:
        if self.fits(dispatch) is False:
            self.admit(dispatch)

    def look_at(self, dispatch: Dispatch) -> None:
        """Counts a program that fits for the summary, and warns of its accidental broadcasts."""
        with self.at_work(dispatch.stack, dispatch.name):
            self._tell_mistakes(dispatch)
            self._count(dispatch)

    def fits(self, dispatch: Dispatch) -> bool | None:
        """Whether it fits the budget beside the live arrays, or None if we cannot tell."""
        with self.at_work(dispatch.stack, dispatch.name):
            return self._fits(dispatch)
        return None

    def _fits(self, dispatch: Dispatch) -> bool:
        if dispatch.surely_fits(budget := self.budget_on(dispatch.device)):
            return True
        room = budget - live.total(dispatch.others())
        return dispatch.peak_bytes(room, self.confirm) <= room

    def _count(self, dispatch: Dispatch) -> None:
        budget, least = self.budget_on(dispatch.device), _LARGER * self.largest_bytes
        if (
            dispatch.all_bytes > least
            and (peak := dispatch.peak_bytes(budget, self.confirm)) > least
        ):
            self.largest_bytes = peak
            self.largest = Entry(dispatch.stack, dispatch.name, dispatch.report(budget))
        self._programs += 1

    def _tell_mistakes(self, dispatch: Dispatch) -> None:
        for mistake in dispatch.mistakes():
            if self._mistakes.setdefault(mistake.stack[:1], mistake) is mistake:
                say(f"{mistake.code}: {mistake.message}{source.quote(mistake.stack)}")

    def _shrink_or_stop(self, dispatch: Dispatch) -> Solution:
        with self.stopping_on_failure(dispatch):
            self._tell_mistakes(dispatch)
            return self._solution(dispatch)

    def _solution(self, dispatch: Dispatch) -> Solution:
        budget, entry = self.budget_on(dispatch.device), Entry(dispatch.stack, dispatch.name)
        beside = live.holders(dispatch.others(), self.user)
        if self.shrinks:
            try:
                solution = solve(dispatch.problem(budget, beside))
            except BudgetError as error:
                entry.refusal = str(error)
            else:
                changes = "; ".join(solution.plan.changes) or "compiled as one program"
                entry.report = dispatch.report(budget, beside)
                entry.remark = f"shrunk to {format_size(solution.plan.peak_bytes)}: {changes}"
                if self.note(entry):
                    say(str(entry))
                return solution
        entry.report = dispatch.report(budget, beside, with_advice=not self.shrinks)
        return self.stop(entry)

    def note(self, entry: Entry) -> bool:
        """Adds the entry to the summary, and returns whether it is new."""
        return self._entries.setdefault(str(entry), entry) is entry

    def stop(self, entry: Entry) -> NoReturn:
        is_refused = entry.refusal and self.shrinks
        entry.remark = "cannot be shrunk to the budget" if is_refused else "over the budget"
        self.stopped_by = entry
        raise OverBudget

    def explain_stop(self) -> None:
        if entry := self.stopped_by:
            say(f"stopped at {source.place(entry.stack)}, before the allocation.\n")
            output.show([entry.report] if entry.report else [], sys.stderr)
            options = entry.report.options if entry.report else ()
            hows = [option.how or "" for option in options if option.recommended]
            if entry.refusal:
                print(f"\n{entry.refusal}", file=sys.stderr)
            elif hows and SHRINK_COMMAND not in hows[0]:
                print(f"\nTo apply the fix without an edit: {SHRINK_COMMAND}", file=sys.stderr)

    def summarise(self) -> list[Report]:
        """Prints the summary, and returns its reports.

        It goes to standard error, which leaves the script's own output as it is.
        """
        entries = [*self._entries.values(), *filter(None, [self.stopped_by])]
        if not (entries or self.largest):
            say("saw no JAX program.", start="\n")
            return []
        budgets = " and ".join(dict.fromkeys(map(format_size, self._budgets.values())))
        lines = [*map(str, entries)]
        lines += [
            f"{source.place(m.stack)}  {m.code}, as told above" for m in self._mistakes.values()
        ]
        if self.largest and not self.stopped_by:
            fitted = plural(self._programs, "program")
            lines.append(f"{fitted} fitted unchanged. The largest is {self.largest}")
        say("\n  ".join([f"summary, against a budget of {budgets}", *lines]), start="\n")
        return [entry.report for entry in (self.largest, *entries) if entry and entry.report]


def say(text: str, start: str = "") -> None:
    print(f"{start}jaxmem: {text}", file=sys.stderr, flush=True)
