"""Tell the passes of a Python loop apart by which of their tangents and cotangents are zero.

As written, JAX skips the derivative of an equation in a pass where its operands are constant, or
where nothing differentiated reads its results. A scan treats all its steps alike, and would
multiply a real zero by a slope that may be infinite. So only passes that are alike in this are
rolled together. Usually that leaves out the first or the last.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.program import avals, dependence, rules
from jaxmem._src.program.dependence import Dependence, Marks
from jaxmem._src.program.evaluate import FlatFunction, evaluate, input_avals, retrace
from jaxmem._src.program.loop import Loop
from jaxmem._src.program.rules import Indices
from jaxmem._src.transforms import linear


@dataclasses.dataclass(frozen=True)
class Flow:
    """For each variable of a jaxpr, which inputs of the program perturb it and which it reaches."""

    dependence: Dependence
    jaxpr: Jaxpr
    inputs: Marks
    outputs: Marks

    @classmethod
    def of_program(cls, jaxpr: Jaxpr) -> "Flow":
        """Each floating input, and each output, has a bit of its own."""
        inputs = (avals.is_inexact(var.aval) << i for i, var in enumerate(jaxpr.invars))
        outputs = (1 << k for k in range(len(jaxpr.outvars)))
        return cls(Dependence(), jaxpr, tuple(inputs), tuple(outputs))

    @functools.cached_property
    def _sinks(self) -> dict[Any, int]:
        return self.dependence.reached_by(self.jaxpr, self.outputs)

    def sources(self, atoms: Sequence[Any]) -> Marks:
        return dependence.read(self.dependence.variables(self.jaxpr, self.inputs), atoms)

    def sinks(self, atoms: Sequence[Any]) -> Marks:
        return dependence.read(self._sinks, atoms)

    def of_pass(self, eqns: Sequence[Equation]) -> tuple[Marks, Marks]:
        """The marks that matter. A zero does no harm where there is no slope."""
        sloped = [eqn for eqn in eqns if eqn.primitive.name not in rules.ADDITIVE]
        operands = [atom for eqn in sloped for atom in eqn.invars]
        return self.sources(operands), self.sinks([var for eqn in sloped for var in eqn.outvars])

    def within(self, eqn: Equation, jaxpr: Jaxpr) -> "Flow":
        """For one of the jaxprs of a call, a loop or a branch."""
        marks, results = (
            self.dependence.inner(eqn, self.sources(eqn.invars)),
            self.sinks(eqn.outvars),
        )
        if eqn.primitive.name in ("scan", "while"):
            loop = Loop.of(eqn)
            carried = loop.split(self.dependence.operands(eqn, results))[1]
            results = (*carried, *results[loop.carries :]) if jaxpr is loop.body else (0,)
        inputs = next(inputs for each, inputs in marks if each is jaxpr)
        return Flow(self.dependence, jaxpr, inputs, results)


def masks(groups: Sequence[Hashable]) -> tuple[int, ...]:
    """For each group, the bits of the inputs or outputs that belong to it."""
    found = dict.fromkeys(groups, 0)
    for index, group in enumerate(groups):
        found[group] |= 1 << index
    return tuple(found.values())


def unrolled_for_some_aux(rolled: Jaxpr, original: Jaxpr, values: int) -> FlatFunction:
    """`rolled`, but reversed as the original if only some of the auxiliary results are used.

    Each pass gives one of its own, so which passes have a zero cotangent is not known before then.
    """
    count = len(rolled.outvars)

    def reversal(args: Sequence[Any], moving: Indices, moved: Indices) -> Any:
        aux, inputs = {k for k in moved if k >= values}, [i - count for i in moving if i >= count]

        def backward(known: Sequence[Any], cotangents: dict[int, Any]) -> list[Any]:
            if aux.isdisjoint(cotangents) or aux.issubset(cotangents):
                return [cotangents.get(i) for i in moving]
            pulled = linear.pull_back(
                linear.as_it_is(original), known[count:], tuple(inputs), cotangents
            )
            return [*[None] * (len(moving) - len(inputs)), *pulled]

        return args[:count], [], backward

    types = [*(atom.aval for atom in rolled.outvars), *input_avals(rolled)]
    route = linear.with_reversal(
        retrace(lambda *args: args[:count], types), reversal, linear.as_it_is
    )
    return lambda *args: route(*evaluate(rolled, *args), *args)
