"""Find the code around a large array that is independent along one of its axes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

from jaxmem._src import compat
from jaxmem._src.compat import Array, Atom, Equation, FlatFunction, Var
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.avals import elements, nbytes
from jaxmem._src.jaxprs.effects import has_effects
from jaxmem._src.jaxprs.evaluate import GROUP, group_equation
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.rules import holds_custom_vjp
from jaxmem._src.jaxprs.selections import compared_with_own_elements
from jaxmem._src.jaxprs.splits import FINAL, SUMMED, Axis, Split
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
        loops = (eqn for eqn, split in self.steps if lengths(eqn, split) and _has_loop(eqn))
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
            if eqn.outvars and _has_loop(eqn) and any(map(self.is_large, inside)):
                yield max(eqn.outvars, key=lambda var: elements(var.aval))

    def regions_around(self, seed: Var) -> Iterator[Region]:
        for axis in range(len(seed.aval.shape)):
            if seed.aval.shape[axis] > 1:
                growth = _Growth(self, seed, seed)
                region = growth.along(axis)
                while growth.earlier:
                    first, its_axis = growth.earlier
                    growth = _Growth(self, seed, first)
                    region = growth.along(its_axis) or region
                if region:
                    yield region

    def region_after(self, stack: Var) -> Region | None:
        """Returns the region of the scan that makes `stack` and the code that reads it by rows.

        None if they cannot run together one step at a time.
        """
        loop = Loop.of(eqn := self.eqns[self.place[stack]])
        first_row = loop.consts + loop.carries
        operands = (None,) * first_row + (0,) * (len(eqn.invars) - first_row)
        results = (FINAL,) * loop.carries + (0,) * (len(eqn.outvars) - loop.carries)
        region = _Growth(self, stack, stack, may_defer=False).from_split(Split(operands, results))
        return region if region and region.units == loop.length else None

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


class _Growth:
    """Follows an axis forwards from a seed, and backwards wherever another tile is needed."""

    def __init__(self, code: Code, seed: Var, first: Var, may_defer: bool = True) -> None:
        """Growth starts at `first`, which is the seed or an array that the seed is made from."""
        self._code, self._seed, self._first = code, seed, first
        self._may_defer = may_defer
        self._steps: dict[Key, SplitEquation] = {}  # how each tile is computed
        self._axes: dict[Var, Axis] = {}  # of the variables that were reached forwards
        # These depend on the region or on a side effect, and so cannot be among its inputs.
        self._unavailable: set[Var] = set()
        self._local: set[Var] = set()  # untiled variables whose values differ from tile to tile
        self._members: list[tuple[int, Split]] = []
        self._units = 0
        # An earlier solver's result and its axis. Only a region that starts there can include it.
        self.earlier: tuple[Var, int] | None = None

    def along(self, axis: int) -> Region | None:
        split = self._code.splitter.giving(self._code.made_by(self._first), self._first, axis)
        return split and self.from_split(split)

    def from_split(self, split: Split) -> Region | None:
        code, first = self._code, self._code.place[self._first]
        if not self._join(first, split):
            return None
        index, last = first, self._last_reader(first)
        while (index := index + 1) <= last:
            eqn = code.eqns[index]
            if eqn.effects or self._unavailable.intersection(variables(eqn.invars)):
                if any(self._join(index, split) for split in self._continuations(eqn)):
                    last = max(last, self._last_reader(index))
                self._unavailable.update(eqn.outvars)
        return self._region()

    def _last_reader(self, index: int) -> int:
        tiled = (
            var for var in self._code.eqns[index].outvars if self._axes[var] not in (SUMMED, FINAL)
        )
        return max((self._code.readers.get(var, [0])[-1] for var in tiled), default=0)

    def _continuations(self, eqn: Equation) -> list[Split]:
        atoms = sorted(enumerate(eqn.invars), key=lambda pair: -elements(pair[1].aval))
        is_large = any(map(self._code.is_large, (*eqn.invars, *eqn.outvars)))
        reached = [
            (i, self._axes[atom]) for i, atom in atoms if variables([atom]) and atom in self._axes
        ]
        splits = self._code.splitter.splits(eqn)
        # A reshape can leave fewer parts to cut into. Only large arrays and loops are worth that.
        if not (is_large or _has_loop(eqn)):
            splits = [s for s in splits if self._leaves_as_many_parts(lengths(eqn, s))]
        along = [
            s for i, axis in reached for s in splits if axis is not None and s.operands[i] == axis
        ]
        if not reached or any(axis is not None for _, axis in reached):
            return along
        # From the region, this equation reads only untiled values, such as a loop's count of steps.
        is_plain = eqn.primitive is not GROUP and not has_effects(eqn) and _may_run_twice(eqn)
        if is_large:
            return splits
        return [Split((None,) * len(eqn.invars), (None,) * len(eqn.outvars))] if is_plain else []

    def _leaves_as_many_parts(self, own: list[int]) -> bool:
        return len({*own}) == 1 or (bool(own) and math.gcd(self._units, *own) == self._units)

    def _join(self, index: int, split: Split) -> bool:
        eqn = self._code.eqns[index]
        added: dict[Key, SplitEquation] = {}
        pending = list(zip(eqn.invars, split.operands, strict=True))
        for var, axis in pending:
            known = is_variable(var) and self._steps.get((var, axis))
            if known and axis == SUMMED and known[1].merge not in (None, "sum"):
                return False
            if not is_variable(var) or (var, axis) in self._steps or (var, axis) in added:
                continue
            if axis is not None and (var, None) in self._steps:
                continue
            if step := self._again(var, axis):
                maker, own = step
                whole = (
                    (v, None) for v, a in zip(maker.outvars, own.axes, strict=True) if a is None
                )
                added |= dict.fromkeys([(var, axis), *whole], step)
                pending += zip(maker.invars, own.operands, strict=True)
            elif var in self._unavailable:
                return False
        results = [*zip(eqn.outvars, split.axes, strict=True)]
        self._axes.update(results)
        self._steps |= added | dict.fromkeys(results, (eqn, split))
        self._unavailable.update(eqn.outvars)
        if split.is_local or self._local.intersection(variables(eqn.invars)):
            self._local.update(var for var, axis in results if axis is None)
        self._members.append((index, split))
        self._units = math.gcd(self._units, *lengths(eqn, split))
        return True

    def _again(self, var: Var, axis: Axis) -> SplitEquation | None:
        """Returns how to recompute a tile of `var`, or None if it has to be cut from the whole."""
        code, eqn = self._code, self._code.maker(var)
        if axis is None or axis == SUMMED or eqn is None or code.computed_once & {*eqn.outvars}:
            return None
        is_solver = _has_loop(eqn)
        is_worthwhile = code.is_large(var) or is_solver or var in code.from_large
        is_worthwhile |= var in code.patterns
        if not is_worthwhile or not (split := code.splitter.giving(eqn, var, axis)):
            return None
        if not split.is_local and _may_run_twice(eqn):
            return eqn, split
        if (
            is_solver
            and code.place[var] < code.place[self.earlier[0] if self.earlier else self._first]
        ):
            self.earlier = var, axis
        return None

    def _region(self) -> Region | None:
        code, kept = self._code, {}
        feeds: set[Var] = set()
        # The small steps after the last large one gain nothing.
        for index, split in reversed(self._members):
            eqn = code.eqns[index]
            is_large = any(map(code.is_large, (*eqn.invars, *eqn.outvars))) or _has_loop(eqn)
            if (
                is_large
                or feeds & {*eqn.outvars}
                or self._local.intersection(variables(eqn.invars))
            ):
                feeds.update(variables(eqn.invars))
                kept[index] = split

        outputs: list[Key] = []
        deferred, inside = [], set(kept)
        for index in kept:
            eqn = code.eqns[index]
            leaving = {v for v in eqn.outvars if not inside.issuperset(code.readers.get(v, ()))}
            needed = [var for var in eqn.outvars if var in code.outputs or var in leaving]
            if needed and self._may_defer and all(self._can_wait(var, inside) for var in needed):
                deferred += needed
                inside.remove(index)
            else:
                outputs += [(var, self._axes[var]) for var in needed]
        if not outputs or self._local.intersection(var for var, _ in outputs):
            return None
        return self._needed_for(outputs, deferred)

    def _can_wait(self, var: Var, inside: set[int]) -> bool:
        """Whether a later region is likely to recompute `var`, so that it need never be stored."""
        code = self._code
        is_small = 2 * elements(var.aval) < elements(self._seed.aval)
        is_small = not code.is_large(var) if code.stores_nothing else is_small
        if is_small or not code.is_large(self._seed) or var in code.outputs:
            return False
        if self._axes[var] in (SUMMED, None) or var in code.computed_once:
            return False
        if not _may_run_twice(code.made_by(var)):
            return False
        readers = (code.eqns[index] for index in code.readers[var] if index not in inside)
        cuts = ((s.operands[e.invars.index(var)] for s in code.splitter.splits(e)) for e in readers)
        return all(any(axis is not None for axis in axes) for axes in cuts)

    def _needed_for(self, outputs: list[Key], deferred: list[Var]) -> Region | None:
        steps: dict[tuple[int, Split], SplitEquation] = {}
        inputs, pending, seen = [], list(outputs), set(outputs)
        for key in pending:
            if (step := self._steps.get(key) or self._steps.get((key[0], None))) is None:
                inputs.append((key[0], None) if key[1] == SUMMED else key)
                continue
            eqn, split = step
            steps[self._code.place[key[0]], split] = eqn, split
            for atom, axis in zip(eqn.invars, split.operands, strict=True):
                if is_variable(atom) and (operand := (atom, axis)) not in seen:
                    seen.add(operand)
                    pending.append(operand)
        ordered = [steps[key] for key in sorted(steps, key=lambda key: key[0])]
        units = math.gcd(*(cut := [n for step in ordered for n in lengths(*step)]))
        seed = self._code.made_by(self._first)
        return (
            Region(seed, ordered, [*dict.fromkeys(inputs)], outputs, units, deferred)
            if units > 1 and max(cut) < 2**31  # a tile's start is an int32
            else None
        )


def _has_loop(eqn: Equation) -> bool:
    within = (found.eqn for found in walk.equations_of(eqn))
    return any(primitives.is_loop(e) or compat.high_level_name(e) == "CustomRoot" for e in within)


def _may_run_twice(eqn: Equation) -> bool:
    """Whether `eqn` may be duplicated, which it may not if it holds a `custom_vjp`.

    Each copy of that would see a part of the cotangent, and its rule need not be linear.
    """
    return not holds_custom_vjp(eqn)
