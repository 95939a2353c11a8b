"""Compute large arrays a tile at a time, so that they are never whole."""

from collections.abc import Iterator

from jaxmem._src.cost import device, primitives
from jaxmem._src.jaxprs import avals, source, walk
from jaxmem._src.jaxprs.evaluate import TRANSPARENT
from jaxmem._src.rewrites.remedy import Baseline, Candidate, Obstacle
from jaxmem._src.rewrites.tile.tiler import Tiler, Tiling
from jaxmem._src.sizes import KIB, plural

NAME = "tile"
ALWAYS_COMPARED = 1

_TITLE = "tile the large arrays"
_SMALLEST = 2 * KIB  # of a tile, and of an array that is worth tiling
_NEGLIGIBLE = 64  # times less than the budget
_MOST_THRESHOLDS = 3


def _sizes(baseline: Baseline) -> list[int]:
    """Of the arrays that the function makes, at four bytes an element, largest first."""
    made = (
        4 * avals.elements(var.aval)
        for found in walk.equations(baseline.objective.program.jaxpr)
        if found.eqn.primitive.name not in primitives.LOOPS
        for var in found.eqn.outvars
    )
    return sorted({size for size in made if size >= _SMALLEST}, reverse=True)


def is_promising(baseline: Baseline, budget: int) -> bool:
    return any(size * baseline.objective.batch > budget / 16 for size in _sizes(baseline)[:1])


def propose(baseline: Baseline, budget: int, insist: bool) -> Iterator[Candidate | Obstacle]:
    """The largest arrays first, then smaller ones too, and then smaller tiles."""
    if baseline.plain is None or not (sizes := _sizes(baseline)):
        return
    program, room = baseline.objective.program, budget // baseline.objective.batch
    thresholds = [sizes[0] // 3]
    for size in sizes:
        if room / _NEGLIGIBLE < size < thresholds[-1] and len(thresholds) < _MOST_THRESHOLDS:
            thresholds.append(size // 3)
    most = max(room // 2, _SMALLEST)
    rungs = [(large, most) for large in thresholds]
    rungs += [
        (thresholds[-1], most // 4),
        (thresholds[-1], most // 16),
        (thresholds[-1], _SMALLEST),
    ]

    devices = program.automatic_devices
    seen: set[tuple[str, ...]] = set()
    least, stalls = baseline.plain.estimate.peak_bytes, 0
    for large, most in rungs:
        most = max(most, _SMALLEST)
        tiler = Tiler(program.user, large, min(most, device.working_set_bytes()), most, devices)
        fn = tiler.function(program.jaxpr, baseline.objective.parameters)
        details = _describe(tiler, program.user)
        if not seen and (rule := _coupling_rule(tiler, program.user)):
            yield Obstacle(NAME, _TITLE, rule)
        elif not details and large == thresholds[-1]:
            yield Obstacle(NAME, _TITLE, _why_whole(baseline))
        if not details and large == thresholds[-1]:
            return
        is_new = details not in seen
        seen.add(details)
        if not details or not is_new:
            continue
        kinds = {avals.describe(each.aval) for each in tiler.done}
        summary = f"tile {min(kinds)}" if len(kinds) == 1 else _TITLE
        weakness = "the rest is needed whole"
        candidate = baseline.measure(NAME, summary, fn, details=details, weakness=weakness)
        yield candidate
        stalls += large == thresholds[-1] and candidate.estimate.peak_bytes > 0.97 * least
        least = min(least, candidate.estimate.peak_bytes)
        if stalls == 2:
            return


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


def _why_whole(baseline: Baseline) -> str:
    program = baseline.objective.program

    def size(found: walk.Located) -> int:
        return max((avals.elements(var.aval) for var in found.eqn.outvars), default=0)

    _, *around = (largest := max(walk.equations(program.jaxpr), key=size)).outwards()
    if all(eqn.primitive.name in TRANSPARENT for eqn in around):
        return "what reads them needs them whole"
    where = source.place(program.user.stack(*largest.tracebacks()))
    return f"{where} is inside a custom derivative rule; write that line with jaxmem.map"


def _coupling_rule(tiler: Tiler, user: source.UserCode) -> str | None:
    for eqn in tiler.splitter.coupled.values():
        if not tiler.splitter.splits(eqn):
            where = source.place(user.stack(eqn.source_info.traceback))
            return f"the custom derivative rule at {where} needs its whole array at once"
    return None
