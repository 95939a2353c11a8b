"""A scan as checkpointed scans within each other.

With k levels of about n ** (1 / k) steps each, the backward pass keeps one carry for each step of
each level, and runs the body once more for each checkpointed level. Being made of plain JAX, this
keeps every transformation, to any order. Compile time grows quickly with the levels.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Step = Callable[[Any, Any], tuple[Any, Any]]

# Steps that are left over need their own copy of the body, and can cost a copy of `xs` and `ys`.
_REMAINDER_PENALTY = 1.3
_REACH = 40  # of the search for a block that divides the length


@dataclasses.dataclass(frozen=True)
class Nesting:
    """How a loop is cut up.

    Attributes:
      blocks: the steps of each inner level, outermost first. The top level takes what it must.
      each_step: whether the body is checkpointed too, so that only its carry is kept.
    """

    blocks: tuple[int, ...]
    each_step: bool

    def levels(self, length: int) -> tuple[int, ...]:
        return length // math.prod(self.blocks), *self.blocks

    def kept_bytes(self, length: int, carry_bytes: int, step_bytes: int) -> int:
        *outer, innermost = self.levels(length)
        return sum(outer) * carry_bytes + innermost * (
            carry_bytes if self.each_step else step_bytes
        )


def best_nesting(
    length: int, levels: int, each_step: bool, carry_bytes: int, step_bytes: int
) -> Nesting:
    """The nesting with this many levels that keeps about the fewest bytes."""
    if levels == 1:
        return Nesting((), each_step)
    carry_bytes = max(carry_bytes, 1)
    weight = 1 if each_step else max(step_bytes, 1) / carry_bytes
    ideal = (length * weight) ** (1 / levels)
    innermost = ideal / weight

    def choices(around: float) -> range:
        least, most = max(around / 2, around - _REACH), min(around * 2, around + _REACH)
        return range(max(2, int(least)), max(3, int(most) + 1))

    def cost(nesting: Nesting) -> float:
        penalty = _REMAINDER_PENALTY if length % math.prod(nesting.blocks) else 1
        return penalty * nesting.kept_bytes(length, carry_bytes, step_bytes)

    options = [
        Nesting((*[middle] * (levels - 2), last), each_step)
        for last in choices(innermost)
        for middle in (choices(ideal) if levels > 2 else [0])
    ]
    options = [nesting for nesting in options if 2 * math.prod(nesting.blocks) <= length]
    if not options:
        return best_nesting(length, levels - 1, each_step, carry_bytes, step_bytes)
    return min(options, key=cost)


def nested_scan(
    step: Step, init: Any, xs: Any, length: int, nesting: Nesting, reverse: bool, unroll: int | bool
) -> tuple[Any, Any]:
    """`lax.scan(step, init, xs, length, reverse, unroll)`, keeping less for its gradient."""
    if nesting.each_step:
        step = _checkpoint_in_loop(step)

    def whole_blocks(carry: Any, xs: Any, levels: Sequence[int]) -> tuple[Any, Any]:
        if len(levels) == 1:
            return lax.scan(step, carry, xs, levels[0], reverse, unroll)
        block = _checkpoint_in_loop(lambda carry, xs: whole_blocks(carry, xs, levels[1:]))
        return lax.scan(block, carry, xs, levels[0], reverse)

    def run(carry: Any, xs: Any, length: int, blocks: tuple[int, ...]) -> tuple[Any, Any]:
        count, rest = divmod(length, math.prod(blocks))
        if blocks and not count:
            return run(carry, xs, length, blocks[1:])
        levels, covered = (count, *blocks), length - rest
        # The leftover steps run last. Padding them to a block would put NaN into gradients.
        start, leftover = (rest, 0) if reverse else (0, covered)
        rows = jax.tree.map(lambda x: x[start : start + covered].reshape(*levels, *x.shape[1:]), xs)
        carry, ys = whole_blocks(carry, rows, levels)
        ys = jax.tree.map(lambda y: y.reshape(covered, *y.shape[len(levels) :]), ys)
        if not rest:
            return carry, ys
        finish = jax.checkpoint(lambda carry, xs: run(carry, xs, rest, blocks[1:]))
        carry, more = finish(carry, jax.tree.map(lambda x: x[leftover : leftover + rest], xs))
        pieces = (more, ys) if reverse else (ys, more)
        return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *pieces)

    return run(init, xs, length, nesting.blocks)


def _checkpoint_in_loop(step: Step) -> Step:
    # XLA cannot merge the recomputation with a twin in another loop, so it needs no barrier.
    return jax.checkpoint(step, prevent_cse=False)
