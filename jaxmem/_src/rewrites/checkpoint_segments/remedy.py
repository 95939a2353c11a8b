"""Propose as few cuts as the budget allows, then those with the lowest peak, then two levels."""

import itertools
from collections.abc import Sequence
from typing import Any

from jaxmem._src.compat import Equation, FlatFunction, Jaxpr
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.jaxprs.inlining import inlined
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.rewrites import keeping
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
        profile = start.once(_profile)
        if not (goal.is_only_remedy or profile.is_worth_cutting(profile.lowest)):
            return
        options: list[Any] = [(*choose(profile, share), 0) for choose in _CHOICES.values()]
    else:  # it may take many gradients, at any depth, so a step names the way to cut them all
        options = [(name, share, int(_NEGLIGIBLE * needs.temp_bytes), 0) for name in _CHOICES]
    for params in options:
        details = start.once(apply, steps := (Step(NAME, params),)).details
        if details and (key := params if start.transform.parameters else details) not in seen:
            seen.add(key)
            yield Proposal(steps, "too much is live at each cut")


def relax(start: Stage, steps: Steps, needs: Estimate, spare: int) -> Steps | None:
    """Takes the cuts with the lowest peak, and fills the room with their dearest results."""
    *params, room = steps[0].params
    if room or not (dear := keeping.dear_inside(start.program.jaxpr.eqns)):
        return None
    if not start.transform.parameters:
        return None if params[0] == "two levels" else (Step(NAME, (*params, spare)),)
    profile, cutting = start.once(_profile), Cutting(*params)
    room = int(spare // start.transform.batch + profile.saving_over(cutting))
    # All the segments are then recomputed, which pays only if much of the dear work is kept.
    is_worth_it = not cutting.groups and 2 * room >= sum(map(avals.bytes_made, dear))
    return (Step(NAME, (*profile.lowest, room)),) if is_worth_it else None


def apply(start: Stage, steps: Steps) -> Rewrite:
    """The last parameter of a step is the bytes that it has for results that are dear."""
    user, device, (*params, room) = start.program.user, start.device, steps[0].params
    if start.transform.parameters:
        jaxpr, cutting = start.once(_inlined), Cutting(*params)
        bounds = itertools.pairwise([0, *cutting.cuts])
        dear = [keeping.dear_inside(jaxpr.eqns[i:j]) if room else [] for i, j in bounds]
        keeps = keeping.dearest([[(eqn, 1) for eqn in own] for own in dear], room, device)
        kept = sum(keep.has(eqn) for keep, own in zip(keeps, dear, strict=True) for eqn in own)
        fn, firsts = segmented(jaxpr, cutting, keeps, device), [jaxpr.eqns[i] for i in cutting.cuts]
        how = (
            ", in two levels"
            if cutting.groups
            else keeping.in_words(kept, [*itertools.chain(*dear)])
        )
        return _described(fn, firsts, how, user)
    name, share, least_bytes = params
    done = Recomputer(user, device, least_bytes, lambda each: _CHOICES[name](each, share), room)
    fn = as_function(done.jaxpr(start.program.jaxpr))
    how = ", in two levels" if done.has_two_levels else keeping.in_words(done.kept, done.dear)
    return _described(fn, done.done, how, user)


def _inlined(start: Stage) -> Jaxpr:
    return inlined(start.program.jaxpr, start.program.user)


def _profile(start: Stage) -> Profile:
    kept_bytes = start.needs.temp_bytes // start.transform.batch
    return Profile.of_function(start.once(_inlined), start.transform.parameters, kept_bytes)


def _described(fn: FlatFunction, cuts: Sequence[Equation], how: str, user: UserCode) -> Rewrite:
    places = [*dict.fromkeys(walk.place_of(eqn, user) for eqn in cuts)]
    where = ", ".join(places[:_MOST_PLACES]) + (" and more" if places[_MOST_PLACES:] else "")
    summary = f"checkpoint {plural(len(cuts), 'segment')}{how}"
    return Rewrite(fn, summary, (f"{summary}, cut at {where}",) if cuts else ())


CHECKPOINT_SEGMENTS = Remedy(NAME, NAME, propose, apply, is_held_outside_loops, relax=relax)
