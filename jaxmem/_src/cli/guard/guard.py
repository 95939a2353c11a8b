"""Inspect each new gradient of a running script, and stop it or shrink it if it is too large."""

import contextlib
import dataclasses
import io
import logging
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import jax

from jaxmem._src.cost.device import default_device
from jaxmem._src.errors import BudgetError, JaxmemError
from jaxmem._src.jaxprs import source
from jaxmem._src.reports.contents import decisive_bytes
from jaxmem._src.reports.report import Report
from jaxmem._src.sizes import Budget, format_size

_is_covered: ContextVar[bool] = ContextVar("is_covered", default=False)


class OverBudget(BaseException):
    """Not an `Exception`, so that the script's own handlers let it through."""


@dataclasses.dataclass
class Entry:
    """One gradient or run that the script came to."""

    where: str
    name: str
    report: Report | None = None
    remark: str | None = None  # what was done about it, or why there is no report
    is_shrunk: bool = False

    def __str__(self) -> str:
        peak = self.report and decisive_bytes(self.report)
        words = [format_size(peak)] if peak else []
        words += [finding.code for finding in self.report.findings] if self.report else []
        words = [*dict.fromkeys(words), *filter(None, [self.remark])]
        return f"{self.where}  {self.name}: {'; '.join(words)}"


@dataclasses.dataclass
class Guard:
    budget: Budget | None
    shrinks: bool
    confirms: bool | None
    is_debugging: bool
    entries: dict[Hashable, Entry] = dataclasses.field(default_factory=dict)
    stopped_by: Entry | None = None
    refusal: str | None = None  # why that could not be shrunk
    user: source.UserCode = dataclasses.field(default_factory=source.UserCode)

    @property
    def budget_bytes(self) -> int:
        """Not before it is needed, since the script may want to configure the device."""
        return default_device().budget_bytes(self.budget)

    @property
    def is_covered(self) -> bool:
        """Whether this is part of something that has been inspected as a whole."""
        return _is_covered.get()

    @contextlib.contextmanager
    def covering(self) -> Iterator[None]:
        token = _is_covered.set(True)
        try:
            yield
        finally:
            _is_covered.reset(token)

    def admit(self, key: Hashable, name: str, inspect: Callable[[], Report]) -> Entry:
        """Inspects it if it is new. Raises OverBudget unless it fits or is to be shrunk."""
        if key not in self.entries:
            entry = Entry(source.place(self.user.current_stack()), name)
            try:
                with self.unnoticed():
                    entry.report = inspect()
                entry.name = entry.report.name
            except Exception as error:
                if self.is_debugging:
                    sys.excepthook(type(error), error, error.__traceback__)
                self.leave_alone(entry, error)
            self.entries[key] = entry
        entry = self.entries[key]
        if entry.report and entry.report.fits is False and not self.shrinks:
            self.stop(entry)
        return entry

    def needs_shrinking(self, entry: Entry) -> bool:
        """With no verdict there is a `while_loop` in it, which shrinking reverses."""
        return self.shrinks and entry.report is not None and not entry.report.fits

    def shrunk(self, entry: Entry, how: str) -> None:
        if not entry.is_shrunk:
            entry.is_shrunk, entry.remark = True, how
            print(f"jaxmem: {entry}", file=sys.stderr, flush=True)

    def stop(self, entry: Entry, error: JaxmemError | None = None) -> NoReturn:
        entry.is_shrunk, self.stopped_by = False, entry
        entry.remark = "over the budget" if error is None else "cannot be shrunk to the budget"
        self.refusal = None if error is None else str(error)
        raise OverBudget

    def leave_alone(self, entry: Entry, error: Exception) -> None:
        reason = str(error) if isinstance(error, JaxmemError) else source.summarise(error)
        entry.remark = "not analysed"
        message = (
            f"jaxmem: {entry.where}  {entry.name} is not analysed, and runs as it is. {reason}"
        )
        print(message, file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def stopping_if_too_large(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except BudgetError as error:
            self.stop(entry, error)

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Tracing runs the script's Python once more, which must not show in its output."""
        level = logging.root.manager.disable
        logging.disable()
        try:
            with (
                self.covering(),
                contextlib.redirect_stdout(io.StringIO()),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                yield
        finally:
            logging.disable(level)


def describe(tree: Any) -> tuple[Hashable, ...]:
    """What the memory of a call is likely to depend on, of these arguments."""

    def mark(leaf: Any) -> Hashable:
        if isinstance(getattr(leaf, "shape", None), tuple):
            return leaf.shape, str(getattr(leaf, "dtype", ""))
        return leaf if isinstance(leaf, int | str | None) else (type(leaf).__name__,)

    try:
        return tuple(map(mark, jax.tree.leaves(tree)))
    except (TypeError, ValueError):  # a dict whose keys cannot be sorted
        return ()
