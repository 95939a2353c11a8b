"""Keep only what is live at a few cuts through straight-line code, and recompute between them."""

from collections.abc import Iterator

from jaxmem._src.jaxprs import source
from jaxmem._src.jaxprs.inlining import inlined
from jaxmem._src.rewrites.checkpoint_segments import segments
from jaxmem._src.rewrites.remedy import Baseline, Candidate, Obstacle
from jaxmem._src.sizes import plural

NAME = "checkpoint-segments"
ALWAYS_COMPARED = 1

_MOST_PLACES = 3


def is_promising(baseline: Baseline, budget: int) -> bool:
    return baseline.is_held_outside_loops()


def propose(baseline: Baseline, budget: int, insist: bool) -> Iterator[Candidate | Obstacle]:
    if baseline.plain is None:
        return
    objective, needs = baseline.objective, baseline.plain.estimate
    jaxpr = inlined(objective.program.jaxpr, objective.program.user)
    line = segments.Line(jaxpr, objective.parameters, needs.temp_bytes // objective.batch)
    thriftiest = line.thriftiest()
    if not thriftiest.cuts or (line.peak(thriftiest.cuts) > 0.8 * line.before[-1] and not insist):
        return
    room = 0.85 * (budget - needs.peak_bytes + needs.temp_bytes) / objective.batch
    cuttings = [line.within(room), thriftiest]
    cuttings += [line.two_levels()] if len(thriftiest.cuts) >= 7 else []
    for cutting in dict.fromkeys(cuttings):
        stacks = (
            objective.program.user.stack(jaxpr.eqns[i].source_info.traceback) for i in cutting.cuts
        )
        places = [*dict.fromkeys(map(source.place, stacks))]
        where = ", ".join(places[:_MOST_PLACES]) + (" and more" if places[_MOST_PLACES:] else "")
        summary = f"checkpoint {plural(len(cutting.cuts), 'segment')}"
        summary += ", in two levels" if cutting.groups else ""
        yield baseline.measure(
            NAME,
            summary,
            segments.segmented(jaxpr, cutting),
            details=(f"{summary}, cut at {where}",),
            weakness="too much is live at each cut",
        )
