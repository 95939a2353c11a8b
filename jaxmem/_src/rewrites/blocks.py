"""Go through the steps of a scan, or the rows of a map, a block at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.recompute import checkpoint_in_loop
from jaxmem._src.compat import Array, PyTree
from jaxmem._src.jaxprs.loop import ScanBody

# Takes the number of steps in a block, the carry and their rows. Returns the carry and their `ys`.
Block = Callable[[int, PyTree, PyTree], tuple[PyTree, PyTree]]


def scan_in_blocks(
    block: Block,
    init: PyTree,
    xs: PyTree,
    length: int,
    size: int,
    reverse: bool = False,
    is_checkpointed: bool = True,
) -> tuple[PyTree, PyTree]:
    """As `lax.scan`, for a body that takes `size` steps at once.

    The steps that are left over run last, as a shorter block. Padding them to a whole one would put
    NaN into gradients.
    """
    count, rest = divmod(length, size)
    covered = count * size
    whole: ScanBody = functools.partial(block, size)
    shorter: ScanBody = functools.partial(block, rest)
    if is_checkpointed:
        whole, shorter = checkpoint_in_loop(whole), jax.checkpoint(shorter)
    start, leftover = (rest, 0) if reverse else (0, covered)
    rows = jax.tree.map(lambda x: x[start : start + covered].reshape(count, size, *x.shape[1:]), xs)
    carry, stacks = lax.scan(whole, init, rows, count, reverse)
    ys = jax.tree.map(lambda y: lax.collapse(y, 0, 2), stacks)
    if not rest:
        return carry, ys
    carry, more = shorter(carry, jax.tree.map(lambda x: x[leftover : leftover + rest], xs))
    return carry, jax.tree.map(_joined, *((more, ys) if reverse else (ys, more)))


def _joined(first: Array, second: Array) -> Array:
    return compat.as_weak_as(jnp.concatenate([first, second]), jax.typeof(first))
