"""Search for a size that fits: the parameters in a pass, the rows in a batch, or checkpoints."""

from collections.abc import Callable, Iterator
from typing import NamedTuple


class Sizes(NamedTuple):
    """The sizes that a rewrite comes in. Its memory grows about linearly with the size.

    Attributes:
      fixed_bytes: about what the peak would be at a size of zero.
      bytes_each: what each unit adds, if that is known exactly. `fixed_bytes` is then ignored.
    """

    least: int
    most: int
    fixed_bytes: int = 0
    bytes_each: int | None = None

    def descending(self, peak_at: Callable[[int], int], aim: int) -> Iterator[int]:
        """Yields ever smaller sizes, from `most` down to `least`.

        Each is extrapolated from the peak at the size before, so as to need about `aim` bytes. We
        start large because fixed costs dominate at small sizes, and hide what each unit adds.
        """
        yield (size := self.most)
        while size > self.least:
            if self.bytes_each:
                smaller = size + (aim - peak_at(size)) // self.bytes_each
            else:  # go down by at least a quarter, since each size costs a trace
                share = share_that_fits(peak_at(size), self.fixed_bytes, aim)
                smaller = min(int(size * share), size * 3 // 4)
            yield (size := max(self.least, min(smaller, size - 1)))


def share_that_fits(peak: int, fixed: int, budget: int) -> float:
    """The share of a peak's bytes, beyond the `fixed` ones, for which the budget has room."""
    return max(budget - fixed, 0) / max(peak - fixed, 1)
