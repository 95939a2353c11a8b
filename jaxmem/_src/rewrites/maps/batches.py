"""Stack or add up a function's results, one checkpointed batch of rows at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.precision import widened
from jaxmem._src.autodiff.recompute import checkpoint_in_loop
from jaxmem._src.compat import Arrays, PyTree
from jaxmem._src.rewrites.blocks import scan_in_blocks


def even_size(count: int, most: int) -> int:
    """Returns the largest divisor of `count` that is at or a little below `most`, or else `most`.

    A remainder would mean more code to compile, and a copy of the rows.
    """
    fewest = -(-count // most)
    by_count = (count // n for n in range(fewest, 2 * fewest) if count % n == 0)
    by_size = (size for size in range(most, most // 2, -1) if count % size == 0)
    return next(by_count if 0 < fewest < most else by_size, most)


def stack_batches(f: Callable[[Arrays], Arrays], xs: Arrays, size: int) -> Arrays:
    """Applies `f` to batches of `size` rows and joins the results. `f` gives one for each row."""
    if size >= len(xs[0]):
        return f(xs)
    return scan_in_blocks(lambda _, __, batch: (None, f(batch)), None, xs, len(xs[0]), size)[1]


def sum_batches(f: Callable[[Arrays], Arrays], xs: Arrays, size: int) -> Arrays:
    """As `stack_batches`, but sums the rows' results, in at least 32 bits until the end."""

    def total(batch: Arrays) -> Arrays:
        return [jnp.sum(widened(y), axis=0) for y in f(batch)]

    types = jax.eval_shape(lambda: [jnp.sum(y, axis=0) for y in f([x[:0] for x in xs])])

    def add(_: int, sums: Arrays, batch: Arrays) -> PyTree:
        return jax.tree.map(jnp.add, sums, total(batch)), None

    if size >= len(xs[0]):
        sums = total(xs)
    else:
        zeros = _zeros_for(total, [x[:size] for x in xs])
        sums, _ = scan_in_blocks(add, zeros, xs, len(xs[0]), size)
    return [y.astype(like.dtype) for y, like in zip(sums, types, strict=True)]


def add_up(f: Callable[[PyTree], Arrays], xs: PyTree) -> Arrays:
    """The sum of `f` over the rows of `xs`, one at a time. Its gradient keeps only `xs`."""
    step = checkpoint_in_loop(f)
    zeros = _zeros_for(step, jax.tree.map(lambda x: compat.row_aval(jax.typeof(x)), xs))
    return lax.scan(lambda sums, x: (jax.tree.map(jnp.add, sums, step(x)), None), zeros, xs)[0]


def _zeros_for(f: Callable[[PyTree], Arrays], argument: PyTree) -> Arrays:
    return [compat.zeros_like_aval(atom.aval) for atom in jax.make_jaxpr(f)(argument).outvars]
