"""Find the masks and other patterns that cost next to nothing to make again, a tile at a time."""

import functools
from collections.abc import Callable, Sequence

from jaxmem._src.compat import Array, Arrays, Atom, Equation, Jaxpr, Var
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.evaluate import (
    context_of,
    evaluate,
    function_of,
    group_equation,
    input_avals,
    retrace,
)
from jaxmem._src.jaxprs.loop import Loop

_CHEAP = primitives.ARITHMETIC | primitives.FILLERS | primitives.names("reshape squeeze transpose")
_SPREAD = 16  # a pattern has at least this many times the elements of each array it is made from


def patterns(eqns: Sequence[Equation]) -> set[Var]:
    """Returns the arrays that cheap operations make from far smaller ones, or from nothing."""
    found = set[Var]()
    for eqn in eqns:
        if eqn.primitive.name in _CHEAP and (size := avals.elements(eqn.outvars[0].aval)) > 1:
            others = (var for var in walk.variables(eqn.invars) if var not in found)
            if all(_SPREAD * avals.elements(var.aval) <= size for var in others):
                found.add(eqn.outvars[0])
    return found


def inside_scans(jaxpr: Jaxpr, is_large: Callable[[Atom], bool]) -> Jaxpr:
    """Returns straight-line code in which each scan makes the large patterns that it reads.

    JAX hoists them out when it differentiates the scan, and they would then be held whole.
    """
    cheap = patterns(jaxpr.eqns)
    makers = [eqn for eqn in jaxpr.eqns if cheap.intersection(eqn.outvars)]

    def sunk(eqn: Equation) -> Equation:
        consts = eqn.invars[: Loop.of(eqn).consts] if eqn.primitive.name == "scan" else []
        masks = [var for var in walk.variables(consts) if var in cheap and is_large(var)]
        if not masks:
            return eqn
        own = walk.live_equations(makers, masks)
        sources = [*dict.fromkeys([*walk.free_variables(own), *walk.variables(consts)])]
        sources = [var for var in sources if not any(var in each.outvars for each in own)]
        make = function_of(own, sources, consts)
        run = functools.partial(_scan_making, eqn, make, len(sources))
        operands = [*sources, *eqn.invars[len(consts) :]]
        return group_equation(run, operands, eqn.outvars, eqn).replace(effects=eqn.effects)

    eqns = [*map(sunk, jaxpr.eqns)]
    if all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True)):
        return jaxpr
    live = walk.live_equations(eqns, jaxpr.outvars)
    return retrace(functools.partial(evaluate, jaxpr, eqns=live), input_avals(jaxpr))


def _scan_making(eqn: Equation, make: Callable[..., Arrays], count: int, *args: Array) -> Arrays:
    """Runs the scan `eqn`. Each step calls `make` on the first `count` arguments for its consts."""
    loop = Loop.of(eqn)

    def body(*own: Array) -> Arrays:
        return evaluate(loop.body, *make(*args[:count]), *own)

    init, xs = [*args[count : count + loop.carries]], [*args[count + loop.carries :]]
    with context_of(eqn):
        carry, ys = loop.scan(loop.stepping(body, []), loop.length, init, xs)
    return [*carry, *ys]
