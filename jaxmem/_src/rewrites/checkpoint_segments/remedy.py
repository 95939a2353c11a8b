"""Propose as few cuts as the budget allows, then those with the lowest peak, then two levels."""

from collections.abc import Iterator

from jaxmem._src.jaxprs import source
from jaxmem._src.jaxprs.inlining import inlined
from jaxmem._src.rewrites.checkpoint_segments.cuts import Profile
from jaxmem._src.rewrites.checkpoint_segments.segments import segmented
from jaxmem._src.rewrites.remedy import Proposal, Remedy, Rewrite, Start, is_held_outside_loops
from jaxmem._src.sizes import plural

NAME = "checkpoint-segments"

_MOST_PLACES = 3  # that a plan names
_WORTH_CUTTING = 0.8  # the cuts have to bring the residuals down to this share
_MARGIN = 0.85  # the profile only apportions the estimate, so some room is left
_FEWEST_FOR_TWO_LEVELS = 7  # cuts: with fewer, a second level has nothing to save


def propose(start: Start, budget: int, is_only_remedy: bool) -> Iterator[Proposal]:
    if start.irreversible_loops:
        return
    needs, user, batch = start.needs, start.program.user, start.transform.batch
    jaxpr = inlined(start.program.jaxpr, user)
    profile = Profile(jaxpr, start.transform.parameters, needs.temp_bytes // batch)
    cuts = profile.lowest.cuts
    saves = profile.peak(cuts) <= _WORTH_CUTTING * profile.residuals_before[-1]
    if not cuts or not (saves or is_only_remedy):
        return
    room = _MARGIN * (budget - needs.peak_bytes + needs.temp_bytes) / batch
    cuttings = [profile.within(room), profile.lowest]
    cuttings += [profile.two_levels()] if len(cuts) >= _FEWEST_FOR_TWO_LEVELS else []
    for cutting in dict.fromkeys(cuttings):
        stacks = (user.stack(jaxpr.eqns[i].source_info.traceback) for i in cutting.cuts)
        places = [*dict.fromkeys(map(source.place, stacks))]
        where = ", ".join(places[:_MOST_PLACES]) + (" and more" if places[_MOST_PLACES:] else "")
        summary = f"checkpoint {plural(len(cutting.cuts), 'segment')}"
        summary += ", in two levels" if cutting.groups else ""
        fn, detail = segmented(jaxpr, cutting, start.device), f"{summary}, cut at {where}"
        yield Rewrite(fn, (NAME,), summary, (detail,), "too much is live at each cut")


CHECKPOINT_SEGMENTS = Remedy(NAME, propose, is_held_outside_loops)
