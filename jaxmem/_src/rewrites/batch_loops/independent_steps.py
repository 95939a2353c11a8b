"""Run the steps of a map, or of a scan that only adds up, a block at a time under `vmap`.

A step is cut into three. Counters and keys are advanced first, in a short scan of their own. Then
comes the work, for all the steps of the block at once. A second short scan adds its results up.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Equation, PyTree, Var
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.evaluate import function_of, retrace
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.rewrites.roll_loop.rows import Lazy, array

_ADDING_UP = primitives.ADDITIVE | primitives.names("""
    max min and or convert_element_type pvary slice squeeze reshape broadcast_in_dim
""")


def _only_add_up(eqns: Sequence[Equation]) -> bool:
    return all(eqn.primitive.name in _ADDING_UP for eqn in eqns)


@dataclasses.dataclass(eq=False)
class _Blocks(Lazy):
    """A scan's `ys` in blocks. Its backward scan takes them as they are, so the two stay a pair."""

    whole: Array
    rest: Array | None

    @functools.cached_property
    def array(self) -> Array:
        rows = lax.collapse(self.whole, 0, 2)
        return rows if self.rest is None else jnp.concatenate([rows, self.rest])

    @classmethod
    def of(cls, xs: Any, size: int) -> "_Blocks":
        if isinstance(xs, cls) and xs.whole.shape[1] == size:
            return xs
        count = len(xs := jnp.asarray(array(xs))) // size
        return cls(xs[: count * size].reshape(count, size, *xs.shape[1:]), xs[count * size :])


class IndependentSteps:
    """A scan, whose body has its calls inlined, cut into its three parts."""

    def __init__(self, loop: Loop) -> None:
        self._loop, body = loop, loop.body
        consts, self._carries, self._xs = loop.split(body.invars)
        self._consts = [*body.constvars, *consts]
        self._early = self._counters()
        self._late = [k for k in range(loop.carries) if k not in self._early]
        self._totals = {self._carries[k] for k in self._late}  # and all that depends on them
        self._adding, work = list[Equation](), list[Equation]()
        for eqn in body.eqns:
            is_late = not self._totals.isdisjoint(walk.variables(eqn.invars))
            (self._adding if is_late else work).append(eqn)
            self._totals.update(eqn.outvars if is_late else ())
        self._ys = body.outvars[loop.carries :]
        self._running = [y for y in walk.variables(self._ys) if y in self._totals]
        self._sums = [body.outvars[k] for k in self._late]
        read = (*walk.free_variables(self._adding), *walk.variables(self._sums))
        self._terms = [var for var in dict.fromkeys(read) if var not in self._totals]
        self._made = [*self._terms, *(y for y in self._ys if y not in self._running)]
        self._work = walk.live_equations(work, self._made)

    def _counters(self) -> list[int]:
        """Returns the carries that can be advanced first: they need no loop and no other carry.

        A float is among them only if nothing is done to it but adding, as in `t + dt`.
        """
        body, carries = self._loop.body, self._carries
        early = [*range(len(carries))]

        def is_early(k: int) -> bool:
            eqns = walk.live_equations(body.eqns, body.outvars[k : k + 1])
            read = {*walk.free_variables(eqns), *walk.variables(body.outvars[k : k + 1])}
            others = {*carries} - {carries[i] for i in early}
            is_cheap = _only_add_up(eqns) or not avals.is_inexact(carries[k].aval)
            return is_cheap and read.isdisjoint(others) and not any(map(walk.holds_loop, eqns))

        while (fewer := [*filter(is_early, early)]) != early:
            early = fewer
        return early

    @property
    def are_independent(self) -> bool:
        """Whether the part that has to wait for the step before is cheap beside the work."""
        if any(map(walk.holds_loop, self._work)):
            return not any(map(walk.holds_loop, self._adding))
        return bool(self._work) and _only_add_up(self._adding)

    def run(self, size: int, mapped: Callable[..., Any], *args: Any) -> list[Array | Lazy]:
        loop = self._loop
        consts, carry, xs = loop.split(args)
        consts, carry = [*compat.consts_of(loop.body), *map(array, consts)], [*map(array, carry)]
        block = functools.partial(self._block, mapped, consts)
        count, rest = divmod(loop.length or 0, size)
        if (count, rest) == (1, 0):
            carry, ys = block(size, carry, [*map(array, xs)])
            return [*carry, *ys]
        blocks, left = [_Blocks.of(x, size) for x in xs], [None] * len(self._ys)
        for is_rest in (True, False) if loop.reverse else (False, True):
            if not is_rest:
                rows = [x.whole for x in blocks]
                carry, ys = lax.scan(
                    functools.partial(block, size), carry, rows, count, loop.reverse
                )
            elif rest:
                carry, left = block(rest, carry, [x.rest for x in blocks])
        return [*carry, *map(_Blocks, ys, left)]

    def _block(
        self, mapped: Callable[..., Any], consts: Arrays, size: int, carry: Arrays, xs: Arrays
    ) -> PyTree:
        body, results = self._loop.body, dict[int, Array]()

        def scan(indices: Sequence[int], step: Callable[..., PyTree], rows: Arrays) -> Arrays:
            if not indices:
                return []
            last, ys = lax.scan(step, [carry[k] for k in indices], rows, size, self._loop.reverse)
            results.update(zip(indices, last, strict=True))
            return ys

        inputs: list[Var] = [*self._consts, *(self._carries[k] for k in self._early), *self._xs]
        following = [body.outvars[k] for k in self._early]
        advance = function_of(walk.live_equations(body.eqns, following), inputs, following)
        rows = [*scan(self._early, lambda now, x: (advance(*consts, *now, *x), now), xs), *xs]

        types = [*avals.of(consts), *map(avals.of_row, rows)]
        work = retrace(function_of(self._work, inputs, self._made), types)
        is_mapped = [False] * len(consts) + [True] * len(rows)
        found = zip(*mapped(work, [*consts, *rows], is_mapped, size), strict=True)
        made = [x if has_rows else lax.broadcast(x, [size]) for x, has_rows in found]

        late, first_y = [self._carries[k] for k in self._late], len(self._terms)
        add = function_of(self._adding, [*late, *self._terms], [*self._sums, *self._running])

        def add_up(totals: Arrays, terms: Arrays) -> PyTree:
            both = add(*totals, *terms)
            return both[: len(late)], both[len(late) :]

        running, others = iter(scan(self._late, add_up, made[:first_y])), iter(made[first_y:])
        ys = [next(running if y in self._running else others) for y in self._ys]
        return [results[k] for k in range(len(carry))], ys
