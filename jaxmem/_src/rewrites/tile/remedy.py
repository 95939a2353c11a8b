"""Propose tiles for the largest arrays, then for the whole batch, and then smaller tiles."""

from collections.abc import Iterator

from jaxmem._src.calls.tracing import Program
from jaxmem._src.jaxprs import avals, primitives, scopes, source, walk
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.rewrites.remedy import Obstacle, Proposal, Remedy, Rewrite, Start
from jaxmem._src.rewrites.tile.own_axis import RowReaderFuser
from jaxmem._src.rewrites.tile.tiler import Tiler, Tiling
from jaxmem._src.sizes import KIB, plural

NAME = "tile"

_TITLE = "tile the large arrays"
_SMALLEST = 2 * KIB  # of a tile, and of an array that is worth tiling
_NEGLIGIBLE = 64  # an array this many times smaller than the budget is left whole
_MOST_THRESHOLDS = 3  # each costs a trace of the gradient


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
    lowest = max(min(thresholds[-1], room // _NEGLIGIBLE), _SMALLEST)
    rungs = [(thresholds[0], room // 2, False), (lowest, room // 2, True)]
    rungs += [(large, room // 2, False) for large in thresholds[1:]]
    rungs += [(lowest, room // 8, True), (lowest, 0, True)]
    rungs += [(thresholds[-1], most, False) for most in (room // 8, room // 32, 0)]
    seen: set[tuple[str, ...]] = set()
    is_differentiated = bool(start.transform.parameters)
    for large, most, takes_widest in rungs:
        most = max(most, _SMALLEST)
        usual = min(most, start.device.working_set_bytes)
        tiler = Tiler(
            program.user,
            large,
            usual,
            most,
            program.automatic_devices,
            is_differentiated,
            takes_widest,
        )
        fn = tiler.tiled(program.jaxpr, start.transform.parameters)
        details = _describe(tiler, program.user)
        is_hopeless = not details and takes_widest
        if not seen and (rule := _coupling_rule(tiler, program.user)):
            yield Obstacle(NAME, _TITLE, rule)
        elif is_hopeless:
            yield Obstacle(NAME, _TITLE, _why_whole(program, is_differentiated))
        if is_hopeless:
            return
        if details and details not in seen:
            kinds = {avals.describe(each.aval) for each in tiler.done}
            summary = f"tile {min(kinds)}" if len(kinds) == 1 else _TITLE
            yield Rewrite(fn, (NAME,), summary, details, "the rest is needed whole")
        seen.add(details)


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
