"""Propose tiles for the largest arrays, then for the whole batch, and then smaller tiles."""

from collections.abc import Hashable
from typing import NamedTuple

from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import FlatFunction
from jaxmem._src.jaxprs import avals, primitives, source, walk
from jaxmem._src.rewrites.remedy import Goal, Obstacle, Proposal, Proposals, Remedy
from jaxmem._src.rewrites.sizes import share_that_fits
from jaxmem._src.rewrites.steps import Rewrite, Stage, Step, Steps
from jaxmem._src.rewrites.tile.tiler import Tiler, Tiling
from jaxmem._src.sizes import KIB, plural

NAME = "tile"

_TITLE = "tile the large arrays"
_SMALLEST = 2 * KIB  # the smallest tile, and the smallest array that is worth tiling
_NEGLIGIBLE = 64  # an array this many times smaller than the budget is left whole
_MOST_THRESHOLDS = 3  # each costs a trace of the gradient
_MOST_RESIZINGS = 2  # each of these costs a trace too
_MARGIN = 0.8
_PROGRESS = 0.9  # we stop making tiles smaller once that leaves more than this share of the peak


def _sizes(program: Program) -> list[int]:
    """Returns the distinct sizes of the arrays that the program makes, largest first.

    They are in bytes, at four to an element whatever the dtype.
    """
    made = (
        4 * avals.elements(var.aval)
        for found in walk.equations(program.jaxpr)
        if not primitives.is_loop(found.eqn)
        for var in found.eqn.outvars
    )
    return sorted({size for size in made if size >= _SMALLEST}, reverse=True)


def is_promising(start: Stage, goal: Goal) -> bool:
    return any(
        size * start.transform.batch > goal.nbytes / 16 for size in _sizes(start.program)[:1]
    )


def propose(start: Stage, goal: Goal) -> Proposals:
    program, room = start.program, goal.nbytes // start.transform.batch
    if not (sizes := _sizes(program)):
        return
    # Each threshold is a third of an array's size, so that somewhat smaller arrays are tiled too.
    thresholds = [sizes[0] // 3]
    for size in sizes:
        if room / _NEGLIGIBLE < size < thresholds[-1] and len(thresholds) < _MOST_THRESHOLDS:
            thresholds.append(size // 3)
    batch = _Choice(max(min(thresholds[-1], room // _NEGLIGIBLE), _SMALLEST), takes_widest=True)
    largest, *smaller = (_Choice(large, takes_widest=False) for large in thresholds)
    attempts = _Attempts(start)
    for choice in largest, batch, *smaller:
        yield from attempts.proposals(choice, room // 2)
        if choice is batch and batch not in attempts.last:
            return
    finest = [choice for choice in (batch, [largest, *smaller][-1]) if choice in attempts.last]
    for choice in finest:
        for _ in range(_MOST_RESIZINGS):
            before = attempts.peak(choice)
            yield from attempts.proposals(choice, attempts.tile_bytes_for(choice, goal.nbytes))
            if attempts.peak(choice) > _PROGRESS * before:
                break
    for choice in finest:
        yield from attempts.proposals(choice, 0)


class _Choice(NamedTuple):
    """Which arrays are tiled, and along which axis: see `Tiler`."""

    large_bytes: int
    takes_widest: bool


class _Attempts:
    """Makes proposals. `last` maps each choice to its latest steps and largest tile's bytes."""

    def __init__(self, start: Stage) -> None:
        self.last: dict[_Choice, tuple[Steps, int]] = {}
        self._start, self._seen = start, dict[Hashable, Steps]()
        self._is_first, self._has_left_loops = True, False

    def peak(self, choice: _Choice) -> int:
        return self._start.apply(self.last[choice][0]).needs.peak_bytes

    def tile_bytes_for(self, choice: _Choice, budget: int) -> int:
        """Returns the bytes of a tile with which `choice` should fit the budget.

        We assume that the temporaries shrink in proportion to the tile. Some do not, so we aim
        lower.
        """
        steps, tile_bytes = self.last[choice]
        needs = self._start.apply(steps).needs
        share = share_that_fits(needs.peak_bytes, needs.peak_bytes - needs.temp_bytes, budget)
        return int(tile_bytes * min(_MARGIN * share, 1 / 2))

    def proposals(self, choice: _Choice, most_tile_bytes: int) -> Proposals:
        start, program = self._start, self._start.program
        temp_bytes = max(start.needs.temp_bytes // start.transform.batch, 1)
        steps = (Step(NAME, (*choice, max(most_tile_bytes, _SMALLEST), temp_bytes)),)
        _, tiler = start.once(_tiled, *steps[0].params)
        if self._is_first and (rule := _coupling_rule(tiler, program.user)):
            yield Obstacle(NAME, _TITLE, rule)
        elif not tiler.done and choice.takes_widest:
            yield Obstacle(NAME, _TITLE, _why_whole(program, tiler.is_differentiated))
        self._is_first = False
        if tiles := [each.tile_bytes for each in tiler.done]:
            known = self._seen.setdefault((*start.once(apply, steps).details, *tiles), steps)
            self.last[choice] = known, max(tiles)
            # If one row's loop is still too large, smaller tiles cannot help, but checkpoints can.
            leaves_loops = not self._has_left_loops and any(
                each.is_one_row_of_a_loop for each in tiler.done
            )
            self._has_left_loops |= leaves_loops
            if known is steps:
                follower = "checkpoint-loop" if leaves_loops else None
                yield Proposal(steps, "the rest is needed whole", follower)


def apply(start: Stage, steps: Steps) -> Rewrite:
    fn, tiler = start.once(_tiled, *steps[0].params)
    kinds = {avals.describe(each.aval) for each in tiler.done}
    summary = f"tile {min(kinds)}" if len(kinds) == 1 else _TITLE
    return Rewrite(fn, summary, _describe(tiler, start.program.user))


def _tiled(
    start: Stage, large_bytes: int, takes_widest: bool, most_tile_bytes: int, temp_bytes: int
) -> tuple[FlatFunction, Tiler]:
    program, parameters = start.program, start.transform.parameters
    tiler = Tiler(
        program.user,
        large_bytes,
        min(most_tile_bytes, start.device.working_set_bytes),
        most_tile_bytes,
        program.automatic_devices,
        bool(parameters),
        temp_bytes,
        takes_widest,
    )
    return tiler.tiled(program.jaxpr, parameters), tiler


def _describe(tiler: Tiler, user: source.UserCode) -> tuple[str, ...]:
    places: dict[str, list[Tiling]] = {}
    for each in tiler.done:
        where = source.place(user.stack(each.largest.source_info.traceback))
        places.setdefault(f"{avals.describe(each.aval)} at {where}", []).append(each)
    return tuple(
        f"{what}, in {plural(max(each.tiles for each in alike), 'tile')}"
        + (", each tiled again" if any(each.has_second_axis for each in alike) else "")
        + (f" ({len(alike)} loops)" if alike[1:] else "")
        for what, alike in places.items()
    )


def _why_whole(program: Program, is_differentiated: bool) -> str:
    def size(found: walk.Located) -> int:
        return max((avals.elements(var.aval) for var in found.eqn.outvars), default=0)

    _, *around = (largest := max(walk.equations(program.jaxpr), key=size)).outwards()
    if not is_differentiated or all(eqn.primitive.name in primitives.TRANSPARENT for eqn in around):
        return "what reads them needs them whole"
    where = largest.place(program.user)
    return f"{where} is inside a custom derivative rule; write that line with jaxmem.map"


def _coupling_rule(tiler: Tiler, user: source.UserCode) -> str | None:
    for eqn in tiler.splitter.coupled.values():
        if not tiler.splitter.splits(eqn):
            where = source.place(user.stack(eqn.source_info.traceback))
            return f"the custom derivative rule at {where} needs its whole array at once"
    return None


TILE = Remedy(NAME, NAME, propose, apply, is_promising, is_usual=True, is_slow_to_try=True)
