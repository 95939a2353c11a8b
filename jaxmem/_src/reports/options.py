"""The candidates of a search, as advice that a person can type."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxmem._src.errors import JaxmemError
from jaxmem._src.planning import choice, measuring, ranking
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.search import Search
from jaxmem._src.reports.contents import Option
from jaxmem._src.reports.spelling import Spelling
from jaxmem._src.rewrites.forward_mode.remedy import chunk_of
from jaxmem._src.rewrites.registry import remedies_named
from jaxmem._src.rewrites.remedy import Role
from jaxmem._src.sizes import format_budget, parse_size

_MARGIN = 1.2  # a suggested budget is this many times the peak, in case XLA's figure is higher
_A_LITTLE = 0.8  # an option that leaves more than this share of the peak "does not help"


def advise(
    search: Search, spelling: Spelling, confirm: bool | None = None, only_best: bool = False
) -> list[Option]:
    """Returns the options: the recommended one, then others that help, then those that do not.

    Each line of `shrink` is planned as it would be if it were typed, and has that plan's figures.
    """
    problem = search.problem
    search.survey()
    best = search.find(_is_to_be_confirmed(problem, confirm))
    smallest = None
    if best is None and confirm is not False and problem.unchanged_peak > problem.budget:
        with contextlib.suppress(JaxmemError):  # the obstacles say why there is no gradient
            if not (best := _chosen_by_shrink(problem, True)):
                smallest = choice.least(problem)[1]
        search.candidates += [best] if best and best not in search.known() else []
    favourite = best or (problem.unchanged if problem.fits_unchanged(False) else None)
    timed, note = measuring.race(problem, favourite) if spelling.measure and favourite else ([], "")
    shown, best = (timed, timed[0]) if timed else (_worth_showing(search, best), best)
    if smallest:  # no figure may be below the least, which a refusal names
        larger = (c for c in shown if c.rewrite.remedies != smallest.rewrite.remedies)
        shown = [c for c in larger if c.peak_bytes >= smallest.peak_bytes]
        shown[:0] = [smallest] * bool(smallest.rewrite.steps)
    shown = [each for each in shown if each is best or not (only_best and problem.fits(each))]
    options = [_option(problem, each, each is best, spelling, confirm) for each in shown]
    options = [*{each.how or id(each): each for each in reversed(options)}.values()][::-1]
    options += [Option((), "measure the times", why_not=note)] if note and not timed else []
    enabled = best.rewrite.remedies[1:] if best else ()  # by the remedy that comes before them
    obstacles = (each for each in search.obstacles if each.remedy not in enabled)
    options += [Option((o.remedy,), o.summary, why_not=o.reason) for o in obstacles]
    options += itertools.islice(
        _by_hand(problem, search.candidates, confirm), 0 if only_best else 1
    )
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


def by_hand(changed: Problem, summary: str, how: str, before: Problem | None = None) -> Option:
    """Returns the option of a change in the user's code. With `before`, its time is predicted."""
    fields: dict[str, Any] = {"summary": f"without jaxmem: {summary}", "how": how}
    fields |= {} if before else {"relative_time": None}
    return of_candidate(before or changed, changed.unchanged, **fields)


def shrinking(problem: Problem, spelling: Spelling, confirm: bool | None) -> Option | None:
    """Returns the option of `shrink` with the problem's budget, or None if that is refused."""
    if not (chosen := _chosen_by_shrink(problem, confirm)):
        return None
    return _option(problem, chosen, True, spelling, confirm, is_recommended=False)


def _chosen_by_shrink(problem: Problem, confirm: bool | None) -> Candidate | None:
    with contextlib.suppress(JaxmemError):
        if confirm is not False:
            return choice.best_that_fits(problem)[1]
        return chosen if problem.fits(chosen := choice.choose(problem, False)[1]) else None
    return None


def _as_typed(
    problem: Problem, budgets: Sequence[str | None], names: Sequence[str], confirm: bool | None
) -> tuple[str | None, Candidate] | None:
    """Returns the first of the budgets that `shrink` meets with these remedies, and its choice."""
    for budget in budgets:
        total = problem.device.budget_bytes(budget)
        typed = problem.changing(
            allowance=dataclasses.replace(problem.allowance, total=total),
            remedies=remedies_named(names) if names else problem.remedies,
            saves_anyway=budget is None,
        )
        if (chosen := _chosen_by_shrink(typed, confirm)) and chosen.rewrite.steps:
            return budget, chosen
    return None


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


def _why_not(problem: Problem, candidate: Candidate) -> str | None:
    was_over, fits = problem.unchanged_peak > problem.budget, problem.fits(candidate)
    savings = ranking.saves_much, ranking.saves_compiling, ranking.saves_time
    if candidate.timing or (was_over and fits) or any(f(problem, candidate) for f in savings):
        return None if fits else "still over the budget"
    saves = problem.whole_peak(candidate) < _A_LITTLE * problem.whole_peak(problem.unchanged)
    words = "saves little" if saves else "does not help", candidate.weakness
    return ": ".join(filter(None, words))


def _option(
    problem: Problem,
    candidate: Candidate,
    is_best: bool,
    spelling: Spelling,
    confirm: bool | None,
    is_recommended: bool = True,
) -> Option:
    if not candidate.rewrite.steps:
        return of_candidate(problem, candidate)
    if why_not := _why_not(problem, candidate):
        return of_candidate(problem, candidate, why_not=why_not)
    how, candidate = _line_for(problem, candidate, is_best, spelling, confirm)
    return of_candidate(
        problem,
        candidate,
        recommended=is_best and is_recommended and how is not None,
        how=how,
        why_not=_why_not(problem, candidate) if how else "XLA's figure for it is over the budget",
        reasons=candidate.rewrite.reasons * is_best,
    )


def _line_for(
    problem: Problem, candidate: Candidate, is_best: bool, spelling: Spelling, confirm: bool | None
) -> tuple[str | None, Candidate]:
    """Returns the line to type for a candidate, if it holds, and the candidate that it gives."""
    rewrite, total = candidate.rewrite, problem.allowance.total
    count, chunk = problem.transform.parameter_count(problem.program), chunk_of(rewrite)
    # Forward mode with no fallback is offered as `jaxmem.forward_mode`. If it is the recommended
    # last resort, we offer `shrink` instead, which checks that the result is finite.
    is_plain = rewrite.risk and not (is_best and candidate.is_last_resort)
    if chunk and is_plain and (own_way := spelling.forward_mode(chunk, count)):
        return own_way if problem.fits(candidate, confirm is not False) else None, candidate
    names, peak = (
        () if is_best and not is_plain else rewrite.remedies,
        problem.whole_peak(candidate),
    )
    rounded = [format_budget(total, round_up=False)]
    budgets: list[str | None] = [*rounded * (parse_size(rounded[0], int) >= peak), str(total)]
    if names and _MARGIN * peak < total:
        budgets.insert(0, format_budget(_MARGIN * peak))
    elif not names and problem.unchanged_peak <= problem.budget and not candidate.timing:
        budgets.insert(0, None)
    if candidate.timing:
        return spelling.shrink(budgets[0], names or None), candidate
    typed = _as_typed(problem, budgets, names, confirm)
    return (spelling.shrink(typed[0], names or None), typed[1]) if typed else (None, candidate)
