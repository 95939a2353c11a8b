"""A scan as checkpointed blocks of steps.

The backward pass keeps one carry for each block, and runs each block once more. Unlike the binomial
schedule it can keep a whole block's residuals, which saves running each step a third time.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src.autodiff.recompute import checkpoint_in_loop

ScanBody = Callable[[Any, Any], tuple[Any, Any]]

# Steps that are left over need their own copy of the body, and can cost a copy of `xs` and `ys`.
_REMAINDER_PENALTY = 1.3
_REACH = 200  # how many steps from the ideal block size we look for one that divides the length


@dataclasses.dataclass(frozen=True)
class Nesting:
    block: int  # steps

    def kept_bytes(self, length: int, carry_bytes: int, step_bytes: int) -> int:
        return length // self.block * carry_bytes + (self.block > 1) * self.block * step_bytes


EACH_STEP = Nesting(1)


def best_nesting(length: int, carry_bytes: int, step_bytes: int) -> Nesting:
    """Returns the blocks that keep about the fewest bytes. It prefers a divisor of `length`."""
    ideal = math.sqrt(length * max(carry_bytes, 1) / max(step_bytes, 1))
    least, most = max(ideal / 2, ideal - _REACH), min(ideal * 2, ideal + _REACH)
    blocks = range(max(2, int(least)), min(max(2, int(most)), length // 2) + 1)

    def cost(nesting: Nesting) -> float:
        penalty = _REMAINDER_PENALTY if length % nesting.block else 1
        return penalty * nesting.kept_bytes(length, carry_bytes, step_bytes)

    return min(map(Nesting, blocks), key=cost, default=EACH_STEP)


def nested_scan(
    step: ScanBody, init: Any, xs: Any, length: int, nesting: Nesting, reverse: bool, unroll: int
) -> tuple[Any, Any]:
    """`lax.scan(step, init, xs, length, reverse, unroll)`, keeping less for its gradient."""
    if nesting == EACH_STEP:
        return lax.scan(checkpoint_in_loop(step), init, xs, length, reverse, unroll)

    def steps(count: int) -> ScanBody:
        return lambda carry, xs: lax.scan(step, carry, xs, count, reverse, unroll)

    block = nesting.block
    count, rest = divmod(length, block)
    covered = length - rest
    # The leftover steps run last. Padding them to a block would put NaN into gradients.
    start, end, leftover = (rest, length, 0) if reverse else (0, covered, covered)
    rows = jax.tree.map(lambda x: x[start:end].reshape(count, block, *x.shape[1:]), xs)
    carry, ys = lax.scan(checkpoint_in_loop(steps(block)), init, rows, count, reverse)
    ys = jax.tree.map(lambda y: y.reshape(covered, *y.shape[2:]), ys)
    if not rest:
        return carry, ys
    rows = jax.tree.map(lambda x: x[leftover : leftover + rest], xs)
    carry, more = jax.checkpoint(steps(rest))(carry, rows)
    pieces = (more, ys) if reverse else (ys, more)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *pieces)
