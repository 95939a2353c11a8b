"""The binomial schedule, which reverses a loop in a given number of slots with the fewest steps.

With s slots, and no step run more than r times, C(s + r, s) steps can be reversed (Griewank and
Walther, "Algorithm 799: revolve", 2000). The slots form a stack. Where the next checkpoint goes
depends only on the steps and the slots that are left, so the program works it out as it runs.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxmem._src.compat import Array

MOST_STEPS = 2**31 - 1


def repeats(steps: int, slots: int) -> int:
    """The most times that any step is run before it is reversed."""
    if slots == 1:
        return max(steps - 1, 0)
    return next(r for r in itertools.count() if math.comb(slots + r, r) >= steps)


def forward_steps(steps: int, slots: int) -> int:
    """Returns how many steps are run in all, apart from the run within each step's own VJP."""
    r = repeats(steps, slots)
    return r * steps - math.comb(slots + r, slots + 1)


def fewest_slots(steps: int, most_repeats: int) -> int:
    return next(s for s in itertools.count(1) if math.comb(s + most_repeats, s) >= steps)


@functools.lru_cache(maxsize=16)
def first_checkpoints(steps: int, slots: int) -> tuple[int, ...]:
    """The steps whose carries the forward pass keeps: the first, the last and `slots - 1` more."""
    places = [0]
    while (left := steps - places[-1]) > 1:
        free = slots + 1 - len(places)
        r = repeats(left, free)
        places.append(places[-1] + min(_reach(free, r - 1), left - _reach(free - 1, r - 1)))
    return tuple(places)


def _reach(slots: int, repeats: int) -> int:
    return math.comb(slots + repeats, slots)


def stride_rule(most_steps: int, slots: int) -> Callable[[Array, Array], Array]:
    """Returns `stride(left, free)`, which says how many steps ahead the next checkpoint goes.

    `left` is the number of steps still to reverse, at least two, and `free` the slots for them.
    """
    width = repeats(most_steps, slots) + 1 if slots > 1 else 1
    table = np.ones((slots + 1, width), np.int64)
    rows = min(table, table.T, key=len)  # the rule is the same along both axes
    for row in range(1, len(rows)):
        rows[row] = np.minimum(np.cumsum(rows[row - 1]), MOST_STEPS)
    reach = table.astype(np.int32)

    def stride(left: Array, free: Array) -> Array:
        own, fewer = (jnp.asarray(reach)[row] for row in (free, free - 1))
        # Each row grows, so this picks the column before the first that reaches far enough.
        short = own < left
        ahead = jnp.minimum(jnp.where(short, own, 0).max(), left - jnp.where(short, fewer, 0).max())
        return jnp.where(free == 1, left - 1, ahead)

    return stride
