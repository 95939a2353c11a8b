"""A region, which is code that is independent along one axis, and the code that it is cut from."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from jaxmem._src import compat
from jaxmem._src.compat import Array, Atom, Equation, FlatFunction, Var
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.avals import elements, nbytes
from jaxmem._src.jaxprs.evaluate import GROUP, group_equation
from jaxmem._src.jaxprs.selections import compared_with_own_elements
from jaxmem._src.jaxprs.splits import SUMMED
from jaxmem._src.jaxprs.walk import is_variable, live_equations, variables
from jaxmem._src.rewrites import masks
from jaxmem._src.rewrites.tile import merging
from jaxmem._src.rewrites.tile.calls import Key, Splitter, read
from jaxmem._src.rewrites.tile.recipes import SplitEquation, lengths
from jaxmem._src.rewrites.tile.window import Window

_FUSED = primitives.ELEMENTWISE | primitives.names("reduce_sum broadcast_in_dim transpose reshape")


@dataclasses.dataclass(eq=False)
class Region:
    """Equations that can be computed together, one tile at a time.

    Attributes:
      units: the number of equal parts into which all its tiled axes can be cut.
      deferred: large arrays that other code reads, but that the region does not return. Their
        equations stay in the code, for a later region to tile.
    """

    seed: Equation
    steps: list[SplitEquation]
    inputs: list[Key]
    outputs: list[Key]
    units: int
    deferred: list[Var]

    @property
    def invars(self) -> list[Var]:
        return [var for var, _ in self.inputs]

    @property
    def outvars(self) -> list[Var]:
        return [var for var, _ in self.outputs]

    @property
    def merges(self) -> dict[int, str]:
        """Maps each output that has no tiled axis to how its tiles are merged, such as "sum"."""
        own = {eqn.outvars[0]: split.merge for eqn, split in self.steps if split.merge}
        return {
            k: "last" if axis is None else own.get(var, "sum")
            for k, (var, axis) in enumerate(self.outputs)
            if axis in (None, SUMMED)
        }

    @property
    def extremes(self) -> list[int]:
        """The outputs that are floating maxima or minima over the tiles."""
        return [
            k for k, how in self.merges.items() if merging.is_extreme(how, self.outvars[k].aval)
        ]

    def ties(self, tiles: dict[Key, Array], window: Window) -> dict[int, Array]:
        """Maps each output in `extremes` to the number of this tile's elements that tie for it."""
        reductions = {eqn.outvars[0]: (eqn, split) for eqn, split in self.steps if split.merge}
        found = {}
        for k in self.extremes:
            eqn, split = reductions[self.outvars[k]]
            tile = read(tiles, eqn.invars[0], split.operands[0], window)
            found[k] = merging.ties_in(eqn, tile, tiles[self.outputs[k]])
        return found

    def shared(self, has_tangent: set[Var]) -> list[Var]:
        """The perturbed inputs that every tile reads whole."""
        return [var for var, axis in self.inputs if axis is None and var in has_tangent]

    @property
    def repeated_bytes(self) -> int:
        """The bytes of the arrays that every tile reads whole or adds to."""
        ends = *self.inputs, *self.outputs
        return sum(nbytes(var.aval) for var, axis in ends if axis in (None, SUMMED))

    @property
    def working_bytes(self) -> int:
        return (
            sum(nbytes(var.aval) for eqn, split in self.steps for var in eqn.outvars)
            + self.inner_bytes
        )

    @property
    def is_one_kernel(self) -> bool:
        """Whether it is only cheap work on arrays as large as its inputs, as in an optimiser."""
        largest = max((elements(var.aval) for var in self.invars), default=0)
        return all(
            eqn.primitive.name in _FUSED and elements(eqn.outvars[0].aval) <= largest
            for eqn, _ in self.steps
        )

    @functools.cached_property
    def inner_bytes(self) -> int:
        """The bytes of the arrays made inside the region's loops, counting one step of each."""
        made = walk.Tally(avals.bytes_made)
        loops = (eqn for eqn, split in self.steps if lengths(eqn, split) and has_loop(eqn))
        return sum(made(inner) for eqn in loops for inner in walk.inner_jaxprs(eqn))


class Code:
    """Straight-line code, whose equations are replaced by tiled regions one region at a time.

    Args:
      reaches_back: whether a region also recomputes the small arrays that come from large ones,
        such as a layer norm's means. It then takes in all the layers before it.
      stores_nothing: whether any large array is computed again by each region that reads it. Else
        only those are that are at least half as large as the region's largest.
    """

    def __init__(
        self,
        eqns: Sequence[Equation],
        outputs: Sequence[Atom],
        is_large: Callable[[Atom], bool],
        splitter: Splitter,
        reaches_back: bool = False,
        stores_nothing: bool = False,
    ) -> None:
        self.splitter, self.is_large, self.stores_nothing = splitter, is_large, stores_nothing
        self.from_large: set[Var] = set()
        for eqn in eqns if reaches_back else ():
            operands = variables(eqn.invars)
            if any(map(is_large, eqn.outvars)) or not self.from_large.isdisjoint(operands):
                self.from_large.update(eqn.outvars)
        self.patterns = {var for var in masks.patterns(eqns) if len(var.aval.shape) > 1}
        self.outputs = set(variables(outputs))
        self.computed_once = compared_with_own_elements(eqns)
        self._arrange(list(eqns))

    def _arrange(self, eqns: list[Equation]) -> None:
        self.eqns = live_equations(eqns, self.outputs)
        self.place = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.readers: dict[Var, list[int]] = {}
        for index, eqn in enumerate(self.eqns):
            for var in variables(eqn.invars):
                self.readers.setdefault(var, []).append(index)

    def made_by(self, var: Var) -> Equation:
        return self.eqns[self.place[var]]

    def maker(self, var: Var) -> Equation | None:
        """Returns the equation that makes `var`. None for an input or a tiled region's result."""
        eqn = self.made_by(var) if var in self.place else None
        return None if eqn is None or eqn.primitive is GROUP else eqn

    def seeds(self) -> Iterator[Var]:
        """Yields the variables to grow regions around: the largest first, then the earliest.

        Last come the results of solvers that are large only inside, such as an ODE solver whose
        vector field is a wide network.
        """
        made = (var for var in self.place if self.is_large(var) and self.maker(var))
        yield from sorted(made, key=lambda var: -elements(var.aval))
        for eqn in self.eqns:
            inside = (var for found in walk.equations_of(eqn) for var in found.eqn.outvars)
            if eqn.outvars and has_loop(eqn) and any(map(self.is_large, inside)):
                yield max(eqn.outvars, key=lambda var: elements(var.aval))

    def sources(self, region: Region) -> Iterator[tuple[Var, int]]:
        """Yields the inputs of the code that the region's tiles come from, each with its axis."""
        pending = [*region.inputs]
        for var, axis in pending:
            if axis is None or axis == SUMMED:
                continue
            if var not in self.place:
                yield var, axis
            elif (eqn := self.maker(var)) and (split := self.splitter.giving(eqn, var, axis)):
                operands = zip(eqn.invars, split.operands, strict=True)
                pending += [(x, d) for x, d in operands if is_variable(x) and (x, d) not in pending]

    def insert(self, region: Region, fn: FlatFunction) -> None:
        """Replaces `region` by one equation that calls `fn`.

        The equations that depend on the region, and all later side effects, go after it.
        """
        first = self.place[region.seed.outvars[0]]
        made, later = set(region.outvars), set(region.outvars)
        before, after = self.eqns[:first], []
        for eqn in self.eqns[first:]:
            if made.intersection(eqn.outvars):
                continue  # the region gives all of its results that other code reads
            if eqn.effects or later.intersection(variables(eqn.invars)):
                after.append(eqn)
                later.update(eqn.outvars)
            else:
                before.append(eqn)
        tiled = group_equation(fn, region.invars, region.outvars, region.seed)
        self._arrange([*before, tiled, *after])


def has_loop(eqn: Equation) -> bool:
    within = (found.eqn for found in walk.equations_of(eqn))
    return any(primitives.is_loop(e) or compat.high_level_name(e) == "CustomRoot" for e in within)
