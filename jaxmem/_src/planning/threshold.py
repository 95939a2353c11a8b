"""Find the size at which a program stops fitting, with few probes, since each costs a trace."""

import math
from collections.abc import Callable
from typing import NamedTuple

MOST = 2**31 - 1  # JAX counts steps and indices in 32 bits
_WIDEST_STRIDE = 16  # until the answer is bracketed, the factor by which a search jumps
_MOST_MISSES = 3  # after this many guesses by interpolation, the search bisects once


class Probe(NamedTuple):
    """Whether the program fits at one size, and its peak there if that helps to extrapolate.

    A shrunk program that fits has no `peak`, since its rewrite was sized to the budget.
    """

    fits: bool
    peak: int | None = None


def largest_that_fits(
    probe: Callable[[int], Probe], budget: int, start: int, tolerance: float, most: int = MOST
) -> int:
    """Returns the largest size that fits, to within the relative `tolerance`.

    The result is 0 if size 1 does not fit, and `most` if size `most` fits.
    """
    low, high, size, steps = 0, most + 1, start, 0
    peaks: dict[int, int] = {}
    while True:
        fits, peak = probe(size)
        low, high = (size, high) if fits else (low, size)
        if peak is not None:
            peaks[size] = peak
        above = min(max(low + 1, int(low * (1 + tolerance))), most)
        if low == most or high <= above:
            return low
        guess, is_bracketed = _extrapolated(peaks, budget), low > 0 and high <= most
        steps += is_bracketed
        if is_bracketed and (not low <= guess < high or steps % (_MOST_MISSES + 1) == 0):
            guess = math.sqrt(low * high)
        elif not low and not guess < high:
            guess = high / _WIDEST_STRIDE
        elif high > most:
            guess = min(guess if guess >= low else math.inf, _WIDEST_STRIDE * low)
        below = min(high - 1, math.ceil(high / (1 + tolerance)))
        size = max(int(min(guess, below if high <= most else most)), above)


def _extrapolated(peaks: dict[int, int], budget: int) -> float:
    """Returns the size at which a line through the two peaks nearest the budget reaches it."""
    nearest = sorted(peaks.items(), key=lambda item: abs(math.log(max(item[1], 1) / budget)))
    (size, peak), (other, its_peak) = [*nearest, (0, 0), (0, 0)][:2]
    slope = (peak - its_peak) / (size - other) if size else 0
    return size + (budget - peak) / slope if slope > 0 else math.inf
