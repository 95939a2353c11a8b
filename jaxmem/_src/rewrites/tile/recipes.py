"""Work out how a jaxpr computes tiles of its outputs, and which tiles of its inputs that takes."""

import collections
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from jaxmem._src.compat import Atom, Equation, Jaxpr, Var
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.splits import SUMMED, Axis, Split
from jaxmem._src.rewrites.tile.axes import SameAxes, SplitsOf, cut_axes

SplitEquation = tuple[Equation, Split]

# A sum of tiles can be passed through these, and added up afterwards.
_COMMUTE_WITH_SUMS = primitives.names("""
    add add_any sub neg reshape squeeze transpose broadcast_in_dim convert_element_type reduce_sum
    slice rev concatenate stack pad
""")


class Recipe(NamedTuple):
    """The steps that compute a jaxpr's tiles. `wanted` has the axes they read each variable by."""

    steps: list[SplitEquation]
    wanted: Mapping[Var, set[Axis]]

    def can_take(self, var: Var, axis: Axis) -> bool:
        """Whether the steps can run if `var` is given as a tile along `axis`, or whole for None.

        Any tile can be cut from the whole array, but nothing else can be made from a tile.
        """
        return axis is None or self.wanted[var] <= {axis}


def recipe_for(
    jaxpr: Jaxpr, inputs: Sequence[Axis], outputs: Sequence[Axis], splits_of: SplitsOf
) -> Recipe | None:
    """Returns how to compute tiles of the outputs along the axes `outputs`.

    The result is None if some equation couples such an axis. The axes in `inputs` serve only to
    tell which axis a sum is over.
    """
    wanted: dict[Var, set[Axis]] = collections.defaultdict(set)

    def want(atoms: Sequence[Atom], axes: Sequence[Axis]) -> None:
        for atom, axis in zip(atoms, axes, strict=True):
            if walk.is_variable(atom):
                wanted[atom].add(axis)

    @functools.cache
    def tiled_axes() -> tuple[SameAxes, set[Hashable], set[Var]]:
        """Returns the sets of matching axes, and the roots of those that the inputs are cut by.

        The third result is the variables that depend on a tile or on a sum.
        """
        same, given = SameAxes([jaxpr], splits_of), [*zip(jaxpr.invars, inputs, strict=True)]
        partial = {var for var, axis in given if axis is not None}
        for eqn in jaxpr.eqns:
            is_question = eqn.primitive.name in primitives.OVER_THE_BATCH
            if not is_question and partial.intersection(walk.variables(eqn.invars)):
                partial.update(eqn.outvars)
        return same, {same.root(key) for key in given if key[1] not in (None, SUMMED)}, partial

    def split_for(eqn: Equation, needed: Mapping[int, Axis]) -> Split | None:
        """Returns a split of `eqn` that gives each result `k` the axis `needed[k]`, or None."""
        whole = Split((None,) * len(eqn.invars), (None,) * len(eqn.outvars))
        kinds = {*needed.values()}
        if kinds == {None} and not _may_be_local(eqn):
            return whole
        matching = [s for s in splits_of(eqn) if all(_gives(s, *need) for need in needed.items())]
        if kinds - {None, SUMMED}:
            return next(iter(matching), None)
        same, roots, partial = tiled_axes()
        for split in matching:
            is_sum = split.merge is None or (
                split.merge == "sum" and eqn.primitive.name != "gather"
            )
            if is_sum and any(same.root(key) in roots for key in cut_axes(eqn, split)):
                return split
        if kinds == {None} or partial.isdisjoint(eqn.outvars):
            return whole  # if a sum is wanted, only the first tile adds this result to it
        return _linear_split(eqn, partial)

    want(jaxpr.outvars, outputs)
    steps: list[SplitEquation] = []
    for eqn in reversed(jaxpr.eqns):
        needs = [(k, axis) for k, var in enumerate(eqn.outvars) for axis in wanted[var]]
        together = needs and len(dict(needs)) == len(needs) and split_for(eqn, dict(needs))
        chosen = {together} if together else {split_for(eqn, dict([need])) for need in needs}
        for split in sorted(chosen, key=str):
            if not split:
                return None
            want(eqn.invars, split.operands)
            steps.append((eqn, split))
    return Recipe(steps[::-1], wanted)


def _gives(split: Split, result: int, axis: Axis) -> bool:
    """Whether `split` gives this result along `axis`.

    A whole result will do for `SUMMED` too, since only the first tile then adds it to the sum.
    """
    return split.axes[result] in ((axis, None) if axis == SUMMED else (axis,))


def _may_be_local(eqn: Equation) -> bool:
    """Whether `eqn` may compute an untiled result from tiles, as a loop does its count of steps."""
    return eqn.primitive.name in primitives.OVER_THE_BATCH or bool(walk.inner_jaxprs(eqn))


def _linear_split(eqn: Equation, partial: set[Var]) -> Split | None:
    """Returns a split that takes partial sums to a partial sum, if `eqn` is linear in them."""
    name, floats = eqn.primitive.name, [avals.is_inexact(atom.aval) for atom in eqn.invars]
    sums = [walk.is_variable(atom) and atom in partial for atom in eqn.invars]
    if name in _COMMUTE_WITH_SUMS or name in ("select_n", "dynamic_update_slice", "dynamic_slice"):
        sums = floats
    elif not ((name == "mul" and sum(sums) == 1) or (name == "div" and sums == [True, False])):
        return None
    is_linear = any(sums) and avals.is_inexact(eqn.outvars[0].aval)
    return Split(tuple(SUMMED if each else None for each in sums), (SUMMED,)) if is_linear else None


def lengths(eqn: Equation, split: Split) -> list[int]:
    """Returns the lengths of the axes that `split` cuts, and its `inner_units` if it has any."""
    pairs = zip((*eqn.invars, *eqn.outvars), (*split.operands, *split.results), strict=True)
    own = [atom.aval.shape[axis] for atom, axis in pairs if axis is not None and axis >= 0]
    return [*own, split.inner_units] if split.inner_units else own
