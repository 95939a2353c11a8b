"""The exceptions that jaxmem raises."""

import os
from typing import Any

STRICT = "JAXMEM_STRICT"


def is_strict() -> bool:
    """Whether an unexpected exception in a remedy is to be raised, and not passed over."""
    return os.environ.get(STRICT, "0") not in ("", "0")


class JaxmemError(Exception):
    """jaxmem cannot do what was asked. The message says why, and what would do."""


class BudgetError(JaxmemError):
    """No rewrite fits the budget.

    Attributes:
      budget_bytes: the budget that was asked for.
      smallest_bytes: the least that the search can reach. A budget of that size is met.
    """

    def __init__(self, message: str, budget_bytes: int, smallest_bytes: int) -> None:
        super().__init__(message)
        self.budget_bytes = budget_bytes
        self.smallest_bytes = smallest_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.budget_bytes, self.smallest_bytes)


class UsageError(JaxmemError, ValueError):
    """An argument of one of jaxmem's own functions makes no sense."""
