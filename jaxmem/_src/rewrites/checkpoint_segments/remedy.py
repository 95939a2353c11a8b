"""Propose as few cuts as the budget allows, then those with the lowest peak, then two levels."""

from collections.abc import Sequence
from typing import Any

from jaxmem._src.compat import Equation, FlatFunction, Jaxpr
from jaxmem._src.jaxprs import source
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.jaxprs.inlining import inlined
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.rewrites.checkpoint_segments.cuts import Cutting, Profile
from jaxmem._src.rewrites.checkpoint_segments.differentiated import Recomputer
from jaxmem._src.rewrites.checkpoint_segments.segments import segmented
from jaxmem._src.rewrites.remedy import Goal, Proposal, Proposals, Remedy, is_held_outside_loops
from jaxmem._src.rewrites.steps import Rewrite, Stage, Step, Steps
from jaxmem._src.sizes import plural

NAME = "checkpoint-segments"

_MOST_PLACES = 3  # the most source lines that a plan names
_MARGIN = 0.85  # the profile only apportions the estimate, so some room is left
_NEGLIGIBLE = 1 / 8  # of the temporaries: code that keeps less is not cut

# Where to cut, given the share of the residuals that there is room for.
_CHOICES = {
    "fewest": lambda profile, share: profile.within(share * profile.residuals_before[-1]),
    "lowest": lambda profile, share: profile.lowest,
    "two levels": lambda profile, share: profile.two_levels(),
}


def propose(start: Stage, goal: Goal) -> Proposals:
    needs, seen = start.needs, set()
    share = _MARGIN * (goal.nbytes - needs.peak_bytes + needs.temp_bytes) / max(needs.temp_bytes, 1)
    if start.transform.parameters:  # a step holds the indices at which to cut the inlined jaxpr
        kept_bytes = needs.temp_bytes // start.transform.batch
        profile = Profile.of_function(start.once(_inlined), start.transform.parameters, kept_bytes)
        if not (goal.is_only_remedy or profile.is_worth_cutting(profile.lowest)):
            return
        options: list[Any] = [choose(profile, share) for choose in _CHOICES.values()]
    else:  # it may take many gradients, at any depth, so a step names the way to cut them all
        options = [(name, share, int(_NEGLIGIBLE * needs.temp_bytes)) for name in _CHOICES]
    for params in options:
        details = start.once(apply, steps := (Step(NAME, params),)).details
        if details and (key := params if start.transform.parameters else details) not in seen:
            seen.add(key)
            yield Proposal(steps, "too much is live at each cut")


def apply(start: Stage, steps: Steps) -> Rewrite:
    user, device = start.program.user, start.device
    if start.transform.parameters:
        jaxpr, cutting = start.once(_inlined), Cutting(*steps[0].params)
        firsts = [jaxpr.eqns[i] for i in cutting.cuts]
        return _described(segmented(jaxpr, cutting, device), firsts, bool(cutting.groups), user)
    name, share, least_bytes = steps[0].params
    rewriter = Recomputer(user, device, least_bytes, lambda profile: _CHOICES[name](profile, share))
    fn = as_function(rewriter.jaxpr(start.program.jaxpr))
    return _described(fn, rewriter.done, rewriter.has_two_levels, user)


def _inlined(start: Stage) -> Jaxpr:
    return inlined(start.program.jaxpr, start.program.user)


def _described(
    fn: FlatFunction, cuts: Sequence[Equation], has_two_levels: bool, user: UserCode
) -> Rewrite:
    places = [*dict.fromkeys(source.place(user.stack(eqn.source_info.traceback)) for eqn in cuts)]
    where = ", ".join(places[:_MOST_PLACES]) + (" and more" if places[_MOST_PLACES:] else "")
    summary = f"checkpoint {plural(len(cuts), 'segment')}" + ", in two levels" * has_two_levels
    return Rewrite(fn, summary, (f"{summary}, cut at {where}",) if cuts else ())


CHECKPOINT_SEGMENTS = Remedy(NAME, NAME, propose, apply, is_held_outside_loops)
