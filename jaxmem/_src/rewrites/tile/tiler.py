"""Choose the regions of a program to tile, and the size of their tiles."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from jaxmem._src import compat
from jaxmem._src.autodiff.opaque import stored
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Atom, Aval, Equation, FlatFunction, Jaxpr, Var
from jaxmem._src.jaxprs import avals, primitives, selections, walk
from jaxmem._src.jaxprs.dependence import perturbed_variables
from jaxmem._src.jaxprs.evaluate import GROUP, bind, evaluate, input_avals, retrace
from jaxmem._src.jaxprs.inlining import inlined, straight_line
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.jaxprs.splits import SUMMED
from jaxmem._src.rewrites import masks
from jaxmem._src.rewrites.maps.batches import even_size
from jaxmem._src.rewrites.tile import micro_batches, shards
from jaxmem._src.rewrites.tile.calls import Splitter
from jaxmem._src.rewrites.tile.growth import regions_around
from jaxmem._src.rewrites.tile.regions import Code, Region
from jaxmem._src.rewrites.tile.tiled_loop import TiledLoop
from jaxmem._src.sizes import UNLIMITED

_MOST_REGIONS = 64  # each is two loops to compile
_MOST_ATTEMPTS = 400  # arrays around which no region was found, before the search ends
_FEWEST_TILES = 4  # fewer save too little for the recomputation
_MOST_FOR_STEPS = 8  # a region with loops gets tiles at most this many times smaller than usual
_BESIDE_THE_BATCH = 64  # code this many times smaller, such as a cast of weights, is left whole
_A_TRIFLE = 32  # a difference in cost this many times smaller than a tile is ignored
_MOST_AXES = 3  # each is another loop inside the last
_TIMES_THE_SHARED = 16  # a tile should be this many times the size of what all tiles add to
# The results of these primitives take no memory of their own.
_FREE = primitives.names("broadcast_in_dim reshape squeeze iota stop_gradient")


@dataclasses.dataclass(frozen=True)
class Tiling:
    """What was done to one region. `batch` is the input whose rows make micro-batches, if any."""

    largest: Equation
    aval: Aval
    tiles: int
    tile_bytes: int
    has_second_axis: bool
    is_one_row_of_a_loop: bool
    size: int
    batch: int | None


@dataclasses.dataclass(eq=False)
class Tiler(Rewriter):
    """Rewrites a jaxpr, and records in `done` what it tiled.

    Attributes:
      large_bytes: arrays from this size on, at four bytes an element, are to be tiled.
      tile_bytes: what all the arrays of one tile should add up to.
      most_tile_bytes: the limit to which a tile may grow where tiles share large weights.
      devices: the number of devices over which the compiler may have sharded any axis.
      shardings: those of the whole program's first inputs, with None where one is not known.
      is_differentiated: whether a derivative will be taken of the result. If not, custom rules are
        dropped, and a tile can run through a forward and a backward pass together.
      temp_bytes: the temporaries of the whole program as it is.
      takes_widest: whether to tile the axis that runs through the most code, usually the batch.
      stores_nothing: as for `Code`.
      growth: how many times larger than by the above a tile is made, to use up a budget.
    """

    user: UserCode
    large_bytes: int
    tile_bytes: int
    most_tile_bytes: int
    devices: int
    shardings: Sequence[Any]
    is_differentiated: bool
    temp_bytes: int
    takes_widest: bool = False
    stores_nothing: bool = False
    growth: float = 1

    def __post_init__(self) -> None:
        super().__init__()
        self.done: list[Tiling] = []
        self._known: dict[Var, Any] = {}
        self.splitter, is_large = (
            Splitter(cuts_sharded=True),
            functools.partial(_is_large, self.large_bytes),
        )
        self._holds_large = walk.Tally(lambda eqn: any(map(is_large, eqn.outvars)))

    def function(self, jaxpr: Jaxpr, context: Any = None) -> FlatFunction | None:
        return self.tiled(jaxpr, range(len(jaxpr.invars))) if self._holds_large(jaxpr) else None

    def tiled(
        self, jaxpr: Jaxpr, perturbed: Collection[int], depth: int = 1, is_whole: bool = False
    ) -> FlatFunction:
        """Returns `jaxpr` as a function in which the regions around large arrays are tiled.

        `perturbed` lists the inputs that will be differentiated. It affects speed, but not results.
        `is_whole` says that `jaxpr` is the program itself, and not a body or a tile.
        """
        jaxpr, code = self._code(jaxpr, depth, is_whole)
        has_tangent = perturbed_variables(jaxpr, perturbed if self.is_differentiated else ())
        tilings = {}
        for region in self._regions(code, has_tangent):
            batch = micro_batches.batch_of(region, code, has_tangent) if is_whole else None
            index = jaxpr.invars.index(batch) if batch in jaxpr.invars else None
            loop, tiling = self._loop(region, self._shards(region, code), has_tangent, depth, index)
            tilings[loop] = tiling
            code.insert(region, loop)
        self.done += [tilings[eqn.params["fn"]] for eqn in code.eqns if eqn.primitive is GROUP]
        return functools.partial(evaluate, jaxpr, eqns=[*map(self.within, code.eqns)])

    def finds_micro_batches(self, jaxpr: Jaxpr) -> bool:
        """Whether a program's first region is its batch. That is far quicker than tiling it all."""
        code = self._code(jaxpr, 1, True)[1]
        first = next(self._regions(code, set()), None)
        return bool(first and micro_batches.batch_of(first, code, ()))

    def _code(self, jaxpr: Jaxpr, depth: int, is_whole: bool) -> tuple[Jaxpr, Code]:
        large_bytes = min(self.large_bytes, self.tile_bytes // 4 if depth > 1 else UNLIMITED)
        is_large = functools.partial(_is_large, large_bytes)
        flat = flattened(jaxpr, self.user, is_large, self.is_differentiated)
        flat = flat if self.is_differentiated else masks.inside_scans(flat, is_large)
        self._known |= zip(flat.invars, self.shardings if is_whole else (), strict=False)
        return flat, Code(
            flat.eqns, flat.outvars, is_large, self.splitter, self.takes_widest, self.stores_nothing
        )

    def _regions(self, code: Code, has_tangent: set[Var]) -> Iterator[Region]:
        """Yields the regions to tile. Each has to be inserted before the next is asked for."""
        failed, least = set[Var](), 0
        for _ in range(_MOST_REGIONS):
            for seed in code.seeds():
                if seed in failed or len(failed) > _MOST_ATTEMPTS:
                    continue
                regions = [each for each in regions_around(code, seed) if self._suits(each, code)]
                if regions := [each for each in regions if each.working_bytes >= least]:
                    yield (best := self._best(regions, code, has_tangent))
                    if self.takes_widest:
                        least = max(least, best.working_bytes // _BESIDE_THE_BATCH)
                    break
                failed.add(seed)
            else:
                return

    def _suits(self, region: Region, code: Code) -> bool:
        """Whether `region` is worth tiling, and its tiles can be shared evenly among devices.

        It is worth tiling if the large arrays that stay inside it, with those made in its loops,
        take at least as many bytes as its outputs.
        """
        if self.takes_widest and not self.is_differentiated and region.is_one_kernel:
            return False
        made = (
            v for eqn, _ in region.steps if eqn.primitive.name not in _FREE for v in eqn.outvars
        )
        used_up = _total(var for var in made if code.is_large(var) and var not in region.outvars)
        if used_up + region.inner_bytes < max(_total(region.outvars), 1):
            return False
        count = self._shards(region, code).devices
        return region.units % count == 0 and region.units > count

    def _shards(self, region: Region, code: Code) -> shards.Shards:
        return shards.of_region(region, code, self._known, self.devices)

    def _loop(
        self,
        region: Region,
        split: shards.Shards,
        has_tangent: set[Var],
        depth: int,
        batch: int | None,
    ) -> tuple[TiledLoop, Tiling]:
        # Each tile adds to the summed outputs and to the gradients of the shared inputs. Where
        # those are large the tile is larger too, so that this is not most of its work.
        summed = [var for var, axis in region.outputs if axis == SUMMED]
        worthwhile = _TIMES_THE_SHARED * _total([*region.shared(has_tangent), *summed])
        target = min(max(self.tile_bytes, worthwhile), self.most_tile_bytes)
        # A solver's step makes thousands of arrays, of which few are live at once.
        working = region.working_bytes - max(region.inner_bytes - self.temp_bytes, 0)
        size = self._size(region, split, region.units * target // working)
        tile_bytes = working * size // region.units
        has_second_axis = (
            min(tile_bytes, self.temp_bytes * size // region.units) > 2 * self.growth * target
        )
        if batch is not None and region.inner_bytes and not self.is_differentiated:
            has_second_axis = False  # its loops' residuals are the trouble, and are checkpointed
        is_again = has_second_axis and depth < _MOST_AXES
        again = functools.partial(self.tiled, depth=depth + 1) if is_again else None
        tangents = has_tangent if self.is_differentiated else None
        loop = TiledLoop(region, size, self.splitter, split, tangents, again)

        made = ((eqn, var) for eqn, _ in region.steps for var in eqn.outvars)
        eqn, var = max(
            made,
            key=lambda at: (
                avals.elements(at[1].aval),
                at[1] in has_tangent,
                avals.is_inexact(at[1].aval),
            ),
        )
        count, is_one_row = (
            -(-region.units // size),
            size == split.devices and region.inner_bytes > 0,
        )
        return loop, Tiling(
            eqn, var.aval, count, tile_bytes, has_second_axis, is_one_row, size, batch
        )

    def _size(self, region: Region, split: shards.Shards, fitting: int) -> int:
        """Returns the units in a tile. `fitting` is how many the bytes of a tile allow."""
        fitting = min(fitting, region.units // _FEWEST_TILES)
        if region.inner_bytes:  # a loop's residuals show only in the whole program's estimate
            by_budget = region.units * self.most_tile_bytes * 3 // (2 * self.temp_bytes)
            fitting = max(min(fitting, by_budget), fitting // _MOST_FOR_STEPS)
        if self.growth > 1:
            fitting = min(
                int(self.growth * even_size(region.units, max(fitting, 1))), region.units // 2
            )
        rows, fitting = region.units // split.devices, max(fitting // split.devices, 1)
        if split.devices == 1 or split.mesh:
            return split.devices * even_size(rows, fitting)
        return split.devices * next(size for size in range(fitting, 0, -1) if rows % size == 0)

    def _best(self, regions: Sequence[Region], code: Code, has_tangent: set[Var]) -> Region:
        """Returns the region whose tiles repeat the least work, among those of about least cost."""
        costs = {each: self._cost(each, code, has_tangent) for each in regions}
        least = min(costs.values())
        near = [each for each in regions if costs[each] <= least + self.tile_bytes / _A_TRIFLE]
        return min(near, key=lambda each: (each.repeated_bytes, costs[each]))

    def _cost(self, region: Region, code: Code, has_tangent: set[Var]) -> float:
        """Returns the bytes that stay stored, plus an eighth of those deferred or over a tile.

        With `takes_widest`, it is the outputs' bytes less the working bytes, so the widest wins.
        """
        if self.takes_widest:
            return _total(region.outvars) - region.working_bytes
        read = [var for var in region.invars if var in code.place and code.is_large(var)]
        kept = _total([*region.outvars, *read, *region.shared(has_tangent)])
        excess = max(region.working_bytes / region.units - self.tile_bytes, 0)
        return kept + (_total(region.deferred) + excess) / 8


def flattened(
    jaxpr: Jaxpr, user: UserCode, is_large: Callable[[Atom], bool], is_differentiated: bool
) -> Jaxpr:
    """Returns `jaxpr` as straight-line code in which regions can be found.

    A large array that is compared with its own elements, as in `x == x.max()`, is marked `stored`.
    """
    if is_differentiated:
        flat = inlined(
            jaxpr, user, lambda eqn: compat.is_normaliser(eqn) and is_large(eqn.invars[0])
        )
    else:
        flat = straight_line(jaxpr, user)
    compared = selections.compared_with_own_elements(flat.eqns)
    if is_differentiated:
        compared |= selections.under_differentiated_extremes(flat)
    if not (compared := {*filter(is_large, compared)}):
        return flat

    def apply(eqn: Equation, *args: Array) -> Arrays:
        pairs = zip(eqn.outvars, bind(eqn, *args), strict=True)
        is_stored = eqn.primitive.name == "jaxmem_stored"
        return [stored(x) if var in compared and not is_stored else x for var, x in pairs]

    return retrace(functools.partial(evaluate, flat, apply=apply), input_avals(flat))


def _total(variables: Iterable[Var]) -> int:
    return sum(avals.nbytes(var.aval) for var in variables)


def _is_large(large_bytes: int, atom: Atom) -> bool:
    """Counts four bytes an element, so that a mask is as large as the array that it masks."""
    return 4 * avals.elements(atom.aval) >= max(large_bytes, 8)
