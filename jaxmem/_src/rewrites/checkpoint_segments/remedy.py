"""Propose as few cuts as the budget allows, then those with the lowest peak, then two levels."""

from collections.abc import Callable, Iterator, Sequence

from jaxmem._src.compat import Equation, FlatFunction
from jaxmem._src.jaxprs import source
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.jaxprs.inlining import inlined
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.rewrites.checkpoint_segments.cuts import Cutting, Profile
from jaxmem._src.rewrites.checkpoint_segments.differentiated import Recomputer
from jaxmem._src.rewrites.checkpoint_segments.segments import segmented
from jaxmem._src.rewrites.remedy import Proposal, Remedy, Rewrite, Start, is_held_outside_loops
from jaxmem._src.sizes import plural

NAME = "checkpoint-segments"

_MOST_PLACES = 3  # that a plan names
_MARGIN = 0.85  # the profile only apportions the estimate, so some room is left
_NEGLIGIBLE = 1 / 8  # of the temporaries: code that keeps less is not cut


def propose(start: Start, budget: int, is_only_remedy: bool) -> Iterator[Proposal]:
    if start.irreversible_loops:
        return
    needs, batch = start.needs, start.transform.batch
    room = _MARGIN * (budget - needs.peak_bytes + needs.temp_bytes) / batch
    if not start.transform.parameters:
        yield from _after_differentiation(start, room / max(needs.temp_bytes, 1))
        return
    jaxpr = inlined(start.program.jaxpr, start.program.user)
    profile = Profile.of_function(jaxpr, start.transform.parameters, needs.temp_bytes // batch)
    if profile.lowest.cuts and (is_only_remedy or profile.is_worth_cutting(profile.lowest)):
        for cutting in dict.fromkeys([profile.within(room), profile.lowest, profile.two_levels()]):
            fn, firsts = (
                segmented(jaxpr, cutting, start.device),
                [jaxpr.eqns[i] for i in cutting.cuts],
            )
            yield _described(fn, firsts, bool(cutting.groups), start.program.user)


def _after_differentiation(start: Start, share: float) -> Iterator[Rewrite]:
    """`share` is the part of the temporaries that there is room for."""
    program, least, seen = start.program, int(_NEGLIGIBLE * start.needs.temp_bytes), set()
    choices: list[Callable[[Profile], Cutting]] = [
        lambda profile: profile.within(share * profile.residuals_before[-1]),
        lambda profile: profile.lowest,
        Profile.two_levels,
    ]
    for choose in choices:
        rewriter = Recomputer(program.user, start.device, least, choose)
        fn = as_function(rewriter.jaxpr(program.jaxpr))
        rewrite = _described(fn, rewriter.done, rewriter.has_two_levels, program.user)
        if rewriter.done and rewrite.details not in seen:
            seen.add(rewrite.details)
            yield rewrite


def _described(
    fn: FlatFunction, cuts: Sequence[Equation], has_two_levels: bool, user: UserCode
) -> Rewrite:
    places = [*dict.fromkeys(source.place(user.stack(eqn.source_info.traceback)) for eqn in cuts)]
    where = ", ".join(places[:_MOST_PLACES]) + (" and more" if places[_MOST_PLACES:] else "")
    summary = f"checkpoint {plural(len(cuts), 'segment')}" + ", in two levels" * has_two_levels
    return Rewrite(
        fn, (NAME,), summary, (f"{summary}, cut at {where}",), "too much is live at each cut"
    )


CHECKPOINT_SEGMENTS = Remedy(NAME, propose, is_held_outside_loops)
