"""Propose tiles for the largest arrays, then for the whole batch, and then smaller tiles."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from jaxmem._src.calls.tracing import Program
from jaxmem._src.jaxprs import avals, primitives, scopes, source, walk
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.rewrites.remedy import Obstacle, Proposal, Remedy, Rewrite, Start, share_that_fits
from jaxmem._src.rewrites.tile.own_axis import RowReaderFuser
from jaxmem._src.rewrites.tile.tiler import Tiler, Tiling
from jaxmem._src.sizes import KIB, plural

NAME = "tile"

_TITLE = "tile the large arrays"
_SMALLEST = 2 * KIB  # of a tile, and of an array that is worth tiling
_NEGLIGIBLE = 64  # an array this many times smaller than the budget is left whole
_MOST_THRESHOLDS = 3  # each costs a trace of the gradient
_MOST_RESIZINGS = 2  # as does each of these
_MARGIN = 0.8
_PROGRESS = 0.9  # of the peak before: if more is left, the size of the tiles is not the trouble


def _sizes(program: Program) -> list[int]:
    """Of the arrays that the function makes, at four bytes an element, largest first."""
    made = (
        4 * avals.elements(var.aval)
        for found in walk.equations(program.jaxpr)
        if not primitives.is_loop(found.eqn)
        for var in found.eqn.outvars
    )
    return sorted({size for size in made if size >= _SMALLEST}, reverse=True)


def is_promising(start: Start, budget: int) -> bool:
    return any(size * start.transform.batch > budget / 16 for size in _sizes(start.program)[:1])


def propose(start: Start, budget: int, is_only_remedy: bool) -> Iterator[Proposal]:
    program, room = start.program, budget // start.transform.batch
    if start.irreversible_loops or not (sizes := _sizes(program)):
        return
    # Arrays down to a third of a size go with it.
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
            yield from attempts.proposals(choice, attempts.tile_bytes_for(choice, budget))
            if attempts.peak(choice) > _PROGRESS * before:
                break
    for choice in finest:
        yield from attempts.proposals(choice, 0)


class _Choice(NamedTuple):
    """Which arrays are tiled, and along which axis: see `Tiler`."""

    large_bytes: int
    takes_widest: bool


class _Attempts:
    """Makes rewrites. `last` has the latest of each choice, and the bytes of its largest tile."""

    def __init__(self, start: Start) -> None:
        self.last: dict[_Choice, tuple[Rewrite, int]] = {}
        self._start, self._seen = start, dict[Hashable, Rewrite]()
        self._is_first, self._has_left_loops = True, False

    def peak(self, choice: _Choice) -> int:
        return self._start.estimate(self.last[choice][0]).peak_bytes

    def tile_bytes_for(self, choice: _Choice, budget: int) -> int:
        """The temporaries are taken to shrink with the tile. Some do not, so it aims lower."""
        rewrite, tile_bytes = self.last[choice]
        needs = self._start.estimate(rewrite)
        share = share_that_fits(needs.peak_bytes, needs.peak_bytes - needs.temp_bytes, budget)
        return int(tile_bytes * min(_MARGIN * share, 1 / 2))

    def proposals(self, choice: _Choice, most_tile_bytes: int) -> Iterator[Proposal]:
        start, program, most = self._start, self._start.program, max(most_tile_bytes, _SMALLEST)
        is_differentiated = bool(start.transform.parameters)
        tiler = Tiler(
            program.user,
            choice.large_bytes,
            min(most, start.device.working_set_bytes),
            most,
            program.automatic_devices,
            is_differentiated,
            max(start.needs.temp_bytes // start.transform.batch, 1),
            choice.takes_widest,
        )
        fn = tiler.tiled(program.jaxpr, start.transform.parameters)
        details = _describe(tiler, program.user)
        if self._is_first and (rule := _coupling_rule(tiler, program.user)):
            yield Obstacle(NAME, _TITLE, rule)
        elif not details and choice.takes_widest:
            yield Obstacle(NAME, _TITLE, _why_whole(program, is_differentiated))
        self._is_first = False
        if details:
            kinds = {avals.describe(each.aval) for each in tiler.done}
            summary = f"tile {min(kinds)}" if len(kinds) == 1 else _TITLE
            leaves_loops = not self._has_left_loops and any(
                each.is_one_row_of_a_loop for each in tiler.done
            )
            self._has_left_loops |= leaves_loops
            weakness = "the rest is needed whole"
            rewrite = Rewrite(fn, (NAME,), summary, details, weakness, leaves_loops=leaves_loops)
            tiles = [each.tile_bytes for each in tiler.done]
            known = self._seen.setdefault((*details, *tiles), rewrite)
            self.last[choice] = known, max(tiles)
            if known is rewrite:
                yield rewrite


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


def _propose_along_loops(start: Start, budget: int, is_only_remedy: bool) -> Iterator[Proposal]:
    if start.irreversible_loops:
        return
    program, large = start.program, max(budget // start.transform.batch // 16, _SMALLEST)
    fuser = RowReaderFuser(program.user, large, bool(start.transform.parameters))
    jaxpr = fuser.jaxpr(program.jaxpr)
    details = tuple(
        f"{scopes.loop_name(eqn)} at {source.place(program.user.stack(eqn.source_info.traceback))}"
        f", its {avals.describe(aval)} read a row in each step"
        for eqn, aval in fuser.done
    )
    if details:
        weakness = "the loop keeps its other values for every step"
        yield Rewrite(as_function(jaxpr), (NAME,), "reduce inside the loop", details, weakness)


TILE = Remedy(NAME, propose, is_promising)
TILE_ALONG_LOOPS = Remedy(NAME, _propose_along_loops)
