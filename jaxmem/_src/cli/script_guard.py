"""The guard of `jaxmem run`, which ends the script at a stop, and sums up when it has ended."""

import dataclasses
import sys
from typing import Any

from jaxmem._src.guard import live
from jaxmem._src.guard.compiles import Compiles
from jaxmem._src.guard.dispatch import Dispatch
from jaxmem._src.guard.guard import Entry, Guard, OverBudget
from jaxmem._src.jaxprs import source
from jaxmem._src.reports.contents import decisive_bytes
from jaxmem._src.reports.report import Report
from jaxmem._src.sizes import format_size, plural

# A program becomes the summary's largest only if it needs this many times the largest so far.
_LARGER = 1.1


class ScriptGuard(Guard):
    _largest: Entry | None = None
    _largest_bytes = _programs = 0

    def cure(self, budget: str | None) -> str:
        return f"jaxmem run --shrink --budget {budget}"

    def error_for(self, entry: Entry) -> BaseException:
        return OverBudget()

    def look_at(self, dispatch: Dispatch) -> None:
        super().look_at(dispatch)
        budget, least = self.budget_on(dispatch.device), _LARGER * self._largest_bytes
        with self.at_work(dispatch.stack, dispatch.name):
            is_large = dispatch.all_bytes > least
            if is_large and (peak := dispatch.peak_bytes(budget, self.confirm)) > least:
                self._largest_bytes = peak
                self._largest = Entry(dispatch.stack, dispatch.name, dispatch.report(budget))
            self._programs += 1

    def explain_stop(self) -> None:
        if entry := self.stopped_by:
            self.say(f"stopped at {source.place(entry.stack)}, before the allocation.\n")
            if entry.report:
                self.show(entry.report)
            if words := self.last_words(entry):
                print(f"\n{words}", file=sys.stderr)

    def explain_failure(self, error: BaseException, compiles: Compiles) -> None:
        """Reports on the program that most likely ran out of memory, with what is live now."""
        stack = self.user.stack_of_error(error)
        with self.at_work(stack, "the failure"):
            if entry := self._likeliest_to_have_failed(compiles):
                assert entry.report is not None
                note = (
                    "There was less memory than the budget allows. This is the largest program so "
                    f"far, from {source.place(entry.stack)}."
                )
                changes: Any = {"fits": False, "budget_bytes": None}
                report = dataclasses.replace(
                    entry.report, notes=(note, *entry.report.notes), **changes
                )
                self.note(Entry(entry.stack, entry.name, report, "ran out of memory"))
                print(file=sys.stderr)
                self.say(f"out of memory at {source.place(stack)}.\n")
                self.show(report)

    def _likeliest_to_have_failed(self, compiles: Compiles) -> Entry | None:
        """Returns an entry for the largest program so far, which most likely ran out of memory.

        JAX dispatches asynchronously, so the line that raised the error may not be the one at
        fault.
        """
        known = [(jaxpr, seen) for jaxpr, each in compiles.seen.items() for seen in each.values()]
        if not known:
            return self._largest
        jaxpr, seen = max(known, key=lambda pair: pair[1].all_bytes)
        dispatch = dataclasses.replace(seen.dispatch, jaxpr=seen.replacement or jaxpr)
        beside = live.holders(dispatch.others(), self.user)
        peak = decisive_bytes(dispatch.report(self.budget_on(dispatch.device), beside)) or 0
        if peak < self._largest_bytes / 2:  # JAX has freed the jaxpr of the largest
            return self._largest
        # We do not know how much memory was free, so the advice aims at half of the peak.
        return Entry(dispatch.stack, dispatch.name, dispatch.report(peak // 2, beside, self.cure))

    def summarise(self) -> list[Report]:
        """Prints the summary, and returns its reports.

        It goes to standard error, which leaves the script's own output as it is.
        """
        print(file=sys.stderr)
        entries = [*self._entries.values(), *filter(None, [self.stopped_by])]
        if not (entries or self._largest):
            self.say("saw no JAX program.")
            return []
        budgets = " and ".join(dict.fromkeys(map(format_size, self._budgets.values())))
        lines = [*map(str, entries)]
        lines += [
            f"{source.place(m.stack)}  {m.code}, as told above" for m in self._mistakes.values()
        ]
        if self._largest and not self.stopped_by:
            fitted = plural(self._programs, "program")
            lines.append(f"{fitted} fitted unchanged. The largest is {self._largest}")
        self.say("\n  ".join([f"summary, against a budget of {budgets}", *lines]))
        return [entry.report for entry in (self._largest, *entries) if entry and entry.report]
