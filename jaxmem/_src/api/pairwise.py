"""`pairwise_sum`: a sum over all pairs of rows, a square tile at a time.

`f` never sees a pair that is left out. Where a tile has a place too many, a pair that does count
stands in, and its result is dropped. Masking alone would let `0 * inf` put NaN into the gradient.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src.api.loops import count_rows
from jaxmem._src.api.maps import Arrays, add_up, even_size, widened
from jaxmem._src.autodiff.custom import mapped_as_in
from jaxmem._src.autodiff.opaque import tie
from jaxmem._src.cost import device
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import avals
from jaxmem._src.jaxprs.evaluate import FlatFunction
from jaxmem._src.jaxprs.rules import Indices
from jaxmem._src.planning import sizing
from jaxmem._src.rewrites.maps.row_function import RowFunction
from jaxmem._src.sizes import Budget

Pairs = Literal["all", "i<=j", "i<j"]
Term = Callable[[Arrays, Arrays, Any], Arrays]  # of two rows, and whether the pair counts

_NARROWEST = 2
_WIDEST_ON_CPU = 512  # a wider tile of the simplest terms no longer stays in the cache


def pairwise_sum(
    f: Callable[[Any, Any], Any],
    xs: Any,
    ys: Any = None,
    *,
    pairs: Pairs = "all",
    budget: Budget | None = None,
) -> Any:
    """The sum of `f(xs[i], ys[j])` over pairs of rows, in memory that grows only with the rows.

    >>> import jax, jax.numpy as jnp
    >>> spread = lambda x: pairwise_sum(lambda a, b: jnp.sqrt((a - b) ** 2), x, pairs="i<j")
    >>> jax.grad(spread)(jnp.array([0.0, 1.0, 3.0])).tolist()
    [-2.0, 0.0, 2.0]

    Args:
      f: a function of two rows. It may return a pytree of arrays.
      xs: a pytree of arrays whose leading axes have the same length.
      ys: another. The default is `xs`.
      pairs: "all", or a triangle: "i<=j" or "i<j". The other pairs are never computed, so `f` may
        be singular there.
      budget: a bound on the peak of this call or of its gradient, with its arguments and results:
        bytes, or text such as "2GiB". The default is 80% of the device.

    Raises:
      BudgetError: if the budget is too small even for the smallest tile.
    """
    if pairs not in ("all", "i<=j", "i<j"):
        raise UsageError(f'pairs is "all", "i<=j" or "i<j", not {pairs!r}.')
    limit, rows = device.budget_bytes(budget), count_rows(xs, "xs")
    columns = rows if ys is None else count_rows(ys, "ys")
    if pairs != "all" and rows != columns:
        raise UsageError(
            f'pairs="{pairs}" needs as many ys as xs, but there are {columns:,} and {rows:,}. '
            'For a rectangle use pairs="all".'
        )
    traced = RowFunction.trace(f, [xs, xs if ys is None else ys], "pairwise_sum")
    args = [*traced.consts, *map(jnp.asarray, jax.tree.leaves((xs, ys)))]
    first_x = len(traced.consts)
    first_y = first_x + len(jax.tree.leaves(xs))
    types = [jax.eval_shape(lambda y: jnp.sum(y[None], 0), y.aval) for y in traced.jaxpr.outvars]
    if min(rows, columns) < 1 + (pairs == "i<j"):
        return traced.unflatten([jnp.zeros(each.shape, each.dtype) for each in types])

    def build(area: int) -> FlatFunction:
        def run(*args: Any) -> Arrays:
            args = tie(*args)

            def term(x: Arrays, y: Arrays, counts: Any) -> Arrays:
                return [widened(each) for each in traced.masked(args[:first_x], counts)(*x, *y)]

            left = args[first_x:first_y]
            right = args[first_y:] or left
            if pairs == "all":
                sums = _rectangle(term, left, right, area)
            else:
                sums = _triangle(term, left, right, math.isqrt(area), pairs == "i<j")
            return [y.astype(like.dtype) for y, like in zip(sums, types, strict=True)]

        return run

    def area_for(perturbed: Indices) -> int:
        sizer = sizing.Sizer(
            build, inputs, perturbed, limit, "jaxmem.pairwise_sum", "the smallest tile"
        )
        most = _WIDEST_ON_CPU**2 if jax.default_backend() == "cpu" else rows * columns
        return sizer.batch(_NARROWEST**2, max(min(rows * columns, most), _NARROWEST**2))

    inputs = avals.of(args)
    results = sizing.sized_on_use(build, area_for, args, traced.needs_mapping_first)
    operands = [*args[:first_y], *(args[first_y:] or args[first_x:first_y])]
    return traced.unflatten(mapped_as_in(traced.jaxpr, operands, results))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Blocks:
    """Rows in blocks of one width. A block that is one row short repeats its last."""

    arrays: Arrays
    is_real: Any  # None if no block is short

    @classmethod
    def of(cls, xs: Arrays, count: int) -> "_Blocks":
        narrow, wide_blocks = divmod(len(xs[0]), count)
        if not wide_blocks:
            return cls([x.reshape(count, narrow, *x.shape[1:]) for x in xs], None)

        def cut(x: Any) -> Any:
            wide, short = jnp.split(x, [wide_blocks * (narrow + 1)])
            short = short.reshape(count - wide_blocks, narrow, *x.shape[1:])
            wide = wide.reshape(wide_blocks, narrow + 1, *x.shape[1:])
            return jnp.concatenate([wide, jnp.concatenate([short, short[:, -1:]], axis=1)])

        block, place = (
            lax.broadcasted_iota(np.int32, (count, narrow + 1), axis) for axis in (0, 1)
        )
        return cls([cut(x) for x in xs], (block < wide_blocks) | (place < narrow))

    @property
    def flags(self) -> Any:
        """Of one block, for each row."""
        return jnp.ones(len(self.arrays[0]), bool) if self.is_real is None else self.is_real

    def take(self, indices: Any) -> "_Blocks":
        return jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), self)


def _masked_sum(terms: Arrays, counts: Any) -> Arrays:
    """Over the first axis."""
    if counts is not None:
        terms = [_where(counts, y, jnp.zeros_like(y)) for y in terms]
    return [jnp.sum(y, axis=0) for y in terms]


def _where(flags: Any, x: Any, y: Any) -> Any:
    chosen = lax.broadcast_in_dim(flags, x.shape, range(flags.ndim))
    return lax.select(chosen, x, jnp.broadcast_to(y, x.shape))


def _tile(term: Term, x: _Blocks, y: _Blocks) -> Arrays:
    def row(one: Arrays, is_real: Any) -> Arrays:
        return _masked_sum(
            jax.vmap(term, (None, 0, 0))(one, y.arrays, is_real & y.flags), y.is_real
        )

    return _masked_sum(jax.vmap(row)(x.arrays, x.flags), x.is_real)


def _rectangle(term: Term, xs: Arrays, ys: Arrays, area: int) -> Arrays:
    rows, columns = len(xs[0]), len(ys[0])
    height = min(rows, max(math.isqrt(area), area // columns))
    left = _Blocks.of(xs, math.ceil(rows / even_size(rows, height)))
    right = _Blocks.of(ys, math.ceil(columns / even_size(columns, min(area // height, columns))))
    return add_up(lambda x: add_up(lambda y: _tile(term, x, y), right), left)


def _triangle(term: Term, xs: Arrays, ys: Arrays, width: int, is_strict: bool) -> Arrays:
    """With an odd number of blocks, each meets every other once in rounds of equal size."""
    rows = len(xs[0])
    count = min(math.ceil(rows / width) | 1, max((rows // 2 - 1) | 1, 1))
    left, right = _Blocks.of(xs, count), _Blocks.of(ys, count)

    def one_round(distance: Any) -> Arrays:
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

    def row(one: Arrays, place: Any, is_real: Any) -> Arrays:
        counts = (places >= place + int(is_strict)) & (places <= last)
        # The last column pairs with every row but, in a strict triangle, the last.
        one = [_where(counts.any(), a, all[0]) for a, all in zip(one, x.arrays, strict=True)]
        others = [_where(counts, b, b[-1]) for b in y.arrays]
        return _masked_sum(jax.vmap(term, (None, 0, 0))(one, others, is_real & counts), counts)

    # Each row has its own copy of the columns here, so fewer rows go at once.
    copies = max(sum(b.size for b in y.arrays) // width, 1)
    strips = _Blocks.of([*x.arrays, places], min(copies, width))

    def strip(rows: _Blocks) -> Arrays:
        return _masked_sum(
            jax.vmap(row)(rows.arrays[:-1], rows.arrays[-1], rows.flags), rows.is_real
        )

    return add_up(strip, strips)
