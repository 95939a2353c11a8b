"""A budget that a gradient has to share."""

import dataclasses
from collections.abc import Sequence

from jaxmem._src.cost.holders import Holder


@dataclasses.dataclass(frozen=True)
class Allowance:
    """A budget, and what else it has to cover.

    Attributes:
      copies: how many gradients run at once, each as a program of its own.
      beside: what is held while they run.
      afterwards: what is held at another time, when no gradient runs.
      subject: what the budget is for, if that is more than one gradient.
    """

    total: int
    copies: int = 1
    beside: tuple[Holder, ...] = ()
    afterwards: tuple[Holder, ...] = ()
    subject: str | None = None

    @property
    def for_gradient(self) -> int:
        if _total(self.afterwards) > self.total:
            return 0
        return max(self.total - _total(self.beside), 0) // self.copies

    def peak(self, gradient_bytes: int) -> int:
        """Of the whole, with a gradient of this size."""
        return max(self.copies * gradient_bytes + _total(self.beside), _total(self.afterwards))

    def holders(self, of_gradient: list[Holder]) -> list[Holder]:
        """Of the whole, largest first."""
        during = [*(holder.times(self.copies) for holder in of_gradient), *self.beside]
        at_peak = max(during, self.afterwards, key=_total)
        return sorted((holder for holder in at_peak if holder.bytes), key=lambda h: -h.bytes)


def _total(holders: Sequence[Holder]) -> int:
    return sum(holder.bytes for holder in holders)
