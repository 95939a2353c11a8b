"""A memory budget that a program shares with other arrays, or with copies of itself."""

import dataclasses
from collections.abc import Sequence

from jaxmem._src.cost.holders import Holder, total_of


@dataclasses.dataclass(frozen=True)
class Allowance:
    """A budget, and what else it has to cover.

    Attributes:
      copies: how many copies of the program run at once.
      beside: the other arrays that are held while those copies run.
      at_another_time: the arrays held at the fullest moment at which the program is not running.
      purpose: what the budget is for, if that is more than the program.
    """

    total: int
    copies: int = 1
    beside: tuple[Holder, ...] = ()
    at_another_time: tuple[Holder, ...] = ()
    purpose: str | None = None

    @property
    def for_program(self) -> int:
        if total_of(self.at_another_time) > self.total:
            return 0
        return max(self.total - total_of(self.beside), 0) // self.copies

    def leaving(self, for_program: int) -> "Allowance":
        """Returns the allowance with a total that is lower, so as to leave only this much."""
        less = self.copies * (self.for_program - for_program)
        return dataclasses.replace(self, total=self.total - less)

    def or_at_another_time(self, held: Sequence[Holder]) -> "Allowance":
        """Returns a copy with `held` as its `at_another_time`, if `held` takes more bytes."""
        largest = max(self.at_another_time, tuple(held), key=total_of)
        return dataclasses.replace(self, at_another_time=largest)

    def peak(self, program_bytes: int) -> int:
        """Returns the peak of all that shares the budget, if one run needs `program_bytes`."""
        return max(
            self.copies * program_bytes + total_of(self.beside), total_of(self.at_another_time)
        )

    def holders(self, of_program: list[Holder]) -> list[Holder]:
        """Returns what holds memory at the peak of all that shares the budget, largest first."""
        during = [*(holder.times(self.copies) for holder in of_program), *self.beside]
        at_peak = max(during, self.at_another_time, key=total_of)
        return sorted((holder for holder in at_peak if holder.bytes), key=lambda h: -h.bytes)
