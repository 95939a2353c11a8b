"""Tell whether a region's tiles are what people call micro-batches."""

from collections.abc import Collection, Iterator

from jaxmem._src import compat
from jaxmem._src.compat import Equation, Var
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.splits import SUMMED
from jaxmem._src.rewrites.tile.regions import Code, Region


def batch_of(region: Region, code: Code, has_tangent: Collection[Var]) -> Var | None:
    """Returns the input over whose rows the region adds up most of a gradient, if it does."""

    def is_in_gradient(eqn: Equation) -> bool:
        is_backward = compat.is_transposed(eqn.source_info.name_stack)
        return any(var in has_tangent for var in eqn.outvars) if has_tangent else is_backward

    def length(eqns: Iterator[Equation]) -> int:
        return sum(map(walk.Tally().within, filter(is_in_gradient, eqns)))

    adds_up = region.shared({*has_tangent}) or any(axis == SUMMED for _, axis in region.outputs)
    if not adds_up or 2 * length(eqn for eqn, _ in region.steps) <= length(iter(code.eqns)):
        return None
    cut = (var for var, axis in code.sources(region) if axis == 0 and var not in has_tangent)
    whole = {var for var, axis in region.inputs if axis is None}
    return next((v for v in cut if v.aval.shape[0] == region.units and v not in whole), None)
