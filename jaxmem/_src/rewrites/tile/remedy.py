"""Propose tiles for the largest arrays, then for the whole batch, and then smaller tiles."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jaxmem._src.calls import reading
from jaxmem._src.calls.tracing import CLOSED_OVER, Program
from jaxmem._src.compat import FlatFunction
from jaxmem._src.cost import shares
from jaxmem._src.cost.estimate import Estimate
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
_MANY_REGIONS = 32  # from here on, tiling each of them again makes a very long program
_MARGIN = 0.8
_SLOW = 1.05  # micro-batches that take this many times as long are compared with other tiles
_WORTH_GROWING = 1.5
_BLIND_GROWTH = 4  # if the peak is outside the tiles' loops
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
    attempts, has_backward_pass = _Attempts(start), reading.holds_backward_pass(program)
    if not start.transform.parameters and has_backward_pass:
        yield from attempts.accumulating(batch, room)
    # The passes of an inner derivative share arrays of many sizes, as on the edges of a graph.
    anew = [_Choice(batch.large_bytes, False, True)] if has_backward_pass else []
    for choice in largest, batch, *anew, *smaller:
        yield from () if choice in attempts.last else attempts.proposals(choice, room // 2)
        if choice is batch and batch not in attempts.last:
            return
    finest = [
        choice for choice in (batch, *anew, [largest, *smaller][-1]) if choice in attempts.last
    ]
    for choice in finest:
        for _ in range(_MOST_RESIZINGS):
            before = attempts.peak(choice)
            if attempts.may_gain(choice, goal.nbytes):
                yield from attempts.proposals(choice, attempts.tile_bytes_for(choice, goal.nbytes))
            if attempts.peak(choice) > _PROGRESS * before:
                break
    for choice in finest:
        yield from attempts.proposals(choice, 0) if attempts.may_gain(choice, goal.nbytes) else ()


class _Choice(NamedTuple):
    """Which arrays are tiled, and along which axis: see `Tiler`."""

    large_bytes: int
    takes_widest: bool
    stores_nothing: bool = False


class _Attempts:
    """Makes proposals. `last` maps each choice to its latest steps and largest tile's bytes."""

    def __init__(self, start: Stage) -> None:
        self.last: dict[_Choice, tuple[Steps, int]] = {}
        self._start, self._seen = start, dict[Hashable, Steps]()
        self._is_first, self._has_left_loops = True, False

    def peak(self, choice: _Choice) -> int:
        return self._start.apply(self.last[choice][0]).needs.peak_bytes

    def may_gain(self, choice: _Choice, budget: int) -> bool:
        """Whether smaller tiles are worth a trace.

        Each region is then tiled along further axes, and many of them take minutes to compile. That
        is tried only if it could fit the budget, or halve the peak.
        """
        stage = self._start.apply(steps := self.last[choice][0])
        tiler, peak = self._start.once(_tiled, *steps[0].params)[1], stage.needs.peak_bytes
        rest = peak - _held_by_tiles(stage.needs, tiler)
        return rest <= max(budget, peak / 2) or len(tiler.done) < _MANY_REGIONS

    def tile_bytes_for(self, choice: _Choice, budget: int) -> int:
        """Returns the bytes of a tile with which `choice` should fit the budget.

        We assume that the temporaries shrink in proportion to the tile. Some do not, so we aim
        lower.
        """
        steps, tile_bytes = self.last[choice]
        needs = self._start.apply(steps).needs
        share = share_that_fits(needs.peak_bytes, needs.peak_bytes - needs.temp_bytes, budget)
        return int(tile_bytes * min(_MARGIN * share, 1 / 2))

    def accumulating(self, batch: _Choice, room: int) -> Proposals:
        """Proposes micro-batches, if there are any, since they recompute nothing."""
        start, tile_bytes = self._start, room // 2
        if not _tiler(start, *self._steps(batch, tile_bytes)[0].params).finds_micro_batches(
            start.program.jaxpr
        ):
            return
        for _ in range(1 + _MOST_RESIZINGS):
            tiler = start.once(_tiled, *self._steps(batch, tile_bytes)[0].params)[1]
            if not (own := _micro_batches(tiler, start.program)):
                return
            for each in self.proposals(batch, tile_bytes):
                if isinstance(each, Proposal):
                    is_slow = start.apply(each.steps).needs.seconds > _SLOW * start.needs.seconds
                    each = each._replace(has_rival=is_slow)
                yield each
            if own.size == 1 or self.peak(batch) <= room:
                return
            tile_bytes = self.tile_bytes_for(batch, room)

    def _steps(self, choice: _Choice, most_tile_bytes: int) -> Steps:
        temp_bytes = max(self._start.needs.temp_bytes // self._start.transform.batch, 1)
        return (Step(NAME, (*choice, max(most_tile_bytes, _SMALLEST), temp_bytes, 1)),)

    def proposals(self, choice: _Choice, most_tile_bytes: int) -> Proposals:
        start, program = self._start, self._start.program
        steps = self._steps(choice, most_tile_bytes)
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


def relax(start: Stage, steps: Steps, needs: Estimate, spare: int) -> Steps | None:
    """Makes the tiles larger, until their loops have half of the room that there is for them.

    The estimate of a tile's work can be half of XLA's figure, and the last doubling gains little.
    """
    (*params, growth), (_, tiler) = steps[0].params, start.once(_tiled, *steps[0].params)
    held = _held_by_tiles(needs, tiler)
    more = (1 + spare / held) / 2 if held else _BLIND_GROWTH
    if not start.device.is_accelerator:  # a CPU is slower with more than its working set
        more = min(more, start.device.working_set_bytes / (held or needs.temp_bytes or 1))
    if more < _WORTH_GROWING or all(each.tiles <= 2 for each in tiler.done):
        return None
    return (Step(NAME, (*params, round(growth * more, 2))),)


def _held_by_tiles(needs: Estimate, tiler: Tiler) -> int:
    """Returns the part of the peak that is inside the loops over tiles."""
    counts = {each.tiles - rest for each in tiler.done for rest in (0, 1)}
    return sum(
        share.nbytes
        for share in shares.at_peak(needs)
        if any(loop.origin.eqn.params.get("length") in counts for loop in share.trail)
    )


def apply(start: Stage, steps: Steps) -> Rewrite:
    program, (fn, tiler) = start.program, start.once(_tiled, *steps[0].params)
    batches = _micro_batches(tiler, program)
    others = [each for each in tiler.done if each is not batches]
    details, kinds = _describe(others, program.user), {avals.describe(t.aval) for t in others}
    if not batches or batches.batch is None:
        return Rewrite(fn, f"tile {min(kinds)}" if len(kinds) == 1 else _TITLE, details)
    rows, name = program.input_avals[batches.batch].shape[0], program.input_names[batches.batch]
    name = name if name.isidentifier() else f"argument {name}"
    size = f"{'up to ' * bool(rows % batches.size)}{batches.size:,}"
    summary = f"{batches.tiles:,} micro-batches of {size}"
    line = f"the gradient is accumulated over the {rows:,} rows of {name}, in {summary}"
    line += ", each tiled again" * batches.has_second_axis
    return Rewrite(fn, summary, (line, *details), micro_batch=batches.size)


def _micro_batches(tiler: Tiler, program: Program) -> Tiling | None:
    """Returns the tiling that cuts an argument into micro-batches, if there is one."""
    names = dict(enumerate(program.input_names))
    cuts = (each for each in tiler.done if each.batch is not None)
    return next((t for t in cuts if names.get(t.batch or 0, CLOSED_OVER) != CLOSED_OVER), None)


def _tiled(start: Stage, *params: Any) -> tuple[FlatFunction, Tiler]:
    tiler = _tiler(start, *params)
    return tiler.tiled(start.program.jaxpr, start.transform.parameters, is_whole=True), tiler


def _tiler(
    start: Stage,
    large_bytes: int,
    takes_widest: bool,
    stores_nothing: bool,
    most_tile_bytes: int,
    temp_bytes: int,
    growth: float,
) -> Tiler:
    return Tiler(
        start.program.user,
        large_bytes,
        min(most_tile_bytes, start.program.automatic_devices * start.device.working_set_bytes),
        most_tile_bytes,
        start.program.automatic_devices,
        start.program.shardings,
        bool(start.transform.parameters),
        temp_bytes,
        takes_widest,
        stores_nothing,
        growth,
    )


def _describe(tilings: Sequence[Tiling], user: source.UserCode) -> tuple[str, ...]:
    places: dict[str, list[Tiling]] = {}
    for each in tilings:
        where = walk.place_of(each.largest, user)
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
            where = walk.place_of(eqn, user)
            return f"the custom derivative rule at {where} needs its whole array at once"
    return None


TILE = Remedy(
    NAME,
    NAME,
    propose,
    apply,
    is_promising,
    is_usual=True,
    is_slow_to_try=True,
    relax=relax,
    is_portable=True,
)
