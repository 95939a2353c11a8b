"""Choose how to compute a gradient within a budget, and hold the choice against XLA's figure."""

import contextlib
import dataclasses
from collections.abc import Sequence

from jaxmem._src.calls.arguments import Call
from jaxmem._src.calls.transforms import Objective
from jaxmem._src.cost import holders
from jaxmem._src.errors import BudgetError, JaxmemError, is_strict
from jaxmem._src.jaxprs import source, walk
from jaxmem._src.planning.search import Search
from jaxmem._src.rewrites.remedy import Baseline, Candidate
from jaxmem._src.rewrites.roll_loop import remedy
from jaxmem._src.sizes import format_budget, format_size

# An estimate that is over the budget by less than this may be wrong, so XLA is asked.
_NEAR_MISS = 1.5
# With no budget given, an estimate this far below the default is trusted without compiling.
_FAR_BELOW = 8


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `shrink` does to a function for one shape of its arguments. Print it.

    Attributes:
      remedies: the names of those applied. Empty if the function is unchanged.
      peak_bytes: the peak of the gradient under this plan.
      confirmed: whether `peak_bytes` is XLA's own figure, and not an estimate.
      plain_peak_bytes: the peak as written, or None if that has no gradient or was too long to
        look at.
      relative_time: the predicted time, over that of the gradient as written.
      changes: what was done, in the user's own lines.
      notes: what could not be done, and why.
    """

    name: str
    remedies: tuple[str, ...]
    peak_bytes: int
    confirmed: bool
    budget_bytes: int
    plain_peak_bytes: int | None
    relative_time: float | None
    changes: tuple[str, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        figure = f"{format_size(self.peak_bytes)} ({'by XLA' if self.confirmed else 'estimated'})"
        if not self.remedies:
            figure += " as written"
        elif self.plain_peak_bytes is not None:
            figure += f", down from {format_size(self.plain_peak_bytes)}"
        budget = format_size(self.budget_bytes)
        headline = f"{self.name}: the gradient needs {figure}. It fits the {budget} budget."
        return "\n  ".join([headline, *self.changes, *self.notes])


def starting_point(
    call: Call, objective: Objective, budget: int | None, remedies: Sequence[str] | None
) -> Baseline:
    """The function as written or, if a long Python loop in it is bound to be rolled, after that.

    Tracing the gradient of such a loop would take a good part of the time that rolling saves.
    """
    program, tally = objective.program, walk.Tally()
    may_roll = remedies is None or remedy.NAME in remedies
    if may_roll and remedy.is_long(program):
        # Whatever goes wrong here goes wrong again below, where it is explained.
        with contextlib.suppress(JaxmemError if is_strict() else Exception):
            for rolled in remedy.candidates(Baseline(objective, None, [])):
                is_shorter = 2 * tally(rolled.gradient) < tally(program.jaxpr)
                is_needed = budget is None or rolled.estimate.peak_bytes > _NEAR_MISS * budget
                if is_shorter and is_needed and not walk.holds_tracers(rolled.gradient):
                    return Baseline(objective, None, []).after(rolled)
    return Baseline.of(call, objective)


def choose(search: Search, is_default: bool) -> tuple[Plan, Candidate]:
    """Raises BudgetError if nothing fits.

    Args:
      is_default: whether the user gave no budget, and so wants every cheap saving.
    """

    def holds(candidate: Candidate) -> bool:
        if not (is_default and _FAR_BELOW * candidate.estimate.peak_bytes < search.budget):
            search.confirm(candidate)
        return search.fits(candidate)

    plain = search.baseline.plain
    plain_fits = plain is not None and _is_close(search, plain) and holds(plain)
    if is_default or not plain_fits:
        search.extend()
        while best := search.best():
            if holds(best):
                return _plan(search, best), best
            search.extend()
    if plain is not None and plain_fits:
        return _plan(search, plain), plain
    return _last_resort(search)


def _is_close(search: Search, candidate: Candidate) -> bool:
    return min(candidate.estimate.peak_bytes, search.peak(candidate)) <= _NEAR_MISS * search.budget


def _last_resort(search: Search) -> tuple[Plan, Candidate]:
    """By the estimates nothing fits. XLA has the last word on the close ones and the smallest."""
    plain = search.baseline.plain
    known = [*([plain] if plain else []), *search.candidates]
    if not known:
        raise _no_gradient(search)
    smallest = min(known, key=lambda candidate: candidate.estimate.peak_bytes)
    for candidate in sorted(known, key=lambda candidate: candidate.estimate.seconds):
        if candidate is smallest or _is_close(search, candidate):
            search.confirm(candidate)
            if search.fits(candidate):
                return _plan(search, candidate), candidate
    raise _over_budget(search, min(search.confirmed or known, key=search.peak))


def _plan(search: Search, chosen: Candidate) -> Plan:
    plain = search.baseline.plain
    return Plan(
        name=search.baseline.objective.program.name,
        remedies=chosen.remedies,
        peak_bytes=search.whole_peak(chosen),
        confirmed=chosen in search.confirmed,
        budget_bytes=search.allowance.total,
        plain_peak_bytes=None if plain is None or plain.remedies else search.whole_peak(plain),
        relative_time=search.relative_time(chosen),
        changes=chosen.details,
        notes=(*_notes(search, chosen.remedies), *filter(None, [chosen.risk])),
    )


def _notes(search: Search, remedies: Sequence[str] = ()) -> tuple[str, ...]:
    """The obstacles to these remedies, or to all if none is given."""
    return tuple(
        f"{obstacle.summary}: {obstacle.reason}"
        for obstacle in search.obstacles
        if not remedies or obstacle.remedy in remedies
    )


def _over_budget(search: Search, smallest: Candidate) -> BudgetError:
    program, allowance = search.baseline.objective.program, search.allowance
    subject, least = allowance.subject or "gradient", search.whole_peak(smallest)
    lines = [
        f"The {subject} of {program.name} does not fit in {format_size(allowance.total)}. The "
        f"least that it can be brought to is {format_size(least)} ({smallest.summary}), held by:"
    ]
    for holder in allowance.holders(holders.find_holders(smallest.estimate, program))[:3]:
        place = f"{holder.stack[0]}  " if holder.stack else ""
        site = f'site "{holder.site}"  ' if holder.site else ""
        lines.append(f"  {format_size(holder.bytes):>8}  {place}{site}{holder.label}")
    lines += _notes(search)
    if program.automatic_devices > 1 and not any(program.shardings):
        lines.append(
            "Under jax.jit, how automatic axes are sharded is hidden, so this is for one device "
            "doing it all. Call .plan(*args) with the sharded arrays first."
        )
    lines.append(f'Raise the budget to "{format_budget(least)}", or make these smaller.')
    return BudgetError("\n".join(lines), allowance.total, least)


def _no_gradient(search: Search) -> JaxmemError:
    program = search.baseline.objective.program
    loop = search.baseline.irreversible[0].stack(program.user)
    lines = [
        f"{program.name} has no gradient, because reverse mode cannot pass through this loop of "
        f"unknown length:{source.quote(loop)}",
        *_notes(search),
        "Write it as a jax.lax.scan or jax.lax.fori_loop with a fixed number of steps.",
    ]
    return JaxmemError("\n".join(lines))
