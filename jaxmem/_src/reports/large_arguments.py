"""Say what would help if the arguments alone are over the budget, where no rewrite can."""

import collections
import math
from collections.abc import Iterator

from jaxmem._src.compat import Aval
from jaxmem._src.cost.graph import Value
from jaxmem._src.jaxprs import avals
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports import train_steps
from jaxmem._src.reports.contents import Finding
from jaxmem._src.reports.train_steps import OPTIMISER, PARAMETERS
from jaxmem._src.sizes import format_size

_FOR_THE_STATE = 3 / 4  # of each device's budget, so that some is left for the work
_WORTH_SAYING = 0.95


def over_budget(problem: Problem) -> Finding | None:
    if not problem.is_runnable or problem.program.automatic_devices > 1:
        return None
    needs, names = problem.needs, problem.program.input_names
    if (total := sum(value.nbytes for value in needs.arguments)) <= problem.budget:
        return None
    roles, used = train_steps.roles_in(problem), set(needs.arguments)
    members, sizes = collections.defaultdict[str, list[Value]](list), collections.Counter[str]()
    for value, role, name in zip(needs.main.graph.inputs, roles, names, strict=False):
        if value in used:
            members[role].append(value)
            sizes[name] += value.nbytes
    parts = ", ".join(
        f"{name} {format_size(n)}" for name, n in sizes.most_common(3) if 20 * n > total
    )
    lines = [
        f"The arguments alone take {format_size(total)} ({parts}). No rewrite makes them smaller."
    ]
    gradients = sum(value.nbytes for value in members[PARAMETERS])
    held = total + gradients
    if gradients:
        lines[0] += f" With the gradients, that is {format_size(held)}."
    lines[0] += " Counted from the shapes, it would be:"
    cures = _cures(held, members, max(problem.budget, 1))
    lines += [f"{format_size(n):>9}  {how}" for n, how in cures if n < _WORTH_SAYING * held]
    if not problem.transform.parameters and gradients and needs.output_bytes > total / 20:
        lines.append(
            f"The results add {format_size(needs.output_bytes)}, unless the state is donated."
        )
    return Finding("large-arguments", "\n".join(lines), total)


def _cures(held: int, members: dict[str, list[Value]], budget: int) -> Iterator[tuple[int, str]]:
    devices = 2 ** math.ceil(math.log2(held / (_FOR_THE_STATE * budget)))
    yield held // devices, f"on each device, if they are sharded over {devices:,}"
    state = [value for value in members[OPTIMISER] if avals.is_inexact(value.aval)]
    others = held - sum(value.nbytes for value in state)
    narrow = sum(v.nbytes * 2 // max(v.aval.dtype.itemsize, 2) for v in state)
    yield others + narrow, "with the optimiser's state in 16 bits"
    factored = sum(_factored_bytes(value.aval) for value in members[PARAMETERS])
    yield others + factored, "with a factored state and no momentum, as in optax.adafactor"


def _factored_bytes(parameter: Aval) -> int:
    """A factored second moment has one array without each of the two longest axes."""
    longest, nbytes = sorted(parameter.shape)[-2:], avals.nbytes(parameter)
    return sum(nbytes // max(n, 1) for n in longest) if len(longest) == 2 else nbytes
