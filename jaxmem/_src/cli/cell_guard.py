"""The guard of a notebook, which ends a cell with a page, and names the notebook's variables."""

import argparse
import contextlib
import functools
import traceback
from collections.abc import Iterator
from typing import Any

import jax
from IPython.display import display

from jaxmem._src.cli import output, variables
from jaxmem._src.errors import BudgetError
from jaxmem._src.guard import stepping, transformations
from jaxmem._src.guard.guard import Entry, Guard
from jaxmem._src.guard.guarding import Guarding
from jaxmem._src.jaxprs import source
from jaxmem._src.reports import assembly
from jaxmem._src.reports.report import Report
from jaxmem._src.watch.watch import Watcher


class CellGuard(Guard):
    def __init__(self, shell: Any, options: argparse.Namespace) -> None:
        super().__init__(options.budget, options.shrink, options.confirm, options.debug)
        self._shell, self._options = shell, options

    def cure(self, budget: str | None) -> str:
        return f"%jaxmem --shrink --budget {budget}"

    def say(self, text: str) -> None:
        print(f"jaxmem: {text}", flush=True)  # a notebook paints standard error red

    def show(self, report: Report) -> None:
        options = self._options
        if options.output or options.format != "html":
            output.write([report], options.format, options.output)
        if options.output or options.format == "html":
            display(report)

    def error_for(self, entry: Entry) -> BaseException:
        if entry.report and (held := variables.describe(self._shell, entry.report)):
            entry.report = assembly.with_notes(entry.report, held)
        error: Any = super().error_for(entry)

        @functools.cache  # IPython asks again for its history
        def in_place_of_traceback() -> list[str]:
            if entry.report:
                self.show(entry.report)
            lines = [f"BudgetError: stopped before the allocation, at{source.quote(entry.stack)}"]
            return [*lines, *filter(None, [self.last_words(entry)])]

        if not self._options.debug:
            error._render_traceback_ = in_place_of_traceback
        return error


@contextlib.contextmanager
def guarding_cells(shell: Any, options: argparse.Namespace) -> Iterator[None]:
    guard, steps = CellGuard(shell, options), _Steps()
    guarding = Guarding(guard, steps)

    def before(*_: object) -> None:
        guarding.look_again()
        if options.watch:
            steps.begin()

    def after(result: Any) -> None:
        if (watched := steps.end()) and watched.findings:
            guard.show(watched)
        if isinstance(error := result and result.error_in_exec, BudgetError) and not options.debug:
            traceback.clear_frames(error.__traceback__)  # IPython keeps them, with their arrays

    with contextlib.ExitStack() as stack:
        stock = {id(getattr(jax, name)): name for name in transformations.NAMES}
        stack.enter_context(guarding.in_all_threads())
        # An earlier cell may have said `from jax import grad`.
        shell.push(
            {k: getattr(jax, stock[id(x)]) for k, x in shell.user_ns.items() if id(x) in stock}
        )
        if options.watch:
            stack.enter_context(stepping.counting_jitted_calls(steps))
        for event, callback in ("pre_run_cell", before), ("post_run_cell", after):
            shell.events.register(event, callback)
            stack.callback(shell.events.unregister, event, callback)
        stack.callback(steps.end)
        yield


class _Steps:
    """Tells a watcher of the steps of the cell that is running, if that is watched."""

    _watched: tuple[Watcher, stepping.Stepper] | None = None

    def begin(self) -> None:
        self.end()
        self._watched = (watcher := Watcher().__enter__()), stepping.Stepper(watcher)

    def __call__(self) -> None:
        if self._watched:
            self._watched[1]()

    def end(self) -> Report | None:
        if not self._watched:
            return None
        (watcher, _), self._watched = self._watched, None
        watcher.__exit__()
        return watcher.report()
