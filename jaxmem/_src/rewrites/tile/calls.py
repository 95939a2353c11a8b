"""Tile a call, a loop or a branch as a whole, and its custom derivative rule in the same way.

Inlining a custom call would discard its rule. An axis that the rule couples is not split.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from jaxmem._src import compat
from jaxmem._src.autodiff.new_rules import with_rule
from jaxmem._src.compat import (
    Array,
    Arrays,
    Atom,
    Equation,
    FlatFunction,
    Indices,
    Jaxpr,
    Literal,
    Var,
)
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import high_level, meshes, primitives, rules, splits, walk
from jaxmem._src.jaxprs.effects import has_effects
from jaxmem._src.jaxprs.evaluate import (
    bind,
    checkpoint_as,
    context_of,
    group_equation,
    input_avals,
    interpret,
)
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.splits import SUMMED, Axis, Split, axis_of
from jaxmem._src.rewrites.tile import axes, bodies, pieces
from jaxmem._src.rewrites.tile.recipes import Recipe, SplitEquation, lengths, recipe_for
from jaxmem._src.rewrites.tile.window import Window

_FEW_RESULTS = 4  # for a call with more results, guessing axes by their lengths seldom works

Key = tuple[Var, Axis]  # a variable, and the axis that it is cut along


class Tiled(NamedTuple):
    """A tiled jaxpr. `run` takes a window and the inputs' tiles, and gives the outputs' tiles."""

    run: Callable[[Window, Arrays], list[Array]]
    steps: list[SplitEquation]


class Splitter:
    """Knows the splits of each equation, and computes its tiles.

    Args:
      cuts_sharded: whether to split along explicitly sharded axes too. Each tile then has to take
        the same number of rows from each device.
    """

    def __init__(self, cuts_sharded: bool = False) -> None:
        self._cuts_sharded = cuts_sharded
        self.coupled: dict[int, Equation] = {}  # calls whose rule forbids a split
        self._known: dict[Hashable, tuple[Equation, list[Split]]] = {}
        self._recipes: dict[Hashable, tuple[Jaxpr, Recipe | None]] = {}
        self._rules: dict[Hashable, tuple[Equation, Jaxpr]] = {}
        self._calls: dict[int, tuple[Equation, Equation]] = {}
        self._dependence, self._is_in_rule = axes.OnRows(), False

    def opened(self, eqn: Equation) -> Equation:
        """Returns a high-level primitive as the call that it stands for, and others as they are."""
        if compat.high_level_name(eqn) and id(eqn) not in self._calls:
            self._calls[id(eqn)] = eqn, high_level.as_call(eqn)
        return self._calls.get(id(eqn), (eqn, eqn))[1]

    def splits(self, eqn: Equation) -> list[Split]:
        eqn = self.opened(eqn)
        is_shared = eqn.primitive.name == "jit" and primitives.is_plain_call(eqn)
        if (key := id(eqn.params["jaxpr"] if is_shared else eqn)) not in self._known:
            wiring = None if eqn.effects else bodies.wiring_of(eqn)
            found = self._of_bodies(eqn, wiring) if wiring else splits.of_primitive(eqn)
            usable = [split for split in dict.fromkeys(found) if self._is_usable(eqn, split)]
            self._known[key] = eqn, [] if usable and has_effects(eqn) else usable
        return self._known[key][1]

    def _is_usable(self, eqn: Equation, split: Split) -> bool:
        is_sharded = any(var.aval.sharding.spec[axis] for var, axis in axes.cut_axes(eqn, split))
        is_allowed = not eqn.effects and (self._cuts_sharded or not is_sharded)
        return is_allowed and min(lengths(eqn, split), default=0) > 1

    def giving(self, eqn: Equation, var: Var, axis: int) -> Split | None:
        index = eqn.outvars.index(var)
        return next((s for s in self.splits(eqn) if s.results[index] == axis), None)

    def run(self, steps: Sequence[SplitEquation], tiles: dict[Key, Array], window: Window) -> None:
        """Add the results of `steps` to `tiles`."""

        def on_tiles(eqn: Equation, split: Split) -> Equation:
            inputs = zip(eqn.invars, split.operands, strict=True)
            fn = functools.partial(self.tile, eqn, split, window)
            return group_equation(fn, inputs, zip(eqn.outvars, split.axes, strict=True), eqn)

        eqns = itertools.starmap(on_tiles, steps)
        interpret(eqns, tiles, bind, lambda key: read(tiles, key[0], key[1], window))

    def tile(self, eqn: Equation, split: Split, window: Window, *args: Array) -> Arrays:
        with context_of(eqn):
            if not lengths(eqn, split):
                return bind(eqn, *args)
            if bodies.is_call(eqn := self.opened(eqn)):
                return self._call(eqn, split, window, *args)
            if wiring := bodies.wiring_of(eqn):
                return self._control_flow(eqn, wiring, split, window, args)
            params = {k: meshes.without(window.mapped_axes, x) for k, x in eqn.params.items()}
            own = eqn.replace(params=params) if window.mapped_axes else eqn
            types = map(window.aval_of, (var.aval for var in eqn.outvars), split.axes)
            return [*map(meshes.sharded_as, pieces.of_primitive(own, split, window, args), types)]

    def _of_bodies(self, eqn: Equation, wiring: bodies.Wiring) -> Iterator[Split]:
        count, guesses = len(eqn.invars), list[list[Axis]]()
        if bodies.is_call(eqn) and len(eqn.outvars) <= _FEW_RESULTS:
            # An array may have the same axis twice, as a table of all pairs does. So we also guess
            # by matching the lengths of the results' axes.
            for d, length in enumerate(eqn.outvars[0].aval.shape):
                results = (axis_of(var.aval.shape, length, d) for var in eqn.outvars)
                guesses.append([*[None] * count, *results])
        seen = set()
        for guess in itertools.chain(
            axes.guesses(eqn, wiring, self.splits, self._dependence), guesses
        ):
            made = tuple(guess[slot] for slot in wiring.results)
            key = made, *(guess[:count] if {*made} <= {None, SUMMED} else ())
            if key not in seen and (split := self._checked(eqn, wiring, guess)):
                seen.add(key)
                yield split
        if _is_map(eqn):
            consts = Loop.of(eqn).consts
            yield Split((None,) * consts + (0,) * (count - consts), (0,) * len(eqn.outvars))

    def _checked(
        self, eqn: Equation, wiring: bodies.Wiring, guess: list[Axis], is_revised: bool = False
    ) -> Split | None:
        """Returns the split with the guessed result axes, or None if a body cannot give those."""
        count, steps = len(eqn.invars), []
        wanted: dict[int, set[Axis]] = collections.defaultdict(set)
        for jaxpr, inputs, outputs in wiring.bodies:
            given = [port.inside(guess[port.slot]) for port in inputs]
            recipe = self._recipe(jaxpr, given, [port.inside(guess[port.slot]) for port in outputs])
            if recipe is None:
                return None
            steps += recipe.steps
            for var, port, axis in zip(jaxpr.invars, inputs, given, strict=True):
                if port.slot in wiring.results and not recipe.can_take(var, axis):
                    return None
                stacked = port.is_stacked
                wanted[port.slot] |= {
                    d if d in (None, SUMMED) else d + stacked for d in recipe.wanted[var]
                }  # type: ignore[operator]

        def operand(slot: int) -> Axis:
            if slot in wiring.results or (not wanted[slot] and guess[slot] is not None):
                return guess[slot]
            if not wanted[slot]:  # nothing reads it, but its maker may be able to give only a tile
                length = next((n for step in steps for n in lengths(*step)), 0)
                return (
                    axis_of(getattr(eqn.invars[slot].aval, "shape", ()), length, 0)
                    if bodies.is_call(eqn)
                    else None
                )
            return (
                next(iter(wanted[slot]))
                if len(wanted[slot]) == 1 and SUMMED not in wanted[slot]
                else None
            )

        is_local = any(split.is_local for _, split in steps)
        results = tuple(guess[slot] for slot in wiring.results)
        split = Split(tuple(map(operand, range(count))), results, is_local=is_local)
        if not lengths(eqn, split):
            return None
        if [*split.operands] != guess[:count]:  # it has to be checked as it will be run
            return (
                None
                if is_revised
                else self._checked(eqn, wiring, [*split.operands, *guess[count:]], True)
            )
        if eqn.primitive.name in primitives.CUSTOM_CALLS:
            is_jvp = eqn.primitive.name == "custom_jvp_call"
            has_scan = is_jvp and any(step.primitive.name == "scan" for step, _ in steps)
            if has_scan and not compat.can_rebuild_scans_in_jvp_rules():
                return None
            if SUMMED in results or (of_rule := self._steps_of_rule(eqn, split)) is None:
                self.coupled[id(eqn)] = eqn
                return None
            steps += of_rule
        elif rule := _divided_rule(steps):
            self.coupled[id(rule)] = rule
            return None
        return split._replace(inner_units=math.gcd(*(n for step in steps for n in lengths(*step))))

    def _steps_of_rule(self, eqn: Equation, split: Split) -> list[SplitEquation] | None:
        """Returns the steps that tile a custom call's rule, or None if the rule couples the axis.

        A rule calls its own function, so a custom call within a rule is checked only when its
        derivative is taken. The same goes for a solver's rule. Both give an empty list here.
        """
        if self._is_in_rule or rules.is_solver(eqn):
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

    def _recipe(
        self, jaxpr: Jaxpr, inputs: Sequence[Axis], outputs: Sequence[Axis]
    ) -> Recipe | None:
        if (key := (id(jaxpr), *inputs, *outputs)) not in self._recipes:
            self._recipes[key] = jaxpr, recipe_for(jaxpr, inputs, outputs, self.splits)
        return self._recipes[key][1]

    def _tiled(self, jaxpr: Jaxpr, inputs: Sequence[Axis], outputs: Sequence[Axis]) -> Tiled:
        recipe, given = (
            self._recipe(jaxpr, inputs, outputs),
            [*zip(jaxpr.invars, inputs, strict=True)],
        )
        if recipe is None or not all(itertools.starmap(recipe.can_take, given)):
            raise JaxmemError("a custom derivative rule couples the axis that jaxmem has tiled")

        def run(window: Window, args: Arrays) -> list[Array]:
            consts = zip(jaxpr.constvars, compat.consts_of(jaxpr), strict=True)
            tiles: dict[Key, Array] = {(var, None): const for var, const in consts}
            tiles |= zip(given, args, strict=True)
            self.run(recipe.steps, tiles, window)
            return [read(tiles, *key, window) for key in zip(jaxpr.outvars, outputs, strict=True)]

        return Tiled(run, recipe.steps)

    def _derivative(self, eqn: Equation, split: Split, perturbed: Sequence[int]) -> Tiled:
        """Returns the tiled rule of a custom call, in the form that `rules.trace_rule` gives."""
        of_inputs = [split.operands[i] for i in perturbed]
        of_results = [split.results[k] for k in rules.float_results(eqn)]
        is_vjp = eqn.primitive.name == "custom_vjp_call"
        unused = _unused_results(eqn, split)
        if (key := (id(eqn), unused, *perturbed)) not in self._rules:
            self._rules[key] = eqn, rules.trace_rule(eqn, perturbed, unused)
        jaxpr = self._rules[key][1]
        if not is_vjp:
            return self._tiled(jaxpr, [*split.operands, *of_inputs], [*split.results, *of_results])
        if None in of_results and not unused:  # each tile would get a part of its cotangent
            raise JaxmemError("a custom_vjp has a result that does not follow the tiles")
        of_inputs = [SUMMED if axis is None else axis for axis in of_inputs]
        return self._tiled(jaxpr, [*split.operands, *of_results], [*split.results, *of_inputs])

    def _call(self, eqn: Equation, split: Split, window: Window, *args: Array) -> Arrays:
        value = self._tiled(walk.inner_jaxprs(eqn)[0], split.operands, split.results).run
        if eqn.primitive.name == "remat2" and not eqn.params["differentiated"]:
            return checkpoint_as(eqn, lambda *xs: value(window, xs))(*args)
        if eqn.primitive.name not in primitives.CUSTOM_CALLS:
            return value(window, args)

        # A rule may not close over the tile's start, which is a tracer, so that is an operand.
        def taking_start(run: Callable[[Window, Arrays], list[Array]]) -> FlatFunction:
            at = len(args)
            return lambda *xs: run(window._replace(start=xs[at]), [*xs[:at], *xs[at + 1 :]])

        def derivative(perturbed: Indices) -> FlatFunction:
            return taking_start(self._derivative(eqn, split, perturbed).run)

        tiled = with_rule(eqn, taking_start(value), derivative, unused=_unused_results(eqn, split))
        return tiled(*args, window.start)

    def _control_flow(
        self, eqn: Equation, wiring: bodies.Wiring, split: Split, window: Window, args: Arrays
    ) -> Arrays:
        slots = dict(enumerate(split.operands)) | dict(
            zip(wiring.results, split.results, strict=True)
        )
        if _is_map(eqn) and split.results[0] == 0:
            length = window.extent(eqn.params["length"])
            return bind(eqn.replace(params=eqn.params | {"length": length}), *args)
        if eqn.primitive.name == "while":  # a batched test has the same leading axes as the carries
            batched = range(Loop.of(eqn).test.outvars[0].aval.ndim)  # type: ignore[union-attr]
            slots[len(args)] = next((d for d in split.results if d in batched), None)

        def on_tiles(tiled: Tiled, start: Array, *tiles: Array) -> Arrays:
            return tiled.run(window._replace(start=start), tiles)

        functions, types = [], []
        for jaxpr, inputs, outputs in wiring.bodies:
            given, made = (
                [port.inside(slots[port.slot]) for port in ports] for ports in (inputs, outputs)
            )
            functions.append(functools.partial(on_tiles, self._tiled(jaxpr, given, made)))
            types.append([*map(window.aval_of, input_avals(jaxpr), given)])
        return bodies.with_bodies(eqn, functions, types, window.start, args)


def read(tiles: dict[Key, Array], atom: Atom, axis: Axis, window: Window) -> Array:
    """Returns the tile of `atom` along `axis`: from `tiles`, or else cut from the whole array."""
    if not isinstance(atom, Literal) and (atom, axis) in tiles:
        return tiles[atom, axis]
    whole = atom.val if isinstance(atom, Literal) else tiles[atom, None]
    return (
        whole if axis is None else window.once(whole) if axis == SUMMED else window.of(whole, axis)
    )


def _unused_results(eqn: Equation, split: Split) -> Indices:
    """Returns the indices of a solver's floating results that are the same for all rows.

    Buffers that stay empty are an example. For any other equation there are none.
    """
    floats = rules.float_results(eqn) if rules.is_solver(eqn) else ()
    return tuple(k for k in floats if split.results[k] is None)


def _divided_rule(steps: Sequence[SplitEquation]) -> Equation | None:
    """Returns a nonlinear `custom_vjp` that would get its cotangent in parts, or None.

    That happens if it runs whole in each tile, or if it runs twice.
    """
    runs = collections.Counter(id(eqn) for eqn, _ in steps)
    # An equation that is split has had its own bodies checked already.
    divided = (eqn for eqn, split in steps if not lengths(eqn, split) or runs[id(eqn)] > 1)
    inner = (found.eqn for eqn in divided for found in walk.equations_of(eqn))
    return next(filter(rules.may_be_nonlinear, inner), None)


def _is_map(eqn: Equation) -> bool:
    """Whether `eqn` is a scan with no carry, whose steps are independent of each other."""
    return eqn.primitive.name == "scan" and not Loop.of(eqn).carries
