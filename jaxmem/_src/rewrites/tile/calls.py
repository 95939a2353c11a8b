"""Tile a call as a whole, and its custom derivative rule by the same table.

Inlining such a call would discard the rule. An axis that the rule couples is not split.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jaxmem._src import compat
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import rules, splits, walk
from jaxmem._src.jaxprs.evaluate import bind, context_of
from jaxmem._src.jaxprs.rules import moving_among
from jaxmem._src.jaxprs.splits import Axis, Split, Window
from jaxmem._src.rewrites.tile import pieces

SUMMED = -1  # in place of an axis: the tiles' results add up to the whole

Step = tuple[Equation, Split]

_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")
_ADDITIVE = frozenset(
    "add add_any sub neg reshape squeeze transpose broadcast_in_dim convert_element_type".split()
)


@dataclasses.dataclass(frozen=True)
class Tiled:
    """From a window and the inputs' tiles to the outputs' tiles."""

    run: Callable[[Window, Sequence[Any]], list[Any]]
    steps: list[Step]


class Splitter:
    """Knows the splits of each equation, and computes its tiles."""

    def __init__(self) -> None:
        self.coupled: dict[int, Equation] = {}  # calls whose rule forbids a split
        self._known: dict[int, tuple[Equation, list[Split]]] = {}
        self._is_in_rule = False
        self._summed_length = 0

    def splits(self, eqn: Equation) -> list[Split]:
        if id(eqn) not in self._known:
            is_call = eqn.primitive.name in _CALLS
            found = self._of_call(eqn) if is_call else splits.of_primitive(eqn)
            self._known[id(eqn)] = eqn, [s for s in found if _is_usable(eqn, s)]
        return self._known[id(eqn)][1]

    def giving(self, eqn: Equation, var: Any, axis: int) -> Split | None:
        index = eqn.outvars.index(var)
        return next((s for s in self.splits(eqn) if s.results[index] == axis), None)

    def run(self, steps: Sequence[Step], tiles: dict[Any, Any], window: Window) -> None:
        """Add the results of `steps` to `tiles`, whose keys are a variable and an axis."""
        for eqn, split in steps:
            with context_of(eqn):
                pairs = zip(eqn.invars, split.operands, strict=True)
                args = [read(tiles, atom, axis, window) for atom, axis in pairs]
                if not any(
                    axis not in (None, SUMMED) for axis in (*split.operands, *split.results)
                ):
                    results = bind(eqn, *args)
                elif eqn.primitive.name in _CALLS:
                    results = self._call(eqn, split, window, args)
                else:
                    results = pieces.of_primitive(eqn, split, window, args)
            axes = [SUMMED] * len(results) if split.merge else split.results
            tiles.update(zip(zip(eqn.outvars, axes, strict=True), results, strict=True))

    def _of_call(self, eqn: Equation) -> list[Split]:
        (jaxpr,) = walk.inner_jaxprs(eqn)
        if not eqn.outvars or (eqn.primitive.name == "jit" and not compat.is_plain_jit(eqn)):
            return []
        found = []
        for d, length in enumerate(eqn.outvars[0].aval.shape):
            results = tuple(_axis_of(var.aval.shape, length, d) for var in eqn.outvars)
            if (recipe := self._recipe(jaxpr, results)) is None:
                continue
            wanted = [recipe[1][var] for var in jaxpr.invars]
            split = Split(tuple(min(axes) if len(axes) == 1 else None for axes in wanted), results)
            is_custom = eqn.primitive.name.startswith("custom_")
            if not is_custom and (rule := _divided_rule(recipe[0])):
                self.coupled[id(rule)] = rule
            elif (of_rule := self._steps_of_rule(eqn, split) if is_custom else []) is None:
                self.coupled[id(eqn)] = eqn
            else:
                inner = (n for step in (*recipe[0], *of_rule) for n in lengths(*step))
                found.append(split._replace(inner_units=math.gcd(*inner)))
        return found

    def _steps_of_rule(self, eqn: Equation, split: Split) -> list[Step] | None:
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

    def _recipe(self, jaxpr: Jaxpr, outputs: Sequence[Axis]) -> tuple[list[Step], Any] | None:
        """The steps that give these tiles of the outputs, and the axes that they need of each."""
        wanted: dict[Any, set[Any]] = collections.defaultdict(set)

        def want(atoms: Sequence[Any], axes: Sequence[Axis]) -> bool:
            for atom, axis in zip(atoms, axes, strict=True):
                if not isinstance(atom, core.Literal):
                    wanted[atom].add(axis)
                elif axis == SUMMED and atom.val != 0:
                    return False
            return True

        steps: list[Step] = []
        is_possible = want(jaxpr.outvars, outputs)
        for eqn in reversed(jaxpr.eqns):
            needed = {
                self._split_for(eqn, var, axis) for var in eqn.outvars for axis in wanted[var]
            }
            for split in sorted(needed, key=str):
                if split is None or not want(eqn.invars, split.operands):
                    return None
                steps.append((eqn, split))
        is_possible &= not any(SUMMED in wanted[var] for var in (*jaxpr.invars, *jaxpr.constvars))
        return (steps[::-1], wanted) if is_possible else None

    def _split_for(self, eqn: Equation, var: Any, axis: Axis) -> Split | None:
        if axis is None:
            return Split((None,) * len(eqn.invars), (None,) * len(eqn.outvars))
        if axis != SUMMED:
            return self.giving(eqn, var, axis)
        sums = [s for s in self.splits(eqn) if s.merge == "sum" and eqn.primitive.name != "gather"]
        for split in sums:
            if _length(eqn, split) == self._summed_length:
                return split
        if eqn.primitive.name in _ADDITIVE or (eqn.primitive.name == "reduce_sum"):
            return Split((SUMMED,) * len(eqn.invars), (SUMMED,))
        return None

    def _tiled(self, jaxpr: Jaxpr, inputs: Sequence[Axis], outputs: Sequence[Axis]) -> Tiled:
        recipe = self._recipe(jaxpr, outputs)
        given = list(zip(jaxpr.invars, inputs, strict=True))
        if recipe is None or any(axis is not None and recipe[1][v] - {axis} for v, axis in given):
            raise JaxmemError("a custom derivative rule couples the axis that jaxmem has tiled")

        def run(window: Window, args: Sequence[Any]) -> list[Any]:
            consts = zip(jaxpr.constvars, compat.consts_of(jaxpr), strict=True)
            tiles = {(var, None): const for var, const in consts} | dict(
                zip(given, args, strict=True)
            )
            self.run(recipe[0], tiles, window)
            return [read(tiles, *key, window) for key in zip(jaxpr.outvars, outputs, strict=True)]

        return Tiled(run, recipe[0])

    def _derivative(self, eqn: Equation, split: Split, moving: Sequence[int]) -> Tiled:
        """From the operands and some tangents or cotangents to the results and the others."""
        of_inputs = [split.operands[i] for i in moving]
        of_results = [split.results[k] for k in rules.float_results(eqn)]
        if eqn.primitive.name == "custom_jvp_call":
            jaxpr = rules.trace_jvp(eqn, moving)
            return self._tiled(jaxpr, [*split.operands, *of_inputs], [*split.results, *of_results])
        if None in of_results:  # each tile would get a part of its cotangent
            raise JaxmemError("a custom_vjp has a result that does not follow the tiles")
        self._summed_length = _length(eqn, split)
        of_inputs = [SUMMED if axis is None else axis for axis in of_inputs]
        jaxpr = rules.trace_vjp(eqn, moving)
        return self._tiled(jaxpr, [*split.operands, *of_results], [*split.results, *of_inputs])

    def _call(self, eqn: Equation, split: Split, window: Window, args: Sequence[Any]) -> list[Any]:
        value = self._tiled(walk.inner_jaxprs(eqn)[0], split.operands, split.results).run
        if not eqn.primitive.name.startswith("custom_"):
            return value(window, args)
        derivative = functools.cache(lambda moving: self._derivative(eqn, split, moving).run)
        count, floats = len(eqn.outvars), rules.float_results(eqn)

        def at(start: Any) -> Window:
            return window._replace(start=start)

        def push(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            (start, *args), moving = primals, moving_among(tangents[1:])
            results = derivative(moving)(at(start), [*args, *(tangents[1 + i] for i in moving)])
            return rules.with_zeros(results[:count], results[count:])

        def forward(start: Any, *primals: Any) -> tuple[list[Any], Any]:
            args = [primal.value for primal in primals]
            moving = tuple(i for i in rules.float_operands(eqn) if primals[i].perturbed)
            seeds = jax.eval_shape(lambda: value(at(start.value), args))
            seeds = [jax.numpy.zeros_like(seeds[k]) for k in floats]
            results = derivative(moving)(at(start.value), [*args, *seeds])
            return results[:count], (start.value, args, dict.fromkeys(moving))

        def backward(kept: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
            start, args, moving = kept
            seeds = [
                compat.zeros_like_aval(ct.aval) if isinstance(ct, SymbolicZero) else ct
                for ct in (cotangents[k] for k in floats)
            ]
            pulled = derivative(tuple(moving))(at(start), [*args, *seeds])[count:]
            return None, *map(dict(zip(moving, pulled, strict=True)).get, range(len(args)))

        fn: Any = lambda start, *args: value(at(start), args)  # noqa: E731
        if eqn.primitive.name == "custom_jvp_call":
            (fn := jax.custom_jvp(fn)).defjvp(push, symbolic_zeros=True)
        else:
            (fn := jax.custom_vjp(fn)).defvjp(forward, backward, symbolic_zeros=True)
        return fn(window.start, *args)


def read(tiles: dict[Any, Any], atom: Any, axis: Axis, window: Window) -> Any:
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


def _divided_rule(steps: Sequence[Step]) -> Equation | None:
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
    return min(lengths(eqn, split)) > 1 and not is_sharded and not eqn.effects


def _axis_of(shape: Sequence[int], length: int, preferred: int) -> Axis:
    matches = [d for d, own in enumerate(shape) if own == length]
    return preferred if preferred in matches else min(matches, default=None)
