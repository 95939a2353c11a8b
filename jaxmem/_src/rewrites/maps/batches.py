"""Stack or add up a function's results, one checkpointed batch of rows at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.precision import widened
from jaxmem._src.autodiff.recompute import checkpoint_in_loop
from jaxmem._src.compat import Arrays, PyTree
from jaxmem._src.jaxprs import avals


def even_size(count: int, most: int) -> int:
    """Returns the largest divisor of `count` that is at or a little below `most`, or else `most`.

    A remainder would mean more code to compile, and a copy of the rows.
    """
    nearby = range(most, max(most // 2, most - 10_000), -1)
    return next((size for size in nearby if count % size == 0), most)


def stack_batches(f: Callable[[Arrays], Arrays], xs: Arrays, size: int) -> Arrays:
    """Applies `f` to batches of `size` rows and joins the results. `f` gives one for each row."""
    if size >= len(xs[0]):
        return f(xs)
    batches, rest = _cut(xs, size)
    stacks = lax.map(checkpoint_in_loop(f), batches)
    ys = [lax.collapse(y, 0, 2) for y in stacks]
    if len(rest[0]):
        ys = [jnp.concatenate(pair) for pair in zip(ys, jax.checkpoint(f)(rest), strict=True)]
    return [compat.as_weak_as(y, like) for y, like in zip(ys, avals.of(stacks), strict=True)]


def sum_batches(f: Callable[[Arrays], Arrays], xs: Arrays, size: int) -> Arrays:
    """As `stack_batches`, but sums the rows' results, in at least 32 bits until the end."""

    def total(batch: Arrays) -> Arrays:
        return [jnp.sum(widened(y), axis=0) for y in f(batch)]

    types = jax.eval_shape(lambda: [jnp.sum(y, axis=0) for y in f([x[:0] for x in xs])])
    if size >= len(xs[0]):
        sums = total(xs)
    else:
        batches, rest = _cut(xs, size)
        sums = add_up(total, batches)
        if len(rest[0]):
            sums = jax.tree.map(jnp.add, sums, jax.checkpoint(total)(rest))
    return [y.astype(like.dtype) for y, like in zip(sums, types, strict=True)]


def add_up(f: Callable[[PyTree], Arrays], xs: PyTree) -> Arrays:
    """The sum of `f` over the rows of `xs`, one at a time. Its gradient keeps only `xs`."""
    step = checkpoint_in_loop(f)
    rows = jax.tree.map(lambda x: compat.row_aval(jax.typeof(x)), xs)
    zeros = [compat.zeros_like_aval(atom.aval) for atom in jax.make_jaxpr(step)(rows).outvars]
    return lax.scan(lambda sums, x: (jax.tree.map(jnp.add, sums, step(x)), None), zeros, xs)[0]


def _cut(xs: Arrays, size: int) -> tuple[Arrays, Arrays]:
    """Splits `xs` into whole batches and leftover rows. Padding could put NaN into gradients."""
    count = len(xs[0]) // size
    batches = [x[: count * size].reshape(count, size, *x.shape[1:]) for x in xs]
    return batches, [x[count * size :] for x in xs]
