"""`pairwise_sum`: a sum over all pairs of rows, a square tile at a time."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from jaxmem._src import compat
from jaxmem._src.api.checks import count_rows
from jaxmem._src.autodiff.custom import mapped_as_in
from jaxmem._src.autodiff.deferred import sized_on_use
from jaxmem._src.autodiff.opaque import tie
from jaxmem._src.autodiff.precision import narrowed, shared_by_steps, widened
from jaxmem._src.autodiff.second_order import with_whole_cotangents
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Array, Arrays, FlatFunction, Indices, PyTree
from jaxmem._src.cost.device import default_device
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import avals
from jaxmem._src.jaxprs.evaluate import retrace
from jaxmem._src.planning import sizing
from jaxmem._src.rewrites.maps.pairs import over_rectangle, over_triangle
from jaxmem._src.rewrites.maps.row_function import RowFunction
from jaxmem._src.rewrites.sizes import Sizes
from jaxmem._src.sizes import Budget

Pairs = Literal["all", "i<=j", "i<j"]

_SMALLEST_AREA = 4  # a triangle needs tiles of two rows


@compat.tracing_openly()
def pairwise_sum(
    f: Callable[[PyTree, PyTree], PyTree],
    xs: PyTree,
    ys: PyTree = None,
    *,
    pairs: Pairs = "all",
    budget: Budget | None = None,
) -> PyTree:
    """The sum of `f(xs[i], ys[j])` over pairs of rows, in memory that grows only with the rows.

    It is a scan over checkpointed square tiles, so the gradient computes each tile a second time.

    >>> import jax, jax.numpy as jnp
    >>> spread = lambda x: pairwise_sum(lambda a, b: jnp.sqrt((a - b) ** 2), x, pairs="i<j")
    >>> jax.grad(spread)(jnp.array([0.0, 1.0, 3.0])).tolist()
    [-2.0, 0.0, 2.0]

    Args:
      f: a function of two rows. It may return a pytree of arrays.
      xs: a pytree of arrays whose leading axes have the same length.
      ys: a second such pytree. The default is `xs`.
      pairs: "all", or a triangle: "i<=j" or "i<j". The other pairs are never computed, so `f` may
        be singular there.
      budget: a bound on the peak of this call or of its gradient, with its arguments and results:
        bytes, or text such as "2GiB". The default is 80% of the device.

    Returns:
      The sum over the pairs of each array that `f` returns.

    Raises:
      BudgetError: if the budget is too small even for the smallest tile.
      JaxmemError: if `f` has a side effect, which a recomputed tile would repeat.
    """
    if pairs not in ("all", "i<=j", "i<j"):
        raise UsageError(f'pairs is "all", "i<=j" or "i<j", not {pairs!r}.')
    device = default_device()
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
        def run(*args: Array) -> Arrays:
            args = tie(*args)
            consts = shared_by_steps(args[:first_x])

            def term(x: Arrays, y: Arrays, counts: Array) -> Arrays:
                pair = zip((*x, *y), traced.jaxpr.invars, strict=True)
                rows = (narrowed(row, var.aval) for row, var in pair)
                return [*map(widened, traced.masked(consts(*x, *y), counts)(*rows))]

            # Each row is in many tiles, so its cotangent is a sum too.
            left = [*map(widened, args[first_x:first_y])]
            right = [*map(widened, args[first_y:])] or left
            if pairs == "all":
                sums = over_rectangle(term, left, right, area)
            else:
                sums = over_triangle(term, left, right, math.isqrt(area), pairs == "i<j")
            return [y.astype(like.dtype) for y, like in zip(sums, types, strict=True)]

        return run

    def area_for(perturbed: Indices) -> int:
        return sizing.size_that_fits(
            tiled, perturbed, limit, device, build, Sizes(_SMALLEST_AREA, most), "the smallest tile"
        )

    widest = device.widest_pair_tile or max(rows, columns)
    most = max(min(rows * columns, widest**2), _SMALLEST_AREA)
    tiled = Program.of_jaxpr("jaxmem.pairwise_sum", retrace(build(most), avals.of(args)))
    operands = [*args[:first_y], *(args[first_y:] or args[first_x:first_y])]
    inputs = with_whole_cotangents(traced.jaxpr, operands)[: len(args)]
    results = sized_on_use(build, area_for, inputs, traced.needs_mapping_first)
    return traced.unflatten(mapped_as_in(traced.jaxpr, operands, results))
