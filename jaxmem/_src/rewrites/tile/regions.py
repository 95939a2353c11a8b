"""Find the code around a large array that is independent along one of its axes."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from jaxmem._src.compat import Atom, Equation, FlatFunction, Var
from jaxmem._src.jaxprs.avals import elements, nbytes
from jaxmem._src.jaxprs.evaluate import GROUP, group_equation
from jaxmem._src.jaxprs.rules import holds_custom_vjp
from jaxmem._src.jaxprs.splits import Axis, Split
from jaxmem._src.jaxprs.walk import live_equations, variables
from jaxmem._src.rewrites.tile.calls import SUMMED, Key, SplitEquation, Splitter, lengths


@dataclasses.dataclass(eq=False)
class Region:
    """Equations that can be computed together, one tile at a time.

    Attributes:
      units: into how many equal parts all its axes can be cut.
      deferred: large arrays that other code reads, but that are no outputs. Their equations
        stay, for a later region to tile.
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

    def shared(self, has_tangent: set[Var]) -> list[Var]:
        """The perturbed inputs that every tile reads whole."""
        return [var for var, axis in self.inputs if axis is None and var in has_tangent]

    @property
    def working_bytes(self) -> int:
        return sum(nbytes(var.aval) for eqn, split in self.steps for var in eqn.outvars)


class Code:
    """Straight-line code, in which regions take the place of more and more equations."""

    def __init__(
        self,
        eqns: Sequence[Equation],
        outputs: Sequence[Atom],
        is_large: Callable[[Atom], bool],
        splitter: Splitter,
    ) -> None:
        self.splitter, self.is_large = splitter, is_large
        self.outputs = set(variables(outputs))
        self._arrange(list(eqns))

    def _arrange(self, eqns: list[Equation]) -> None:
        self.eqns = live_equations(eqns, self.outputs)
        self.place = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.readers: dict[Var, list[int]] = {}
        for index, eqn in enumerate(self.eqns):
            for var in variables(eqn.invars):
                self.readers.setdefault(var, []).append(index)

    def maker(self, var: Var) -> Equation | None:
        eqn = self.eqns[self.place[var]] if var in self.place else None
        return None if eqn is None or eqn.primitive is GROUP else eqn

    def seeds(self) -> Iterator[Var]:
        """The large variables, the largest first, and among equals the earliest."""
        made = (var for var in self.place if self.is_large(var) and self.maker(var))
        return iter(sorted(made, key=lambda var: -elements(var.aval)))

    def regions_around(self, seed: Var) -> list[Region]:
        grown = (_Growth(self, seed).along(axis) for axis in range(len(seed.aval.shape)))
        return [region for region in grown if region is not None]

    def insert(self, region: Region, fn: FlatFunction) -> None:
        """Compute it as `fn`. What depends on it, and all later side effects, go after it."""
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

    def __init__(self, code: Code, seed: Var) -> None:
        self._code, self._seed = code, seed
        self._steps: dict[Key, SplitEquation] = {}  # how each tile is computed
        self._axes: dict[Var, int] = {}  # of the variables that were reached forwards
        # These depend on the region or on a side effect, and so cannot be among its inputs.
        self._unavailable: set[Var] = set()
        self._members: list[tuple[int, Split]] = []

    def along(self, axis: int) -> Region | None:
        code, first = self._code, self._code.place[self._seed]
        split = code.splitter.giving(code.eqns[first], self._seed, axis)
        if split is None or not self._join(first, split):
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
        tiled = (var for var in self._code.eqns[index].outvars if self._axes[var] != SUMMED)
        return max((self._code.readers.get(var, [0])[-1] for var in tiled), default=0)

    def _continuations(self, eqn: Equation) -> list[Split]:
        atoms = sorted(enumerate(eqn.invars), key=lambda pair: -elements(pair[1].aval))
        is_large = any(map(self._code.is_large, (*eqn.invars, *eqn.outvars)))
        return [
            split
            for i, atom in atoms
            if variables([atom]) and atom in self._axes
            for split in self._code.splitter.splits(eqn)
            # A reshape can leave fewer parts to cut into, which only a large array is worth.
            if split.operands[i] == self._axes[atom]
            and (is_large or len({*lengths(eqn, split)}) == 1)
        ]

    def _join(self, index: int, split: Split) -> bool:
        eqn = self._code.eqns[index]
        if None in split.results and not split.merge:
            return False
        added: dict[Key, SplitEquation] = {}
        pending = list(zip(eqn.invars, split.operands, strict=True))
        for var, axis in pending:
            if not variables([var]) or (var, axis) in self._steps or (var, axis) in added:
                continue
            if step := self._again(var, axis):
                added[var, axis] = step
                pending += zip(step[0].invars, step[1].operands, strict=True)
            elif var in self._unavailable:
                return False
        axes = [SUMMED] * len(eqn.outvars) if split.merge else split.results
        self._axes.update(zip(eqn.outvars, axes, strict=True))  # type: ignore[arg-type]
        self._steps |= added | dict.fromkeys(zip(eqn.outvars, axes, strict=True), (eqn, split))
        self._unavailable.update(eqn.outvars)
        self._members.append((index, split))
        return True

    def _again(self, var: Var, axis: Axis) -> SplitEquation | None:
        """How to compute a tile of a large array, in place of cutting it from the whole."""
        eqn = self._code.maker(var)
        if axis is None or eqn is None or not self._code.is_large(var) or not _may_run_twice(eqn):
            return None
        split = self._code.splitter.giving(eqn, var, axis)
        return split and (eqn, split)

    def _region(self) -> Region | None:
        code, kept = self._code, {}
        feeds: set[Var] = set()
        # The small steps after the last large one gain nothing.
        for index, split in reversed(self._members):
            eqn = code.eqns[index]
            if any(map(code.is_large, (*eqn.invars, *eqn.outvars))) or feeds & {*eqn.outvars}:
                feeds.update(variables(eqn.invars))
                kept[index] = split

        outputs: list[Key] = []
        deferred, inside = [], set(kept)
        for index in kept:
            eqn = code.eqns[index]
            leaving = {v for v in eqn.outvars if not inside.issuperset(code.readers.get(v, ()))}
            read = [var for var in eqn.outvars if var in code.outputs or var in leaving]
            if read and all(self._can_wait(var, inside) for var in read):
                deferred += read
                inside.remove(index)
            else:
                outputs += [(var, self._axes[var]) for var in read]
        return self._needed_for(outputs, deferred) if outputs else None

    def _can_wait(self, var: Var, inside: set[int]) -> bool:
        """Whether a later region is likely to make it again, so that it is never stored."""
        code = self._code
        if 2 * elements(var.aval) < elements(self._seed.aval) or var in code.outputs:
            return False
        if self._axes[var] == SUMMED or not _may_run_twice(code.maker(var)):
            return False
        readers = (code.eqns[index] for index in code.readers[var] if index not in inside)
        cuts = ((s.operands[e.invars.index(var)] for s in code.splitter.splits(e)) for e in readers)
        return all(any(axis is not None for axis in axes) for axes in cuts)

    def _needed_for(self, outputs: list[Key], deferred: list[Var]) -> Region | None:
        steps: dict[tuple[int, Split], SplitEquation] = {}
        inputs, pending, seen = [], list(outputs), set(outputs)
        for key in pending:
            if key not in self._steps:
                inputs.append(key)
                continue
            eqn, split = self._steps[key]
            steps[self._code.place[key[0]], split] = eqn, split
            for operand in zip(eqn.invars, split.operands, strict=True):
                if variables(operand[:1]) and operand not in seen:
                    seen.add(operand)
                    pending.append(operand)
        ordered = [steps[key] for key in sorted(steps, key=lambda key: key[0])]
        units = math.gcd(*(n for step in ordered for n in lengths(*step)))
        seed = self._code.maker(self._seed)
        return Region(seed, ordered, inputs, outputs, units, deferred) if units > 1 else None


def _may_run_twice(eqn: Equation) -> bool:
    """Each copy of a `custom_vjp` would see a part of the cotangent, and it need not be linear."""
    return not holds_custom_vjp(eqn)
