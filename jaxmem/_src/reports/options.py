"""The candidates of a search, as advice that a person can type."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jaxmem._src.planning import measuring, ranking
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.search import Search
from jaxmem._src.reports.contents import Option
from jaxmem._src.reports.spelling import Spelling
from jaxmem._src.rewrites.forward_mode.remedy import chunk_of
from jaxmem._src.rewrites.remedy import Role
from jaxmem._src.sizes import format_budget, parse_size

_MARGIN = 1.2  # a suggested budget is this many times the peak, in case XLA's figure is higher
_A_LITTLE = 0.8  # an option that leaves more than this share of the peak "does not help"


def advise(search: Search, spelling: Spelling, confirm: bool | None = None) -> list[Option]:
    """Returns the options: the recommended one, then others that help, then those that do not."""
    problem = search.problem
    search.survey()
    best = search.find(_is_to_be_confirmed(problem, confirm))
    if best is None and confirm is not False and problem.unchanged_peak > problem.budget:
        # Before saying that nothing fits, compile the nearest miss: its estimate may be too high.
        near = filter(problem.is_near, search.candidates)
        if nearest := min(near, key=lambda each: each.peak_bytes, default=None):
            nearest.confirm()
        best = search.best()
    favourite = best or (problem.unchanged if problem.fits_unchanged(False) else None)
    timed, note = measuring.race(problem, favourite) if spelling.measure and favourite else ([], "")
    shown, best = (timed, timed[0]) if timed else (_worth_showing(search, best), best)
    options = [_option(problem, each, each is best, spelling) for each in shown]
    options += [Option((), "measure the times", why_not=note)] if note and not timed else []
    options += [Option((o.remedy,), o.summary, why_not=o.reason) for o in search.obstacles]
    options += [*_by_hand(problem, search.candidates, confirm)][:1]
    return in_order(options)


def in_order(options: Sequence[Option]) -> list[Option]:
    return sorted(options, key=lambda option: (not option.recommended, option.why_not is not None))


def holds(problem: Problem, candidate: Candidate, confirm: bool | None) -> bool:
    """Whether the candidate fits by the estimate, and by XLA too where that matters."""
    is_asked = _is_to_be_confirmed(problem, confirm)
    return problem.fits(candidate) and problem.fits(candidate, is_asked)


def fits_as_changed(changed: Problem, confirm: bool | None) -> bool:
    """As `holds`, for a program that has been traced again with a cure by hand."""
    return changed.fits(changed.unchanged) and changed.fits(changed.unchanged, confirm is not False)


def _is_to_be_confirmed(problem: Problem, confirm: bool | None) -> bool:
    """Whether a cure is needed and may be compiled, or the verdict on a card is XLA's already."""
    is_on_card = problem.device.is_accelerator
    is_needed = problem.unchanged_peak > problem.budget and confirm is not False
    has_verdict = problem.is_runnable and problem.unchanged.has_verdict
    return is_needed or (has_verdict and (is_on_card or problem.unchanged.needs_compiler))


def of_candidate(problem: Problem, candidate: Candidate, **fields: Any) -> Option:
    """Returns an option with the candidate's figures and words, except for the given `fields`."""
    time = ranking.relative_time(problem, candidate)
    option = Option(
        candidate.rewrite.remedies,
        candidate.rewrite.summary,
        problem.whole_peak(candidate),
        time and float(f"{time:.3g}"),
        confirmed=candidate.has_verdict,
        seconds=candidate.timing and candidate.timing.seconds,
    )
    return dataclasses.replace(option, **fields)


def _by_hand(
    problem: Problem, candidates: Sequence[Candidate], confirm: bool | None
) -> Iterator[Option]:
    for each in sorted(candidates, key=lambda each: each.estimate.seconds):
        helps = problem.unchanged_peak > problem.budget or ranking.saves_much(problem, each)
        if each.rewrite.by_hand and helps and holds(problem, each, confirm):
            summary = f"without jaxmem: {each.rewrite.summary.partition(' (')[0]}"
            yield of_candidate(
                problem, each, remedies=(), summary=summary, how=each.rewrite.by_hand
            )


def _worth_showing(search: Search, best: Candidate | None) -> list[Candidate]:
    """Returns the candidates to list: each remedy's best or smallest, if it is usual or helps.

    A usual remedy that always compares several proposals also shows its first, the obvious one.
    Of the candidates that have been sped up, only the best is shown.
    """
    problem, shown = search.problem, {best}
    usual = {(remedy.name,): remedy for remedy in problem.remedies if remedy.is_usual}
    speeding = {remedy.name for remedy in problem.remedies if remedy.role is Role.SPEEDS}
    kinds = collections.defaultdict(list)
    for each in search.candidates:
        if speeding.isdisjoint(each.rewrite.remedies):
            kinds[
                each.rewrite.remedies, bool(chunk_of(each.rewrite)), bool(each.rewrite.micro_batch)
            ].append(each)
    for (remedies, _, accumulates), own in kinds.items():
        smallest = min(own, key=lambda each: each.peak_bytes)
        if accumulates and (fitting := [*filter(problem.fits, own)]):
            smallest = min(fitting, key=lambda each: each.estimate.seconds)
        is_notable = ranking.saves_much(problem, smallest) and (not best or problem.fits(smallest))
        if is_notable or remedies in usual:
            shown.add(best if best in own else smallest)
        if remedies in usual and usual[remedies].always_compared > 1:
            shown.add(own[0])
    return [candidate for candidate in search.candidates if candidate in shown]


def _option(problem: Problem, candidate: Candidate, is_best: bool, spelling: Spelling) -> Option:
    peak, rewrite = problem.whole_peak(candidate), candidate.rewrite
    was_over, fits = problem.unchanged_peak > problem.budget, problem.fits(candidate)
    if not rewrite.steps:
        return of_candidate(problem, candidate)
    why_not, savings = None, (ranking.saves_much, ranking.saves_compiling, ranking.saves_time)
    helps = candidate.timing or any(saves(problem, candidate) for saves in savings)
    if not helps and not (was_over and fits):
        saves = peak < _A_LITTLE * problem.whole_peak(problem.unchanged)
        why_not = "saves little" if saves else "does not help"
        why_not += f": {candidate.weakness}" if candidate.weakness else ""
    elif not fits:
        why_not = "still over the budget"

    count, chunk = problem.transform.parameter_count(problem.program), chunk_of(rewrite)
    # Forward mode with no fallback is offered as `jaxmem.forward_mode`. If it is the recommended
    # last resort, we offer `shrink` instead, which checks that the result is finite.
    is_plain = rewrite.risk and not (is_best and candidate.is_last_resort)
    if chunk and is_plain and (own_way := spelling.forward_mode(chunk, count)):
        how = own_way
    elif is_best and not is_plain:
        budget = format_budget(problem.allowance.total, round_up=False)
        if parse_size(budget, lambda: 0) < peak:  # rounding it has made it too small
            budget = str(problem.allowance.total)
        how = spelling.shrink(budget if was_over or candidate.timing else None, None)
    else:
        how = spelling.shrink(format_budget(_MARGIN * peak), rewrite.remedies)
    return of_candidate(
        problem,
        candidate,
        recommended=is_best,
        how=how,
        why_not=why_not,
        reasons=rewrite.reasons * is_best,
    )
