"""Forward mode for a loop alone, where few numbers reach it however many parameters there are.

Reverse mode goes through the rest of the program. If the loop keeps its rows apart, as after a
`vmap`, the numbers are counted for one row, and the same few tangents serve all the rows.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import AlignedRules, Rewriter
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import Array, Arrays, Equation, FlatFunction, Indices, Jaxpr, Var
from jaxmem._src.jaxprs import avals, dependence, hashing, primitives, scopes, walk
from jaxmem._src.jaxprs.evaluate import (
    as_function,
    evaluate,
    function_of,
    group_equation,
    input_avals,
    retrace,
)
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.splits import SUMMED, Split
from jaxmem._src.rewrites.checkpoint_loop.reversal import with_few_checkpoints
from jaxmem._src.rewrites.forward_mode.fallback import with_fallback
from jaxmem._src.rewrites.forward_mode.jacobians import ForwardMode
from jaxmem._src.rewrites.tile.calls import Splitter
from jaxmem._src.rewrites.tile.recipes import lengths
from jaxmem._src.rewrites.tile.window import Window

_FURTHEST_BACK = 32  # how many of the equations before a loop are searched for a narrower place
_NEGLIGIBLE = 1 / 50  # of what the largest loop carries. A smaller loop is left in reverse mode.
_MOST_TRIES = 4  # for one loop, since each costs a trace


class Waist(NamedTuple):
    """A loop, and the equations before it back to a place that few numbers pass.

    Attributes:
      tangents: how many numbers, for each of the `rows`.
    """

    tangents: int
    rows: int
    eqns: list[Equation]


class LoopsForwards(Rewriter):
    """Puts each loop that needs at most `most` tangents in forward mode. `done` lists them."""

    def __init__(self, program: Program, most: int) -> None:
        super().__init__()
        self._program, self._most, self._dependence = program, most, dependence.Dependence()
        self._known: dict[Hashable, FlatFunction | None] = {}
        self.done: list[Waist] = []

    def function(self, jaxpr: Jaxpr, context: Any = None) -> FlatFunction | None:
        """`context` has the marks of the inputs that are perturbed."""
        negligible = _NEGLIGIBLE * max(map(_carried_bytes, jaxpr.eqns), default=0)
        if not negligible:
            return None
        marks, before = self._dependence.variables(jaxpr, context), len(self.done)
        makers = {var: index for index, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
        is_read = walk.last_reads(jaxpr.eqns, jaxpr.outvars).__contains__

        def replaced(index: int, eqn: Equation) -> Equation:
            outputs = [*filter(is_read, eqn.outvars)]
            if not (_carried_bytes(eqn) > negligible and any(map(marks.get, outputs))):
                return eqn
            for waist in self._waists(jaxpr.eqns, index, makers, marks)[:_MOST_TRIES]:
                inputs = walk.free_variables(waist.eqns)
                region = retrace(function_of(waist.eqns, inputs, outputs), [v.aval for v in inputs])
                perturbed = tuple(i for i, var in enumerate(inputs) if marks.get(var))
                if fn := self._forwards(compat.without_dead_code(region), perturbed, waist.rows):
                    self.done.append(waist)
                    return group_equation(fn, inputs, outputs, eqn)
            inner = self._dependence.inner(eqn, dependence.read(marks, eqn.invars))
            return self.within(eqn, lambda body: next(own for each, own in inner if each is body))

        eqns = walk.live_equations(
            [*map(replaced, range(len(jaxpr.eqns)), jaxpr.eqns)], jaxpr.outvars
        )
        return functools.partial(evaluate, jaxpr, eqns=eqns) if self.done[before:] else None

    def _waists(
        self,
        eqns: Sequence[Equation],
        index: int,
        makers: Mapping[Var, int],
        marks: Mapping[Var, int],
    ) -> list[Waist]:
        """Returns the places before an equation that are narrow enough, the narrowest first."""
        eqn = eqns[index]
        is_map = eqn.primitive.name == "scan" and not Loop.of(eqn).carries
        if (
            is_map
            or eqn.effects
            or eqn.primitive.name not in primitives.TRANSPARENT - {"shard_map"}
        ):
            return []

        def narrowing(rows: int) -> Iterator[Waist]:
            """Takes in the maker of the widest input, again and again."""

            def width(var: Var) -> int:
                return avals.real_numbers(var.aval) // (rows if rows in var.aval.shape else 1)

            region, least = {index}, self._most + 1
            for _ in range(_FURTHEST_BACK):
                own = [eqns[i] for i in sorted(region)]
                inputs = [*filter(marks.get, walk.free_variables(own))]
                if 0 < (tangents := sum(map(width, inputs))) < least:
                    yield Waist(least := tangents, rows, own)
                if not (made := [var for var in inputs if var in makers]):
                    return
                region.add(makers[max(made, key=width)])

        sides = {n for var in eqn.outvars if marks.get(var) for n in var.aval.shape if n}
        found = (waist for rows in sorted({1, *sides}) for waist in narrowing(rows))
        return sorted(found, key=lambda waist: waist[:2])

    def _forwards(self, region: Jaxpr, perturbed: Indices, rows: int) -> FlatFunction | None:
        """Returns the region in forward mode, or None. Equal regions share one trace."""
        key = hashing.exact(region) or hashing.Identity(region), perturbed, rows
        if key not in self._known:
            fn = (
                self._by_row(region, perturbed, rows)
                if rows > 1
                else self._whole(region, perturbed)
            )
            self._known[key] = fn and jax.jit(fn)
        return self._known[key]

    def _whole(self, jaxpr: Jaxpr, perturbed: Indices) -> FlatFunction | None:
        program = dataclasses.replace(self._program, jaxpr=jaxpr)
        mode = ForwardMode(program, Transform(perturbed, len(jaxpr.outvars)), has_fallback=True)
        if (
            mode.parameter_count > self._most
            or mode.obstacle()
            or mode.narrow_tangents()
            or mode.inexact_solver()
        ):
            return None
        return with_fallback(mode, mode.parameter_count, with_few_checkpoints(jaxpr))

    def _by_row(self, region: Jaxpr, perturbed: Indices, rows: int) -> FlatFunction | None:
        """Makes the function of one row, as a tile is made, and maps its forward mode."""
        splitter, types = Splitter(), input_avals(region)
        call = retrace(jax.jit(as_function(region)), types).eqns[-1]
        usable = (split for split in splitter.splits(call) if _takes_rows(call, split, rows))
        if len(call.invars) != len(types) or (split := next(usable, None)) is None:
            return None
        window = Window(0, 1, rows)

        def one_row(*args: Array) -> Arrays:
            here = window._replace(start=args[-1])
            pairs = zip(args, split.operands, strict=False)
            return splitter.tile(
                call, split, here, *(here.once(x) if d == SUMMED else x for x, d in pairs)
            )

        of_row = [*map(window.aval_of, types, split.operands), jax.typeof(np.int32(0))]
        if (fn := self._whole(AlignedRules().jaxpr(retrace(one_row, of_row)), perturbed)) is None:
            return None
        axes = [None if d in (None, SUMMED) else 0 for d in split.operands]

        def run(*args: Array) -> Arrays:
            given: Any = zip(args, split.operands, axes, strict=True)
            tiles = (x if at is None else window.stack(x, d) for x, d, at in given)
            found = jax.vmap(fn, (*axes, 0))(*tiles, lax.iota(np.int32, rows))
            return [
                x[0] if d is None else x.sum(0, x.dtype) if d == SUMMED else window.unstack(x, d)
                for x, d in zip(found, split.results, strict=True)
            ]

        return run


def _carried_bytes(eqn: Equation) -> float:
    """Returns the bytes of the carries of all the steps of all the loops in an equation."""
    within = sum(_carried_bytes(each) for body in walk.inner_jaxprs(eqn) for each in body.eqns)
    return (
        scopes.steps_of(eqn) * (Loop.of(eqn).carry_bytes + within)
        if primitives.is_loop(eqn)
        else within
    )


def _takes_rows(call: Equation, split: Split, rows: int) -> bool:
    is_plain = not (split.merge or split.is_local or split.inner_units % rows)
    return is_plain and {*lengths(call, split)} == {rows}
