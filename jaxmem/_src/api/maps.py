"""`map` and `sum_map`: a function of each row, a batch of rows at a time."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.api.loops import count_rows
from jaxmem._src.autodiff.custom import mapped_as_in
from jaxmem._src.autodiff.opaque import tie
from jaxmem._src.cost import device
from jaxmem._src.jaxprs import avals
from jaxmem._src.jaxprs.evaluate import FlatFunction
from jaxmem._src.jaxprs.rules import Indices
from jaxmem._src.planning import sizing
from jaxmem._src.rewrites.maps.row_function import RowFunction
from jaxmem._src.sizes import Budget

Arrays = Sequence[Any]


def map(
    f: Callable[[Any], Any], xs: Any, *, batch_size: int | None = None, budget: Budget | None = None
) -> Any:
    """The result of `jax.vmap(f)(xs)`, a batch of rows at a time, under reverse mode too.

    >>> import jax.numpy as jnp
    >>> map(lambda x: jnp.outer(x, x).max(), jnp.arange(6.0).reshape(3, 2), batch_size=2).tolist()
    [1.0, 9.0, 25.0]

    Args:
      f: a function of one row.
      xs: a pytree of arrays whose leading axes have the same length.
      batch_size: how many rows to take at once. It need not divide their number.
      budget: in place of `batch_size`, a bound on the peak of this call or of its gradient, with
        its arguments and results: bytes, or text such as "2GiB". The default is 80% of the device.

    Raises:
      BudgetError: if the budget is too small even for one row at a time.
    """
    return _over_rows(stack_batches, "map", f, xs, batch_size, budget)


def sum_map(
    f: Callable[[Any], Any], xs: Any, *, batch_size: int | None = None, budget: Budget | None = None
) -> Any:
    """`jax.vmap(f)(xs).sum(0)`, a batch of rows at a time, under reverse mode too.

    >>> import jax.numpy as jnp
    >>> float(sum_map(lambda row: row["x"] * row["y"], {"x": jnp.arange(4.0), "y": jnp.ones(4)}))
    6.0

    `f` may return a pytree of arrays. See `jaxmem.map` for the arguments.
    """
    return _over_rows(sum_batches, "sum_map", f, xs, batch_size, budget)


def _over_rows(
    combine: Callable[[Callable[[Arrays], Arrays], Arrays, int], Arrays],
    name: str,
    f: Callable[[Any], Any],
    xs: Any,
    batch_size: int | None,
    budget: Budget | None,
) -> Any:
    budget_bytes = sizing.check_choice("batch_size", batch_size, budget)
    count, traced = (
        count_rows(xs, "xs"),
        RowFunction.trace(f, [xs], name).with_shared_rules_outside(),
    )
    args = [*traced.consts, *jax.tree.map(jnp.asarray, jax.tree.leaves(xs))]
    inputs, shared, caller = avals.of(args), len(traced.consts), f"jaxmem.{name}"

    def build(size: int) -> FlatFunction:
        def run(*args: Any) -> Arrays:
            args = tie(*args)
            return combine(lambda row: traced.given(args[:shared])(*row), args[shared:], size)

        return run

    if batch_size is not None and not traced.rule_on_shared_values(range(shared)):
        return traced.unflatten(build(batch_size)(*args))

    def size_for(perturbed: Indices) -> int:
        rule = traced.rule_on_shared_values(perturbed)
        if batch_size is not None:
            if rule and batch_size < count:
                warnings.warn(f"The gradient of {caller} takes {_at_once(rule)}.", stacklevel=1)
            return count if rule else batch_size
        least = _at_once(rule) if rule else "one row at a time"
        limit = budget_bytes or device.budget_bytes(None)
        sizer = sizing.Sizer(even, inputs, perturbed, limit, caller, least)
        return even_size(
            count, sizer.check(max(count, 1)) if rule else sizer.batch(1, max(count, 1))
        )

    def even(size: int) -> FlatFunction:
        return build(even_size(count, size))

    results = sizing.sized_on_use(build, size_for, args, traced.needs_mapping_first)
    return traced.unflatten(mapped_as_in(traced.jaxpr, args, results))


def _at_once(rule: str) -> str:
    return f"all the rows at once, since the custom_vjp at {rule} needs the sum over them"


def even_size(count: int, most: int) -> int:
    """A divisor of `count` if one is near. A remainder is more to compile, and copies the rows."""
    nearby = range(most, max(most // 2, most - 10_000), -1)
    return next((size for size in nearby if count % size == 0), most)


def stack_batches(f: Callable[[Arrays], Arrays], xs: Arrays, size: int) -> Arrays:
    if size >= len(xs[0]):
        return jax.vmap(f)(xs)
    batches, rest = _cut(xs, size)
    batch = checkpoint_in_loop(jax.vmap(f))
    stacks = lax.map(batch, batches)
    ys = [lax.collapse(y, 0, 2) for y in stacks]
    if len(rest[0]):
        ys = [jnp.concatenate(pair) for pair in zip(ys, apart(jax.vmap(f), rest), strict=True)]
    return [compat.as_weak_as(y, like) for y, like in zip(ys, avals.of(stacks), strict=True)]


def sum_batches(f: Callable[[Arrays], Arrays], xs: Arrays, size: int) -> Arrays:
    """Sums are kept in at least 32 bits until the end."""

    def total(batch: Arrays) -> Arrays:
        return [jnp.sum(widened(y), axis=0) for y in jax.vmap(f)(batch)]

    types = jax.eval_shape(lambda: [jnp.sum(y, axis=0) for y in jax.vmap(f)([x[:0] for x in xs])])
    if size >= len(xs[0]):
        sums = total(xs)
    else:
        batches, rest = _cut(xs, size)
        sums = add_up(total, batches)
        if len(rest[0]):
            sums = jax.tree.map(jnp.add, sums, apart(total, rest))
    return [y.astype(like.dtype) for y, like in zip(sums, types, strict=True)]


def widened(x: Any) -> Any:
    x = jnp.asarray(x)
    return x.astype(jnp.float32) if avals.is_inexact(x) and x.dtype.itemsize < 4 else x


def add_up(f: Callable[[Any], Arrays], xs: Any) -> Arrays:
    """The sum of `f` over the rows of `xs`, one at a time. Its gradient keeps only `xs`."""
    step = checkpoint_in_loop(f)
    rows = jax.tree.map(lambda x: compat.row_aval(jax.typeof(x)), xs)
    zeros = [compat.zeros_like_aval(atom.aval) for atom in jax.make_jaxpr(step)(rows).outvars]
    return lax.scan(lambda sums, x: (jax.tree.map(jnp.add, sums, step(x)), None), zeros, xs)[0]


def apart(f: Callable[[Any], Arrays], x: Any) -> Arrays:
    """`f(x)`, with nothing kept for its gradient."""
    return jax.checkpoint(f)(x)


def _cut(xs: Arrays, size: int) -> tuple[Arrays, Arrays]:
    """Whole batches, and the rows left over. Padding those would put NaN into gradients."""
    count = len(xs[0]) // size
    batches = [x[: count * size].reshape(count, size, *x.shape[1:]) for x in xs]
    return batches, [x[count * size :] for x in xs]
