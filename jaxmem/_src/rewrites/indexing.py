"""Move indexing such as `rates[row]` out of the body of a scan, if it is the same in each step.

The scan's operands are then the few numbers that it reads, and not the whole array.
"""

from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Equation
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.evaluate import evaluate, in_context, interpret
from jaxmem._src.jaxprs.loop import Loop

_INDEXING = primitives.names("slice dynamic_slice squeeze unstack")
_ON_INDICES = primitives.names("add lt select_n convert_element_type")


class HoistIndexing(Rewriter):
    def is_target(self, eqn: Equation) -> bool:
        found = _same_in_each_step(Loop.of(eqn)) if eqn.primitive.name == "scan" else ()
        return any(avals.is_inexact(each.outvars[0].aval) for each in found)

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        loop = Loop.of(eqn)
        consts, init, xs = loop.split(args)
        known = dict(zip(loop.body.invars, consts, strict=False))
        interpret(_same_in_each_step(loop), known, in_context())

        def apply(eqn: Equation, *args: Array) -> Arrays:
            is_known = eqn.outvars and eqn.outvars[0] in known
            return [known[var] for var in eqn.outvars] if is_known else self.apply(eqn, *args)

        step = loop.stepping(lambda *args: evaluate(loop.body, *args, apply=apply), consts)
        carry, ys = loop.scan(step, loop.length, init, xs)
        return [*carry, *ys]


def _same_in_each_step(loop: Loop) -> list[Equation]:
    same, found = {*loop.body.invars[: loop.consts]}, []
    for eqn in loop.body.eqns:
        name = eqn.primitive.name
        is_wanted = name in _INDEXING or (
            name in _ON_INDICES and not avals.is_inexact(eqn.outvars[0].aval)
        )
        if is_wanted and same.issuperset(walk.variables(eqn.invars)):
            same.update(eqn.outvars)
            found.append(eqn)
    return found
