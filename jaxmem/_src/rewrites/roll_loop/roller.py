"""Evaluate a jaxpr with a scan in the place of each stretch that repeats."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxmem._src import compat
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.evaluate import (
    TRANSPARENT,
    bind,
    context_of,
    in_place_of,
    input_avals,
    retrace,
    with_jaxprs,
)
from jaxmem._src.rewrites.roll_loop import repeats, rows, zeros
from jaxmem._src.rewrites.roll_loop.rows import Row
from jaxmem._src.rewrites.roll_loop.scans import Scan
from jaxmem._src.rewrites.roll_loop.zeros import Flow


class Rolled(NamedTuple):
    example: Equation
    passes: int


class Roller:
    """Rolls the loops of one program.

    Args:
      arguments: for each input, the argument that it is part of.
      values: how many outputs come before the auxiliary data.
    """

    def __init__(self, jaxpr: Jaxpr, arguments: Sequence[Hashable], values: int) -> None:
        self.done: list[Rolled] = []
        self._jaxpr, self._values = jaxpr, values
        self._groups = (
            zeros.masks(arguments),
            zeros.masks([k < values for k in range(len(jaxpr.outvars))]),
        )
        self._has_aux_of_each_pass = False
        self._known: dict[Hashable, tuple[Jaxpr, Jaxpr]] = {}

    def rolled(self) -> Jaxpr:
        """The same jaxpr if nothing in it repeats."""
        rolled = self._once(Flow.of_program(self._jaxpr))
        if not (self.done and self._has_aux_of_each_pass) or not compat.is_self_contained(rolled):
            return rolled
        return retrace(
            zeros.unrolled_for_some_aux(rolled, self._jaxpr, self._values), input_avals(rolled)
        )

    def _once(self, flow: Flow) -> Jaxpr:
        key = id(flow.jaxpr), flow.inputs, flow.outputs
        if key not in self._known:
            self._known[key] = flow.jaxpr, self._roll(flow)
        return self._known[key][1]

    def _kinds(self, flow: Flow, passes: list[Sequence[Equation]]) -> Any:
        """Where each pass has parameters or results of its own, those of a group count as one."""
        sides = []
        for marks, groups in zip(
            zip(*map(flow.of_pass, passes), strict=True), self._groups, strict=True
        ):
            covered = {
                t for first, last, _ in repeats.steady(_numbered(marks)) for t in range(first, last)
            }
            if 2 * len(covered) <= len(passes):
                self._has_aux_of_each_pass |= groups is self._groups[1]
                marks = tuple(
                    tuple(bool(m & group) for m in each for group in groups) for each in marks
                )
            sides.append(marks)
        return _numbered([*zip(*sides, strict=True)])

    def _roll(self, flow: Flow) -> Jaxpr:
        jaxpr, before = flow.jaxpr, len(self.done)
        live = walk.live_equations(jaxpr)
        found = {
            each.start: each for each in repeats.find(live, functools.partial(self._kinds, flow))
        }
        plan: list[Equation | Scan] = []
        index, last_read = 0, _last_reads(live, jaxpr.outvars)
        while index < len(live):
            if repeat := found.get(index):
                plan.append(scan := Scan(repeat, live, last_read, flow, self._once))
                self.done.append(Rolled(scan.example, repeat.passes))
                index = repeat.end
            else:
                eqn = live[index]
                plan.append(self._within(flow, eqn) if eqn.primitive.name in TRANSPARENT else eqn)
                index += 1
        if len(self.done) == before and all(map(_is_unchanged, plan, live)):
            return jaxpr
        rolled = retrace(lambda *args: _run(jaxpr, plan, args), input_avals(jaxpr))
        return in_place_of(jaxpr, rolled)

    def _within(self, flow: Flow, eqn: Equation) -> Equation:
        return with_jaxprs(eqn, lambda jaxpr: self._once(flow.within(eqn, jaxpr)))


def _is_unchanged(new: Equation, old: Equation) -> bool:
    return [*map(id, walk.inner_jaxprs(new))] == [*map(id, walk.inner_jaxprs(old))]


def _numbered(keys: Sequence[Hashable]) -> Any:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _last_reads(eqns: Sequence[Equation], outputs: Sequence[Any]) -> dict[int, int]:
    reads = {id(atom): index for index, eqn in enumerate(eqns) for atom in eqn.invars}
    return reads | {id(atom): len(eqns) for atom in outputs}


def _run(jaxpr: Jaxpr, plan: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    inputs = [*compat.consts_of(jaxpr), *args]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for step in plan:
        if isinstance(step, Scan):
            values |= step.run(read)
        else:
            with context_of(step):
                values.update(
                    zip(step.outvars, _apply(step, [*map(read, step.invars)]), strict=True)
                )
    return [rows.array(read(atom)) for atom in jaxpr.outvars]


def _apply(eqn: Equation, args: Sequence[Any]) -> Sequence[Any]:
    """Taking an array apart and putting it together again costs no equation for each row."""
    name = eqn.primitive.name
    if name == "unstack":
        stack = jnp.moveaxis(rows.array(args[0]), eqn.params["axis"], 0)
        return [Row(stack, index) for index in range(len(eqn.outvars))]
    is_regular = len({atom.aval.shape for atom in eqn.invars}) == 1
    if name in ("stack", "concatenate") and is_regular and any(isinstance(x, Row) for x in args):
        axis = eqn.params["axis" if name == "stack" else "dimension"]
        stack = jnp.moveaxis(rows.stacked(args, eqn.outvars[0].aval.dtype), 0, axis)
        return [stack.reshape(eqn.outvars[0].aval.shape)]
    return bind(eqn, *map(rows.array, args))
