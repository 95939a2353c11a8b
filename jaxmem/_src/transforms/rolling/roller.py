"""Evaluate a jaxpr with a scan in the place of each stretch that repeats."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from jaxmem._src import compat
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.program import walk
from jaxmem._src.program.evaluate import (
    TRANSPARENT,
    bind,
    context_of,
    input_avals,
    retrace,
    with_jaxprs,
)
from jaxmem._src.transforms.rolling import repeats, rows
from jaxmem._src.transforms.rolling.rows import Row
from jaxmem._src.transforms.rolling.scans import Scan


class Rolled(NamedTuple):
    example: Equation
    passes: int


class Roller:
    def __init__(self) -> None:
        self.done: list[Rolled] = []
        self._known: dict[int, tuple[Jaxpr, Jaxpr]] = {}

    def __call__(self, jaxpr: Jaxpr) -> Jaxpr:
        """The same jaxpr if nothing in it repeats."""
        if id(jaxpr) not in self._known:
            self._known[id(jaxpr)] = jaxpr, self._roll(jaxpr)
        return self._known[id(jaxpr)][1]

    def _roll(self, jaxpr: Jaxpr) -> Jaxpr:
        before = len(self.done)
        # What is dead in one pass would get a zero cotangent in a scan, and 0 * inf is NaN.
        live = walk.live_equations(jaxpr)
        found = {repeat.start: repeat for repeat in repeats.find(live)}
        plan: list[Equation | Scan] = []
        index, last_read = 0, _last_reads(live, jaxpr.outvars)
        while index < len(live):
            if repeat := found.get(index):
                plan.append(scan := Scan(repeat, live, last_read, self))
                self.done.append(Rolled(scan.example, repeat.passes))
                index = repeat.end
            else:
                eqn = live[index]
                plan.append(with_jaxprs(eqn, self) if eqn.primitive.name in TRANSPARENT else eqn)
                index += 1
        if len(self.done) == before:
            return jaxpr
        rolled = retrace(lambda *args: _run(jaxpr, plan, args), input_avals(jaxpr))
        return compat.in_form_of(jaxpr, rolled)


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
