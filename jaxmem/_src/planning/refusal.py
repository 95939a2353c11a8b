"""What to tell a user when no plan fits."""

from collections.abc import Sequence

from jaxmem._src.cost.holders import Titles, find_holders
from jaxmem._src.errors import BudgetError, JaxmemError
from jaxmem._src.jaxprs import source
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.search import Search
from jaxmem._src.sizes import format_budget, format_need, format_size


class NoGradient(JaxmemError):
    """Reverse mode cannot pass through a loop, and no rewrite changes that."""


def obstacles(search: Search, remedies: Sequence[str] = ()) -> tuple[str, ...]:
    """Returns a line for each obstacle that these remedies met. With none given, all count."""
    return tuple(
        f"{obstacle.summary}: {obstacle.reason}"
        for obstacle in search.obstacles
        if not remedies or obstacle.remedy in remedies
    )


def over_budget(search: Search, smallest: Candidate) -> BudgetError:
    problem = search.problem
    program, allowance, least = problem.program, problem.allowance, problem.whole_peak(smallest)
    whole = allowance.purpose or ("gradient" if problem.transform.parameters else None)
    subject = f"The {whole} of" if whole else "One call of"
    lines = [
        f"{subject} {program.name} does not fit in {format_size(allowance.total)}. The least that "
        f"it can be brought to is {format_need(least, allowance.total)} "
        f"({smallest.rewrite.summary}), held by:"
    ]
    holders = find_holders(
        smallest.estimate, smallest.shares(), smallest.peak_bytes, program, Titles()
    )
    for holder in allowance.holders(holders)[:3]:
        place = f"{holder.stack[0]}  " if holder.stack else ""
        site = f'site "{holder.site}"  ' if holder.site else ""
        lines.append(f"  {format_size(holder.bytes):>8}  {place}{site}{holder.label}")
    lines += [
        *obstacles(search),
        *filter(None, [smallest.caveat(), problem.device.why_budget(allowance.total)]),
    ]
    lines.append(f'Raise the budget to "{format_budget(least)}", or make these smaller.')
    return BudgetError("\n".join(lines), allowance.total, least)


def no_gradient(search: Search) -> NoGradient:
    program = search.problem.program
    loop = search.problem.start.irreversible_loops[0].stack(program.user)
    lines = [
        f"{program.name} has no gradient, because reverse mode cannot pass through this loop of "
        f"unknown length:{source.quote(loop)}",
        *obstacles(search),
        "Write it as a jax.lax.scan or jax.lax.fori_loop with a fixed number of steps.",
    ]
    return NoGradient("\n".join(lines))
