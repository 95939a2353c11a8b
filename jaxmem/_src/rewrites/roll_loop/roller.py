"""Evaluate a jaxpr with a scan in the place of each stretch that repeats."""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import Array, Equation, FlatFunction, Jaxpr
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.dependence import Marks
from jaxmem._src.jaxprs.evaluate import GROUP, bind, evaluate, input_avals, retrace
from jaxmem._src.rewrites.roll_loop import repeats, rows, zeros
from jaxmem._src.rewrites.roll_loop.rows import Row
from jaxmem._src.rewrites.roll_loop.scans import Scan
from jaxmem._src.rewrites.roll_loop.zeros import Flow


class Roller(Rewriter):
    """Rolls the loops of one program."""

    def __init__(self, program: Program, transform: Transform) -> None:
        super().__init__()
        jaxpr, parameters = program.jaxpr, {*transform.parameters}
        self._is_differentiated = bool(parameters)
        values = transform.values if parameters else len(jaxpr.outvars)
        arguments = [(name, i in parameters) for i, name in enumerate(program.input_names)]
        self.done: list[tuple[Equation, int]] = []  # for each loop, an equation and its passes
        self._flow = Flow.of_program(jaxpr)
        self._jaxpr, self._values = jaxpr, values
        is_value = [k < values for k in range(len(jaxpr.outvars))]
        self._groups = zeros.masks(arguments), zeros.masks(is_value)
        self._has_aux_of_each_pass = False
        self._stacked: set[int] = set()  # bit masks of inputs, where each pass reads its own input
        # After stacking, some rare derivatives need the unrolled code as well as the scan. Code
        # with a side effect cannot run twice like that.
        has_refs = any(compat.is_ref(aval) for aval in input_avals(jaxpr))
        self._may_stack_aux = compat.is_self_contained(jaxpr) or not self._is_differentiated
        self._may_stack_inputs = self._may_stack_aux and not (has_refs and self._is_differentiated)

    @property
    def stacked(self) -> tuple[frozenset[int], ...]:
        """See `Rewrite.stacked`."""
        inputs = range(len(self._jaxpr.invars))
        return tuple(frozenset(i for i in inputs if mask >> i & 1) for mask in self._stacked)

    def rolled(self) -> Jaxpr:
        """Returns the program's jaxpr with its loops rolled, or the same one if nothing repeats."""
        rolled = self._rolled(self._flow)
        if not (self.done and self._has_aux_of_each_pass):
            return rolled
        fn = zeros.unrolled_for_some_aux(rolled, self._jaxpr, self._values)
        return retrace(fn, input_avals(rolled))

    def _rolled(self, flow: Flow) -> Jaxpr:
        return self.jaxpr(flow.jaxpr, (flow.inputs, flow.outputs))

    def _kinds(self, flow: Flow, passes: list[Sequence[Equation]]) -> np.ndarray:
        """Numbers the passes, so that those whose tangents and cotangents are zero alike match.

        If each pass has parameters of its own, all the leaves of one argument count as one input.
        If each has results of its own, all the values count as one output, as does all auxiliary
        data.
        """
        sources, sinks = zip(*map(flow.of_pass, passes), strict=True)
        of_inputs, of_outputs = self._groups
        if self._may_stack_inputs and not _is_mostly_steady(sources):
            met = functools.reduce(operator.or_, itertools.chain(*sources), 0)
            self._stacked |= {group & met for group in of_inputs if (group & met).bit_count() > 1}
            sources = _by_group(sources, of_inputs)
        if self._may_stack_aux and not _is_mostly_steady(sinks):
            self._has_aux_of_each_pass = self._is_differentiated
            sinks = _by_group(sinks, of_outputs)
        return _numbered([*zip(sources, sinks, strict=True)])

    def function(self, jaxpr: Jaxpr, context: Any = None) -> FlatFunction | None:
        """Rolls the loops in `jaxpr`. `context` holds the marks of its inputs and its outputs."""
        flow = Flow(self._flow.dependence, jaxpr, *context)
        live = walk.live_equations(jaxpr.eqns, jaxpr.outvars)
        kinds = functools.partial(self._kinds, flow)
        found = {repeat.start: repeat for repeat in repeats.find(live, kinds)}
        eqns, index, last_read = [], 0, walk.last_reads(live, jaxpr.outvars)
        while index < len(live):
            if repeat := found.get(index):
                scan = Scan(repeat, live, last_read, flow, self._rolled)
                eqns.append(scan.as_equation())
                self.done.append((scan.example, repeat.passes))
            else:
                eqn = live[index]
                eqns.append(self.within(eqn, functools.partial(flow.marks_within, eqn)))
            index = repeat.end if repeat else index + 1
        if not found and all(map(_is_unchanged, eqns, live)):
            return None
        return lambda *args: [*map(rows.array, evaluate(jaxpr, *args, eqns=eqns, apply=_apply))]


def _is_mostly_steady(passes: Sequence[Marks]) -> bool:
    steady = repeats.steady(_numbered(passes))
    return 2 * len({t for first, last, _ in steady for t in range(first, last)}) > len(passes)


def _by_group(passes: Sequence[Marks], groups: Sequence[int]) -> tuple[Marks, ...]:
    return tuple(tuple(bool(mark & group) for mark in each for group in groups) for each in passes)


def _is_unchanged(new: Equation, old: Equation) -> bool:
    return [*map(id, walk.inner_jaxprs(new))] == [*map(id, walk.inner_jaxprs(old))]


def _numbered(keys: Sequence[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _apply(eqn: Equation, *args: Array) -> Sequence[Array | Row]:
    """Runs `eqn`, but keeps the rows of an array as lazy `Row`s for as long as it can.

    Unstacking an array and stacking it again then costs no equation for each row.
    """
    if eqn.primitive is GROUP:
        return bind(eqn, *args)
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
