"""A sum over all pairs of rows, a square tile at a time.

The user's function is never called on a pair that the sum leaves out. Where a tile has a spare
place, we fill it with a pair that is in the sum, and drop the result. A mask alone would let
`0 * inf` make the gradient NaN.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src.autodiff.batching import where_rows
from jaxmem._src.compat import Array, Arrays
from jaxmem._src.rewrites.maps.batches import add_up, even_size

Term = Callable[[Arrays, Arrays, Array], Arrays]  # takes two rows, and whether the pair counts


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Blocks:
    """Rows in blocks of one width. A block that is one row short repeats its last."""

    arrays: Arrays
    is_real: Array  # None if no block is short

    @classmethod
    def of(cls, xs: Arrays, count: int) -> "_Blocks":
        narrow, wide_blocks = divmod(len(xs[0]), count)
        if not wide_blocks:
            return cls([x.reshape(count, narrow, *x.shape[1:]) for x in xs], None)

        def cut(x: Array) -> Array:
            wide, short = jnp.split(x, [wide_blocks * (narrow + 1)])
            short = short.reshape(count - wide_blocks, narrow, *x.shape[1:])
            wide = wide.reshape(wide_blocks, narrow + 1, *x.shape[1:])
            return jnp.concatenate([wide, jnp.concatenate([short, short[:, -1:]], axis=1)])

        block, place = jnp.indices((count, narrow + 1), np.int32)
        return cls([cut(x) for x in xs], (block < wide_blocks) | (place < narrow))

    @property
    def flags(self) -> Array:
        """For a single block, says of each row whether it is real and not a repeat."""
        return jnp.ones(len(self.arrays[0]), bool) if self.is_real is None else self.is_real

    def take(self, indices: Array) -> "_Blocks":
        return jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), self)


def _masked_sum(terms: Arrays, counts: Array) -> Arrays:
    """Sums each term over its first axis, without the rows at which `counts` is false."""
    if counts is not None:
        terms = [where_rows(counts, y, jnp.zeros_like(y)) for y in terms]
    return [jnp.sum(y, axis=0) for y in terms]


def _tile(term: Term, x: _Blocks, y: _Blocks) -> Arrays:
    def row(one: Arrays, is_real: Array) -> Arrays:
        terms = jax.vmap(term, (None, 0, 0))(one, y.arrays, is_real & y.flags)
        return _masked_sum(terms, y.is_real)

    return _masked_sum(jax.vmap(row)(x.arrays, x.flags), x.is_real)


def over_rectangle(term: Term, xs: Arrays, ys: Arrays, area: int) -> Arrays:
    rows, columns = len(xs[0]), len(ys[0])
    height = min(rows, max(math.isqrt(area), area // columns))
    left = _Blocks.of(xs, math.ceil(rows / even_size(rows, height)))
    right = _Blocks.of(ys, math.ceil(columns / even_size(columns, min(area // height, columns))))
    return add_up(lambda x: add_up(lambda y: _tile(term, x, y), right), left)


def over_triangle(term: Term, xs: Arrays, ys: Arrays, width: int, is_strict: bool) -> Arrays:
    """Sums `term` over the pairs with `i <= j`, or with `i < j` if `is_strict`.

    The rows are cut into an odd number of blocks. In round `d`, block `b` meets block
    `(b + d) % count`, so all rounds have one size and each pair of blocks meets once.
    """
    rows = len(xs[0])
    count = min(math.ceil(rows / width) | 1, max((rows // 2 - 1) | 1, 1))
    left, right = _Blocks.of(xs, count), _Blocks.of(ys, count)

    def one_round(distance: Array) -> Arrays:
        own = lax.iota(np.int32, count)
        other = (own + distance) % count
        tiles = left.take(jnp.minimum(own, other)), right.take(jnp.maximum(own, other))
        return add_up(lambda tile: _tile(term, *tile), tiles)

    sums = add_up(lambda tile: _diagonal_tile(term, tile[0], tile[1], is_strict), (left, right))
    if count == 1:
        return sums
    return jax.tree.map(jnp.add, sums, add_up(one_round, 1 + lax.iota(np.int32, count // 2)))


def _diagonal_tile(term: Term, x: _Blocks, y: _Blocks, is_strict: bool) -> Arrays:
    width = len(x.arrays[0])
    places = lax.iota(np.int32, width)
    last = width - 1 if x.is_real is None else jnp.sum(x.is_real, dtype=np.int32) - 1

    def row(one: Arrays, place: Array, is_real: Array) -> Arrays:
        counts = (places >= place + int(is_strict)) & (places <= last)
        # The last column fills the spare places, since it pairs with every row. The exception is
        # the last row of a strict triangle, which has no pair, so the first row stands in for it.
        one = [where_rows(counts.any(), a, all[0]) for a, all in zip(one, x.arrays, strict=True)]
        others = [where_rows(counts, b, b[-1]) for b in y.arrays]
        return _masked_sum(jax.vmap(term, (None, 0, 0))(one, others, is_real & counts), counts)

    # Each row has its own copy of the columns here, so fewer rows go at once.
    copies = max(sum(b.size for b in y.arrays) // width, 1)
    strips = _Blocks.of([*x.arrays, places], min(copies, width))

    def strip(rows: _Blocks) -> Arrays:
        sums = jax.vmap(row)(rows.arrays[:-1], rows.arrays[-1], rows.flags)
        return _masked_sum(sums, rows.is_real)

    return add_up(strip, strips)
