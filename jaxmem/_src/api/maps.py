"""`map` and `sum_map`: a function of each row, a batch of rows at a time."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxmem._src import compat
from jaxmem._src.api.checks import check_choice, count_rows
from jaxmem._src.autodiff.custom import mapped_as_in
from jaxmem._src.autodiff.deferred import sized_on_use
from jaxmem._src.autodiff.opaque import tie
from jaxmem._src.autodiff.precision import has_narrow_floats, on_batches
from jaxmem._src.autodiff.second_order import with_whole_cotangents
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Array, Arrays, FlatFunction, Indices, PyTree
from jaxmem._src.cost.device import default_device
from jaxmem._src.jaxprs import avals
from jaxmem._src.jaxprs.evaluate import retrace
from jaxmem._src.planning import sizing
from jaxmem._src.rewrites.maps.batches import even_size, stack_batches, sum_batches
from jaxmem._src.rewrites.maps.row_function import RowFunction
from jaxmem._src.rewrites.sizes import Sizes
from jaxmem._src.sizes import Budget


def map(
    f: Callable[[PyTree], PyTree],
    xs: PyTree,
    *,
    batch_size: int | None = None,
    budget: Budget | None = None,
) -> PyTree:
    """The result of `jax.vmap(f)(xs)`, a batch of rows at a time, under reverse mode too.

    It is a scan over checkpointed batches, so the gradient computes each batch a second time. A
    `custom_vjp` on a value that all the rows share runs once, as it does under `jax.vmap`.

    >>> import jax.numpy as jnp
    >>> map(lambda x: jnp.outer(x, x).max(), jnp.arange(6.0).reshape(3, 2), batch_size=2).tolist()
    [1.0, 9.0, 25.0]

    Args:
      f: a function of one row.
      xs: a pytree of arrays whose leading axes have the same length.
      batch_size: how many rows to take at once. It need not divide their number.
      budget: in place of `batch_size`, a bound on the peak of this call or of its gradient, with
        its arguments and results: bytes, or text such as "2GiB". The default is 80% of the device.

    Returns:
      The results of `f`, stacked along a new leading axis.

    Raises:
      BudgetError: if the budget is too small even for one row at a time.
      JaxmemError: if `f` has a side effect, which a recomputed batch would repeat.
    """
    return _over_rows(stack_batches, "map", f, xs, batch_size, budget)


def sum_map(
    f: Callable[[PyTree], PyTree],
    xs: PyTree,
    *,
    batch_size: int | None = None,
    budget: Budget | None = None,
) -> PyTree:
    """`jax.vmap(f)(xs).sum(0)`, a batch of rows at a time, under reverse mode too.

    >>> import jax.numpy as jnp
    >>> float(sum_map(lambda row: row["x"] * row["y"], {"x": jnp.arange(4.0), "y": jnp.ones(4)}))
    6.0

    Args:
      f, xs, batch_size, budget: as for `jaxmem.map`.

    Returns:
      The sum over the rows of each array that `f` returns. Sums are kept in at least 32 bits until
      the end. Their order depends on the batch size, and so do their last digits.

    Raises:
      BudgetError: if the budget is too small even for one row at a time.
      JaxmemError: if `f` has a side effect, which a recomputed batch would repeat.
    """
    return _over_rows(sum_batches, "sum_map", f, xs, batch_size, budget)


@compat.tracing_openly()
def _over_rows(
    combine: Callable[[Callable[[Arrays], Arrays], Arrays, int], Arrays],
    name: str,
    f: Callable[[PyTree], PyTree],
    xs: PyTree,
    batch_size: int | None,
    budget: Budget | None,
) -> PyTree:
    check_choice("batch_size", batch_size, budget)
    count = count_rows(xs, "xs")
    traced = RowFunction.trace(f, [xs], name).with_shared_rules_outside()
    args = [*traced.consts, *jax.tree.map(jnp.asarray, jax.tree.leaves(xs))]
    args = [*with_whole_cotangents(traced.jaxpr, args)]
    inputs, shared, caller = avals.of(args), len(traced.consts), f"jaxmem.{name}"

    is_narrow = has_narrow_floats(traced.jaxpr.eqns)

    def of_batch(*args: Array) -> Arrays:
        return jax.vmap(traced.given(args[:shared]))(*args[shared:])

    def build(size: int) -> FlatFunction:
        def run(*args: Array) -> Arrays:
            args = tie(*args)
            body = on_batches(of_batch, args, range(shared)) if is_narrow else of_batch
            return combine(lambda batch: body(*args[:shared], *batch), args[shared:], size)

        return run

    if batch_size is not None and not traced.rule_on_shared_values(range(shared)):
        return traced.unflatten(build(batch_size)(*args))

    def size_for(perturbed: Indices) -> int:
        rule = traced.rule_on_shared_values(perturbed)
        if batch_size is not None:
            if rule and batch_size < count:
                warnings.warn(f"The gradient of {caller} takes {_at_once(rule)}.", stacklevel=1)
            return count if rule else batch_size
        most = max(count, 1)
        size = sizing.size_that_fits(
            Program.of_jaxpr(caller, retrace(build(most), inputs)),
            perturbed,
            budget,
            default_device(),
            lambda n: build(even_size(count, n)),
            Sizes(most if rule else 1, most),
            _at_once(rule) if rule else "one row at a time",
        )
        return even_size(count, size)

    results = sized_on_use(build, size_for, args, traced.needs_mapping_first)
    return traced.unflatten(mapped_as_in(traced.jaxpr, args, results))


def _at_once(rule: str) -> str:
    return f"all the rows at once, since the custom_vjp at {rule} needs the sum over them"
