"""Let each program that is about to run pass, shrink it, or stop it."""

import contextlib
import dataclasses
import gc
import sys
from collections.abc import Iterator
from typing import NoReturn

from jaxmem._src import terminal
from jaxmem._src.compat.lowering import dispatching_under
from jaxmem._src.cost.device import Device, default_device
from jaxmem._src.cost.holders import Holder, Label, total_of
from jaxmem._src.errors import BudgetError, JaxmemError, describe_bug, is_strict
from jaxmem._src.guard import live
from jaxmem._src.guard.dispatch import Dispatch
from jaxmem._src.hooks import PerThread
from jaxmem._src.jaxprs import source
from jaxmem._src.planning.plan import Solution, solve
from jaxmem._src.reports.contents import Finding, decisive_bytes
from jaxmem._src.reports.report import Report
from jaxmem._src.sizes import MIB, Budget, format_budget, format_size

_SURELY_FREE = MIB  # the system is not asked about less

_at_work = PerThread()


class OverBudget(BaseException):
    """Stops a script. It is a `BaseException`, so that `except Exception` lets it through."""


@dataclasses.dataclass
class Entry:
    """A program that the guard has something to say about."""

    stack: source.Stack
    name: str
    report: Report | None = None
    remark: str | None = None  # what was done about it, or why there is no report
    refusal: Exception | None = None  # why it could not be shrunk

    def __str__(self) -> str:
        peak = decisive_bytes(self.report) if self.report else None
        about = "" if self.report and self.report.confirmed else "about "
        words = filter(None, [about + format_size(peak) if peak else None, self.remark])
        return f"{source.place(self.stack)}  {self.name}: {'; '.join(words)}"


class Guard:
    """Judges programs, and raises `BudgetError`. Subclasses speak for scripts and for notebooks."""

    def __init__(
        self,
        budget: Budget | None,
        shrinks: bool,
        confirm: bool | None = None,
        is_debugging: bool = False,
    ) -> None:
        self.budget, self.shrinks, self.confirm = budget, shrinks, confirm
        self.user = source.UserCode()
        self.stopped_by: Entry | None = None
        self._is_debugging = is_debugging
        self._budgets: dict[str, int] = {}
        self._entries: dict[str, Entry] = {}  # keyed by their text, since a loop may repeat one
        self._mistakes: dict[source.Stack, Finding] = {}

    def cure(self, budget: str | None) -> str:
        """Returns what to type so that programs are shrunk to this budget."""
        return f'with jaxmem.guard("{budget}", shrink=True):'

    def say(self, text: str) -> None:
        print(f"jaxmem: {text}", file=sys.stderr, flush=True)

    def show(self, report: Report) -> None:
        terminal.show([report], sys.stderr)

    def last_words(self, entry: Entry) -> str | None:
        """Returns why it could not be shrunk, or how to have it shrunk if that is not yet said."""
        if entry.refusal or not entry.report:
            return str(entry.refusal or "")
        cure = self.cure(format_budget(entry.report.budget_bytes or 0, round_up=False))
        is_unsaid = any(each.recommended and each.how != cure for each in entry.report.options)
        return f"To apply the fix without an edit: {cure}" if is_unsaid else None

    def error_for(self, entry: Entry) -> BaseException:
        report, stopped = (
            entry.report,
            f"Stopped at {source.place(entry.stack)}, before the allocation.",
        )
        peaks = [decisive_bytes(report), *(o.peak_bytes for o in report.options)] if report else []
        least = min(filter(None, peaks), default=0)
        return BudgetError(
            "\n\n".join(map(str, filter(None, [stopped, report, self.last_words(entry)]))),
            (report and report.budget_bytes) or self.budget_on(default_device()),
            getattr(entry.refusal, "smallest_bytes", least),
            report,
        )

    def budget_on(self, device: Device) -> int:
        if device.name not in self._budgets:
            self._budgets[device.name] = device.budget_bytes(self.budget)
        return self._budgets[device.name]

    @property
    def is_at_work(self) -> bool:
        """Whether what this thread traces and compiles is jaxmem's own doing."""
        return bool(_at_work.value)

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        with _at_work.set_to(True), dispatching_under(None):
            yield

    @contextlib.contextmanager
    def at_work(self, stack: source.Stack, name: str) -> Iterator[None]:
        """Runs jaxmem's own work unguarded. A failure is reported, and the program goes on."""
        try:
            with self.unguarded():
                yield
        except Exception as error:
            entry = Entry(stack, name, Report(name, "program"), "not judged")
            is_new, reason = self.note(entry), self._reason_for(error)
            entry.report = Report(name, "program", notes=(reason,))
            if is_new:
                self.say(
                    f"{source.place(stack)}  {name} is not judged, and runs as it is. {reason}"
                )

    @contextlib.contextmanager
    def stopping_on_failure(self, dispatch: Dispatch) -> Iterator[None]:
        """Runs jaxmem's own work unguarded, and stops the program if that work fails.

        It is for a program that is known to be over the budget, and so must not run as it is.
        """
        try:
            with self.unguarded():
                yield
        except Exception as error:
            self.stop(
                Entry(dispatch.stack, dispatch.name, refusal=JaxmemError(self._reason_for(error)))
            )

    def _reason_for(self, error: Exception) -> str:
        """Returns the reason to show the user for `error`. In strict mode it raises the error."""
        if self._is_debugging:
            sys.excepthook(type(error), error, error.__traceback__)
        if isinstance(error, JaxmemError) and not is_strict():
            return str(error)
        return f"When jaxmem looked at it, {describe_bug(error)}."

    def admit(self, dispatch: Dispatch) -> Solution | None:
        """Returns the solution to run in place of `dispatch`, or None if it is to run as it is.

        It raises if the dispatch is over the budget and may not, or cannot, be shrunk.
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
        """Warns of the accidental broadcasts in a program that fits."""
        with self.at_work(dispatch.stack, dispatch.name):
            self._tell_mistakes(dispatch)

    def fits(self, dispatch: Dispatch) -> bool | None:
        """Whether it fits the budget beside the live arrays, or None if we cannot tell."""
        with self.at_work(dispatch.stack, dispatch.name):
            return self._fits(dispatch)
        return None

    def _fits(self, dispatch: Dispatch) -> bool:
        if self.has_room_for(dispatch.at_most, dispatch.device):
            return True
        room = self.budget_on(dispatch.device) - live.total(dispatch.others())
        if dispatch.peak_bytes(room, self.confirm) > room:
            return False
        room -= total_of(self._not_free(dispatch))
        return dispatch.peak_bytes(room, self.confirm) <= room

    def has_room_for(self, nbytes: float, device: Device) -> bool:
        """Whether so many bytes fit beside all the live arrays. That is quick to tell."""
        room = self.budget_on(device) - nbytes
        is_within = room >= 0 and (
            live.at_most(device) <= room or live.total(live.on(device)) <= room
        )
        return is_within and (nbytes < _SURELY_FREE or nbytes <= device.obtainable_bytes(nbytes))

    def _not_free(self, dispatch: Dispatch) -> list[Holder]:
        """Returns the part of the budget that no array takes, and that yet cannot be had."""
        budget, device = self.budget_on(dispatch.device), dispatch.device
        if budget > device.capacity():  # the user counts on swap space or unified memory
            return []
        free = device.obtainable_bytes(dispatch.largest_piece)
        taken = budget - live.total(live.on(device)) - free
        what = "NumPy, Python and other processes" if device.shares_host_memory else "in pieces"
        return [Holder(taken, Label("not free", what))] * (taken > 0)

    def _tell_mistakes(self, dispatch: Dispatch) -> None:
        for mistake in dispatch.mistakes():
            if self._mistakes.setdefault(mistake.stack[:1], mistake) is mistake:
                self.say(f"{mistake.code}: {mistake.message}{source.quote(mistake.stack)}")

    def _shrink_or_stop(self, dispatch: Dispatch) -> Solution:
        entry = Entry(dispatch.stack, dispatch.name)
        with self.stopping_on_failure(dispatch):
            self._tell_mistakes(dispatch)
            if solution := self._solution(dispatch, entry):
                return solution
        return self.stop(entry)

    def _solution(self, dispatch: Dispatch, entry: Entry) -> Solution | None:
        """Returns a solution if it is to shrink and can. It puts the report into `entry`."""
        budget = self.budget_on(dispatch.device)
        beside = [*live.holders(dispatch.others(), self.user), *self._not_free(dispatch)]
        if self.shrinks:
            try:
                solution = solve(dispatch.problem(budget, beside), dispatch.hosts())
            except BudgetError as error:
                entry.refusal = error.with_traceback(None)
            else:
                changes = "; ".join(solution.plan.changes) or "compiled as one program"
                entry.report = dispatch.report(budget, beside)
                entry.remark = f"shrunk to {format_size(solution.plan.peak_bytes)}: {changes}"
                if self.note(entry):
                    self.say(str(entry))
                return solution
        entry.report = dispatch.report(budget, beside, None if self.shrinks else self.cure)
        return None

    def note(self, entry: Entry) -> bool:
        """Remembers the entry, and returns whether it is new."""
        return self._entries.setdefault(str(entry), entry) is entry

    def stop(self, entry: Entry) -> NoReturn:
        is_refused = entry.refusal and self.shrinks
        entry.remark = "cannot be shrunk to the budget" if is_refused else "over the budget"
        self.stopped_by = entry
        raise self.error_for(entry) from None
