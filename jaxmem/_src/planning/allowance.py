"""A budget that a program has to share."""

import dataclasses
from collections.abc import Sequence

from jaxmem._src.cost.holders import Holder


@dataclasses.dataclass(frozen=True)
class Allowance:
    """A budget, and what else it has to cover.

    Attributes:
      copies: how many copies of the program run at once.
      beside: what is held while they run.
      at_another_time: what is held when the program does not run.
      subject: what the budget is for, if that is more than the program.
    """

    total: int
    copies: int = 1
    beside: tuple[Holder, ...] = ()
    at_another_time: tuple[Holder, ...] = ()
    subject: str | None = None

    @property
    def for_program(self) -> int:
        if _total(self.at_another_time) > self.total:
            return 0
        return max(self.total - _total(self.beside), 0) // self.copies

    def or_at_another_time(self, held: Sequence[Holder]) -> "Allowance":
        """With one more moment, which counts if it holds the most."""
        largest = max(self.at_another_time, tuple(held), key=_total)
        return dataclasses.replace(self, at_another_time=largest)

    def peak(self, program_bytes: int) -> int:
        """Of the whole, with a program of this size."""
        return max(self.copies * program_bytes + _total(self.beside), _total(self.at_another_time))

    def holders(self, of_program: list[Holder]) -> list[Holder]:
        """Of the whole, largest first."""
        during = [*(holder.times(self.copies) for holder in of_program), *self.beside]
        at_peak = max(during, self.at_another_time, key=_total)
        return sorted((holder for holder in at_peak if holder.bytes), key=lambda h: -h.bytes)


def _total(holders: Sequence[Holder]) -> int:
    return sum(holder.bytes for holder in holders)
