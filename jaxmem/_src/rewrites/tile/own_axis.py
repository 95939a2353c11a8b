"""Tile along a loop's own axis: move the code that reads a scan's stacked output into its steps.

A rollout that is only compared with a trajectory afterwards is then never stacked. The result is
again a plain scan, which can be checkpointed.
"""

import functools
from typing import Any

import numpy as np
from jax import lax

from jaxmem._src.autodiff.precision import shared_by_steps
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Atom, Aval, Equation, FlatFunction, Jaxpr, PyTree, Var
from jaxmem._src.jaxprs import avals, scopes, walk
from jaxmem._src.jaxprs.effects import has_effects
from jaxmem._src.jaxprs.evaluate import as_function, context_of, evaluate
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.jaxprs.splits import FINAL
from jaxmem._src.rewrites.remedy import Goal, Proposal, Proposals, Remedy, Role
from jaxmem._src.rewrites.steps import Rewrite, Stage, Step, Steps
from jaxmem._src.rewrites.tile import merging
from jaxmem._src.rewrites.tile.calls import Key, Splitter, read
from jaxmem._src.rewrites.tile.growth import region_after
from jaxmem._src.rewrites.tile.regions import Code, Region
from jaxmem._src.rewrites.tile.tiler import flattened
from jaxmem._src.rewrites.tile.window import Window
from jaxmem._src.sizes import KIB

_ACTION = "tile-along-loops"
_SMALLEST = 2 * KIB  # the smallest stacked output that is worth removing


def propose(start: Stage, goal: Goal) -> Proposals:
    steps = (Step(_ACTION, (max(goal.nbytes // start.transform.batch // 16, _SMALLEST),)),)
    if start.once(apply, steps).details:
        yield Proposal(steps, "the loop keeps its other values for every step")


def apply(start: Stage, steps: Steps) -> Rewrite:
    user, (large_bytes,) = start.program.user, steps[0].params
    fuser = RowReaderFuser(user, large_bytes, bool(start.transform.parameters))
    fn = as_function(fuser.jaxpr(start.program.jaxpr))
    details = tuple(
        f"{scopes.loop_name(eqn)} at {walk.place_of(eqn, user)}"
        f", its {avals.describe(aval)} read a row in each step"
        for eqn, aval in fuser.done
    )
    return Rewrite(fn, "reduce inside the loop", details)


TILE_ALONG_LOOPS = Remedy("tile", _ACTION, propose, apply, role=Role.PREPARES)


class RowReaderFuser(Rewriter):
    """Moves the code that reads a scan's large stacked output into the scan's body.

    `done` lists each such scan, with the type of that output.
    """

    def __init__(self, user: UserCode, large_bytes: int, is_differentiated: bool) -> None:
        super().__init__()
        self.done: list[tuple[Equation, Aval]] = []
        self._user, self._large_bytes, self._is_differentiated = (
            user,
            large_bytes,
            is_differentiated,
        )
        self._splitter = Splitter()

    def _is_large(self, atom: Atom) -> bool:
        return avals.nbytes(atom.aval) >= self._large_bytes

    def _stacks(self, eqn: Equation) -> list[Var]:
        if eqn.primitive.name != "scan" or has_effects(eqn) or not (loop := Loop.of(eqn)).carries:
            return []
        return [*filter(self._is_large, eqn.outvars[loop.carries :])]

    def is_target(self, eqn: Equation) -> bool:
        return bool(self._stacks(eqn))

    def function(self, jaxpr: Jaxpr, context: Any = None) -> FlatFunction | None:
        if not self._targets(jaxpr):
            return None
        flat = flattened(jaxpr, self._user, self._is_large, self._is_differentiated)
        code = Code(flat.eqns, flat.outvars, self._is_large, self._splitter)
        for stack in [var for eqn in flat.eqns for var in self._stacks(eqn)]:
            region = region_after(code, stack) if code.maker(stack) else None
            if region and self._saves(region, stack, code):
                self.done.append((region.seed, stack.aval))
                code.insert(region, functools.partial(self._fused, region))
        return functools.partial(evaluate, flat, eqns=[*map(self.within, code.eqns)])

    def _saves(self, region: Region, stack: Var, code: Code) -> bool:
        """Whether the region reads `stack`, and its own results are at most half that size.

        The scan's other results do not count, and nor do those that only a backward scan reads.
        """
        inside = {id(eqn) for eqn, _ in region.steps}

        def is_for_a_scan(var: Var) -> bool:
            readers = (code.eqns[index] for index in code.readers.get(var, ()))
            names = {eqn.primitive.name for eqn in readers if id(eqn) not in inside}
            return not self._is_differentiated and names == {"scan"} and var not in code.outputs

        own = (var for var in region.outvars if var is stack or var not in region.seed.outvars)
        stored = sum(avals.nbytes(var.aval) for var in own if not is_for_a_scan(var))
        is_read = any(stack in walk.variables(eqn.invars) for eqn, _ in region.steps)
        return is_read and 2 * stored <= avals.nbytes(stack.aval)

    def _fused(self, region: Region, *args: Array) -> Arrays:
        scan, loop, merges = region.seed, Loop.of(region.seed), region.merges
        at = next(index for index, (eqn, _) in enumerate(region.steps) if eqn is scan)
        given = dict(zip(region.inputs, args, strict=True))
        whole = {key: x for key, x in given.items() if key[1] is None}
        for_steps = shared_by_steps([*whole.values()])
        keys = [*zip(scan.invars, region.steps[at][1].operands, strict=True)]
        (consts, init, xs), window = loop.split(keys), Window(0, 1, region.units)

        def is_plain(key: Key) -> bool:
            """Whether the array's first axis is tiled, with exactly one row to a step.

            It then needs no reshape, which would hide a stack from its backward scan.
            """
            return key[1] == 0 and key[0].aval.shape[0] == region.units

        def step(state: PyTree, row: PyTree) -> PyTree:
            (carry, partials), (start, rows) = state, row
            tiles = dict(zip(whole, for_steps(), strict=True)) | {
                key: x[None] if is_plain(key) else x for key, x in zip(cut, rows, strict=True)
            }
            here = window._replace(start=start)
            self._splitter.run(region.steps[:at], tiles, here)
            shared, own = ([read(tiles, *key, here) for key in part] for part in (consts, xs))
            results = evaluate(loop.body, *shared, *carry, *(x[0] for x in own))
            for var, y in [*zip(scan.outvars, results, strict=True)][loop.carries :]:
                tiles[var, 0] = lax.expand_dims(y, [0])
            self._splitter.run(region.steps[at + 1 :], tiles, here)
            ties = region.ties(tiles, here)
            partials = {
                k: merging.merged(merges[k], x, tiles[region.outputs[k]], ties.get(k))
                for k, x in partials.items()
            }
            made = {k: tiles[key][0] if is_plain(key) else tiles[key] for k, key in stacked.items()}
            return (results[: loop.carries], partials), made

        cut = [key for key in given if key[1] is not None]
        stacked = {
            k: key for k, key in enumerate(region.outputs) if k not in merges and key[1] != FINAL
        }
        rows = [given[key] if is_plain(key) else window.stack(given[key], key[1]) for key in cut]  # type: ignore[arg-type]
        neutral = {k: merging.neutral(how, region.outvars[k].aval) for k, how in merges.items()}
        first = [read(whole, *key, window) for key in init], neutral
        items = lax.iota(np.int32, region.units), rows
        with context_of(scan):
            (carry, partials), stacks = lax.scan(
                step, first, items, reverse=loop.reverse, unroll=loop.unroll
            )
        results = {k: merging.finished(x, region.outvars[k].aval) for k, x in partials.items()}
        for k, key in stacked.items():
            results[k] = stacks[k] if is_plain(key) else window.unstack(stacks[k], key[1])  # type: ignore[arg-type]
        finals = dict(zip(scan.outvars, carry, strict=False))
        return [
            finals[var] if axis == FINAL else results[k]
            for k, (var, axis) in enumerate(region.outputs)
        ]
