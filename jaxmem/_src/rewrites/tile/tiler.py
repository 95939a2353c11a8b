"""Choose the regions of a program, and run each as a checkpointed loop over its tiles."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff import precision
from jaxmem._src.autodiff.opaque import stored, tie
from jaxmem._src.autodiff.recompute import checkpoint_in_loop
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Atom, Aval, Equation, FlatFunction, Jaxpr, PyTree, Var
from jaxmem._src.jaxprs import avals, primitives, selections, walk
from jaxmem._src.jaxprs.dependence import perturbed_variables
from jaxmem._src.jaxprs.evaluate import GROUP, bind, evaluate, input_avals, retrace
from jaxmem._src.jaxprs.inlining import inlined, straight_line
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.jaxprs.splits import SUMMED
from jaxmem._src.rewrites.maps.batches import even_size
from jaxmem._src.rewrites.tile import merging
from jaxmem._src.rewrites.tile.calls import Splitter
from jaxmem._src.rewrites.tile.regions import Code, Region
from jaxmem._src.rewrites.tile.window import Window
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
    """What was done to one region."""

    largest: Equation
    aval: Aval
    tiles: int
    tile_bytes: int
    has_second_axis: bool
    is_one_row_of_a_loop: bool


@dataclasses.dataclass(eq=False)
class Tiler(Rewriter):
    """Rewrites a jaxpr, and records in `done` what it tiled.

    Attributes:
      large_bytes: arrays from this size on, at four bytes an element, are to be tiled.
      tile_bytes: what all the arrays of one tile should add up to.
      most_tile_bytes: the limit to which a tile may grow where tiles share large weights.
      devices: the number of devices over which the compiler may have sharded any axis.
      is_differentiated: whether a derivative will be taken of the result. If not, custom rules are
        dropped, and a tile can run through a forward and a backward pass together.
      temp_bytes: the temporaries of the whole program as it is.
      takes_widest: whether to tile the axis that runs through the most code, usually the batch.
    """

    user: UserCode
    large_bytes: int
    tile_bytes: int
    most_tile_bytes: int
    devices: int
    is_differentiated: bool
    temp_bytes: int
    takes_widest: bool = False

    def __post_init__(self) -> None:
        super().__init__()
        self.done: list[Tiling] = []
        self.splitter, is_large = Splitter(), functools.partial(_is_large, self.large_bytes)
        self._holds_large = walk.Tally(lambda eqn: any(map(is_large, eqn.outvars)))

    def function(self, jaxpr: Jaxpr, context: Any = None) -> FlatFunction | None:
        return self.tiled(jaxpr, range(len(jaxpr.invars))) if self._holds_large(jaxpr) else None

    def tiled(self, jaxpr: Jaxpr, perturbed: Collection[int], depth: int = 1) -> FlatFunction:
        """Returns `jaxpr` as a function in which the regions around large arrays are tiled.

        `perturbed` lists the inputs that will be differentiated. It affects speed, but not results.
        """
        large_bytes = min(self.large_bytes, self.tile_bytes // 4 if depth > 1 else UNLIMITED)
        is_large = functools.partial(_is_large, large_bytes)
        jaxpr = flattened(jaxpr, self.user, is_large, self.is_differentiated)
        perturbed = perturbed if self.is_differentiated else ()
        code = Code(jaxpr.eqns, jaxpr.outvars, is_large, self.splitter, self.takes_widest)
        self._find_regions(code, perturbed_variables(jaxpr, perturbed), depth)
        self.done += [eqn.params["fn"].tiling for eqn in code.eqns if eqn.primitive is GROUP]
        return functools.partial(evaluate, jaxpr, eqns=[*map(self.within, code.eqns)])

    def _find_regions(self, code: Code, has_tangent: set[Var], depth: int) -> None:
        failed, least = set[Var](), 0
        for _ in range(_MOST_REGIONS):
            for seed in code.seeds():
                if seed in failed or len(failed) > _MOST_ATTEMPTS:
                    continue
                regions = [each for each in code.regions_around(seed) if self._suits(each, code)]
                if regions := [each for each in regions if each.working_bytes >= least]:
                    best = self._best(regions, code, has_tangent)
                    code.insert(best, _TiledLoop(best, self, has_tangent, depth))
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
        made = (
            v for eqn, _ in region.steps if eqn.primitive.name not in _FREE for v in eqn.outvars
        )
        used_up = _total(var for var in made if code.is_large(var) and var not in region.outvars)
        divides = region.units % self.devices == 0 and region.units > self.devices
        return divides and used_up + region.inner_bytes >= max(_total(region.outvars), 1)

    def working_bytes(self, region: Region) -> int:
        """Returns the region's working bytes, with its loops' share capped at `temp_bytes`.

        A solver's step makes thousands of arrays, of which few are live at once.
        """
        return region.working_bytes - max(region.inner_bytes - self.temp_bytes, 0)

    def target_bytes(self, region: Region, has_tangent: set[Var]) -> int:
        """Returns the bytes to aim for in one tile of `region`.

        Each tile adds to the summed outputs and to the gradients of the shared inputs. Where those
        are large the tile is larger too, so that this is not most of its work.
        """
        summed = [var for var, axis in region.outputs if axis == SUMMED]
        worthwhile = _TIMES_THE_SHARED * _total([*region.shared(has_tangent), *summed])
        return min(max(self.tile_bytes, worthwhile), self.most_tile_bytes)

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


class _TiledLoop:
    """The function of a region: a checkpointed scan over whole tiles, and then what is left."""

    def __init__(self, region: Region, tiler: Tiler, has_tangent: set[Var], depth: int) -> None:
        self._region, self._tiler, self._depth = region, tiler, depth
        self._has_tangent = has_tangent
        self._merges = region.merges
        target = tiler.target_bytes(region, has_tangent)
        working = tiler.working_bytes(region)
        fitting = min(region.units * target // working, region.units // _FEWEST_TILES)
        if region.inner_bytes:  # a loop's residuals show only in the whole program's estimate
            by_budget = region.units * tiler.most_tile_bytes * 3 // (2 * tiler.temp_bytes)
            fitting = max(min(fitting, by_budget), fitting // _MOST_FOR_STEPS)
        self._size = even_size(region.units, max(fitting, 1))
        if tiler.devices > 1:
            sizes = range(max(fitting // tiler.devices, 1) * tiler.devices, 0, -tiler.devices)
            self._size = next(size for size in sizes if region.units % size == 0)
        tile_bytes = working * self._size // region.units
        live_bytes = min(tile_bytes, tiler.temp_bytes * self._size // region.units)
        self._needs_second_axis = live_bytes > 2 * target
        self._tiled_again: dict[int, FlatFunction] = {}
        made = ((eqn, var) for eqn, _ in region.steps for var in eqn.outvars)
        eqn, var = max(made, key=lambda at: (avals.elements(at[1].aval), at[1] in has_tangent))
        count = -(-region.units // self._size)
        is_one_row = self._size == 1 and region.inner_bytes > 0
        self.tiling = Tiling(eqn, var.aval, count, tile_bytes, self._needs_second_axis, is_one_row)

    def _window(self, start: Array, size: int) -> Window:
        return Window(start, size, self._region.units, self._tiler.devices > 1)

    def _tile(self, size: int, cut: Sequence[bool], start: Array, *args: Array) -> list[Array]:
        """Computes one tile's outputs, followed by its counts of ties.

        `cut[i]` says whether input `i` is a tile already. If not, it is the whole array.
        """
        region, window = self._region, self._window(start, size)
        pairs = zip(region.inputs, cut, args, strict=True)
        tiles = {(var, axis if is_cut else None): x for (var, axis), is_cut, x in pairs}
        self._tiler.splitter.run(region.steps, tiles, window)
        return [*(tiles[key] for key in region.outputs), *region.ties(tiles, window).values()]

    def _step(self, size: int, cut: Sequence[bool], whole: Arrays) -> Any:
        """Returns the scan's body, which computes one tile.

        Its carry holds the merged results so far, and its output holds the tile's other results.
        """
        merges, region = self._merges, self._region
        is_narrow = precision.has_narrow_floats(eqn for eqn, _ in region.steps)

        def one_tile(*args: Array) -> Arrays:
            args = tie(*args)
            tile: FlatFunction = functools.partial(self._tile, size, cut)
            if is_narrow:
                tile = precision.with_wide_sums(tile, [k for k in merges if merges[k] == "sum"])
            if self._needs_second_axis and self._depth < _MOST_AXES:
                tile = self._again(tile, size, args)
            return tile(*args)

        body: FlatFunction = one_tile
        if is_narrow and self._tiler.is_differentiated:
            shared = [i for i, (_, axis) in enumerate(region.inputs, 1) if axis is None]
            body = precision.on_batches(one_tile, [0, *whole], shared)

        def step(partials: dict[int, Array], row: PyTree) -> PyTree:
            start, rows = row
            results = body(start, *(rows.get(i, x) for i, x in enumerate(whole)))
            count = len(region.outputs)
            own = dict(enumerate(results[:count]))
            ties = dict(zip(self._region.extremes, results[count:], strict=True))
            merged = {
                k: merging.merged(how, partials[k], own.pop(k), ties.get(k))
                for k, how in merges.items()
            }
            return merged, own

        return step

    def _again(self, tile: FlatFunction, size: int, args: Arrays) -> FlatFunction:
        """Returns the function `tile`, tiled along a second axis. Its first input is its start."""
        if size not in self._tiled_again:
            perturbed = [i for i, v in enumerate(self._region.invars, 1) if v in self._has_tangent]
            jaxpr = retrace(tile, avals.of(args))
            self._tiled_again[size] = self._tiler.tiled(jaxpr, perturbed, self._depth + 1)
        return self._tiled_again[size]

    def __call__(self, *args: Array) -> list[Array]:
        region, size = self._region, self._size
        count, rest = divmod(region.units, size)
        # Perturbed inputs go in as the scan's `xs`, whose gradients it stacks. If each step sliced
        # one, each step would add a whole array to its gradient.
        cut = [axis is not None and var in self._has_tangent for var, axis in region.inputs]
        axes: dict[int, Any] = {i: axis for i, (_, axis) in enumerate(region.inputs) if cut[i]}
        window = self._window(0, size)
        outputs = [var.aval for var in region.outvars]
        partials = {k: merging.neutral(how, outputs[k]) for k, how in self._merges.items()}

        step = checkpoint_in_loop(self._step(size, cut, args))
        starts = lax.iota(np.int32, count) * (1 if window.is_strided else size)
        rows = starts, {i: window.stack(args[i], axis) for i, axis in axes.items()}
        partials, stacks = lax.scan(step, partials, rows)
        results = {k: window.unstack(stack, region.outputs[k][1]) for k, stack in stacks.items()}
        if rest:  # Padding it to a whole tile would put NaN into gradients.
            window = self._window(count * size, rest)
            row = np.int32(window.start), {i: window.of(args[i], axis) for i, axis in axes.items()}
            partials, last = jax.checkpoint(self._step(rest, cut, args))(partials, row)
            for k, whole in results.items():
                results[k] = jnp.concatenate([whole, last[k]], region.outputs[k][1])
        results |= {k: merging.finished(each, outputs[k]) for k, each in partials.items()}
        return [results[k] for k in range(len(region.outputs))]
