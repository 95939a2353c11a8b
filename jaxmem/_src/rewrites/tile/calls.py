"""Tile a call as a whole, and its custom derivative rule by the same table.

Inlining such a call would discard the rule. An axis that the rule couples is not split.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import with_rule
from jaxmem._src.compat import Array, Arrays, Atom, Equation, FlatFunction, Indices, Jaxpr, Var
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import primitives, rules, splits, walk
from jaxmem._src.jaxprs.effects import has_effects
from jaxmem._src.jaxprs.evaluate import bind, context_of, group_equation, interpret
from jaxmem._src.jaxprs.splits import Axis, Split
from jaxmem._src.rewrites.tile import pieces
from jaxmem._src.rewrites.tile.window import Window

SUMMED = -1  # in place of an axis: the tiles' results add up to the whole

SplitEquation = tuple[Equation, Split]
Key = tuple[Atom, Axis]  # a variable, and the axis that it is cut along
_Recipe = tuple[list[SplitEquation], dict[Var, set[Any]]]

# A sum of tiles can be passed through these, and added up afterwards.
_COMMUTE_WITH_SUMS = primitives.names("""
    add add_any sub neg reshape squeeze transpose broadcast_in_dim convert_element_type reduce_sum
""")


class Tiled(NamedTuple):
    """From a window and the inputs' tiles to the outputs' tiles."""

    run: Callable[[Window, Arrays], list[Array]]
    steps: list[SplitEquation]


class Splitter:
    """Knows the splits of each equation, and computes its tiles."""

    def __init__(self) -> None:
        self.coupled: dict[int, Equation] = {}  # calls whose rule forbids a split
        self._known: dict[int, tuple[Equation, list[Split]]] = {}
        self._is_in_rule = False
        self._summed_length = 0

    def splits(self, eqn: Equation) -> list[Split]:
        if id(eqn) not in self._known:
            found = self._of_call(eqn) if _is_call(eqn) else splits.of_primitive(eqn)
            self._known[id(eqn)] = eqn, [s for s in found if _is_usable(eqn, s)]
        return self._known[id(eqn)][1]

    def giving(self, eqn: Equation, var: Var, axis: int) -> Split | None:
        index = eqn.outvars.index(var)
        return next((s for s in self.splits(eqn) if s.results[index] == axis), None)

    def run(self, steps: Sequence[SplitEquation], tiles: dict[Key, Array], window: Window) -> None:
        """Add the results of `steps` to `tiles`."""

        def on_tiles(eqn: Equation, split: Split) -> Equation:
            axes = [SUMMED] * len(eqn.outvars) if split.merge else split.results
            inputs = zip(eqn.invars, split.operands, strict=True)
            fn = functools.partial(self._tile, eqn, split, window)
            return group_equation(fn, inputs, zip(eqn.outvars, axes, strict=True), eqn)

        eqns = itertools.starmap(on_tiles, steps)
        interpret(eqns, tiles, bind, lambda key: read(tiles, key[0], key[1], window))

    def _tile(self, eqn: Equation, split: Split, window: Window, *args: Array) -> Arrays:
        with context_of(eqn):
            if {*split.operands, *split.results} <= {None, SUMMED}:
                return bind(eqn, *args)
            if _is_call(eqn):
                return self._call(eqn, split, window, *args)
            return pieces.of_primitive(eqn, split, window, args)

    def _of_call(self, eqn: Equation) -> list[Split]:
        (jaxpr,) = walk.inner_jaxprs(eqn)
        if not eqn.outvars:
            return []
        found = []
        for d, length in enumerate(eqn.outvars[0].aval.shape):
            results = tuple(_axis_of(var.aval.shape, length, d) for var in eqn.outvars)
            if (recipe := self._steps_for(jaxpr, results)) is None:
                continue
            wanted = [recipe[1][var] for var in jaxpr.invars]
            split = Split(tuple(min(axes) if len(axes) == 1 else None for axes in wanted), results)
            is_custom = eqn.primitive.name in primitives.CUSTOM_CALLS
            if not is_custom and (rule := _divided_rule(recipe[0])):
                self.coupled[id(rule)] = rule
            elif (of_rule := self._steps_of_rule(eqn, split) if is_custom else []) is None:
                self.coupled[id(eqn)] = eqn
            else:
                inner = (n for step in (*recipe[0], *of_rule) for n in lengths(*step))
                found.append(split._replace(inner_units=math.gcd(*inner)))
        return found

    def _steps_of_rule(self, eqn: Equation, split: Split) -> list[SplitEquation] | None:
        """None if the rule couples the axis.

        Rules call their own function, so those within a rule are checked only on use.
        """
        if self._is_in_rule:
            return []
        self._is_in_rule = True
        try:
            return self._derivative(eqn, split, rules.differentiable_operands(eqn)).steps
        except rules.RuleFailed:
            return []
        except JaxmemError:
            return None
        finally:
            self._is_in_rule = False

    def _steps_for(self, jaxpr: Jaxpr, outputs: Sequence[Axis]) -> _Recipe | None:
        """The steps that give these tiles of the outputs, and the axes that they need of each."""
        wanted: dict[Any, set[Any]] = collections.defaultdict(set)

        def want(atoms: Sequence[Atom], axes: Sequence[Axis]) -> bool:
            for atom, axis in zip(atoms, axes, strict=True):
                if not isinstance(atom, core.Literal):
                    wanted[atom].add(axis)
                elif axis == SUMMED and atom.val != 0:
                    return False
            return True

        steps: list[SplitEquation] = []
        is_possible = want(jaxpr.outvars, outputs)
        for eqn in reversed(jaxpr.eqns):
            needed = {self._split_for(eqn, v, axis) for v in eqn.outvars for axis in wanted[v]}
            for split in sorted(needed, key=str):
                if split is None or not want(eqn.invars, split.operands):
                    return None
                steps.append((eqn, split))
        is_possible &= not any(SUMMED in wanted[var] for var in (*jaxpr.invars, *jaxpr.constvars))
        return (steps[::-1], wanted) if is_possible else None

    def _split_for(self, eqn: Equation, var: Var, axis: Axis) -> Split | None:
        if axis is None:
            return Split((None,) * len(eqn.invars), (None,) * len(eqn.outvars))
        if axis != SUMMED:
            return self.giving(eqn, var, axis)
        sums = [s for s in self.splits(eqn) if s.merge == "sum" and eqn.primitive.name != "gather"]
        for split in sums:
            if _length(eqn, split) == self._summed_length:
                return split
        if eqn.primitive.name in _COMMUTE_WITH_SUMS:
            return Split((SUMMED,) * len(eqn.invars), (SUMMED,))
        return None

    def _tiled(self, jaxpr: Jaxpr, inputs: Sequence[Axis], outputs: Sequence[Axis]) -> Tiled:
        recipe = self._steps_for(jaxpr, outputs)
        given = list(zip(jaxpr.invars, inputs, strict=True))
        if recipe is None or any(axis is not None and recipe[1][v] - {axis} for v, axis in given):
            raise JaxmemError("a custom derivative rule couples the axis that jaxmem has tiled")

        def run(window: Window, args: Arrays) -> list[Array]:
            consts = zip(jaxpr.constvars, compat.consts_of(jaxpr), strict=True)
            tiles: dict[Key, Array] = {(var, None): const for var, const in consts}
            tiles |= zip(given, args, strict=True)
            self.run(recipe[0], tiles, window)
            return [read(tiles, *key, window) for key in zip(jaxpr.outvars, outputs, strict=True)]

        return Tiled(run, recipe[0])

    def _derivative(self, eqn: Equation, split: Split, perturbed: Sequence[int]) -> Tiled:
        """From the operands and some tangents or cotangents to the results and the others."""
        of_inputs = [split.operands[i] for i in perturbed]
        of_results = [split.results[k] for k in rules.float_results(eqn)]
        if eqn.primitive.name == "custom_jvp_call":
            jaxpr = rules.trace_rule(eqn, perturbed)
            return self._tiled(jaxpr, [*split.operands, *of_inputs], [*split.results, *of_results])
        if None in of_results:  # each tile would get a part of its cotangent
            raise JaxmemError("a custom_vjp has a result that does not follow the tiles")
        self._summed_length = _length(eqn, split)
        of_inputs = [SUMMED if axis is None else axis for axis in of_inputs]
        jaxpr = rules.trace_rule(eqn, perturbed)
        return self._tiled(jaxpr, [*split.operands, *of_results], [*split.results, *of_inputs])

    def _call(self, eqn: Equation, split: Split, window: Window, *args: Array) -> Arrays:
        value = self._tiled(walk.inner_jaxprs(eqn)[0], split.operands, split.results).run
        if eqn.primitive.name not in primitives.CUSTOM_CALLS:
            return value(window, args)

        # A rule may not close over the tile's start, which is a tracer, so that is an operand.
        def taking_start(run: Callable[[Window, Arrays], list[Array]]) -> FlatFunction:
            at = len(args)
            return lambda *xs: run(window._replace(start=xs[at]), [*xs[:at], *xs[at + 1 :]])

        def derivative(perturbed: Indices) -> FlatFunction:
            return taking_start(self._derivative(eqn, split, perturbed).run)

        return with_rule(eqn, taking_start(value), derivative)(*args, window.start)


def _is_call(eqn: Equation) -> bool:
    return primitives.is_plain_call(eqn) or eqn.primitive.name in primitives.CUSTOM_CALLS


def read(tiles: dict[Key, Array], atom: Atom, axis: Axis, window: Window) -> Any:
    """A tile that has been computed, or else one that is cut from the whole array."""
    if not isinstance(atom, core.Literal) and (atom, axis) in tiles:
        return tiles[atom, axis]
    whole = atom.val if isinstance(atom, core.Literal) else tiles[atom, None]
    return whole if axis in (None, SUMMED) else window.of(whole, axis)


def lengths(eqn: Equation, split: Split) -> list[int]:
    """Of the axes that it cuts."""
    pairs = zip((*eqn.invars, *eqn.outvars), (*split.operands, *split.results), strict=True)
    own = [atom.aval.shape[axis] for atom, axis in pairs if axis not in (None, SUMMED)]
    return [*own, split.inner_units] if split.inner_units else own


def _divided_rule(steps: Sequence[SplitEquation]) -> Equation | None:
    """A `custom_vjp` that runs whole in each tile, or twice, and so gets its cotangent in parts."""
    runs = collections.Counter(id(eqn) for eqn, _ in steps)
    divided = (eqn for eqn, split in steps if None in split.results or runs[id(eqn)] > 1)
    inner = (found.eqn for eqn in divided for found in walk.equations_of(eqn))
    return next(filter(rules.may_be_nonlinear, inner), None)


def _length(eqn: Equation, split: Split) -> int:
    return lengths(eqn, split)[0]


def _is_usable(eqn: Equation, split: Split) -> bool:
    """A tile that crossed devices would have to be gathered."""
    pairs = zip((*eqn.invars, *eqn.outvars), (*split.operands, *split.results), strict=True)
    is_sharded = any(axis is not None and atom.aval.sharding.spec[axis] for atom, axis in pairs)
    return min(lengths(eqn, split)) > 1 and not is_sharded and not (eqn.effects or has_effects(eqn))


def _axis_of(shape: Sequence[int], length: int, preferred: int) -> Axis:
    matches = [d for d, own in enumerate(shape) if own == length]
    return preferred if preferred in matches else min(matches, default=None)
