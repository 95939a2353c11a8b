"""Run the loops of a Python loop's passes together: those that are alike and independent."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src.compat import Array, Equation
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.evaluate import context_of, retrace
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.rewrites.batch_loops import alike
from jaxmem._src.rewrites.roll_loop.rows import Lazy, Row, array

_EFFECTS = object()  # stands for a variable that each equation with an effect reads and writes


def grouped(
    eqns: Sequence[Equation], key: Callable[[Equation], Hashable | None]
) -> list[list[Equation]]:
    """Returns the equations in groups, in an order in which those can run.

    An equation's depth is the most loops that it has to wait for, one after another. Loops of one
    depth are independent, and those with the same `key` share a group.

    Args:
      key: gives None for an equation that holds no loop.
    """
    depths: dict[Any, int] = {}
    groups: dict[tuple[int, bool, Hashable], list[Equation]] = collections.defaultdict(list)
    for eqn in eqns:
        own, ordered = key(eqn), [_EFFECTS] * bool(eqn.effects)
        depth = max((depths.get(v, 0) for v in (*walk.variables(eqn.invars), *ordered)), default=0)
        depths |= dict.fromkeys((*eqn.outvars, *ordered), depth + (own is not None))
        groups[depth, own is not None, id(eqn) if own is None else own].append(eqn)
    return [groups[each] for each in sorted(groups, key=lambda each: each[:2])]


@dataclasses.dataclass(eq=False)
class _PaddedRow(Row):
    """The `ys` of a scan that is shorter than the others in its batch."""

    length: int

    @functools.cached_property
    def array(self) -> Array:
        return self.stack[self.index, : self.length]


class _Member(NamedTuple):
    eqn: Equation
    operands: list[Any]

    @property
    def length(self) -> int:
        return self.eqn.params.get("length", 0) if self.eqn.primitive.name == "scan" else 0


def run(
    loops: Sequence[Equation], size: int, mapped: Callable[..., Any], *args: Array | Lazy
) -> list[Array | Lazy]:
    """Returns the results of all the loops, from the operands of them all, `size` at a time.

    A backward scan gets the very stack that its forward scan has made, and not a copy of its rows.
    Other remedies can then tell that the two are a pair.
    """
    supply, stacks = iter(args), dict[int, int]()
    members = [_Member(eqn, [next(supply) for _ in eqn.invars]) for eqn in loops]

    def place(member: _Member) -> tuple[int, ...]:
        row = next((x for x in reversed(member.operands) if isinstance(x, Row)), None)
        if row is None:
            return -1, -member.length
        # The one batch that may be smaller than the others has to stay the last.
        return 0, -len(row.stack), stacks.setdefault(id(row.stack), len(stacks)), row.index

    members.sort(key=place)
    results: dict[int, list[Array | Lazy]] = {}
    for first in range(0, len(members), size):
        batch = members[first : first + size]
        with context_of(batch[0].eqn):
            results |= dict(
                zip((id(each.eqn) for each in batch), _together(batch, mapped), strict=True)
            )
    return [x for eqn in loops for x in results[id(eqn)]]


def _together(batch: Sequence[_Member], mapped: Callable[..., Any]) -> list[list[Array | Lazy]]:
    first, longest = batch[0].eqn, max(each.length for each in batch)
    first_x, first_y = len(first.invars), len(first.outvars)
    if any(each.length != longest for each in batch):
        first_x, first_y = Loop.of(first).consts + Loop.of(first).carries, Loop.of(first).carries

    args, is_mapped = [lax.iota(np.int32, len(batch))], [True]
    for i, column in enumerate(zip(*(each.operands for each in batch), strict=True)):
        is_mapped.append(not alike.are_same(column))
        pad: Any = functools.partial(_padded, longest) if i >= first_x else jnp.asarray
        args.append(_stacked(column, pad) if is_mapped[-1] else array(column[0]))

    def one(row: Array, *operands: Array) -> Sequence[Array]:
        return alike.one_of([each.eqn for each in batch], row)(*operands)

    types = [
        avals.of_row(x) if own else jax.typeof(x) for x, own in zip(args, is_mapped, strict=True)
    ]
    results, has_rows = mapped(retrace(one, types), args, is_mapped, len(batch))

    def result(k: int, index: int) -> Array | Lazy:
        if not has_rows[k]:
            return results[k]
        return (
            Row(results[k], index)
            if k < first_y
            else _PaddedRow(results[k], index, batch[index].length)
        )

    return [[result(k, index) for k in range(len(results))] for index in range(len(batch))]


def _padded(length: int, xs: Array) -> Array:
    """Returns `xs` with its first row repeated at the end."""
    return jnp.concatenate([xs, lax.broadcast(xs[0], [length - len(xs)])])


def _stacked(column: Sequence[Any], pad: Callable[[Array], Array]) -> Array:
    stack = getattr(column[0], "stack", ())
    rows = [x.index for x in column if isinstance(x, Row) and x.stack is stack]
    if rows == [*range(len(column))] and len(stack) == len(column):
        return stack
    return jnp.stack([pad(array(x)) for x in column])
