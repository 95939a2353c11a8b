"""The exceptions that jaxmem raises."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

STRICT = "JAXMEM_STRICT"


def is_strict() -> bool:
    """Whether an unexpected exception is to be raised, and not passed over."""
    return os.environ.get(STRICT, "0") not in ("", "0")


def describe_bug(error: Exception) -> str:
    """Returns a clause that describes an unexpected exception. In strict mode it raises it."""
    if is_strict():
        raise error
    words = " ".join(str(error).strip().partition("\n")[0].split())
    return (
        f"it failed with {type(error).__name__}: {words}, which may be a bug in jaxmem; set "
        f"{STRICT}=1 for the traceback"
    )


@contextlib.contextmanager
def optional(task: str, *expected: type[Exception]) -> Iterator[None]:
    """Suppresses a failure of work that jaxmem can do without. An unexpected one gets a warning."""
    try:
        yield
    except expected:
        pass
    except Exception as error:
        message = f"jaxmem could not {task}: {describe_bug(error)}."
        warnings.warn(message, RuntimeWarning, stacklevel=3)


class JaxmemError(Exception):
    """jaxmem cannot do what was asked. The message says why, and what to do instead."""


class BudgetError(JaxmemError):
    """No rewrite fits the budget.

    Attributes:
      budget_bytes: the budget that was asked for.
      smallest_bytes: the lowest peak that the search can reach. A budget of that size can be met.
      report: the `jaxmem.Report` on the program, if it was `jaxmem.guard` that stopped it.
    """

    def __init__(
        self, message: str, budget_bytes: int, smallest_bytes: int, report: Any = None
    ) -> None:
        super().__init__(message)
        self.budget_bytes = budget_bytes
        self.smallest_bytes = smallest_bytes
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.budget_bytes, self.smallest_bytes, self.report)


class UsageError(JaxmemError, ValueError):
    """An argument of one of jaxmem's own functions makes no sense."""
