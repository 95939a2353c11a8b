"""Grow a region around a large array, by following one of its axes through the code."""

import math
from collections.abc import Iterator

from jaxmem._src.compat import Equation, Var
from jaxmem._src.jaxprs import meshes
from jaxmem._src.jaxprs.avals import elements
from jaxmem._src.jaxprs.effects import has_effects
from jaxmem._src.jaxprs.evaluate import GROUP
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.rules import holds_custom_vjp
from jaxmem._src.jaxprs.splits import FINAL, SUMMED, Axis, Split
from jaxmem._src.jaxprs.walk import is_variable, variables
from jaxmem._src.rewrites.tile.calls import Key
from jaxmem._src.rewrites.tile.recipes import SplitEquation, lengths
from jaxmem._src.rewrites.tile.regions import Code, Region, has_loop


def regions_around(code: Code, seed: Var) -> Iterator[Region]:
    """Yields the region of each of the seed's axes that has one."""
    for axis in range(len(seed.aval.shape)):
        if seed.aval.shape[axis] > 1:
            growth = _Growth(code, seed, seed)
            region = growth.along(axis)
            while growth.earlier:
                first, its_axis = growth.earlier
                growth = _Growth(code, seed, first)
                region = growth.along(its_axis) or region
            if region:
                yield region


def region_after(code: Code, stack: Var) -> Region | None:
    """Returns the region of the scan that makes `stack` and the code that reads it by rows.

    None if they cannot run together one step at a time.
    """
    loop = Loop.of(eqn := code.made_by(stack))
    first_row = loop.consts + loop.carries
    operands = (None,) * first_row + (0,) * (len(eqn.invars) - first_row)
    results = (FINAL,) * loop.carries + (0,) * (len(eqn.outvars) - loop.carries)
    region = _Growth(code, stack, stack, may_defer=False).from_split(Split(operands, results))
    return region if region and region.units == loop.length else None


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
        if not (is_large or has_loop(eqn)):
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
        is_solver = has_loop(eqn)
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
            is_large = any(map(code.is_large, (*eqn.invars, *eqn.outvars))) or has_loop(eqn)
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
        # A tile's start is an int32. And tiles are merged on one mesh, which `auto_axes` changes.
        merged = (var for var, axis in outputs if axis in (None, SUMMED))
        if units <= 1 or max(cut) >= 2**31 or not meshes.are_on_one([self._first, *merged]):
            return None
        return Region(seed, ordered, [*dict.fromkeys(inputs)], outputs, units, deferred)


def _may_run_twice(eqn: Equation) -> bool:
    """Whether `eqn` may be duplicated, which it may not if it holds a `custom_vjp`.

    Each copy of that would see a part of the cotangent, and its rule need not be linear.
    """
    return not holds_custom_vjp(eqn)
