"""Find the independent loops and steps of a program, at any depth, and batch the outermost."""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import Equation, FlatFunction, Jaxpr
from jaxmem._src.jaxprs import primitives, walk
from jaxmem._src.jaxprs.evaluate import GROUP, bind, context_of, evaluate, group_equation
from jaxmem._src.jaxprs.hashing import constant_key
from jaxmem._src.jaxprs.inlining import inlined, is_only_for_derivatives
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.rewrites.batch_loops import alike, mapping, siblings
from jaxmem._src.rewrites.batch_loops.independent_steps import IndependentSteps
from jaxmem._src.rewrites.indexing import HoistIndexing
from jaxmem._src.rewrites.roll_loop import zeros
from jaxmem._src.rewrites.roll_loop.rows import array
from jaxmem._src.rewrites.roll_loop.zeros import Flow

_MERGED = primitives.ARITHMETIC | primitives.FILLERS | primitives.names("slice squeeze concatenate")


class Batch(NamedTuple):
    """`rows` runs of the equation, or steps of it, that are independent. `size` run at once."""

    eqn: Equation
    are_steps: bool
    rows: int
    size: int
    why_not: str | None


class Batcher(Rewriter):
    """Batches the loops of one program, at most `most` at once.

    Attributes:
      found: what it has batched, and what it had to leave.
      stacked: see `Rewrite.stacked`.
    """

    def __init__(self, program: Program, transform: Transform, most: float) -> None:
        super().__init__()
        self._program, self._most, self._is_differentiated = (
            program,
            most,
            bool(transform.parameters),
        )
        self._mapped = functools.partial(mapping.mapped, is_differentiated=self._is_differentiated)
        self._flow, self._likeness = Flow.of_program(program.jaxpr), alike.Likeness()
        # A program with an effect cannot be planned again for only some of an argument's leaves.
        inputs = [*enumerate(program.input_names)]
        arguments = [(name, i in transform.parameters) for i, name in inputs]
        self._arguments = zeros.masks(inputs if program.jaxpr.effects else arguments)
        self.found: list[Batch] = []
        self.stacked: set[frozenset[int]] = set()

    def batched(self) -> Jaxpr:
        return self.jaxpr(
            HoistIndexing().jaxpr(self._program.jaxpr), (self._flow.inputs, self._flow.outputs)
        )

    def _inlined(self, jaxpr: Jaxpr) -> Jaxpr:
        def opens(eqn: Equation) -> bool:
            return not self._is_differentiated and is_only_for_derivatives(eqn)

        return inlined(jaxpr, self._program.user, opens)

    def function(self, jaxpr: Jaxpr, context: Any = None) -> FlatFunction | None:
        if not any(map(walk.holds_loop, jaxpr.eqns)):
            return None
        flat, before = self._inlined(jaxpr), len(self.found)
        flow = Flow(self._flow.dependence, flat, *context)
        groups = siblings.grouped(flat.eqns, functools.partial(self._key, flow))
        eqns = [eqn for group in groups for eqn in self._replacing(group, flow)]
        if all(each.why_not for each in self.found[before:]):
            return None
        return lambda *args: [*map(array, evaluate(flat, *args, eqns=eqns, apply=self._applier()))]

    def _key(self, flow: Flow, eqn: Equation) -> Hashable | None:
        """Loops are batched only if their tangents and cotangents are zero alike. See `zeros`."""
        if not walk.holds_loop(eqn):
            return None
        if eqn.params.get("length") == 0 or eqn.primitive.name == "shard_map":
            return id(eqn)
        if not self._is_differentiated:
            return self._likeness.of_loop(eqn)
        sources = (
            bool(mark & each) for mark in flow.sources(eqn.invars) for each in self._arguments
        )
        return self._likeness.of_loop(eqn), *sources, flow.sinks(eqn.outvars)

    def _replacing(self, group: list[Equation], flow: Flow) -> list[Equation]:
        first = group[0]
        if len(group) > 1 and (size := self._size(first, False, len(group))):
            for marks in zip(*(flow.sources(eqn.invars) for eqn in group), strict=True):
                self._note_stacked(marks)
            run = functools.partial(siblings.run, group, size, self._mapped)
            operands = (atom for eqn in group for atom in eqn.invars)
            return [group_equation(run, operands, (v for eqn in group for v in eqn.outvars), first)]
        return [
            self._in_blocks(eqn) or self.within(eqn, functools.partial(flow.marks_within, eqn))
            for eqn in group
        ]

    def _in_blocks(self, eqn: Equation) -> Equation | None:
        if eqn.primitive.name != "scan" or (rows := eqn.params["length"]) < 2:
            return None
        loop = Loop.of(eqn)
        steps = IndependentSteps(dataclasses.replace(loop, body=self._inlined(loop.body)))
        if not (steps.are_independent and (size := self._size(eqn, True, rows))):
            return None

        def run(*args: Any) -> Sequence[Any]:
            with context_of(eqn):
                return steps.run(size, self._mapped, *args)

        return group_equation(run, eqn.invars, eqn.outvars, eqn)

    def _size(self, eqn: Equation, are_steps: bool, rows: int) -> int | None:
        """Returns how many to run at once, in batches of about one size. None if they must not."""
        size = math.ceil(rows / math.ceil(rows / min(self._most, rows)))
        why_not = mapping.why_not(eqn, self._program.user)
        self.found.append(Batch(eqn, are_steps, rows, size, why_not))
        return None if why_not else size

    def _note_stacked(self, marks: Sequence[int]) -> None:
        for argument in self._arguments if self._is_differentiated else ():
            if len(own := {mark & argument for mark in marks}) > 1:
                met = functools.reduce(operator.or_, own)
                self.stacked.add(frozenset(i for i in range(met.bit_length()) if met >> i & 1))

    def _applier(self) -> FlatFunction:
        """Returns an `apply` that computes equal values once, so that loops share them."""
        known: dict[Hashable, Any] = {}

        def apply(eqn: Equation, *args: Any) -> Sequence[Any]:
            if eqn.primitive is GROUP:
                return bind(eqn, *args)
            if eqn.primitive.name not in _MERGED:
                return bind(eqn, *map(array, args))
            operation = eqn.primitive, str(eqn.params), eqn.outvars[0].aval
            if (key := (*operation, *map(constant_key, args))) not in known:
                known[key] = bind(eqn, *map(array, args))
            return known[key]

        return apply
