"""The one list of cures for a call. A report and a refusal are both views of it."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxmem._src.cost.holders import Holder
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports import by_hand, jacobians, options
from jaxmem._src.reports.contents import Finding, Option
from jaxmem._src.reports.donation import Donation
from jaxmem._src.reports.spelling import Spelling


class Cures(NamedTuple):
    """What has been tried on the call, and the findings that came of trying."""

    options: list[Option]
    findings: list[Finding]


def beside(
    rewrites: Sequence[Option],
    problem: Problem,
    holders: Sequence[Holder],
    spelling: Spelling,
    confirm: bool | None,
) -> Cures:
    """Adds to the options of `shrink` those that take a change in the user's own code."""
    if not problem.is_runnable:
        return Cures([*rewrites], [])
    is_over, own = problem.unchanged_peak > problem.budget, []
    modes = jacobians.in_wrong_mode(problem)
    donation = Donation.find(problem)
    if is_over:
        own += [jacobians.in_other_mode(problem, spelling, confirm)] if modes else []
        own = [*_each_once([*own, *by_hand.cures(problem, holders, confirm)])]
        is_needed = not any(each and each.fits for each in (*rewrites, *own))
        own.insert(0, donation.cure(spelling, confirm, is_needed) if donation else None)
    found = [*rewrites, *filter(None, own)]
    if not any(each.recommended for each in found) and any(own):
        found[len(rewrites)] = dataclasses.replace(found[len(rewrites)], recommended=True)
    findings = [*modes, *([donation.finding(spelling)] if donation else [])]
    return Cures(options.in_order(found), findings)


def _each_once(found: Sequence[Option | None]) -> Iterable[Option | None]:
    """Leaves out a cure with the figure of an earlier one, which is likely the same."""
    return reversed({each.peak_bytes: each for each in reversed(found) if each}.values())
