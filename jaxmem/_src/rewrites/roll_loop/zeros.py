"""Tell the passes of a Python loop apart by which of their tangents and cotangents are zero.

As written, JAX skips the derivative of an equation in a pass where its operands are constant, or
where nothing differentiated reads its results. A scan treats all its steps alike, and would
multiply a real zero by a slope that may be infinite. So only passes that are alike in this are
rolled together. Usually that leaves out the first or the last.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence

import jax.numpy as jnp

from jaxmem._src import compat
from jaxmem._src.autodiff.recompute import as_differentiated, recomputed
from jaxmem._src.compat import Array, Atom, Cotangents, Equation, FlatFunction, Indices, Jaxpr, Var
from jaxmem._src.jaxprs import avals, dependence, primitives, rules
from jaxmem._src.jaxprs.dependence import Dependence, Marks
from jaxmem._src.jaxprs.evaluate import as_function, evaluate, input_avals, retrace
from jaxmem._src.jaxprs.loop import Loop


@dataclasses.dataclass(frozen=True)
class Flow:
    """Knows which program inputs perturb each variable of a jaxpr, and which outputs it reaches."""

    dependence: Dependence
    jaxpr: Jaxpr
    inputs: Marks
    outputs: Marks

    @classmethod
    def of_program(cls, jaxpr: Jaxpr) -> "Flow":
        """Returns a whole program's flow. Each floating input and each output has its own bit."""
        inputs = (avals.is_inexact(var.aval) << i for i, var in enumerate(jaxpr.invars))
        outputs = (1 << k for k in range(len(jaxpr.outvars)))
        return cls(Dependence(), jaxpr, tuple(inputs), tuple(outputs))

    @functools.cached_property
    def _sinks(self) -> dict[Var, int]:
        return self.dependence.reached_by(self.jaxpr, self.outputs)

    def sources(self, atoms: Sequence[Atom]) -> Marks:
        return dependence.read(self.dependence.variables(self.jaxpr, self.inputs), atoms)

    def sinks(self, atoms: Sequence[Atom]) -> Marks:
        return dependence.read(self._sinks, atoms)

    def of_pass(self, eqns: Sequence[Equation]) -> tuple[Marks, Marks]:
        """Returns the sources of a pass's operands, and the sinks of its results.

        Additive equations are left out. They have no slope that could be infinite, so a real zero
        does no harm there.
        """
        sloped = [eqn for eqn in eqns if eqn.primitive.name not in primitives.ADDITIVE]
        operands = [atom for eqn in sloped for atom in eqn.invars]
        return self.sources(operands), self.sinks([var for eqn in sloped for var in eqn.outvars])

    def marks_within(self, eqn: Equation, jaxpr: Jaxpr) -> tuple[Marks, Marks]:
        """Returns the marks of the inputs and the outputs of `jaxpr`, a body of `eqn`."""
        marks = self.dependence.inner(eqn, self.sources(eqn.invars))
        results = self.sinks(eqn.outvars)
        if primitives.is_loop(eqn):
            loop = Loop.of(eqn)
            carried = loop.split(self.dependence.operands(eqn, results))[1]
            results = (*carried, *results[loop.carries :]) if jaxpr is loop.body else (0,)
        return next(inputs for each, inputs in marks if each is jaxpr), results


def masks(groups: Sequence[Hashable]) -> tuple[int, ...]:
    """Returns for each distinct value in `groups` a bit mask of the indices that have it."""
    found = dict.fromkeys(groups, 0)
    for index, group in enumerate(groups):
        found[group] |= 1 << index
    return tuple(found.values())


def unrolled_for_some_aux(rolled: Jaxpr, original: Jaxpr, values: int) -> FlatFunction:
    """Returns `rolled`, which is reversed as `original` if only some auxiliary results are used.

    Each pass gives an auxiliary result of its own, so we learn which passes have a zero cotangent
    only in the backward pass.
    """
    count = len(rolled.outvars)
    types = [*(atom.aval for atom in rolled.outvars), *input_avals(rolled)]
    passed_on = retrace(lambda *args: args[:count], types)
    made_again = retrace(lambda *args: evaluate(original, *args[count:]), types)
    marks = Dependence().outputs(original, Flow.of_program(original).inputs)
    route = _routed(passed_on, lambda: made_again, [{k for k in range(values, count) if marks[k]}])
    return lambda *args: route(*evaluate(rolled, *args), *args)


def _routed(usual: Jaxpr, other: Callable[[], Jaxpr], groups: list[set[int]]) -> FlatFunction:
    """Returns `usual` as a function whose backward pass sometimes goes through `other()`.

    It does so if, in one of `groups`, some outputs have a cotangent and others have none.
    """
    other = functools.cache(other)  # it is as long as the unrolled loop, and seldom needed

    def primal(perturbed: Indices) -> FlatFunction:
        return _routed(usual, lambda: as_differentiated(other(), perturbed), groups)

    def for_outputs(given: Collection[int]) -> Jaxpr:
        is_usual = all(group.isdisjoint(given) or group <= {*given} for group in groups)
        return usual if is_usual else other()

    def pullback(args: compat.Arrays, perturbed: Indices, given: Cotangents) -> list[Array]:
        used = tuple(i for i in compat.inputs_used_for(usual, given) if i in perturbed)
        pulled = rules.pull_back(as_function(usual), args, used, given)
        return [*map(dict(zip(used, pulled, strict=True)).get, perturbed)]

    def jvp(jaxpr: Jaxpr, perturbed: Indices) -> tuple[Jaxpr, Indices]:
        if jaxpr is not usual:
            return compat.jvp_jaxpr(jaxpr, perturbed)
        (pushed, nonzero_outputs), count = compat.jvp_jaxpr(usual, perturbed), len(usual.invars)

        def by_other(*args: Array) -> list[Array]:
            tangents = dict(zip(perturbed, args[count:], strict=True))
            outputs, found = rules.jvp_with_zeros(other(), args[:count], tangents)
            return [*outputs, *(found.get(k, jnp.zeros_like(outputs[k])) for k in nonzero_outputs)]

        places = {k: len(usual.outvars) + i for i, k in enumerate(nonzero_outputs)}
        more = [{places[k] for k in group if k in places} for group in groups]
        types = input_avals(pushed)
        routed = _routed(pushed, lambda: retrace(by_other, types), groups + more)
        return retrace(routed, types), nonzero_outputs

    return recomputed(usual, pullback, primal=primal, jvp=jvp, for_outputs=for_outputs)
