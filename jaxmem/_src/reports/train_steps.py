"""Read a function that takes its own gradient: what its arguments are for.

The roles come from where each array flows, so they need no knowledge of any library.
"""

import collections
from collections.abc import Iterator, Sequence

from jaxmem._src.calls import reading
from jaxmem._src.calls.arguments import Call
from jaxmem._src.cost.estimate import Computation, Estimate
from jaxmem._src.cost.graph import Value
from jaxmem._src.cost.holders import Holder, Label, total_of
from jaxmem._src.cost.shares import Share
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.avals import elements
from jaxmem._src.planning.problem import Problem

PARAMETERS, OPTIMISER, BATCH = "parameters", "optimiser state", "batch"

_MOST_PATHS = 12


def roles_in(problem: Problem) -> list[str]:
    """Returns the role of each input of a loss or a train step. In other programs all are batch."""
    parameters, count = problem.transform.parameters, len(problem.program.input_avals)
    if is_train_step(problem):
        return roles_of_inputs(problem.needs)
    return [PARAMETERS if i in parameters else BATCH for i in range(count)]


def is_train_step(problem: Problem) -> bool:
    """Whether the program returns its parameters, changed by their gradient.

    A sampler does that too, but it also draws a momentum or a noise for each of them.
    """
    program = problem.program
    if problem.transform.parameters or not reading.holds_backward_pass(program):
        return False
    pairs = zip(program.input_avals, roles_of_inputs(problem.needs), strict=True)
    sizes = [elements(aval) for aval, role in pairs if role == PARAMETERS]
    draws = (found for found in walk.find(program.jaxpr, "random_bits") if not walk.order_of(found))
    return bool(sizes) and {*sizes, sum(sizes)}.isdisjoint(
        elements(found.eqn.outvars[0].aval) for found in draws
    )


def roles_of_inputs(needs: Estimate) -> list[str]:
    """Returns the role of each input: parameters, optimiser state or batch.

    An input that is returned updated is a parameter if the loss reads it, and otherwise optimiser
    state. Any other input belongs to the batch.
    """

    def role(value: Value) -> str:
        if not any(each.is_output for each in _copies(value)):
            return BATCH
        return PARAMETERS if _is_read_by_loss(value, needs.main) else OPTIMISER

    return [*map(role, needs.main.graph.inputs)]


def _copies(value: Value) -> Iterator[Value]:
    """Yields `value`, and the values of its size computed from it outside the derivative."""
    queue, seen, size = [value], {value}, elements(value.aval)
    for each in queue:
        yield each
        for node in each.users:
            if node.origin.backward is None:
                queue += [v for v in node.outputs if v not in seen and elements(v.aval) == size]
                seen.update(node.outputs)


def _is_read_by_loss(value: Value, computation: Computation) -> bool:
    for node in value.users:
        if node.origin.backward is not None:
            return True
        if node.op == "convert_element_type" and _is_read_by_loss(node.outputs[0], computation):
            return True
        for inner in computation.inner.get(node, ())[:1]:  # a loop over batches
            inputs = zip(reversed(node.inputs), reversed(inner.graph.inputs), strict=False)
            if any(outer is value and _is_read_by_loss(own, inner) for outer, own in inputs):
                return True
    return False


def split_peak(
    call: Call, needs: Estimate, shares: Sequence[Share], peak: int
) -> tuple[Holder, ...]:
    """Splits the peak into parameters, optimiser state, batch, residuals and the rest."""
    used, paths = set(needs.arguments), call.argument_paths()
    members: dict[str, list[tuple[str, Value]]] = collections.defaultdict(list)
    inputs = zip(paths, needs.main.graph.inputs, roles_of_inputs(needs), strict=False)
    for path, value, role in inputs:
        if value in used:
            members[role].append((path, value))
    holders = [_role(role, members[role]) for role in (PARAMETERS, OPTIMISER, BATCH)]
    kept = sum(share.nbytes for share in shares if share.is_residual)
    kept = min(kept, max(peak - total_of(holders), 0))
    holders.append(Holder(kept, Label("residuals", "kept for the backward pass")))
    rest = max(peak - total_of(holders), 0)
    return *holders, Holder(rest, Label("the rest", "gradients, results and work in progress"))


def _role(role: str, members: list[tuple[str, Value]]) -> Holder:
    members = sorted(members, key=lambda member: -member[1].nbytes)
    parts = [Holder(v.nbytes, Label(path, avals.describe(v.aval))) for path, v in members]
    if rest := parts[_MOST_PATHS:]:
        nbytes = sum(part.bytes for part in rest)
        parts[_MOST_PATHS:] = [Holder(nbytes, Label("more arrays"), count=len(rest))]
    label = Label(role, ", ".join(_shared_paths([path for path, _ in members])))
    return Holder(sum(part.bytes for part in parts), label, count=len(members), parts=tuple(parts))


def _shared_paths(paths: Sequence[str]) -> list[str]:
    """For each argument, as much of the pytree path as its arrays have in common."""
    common: dict[str, list[str]] = {}
    for path in paths:
        steps = path.replace("[", "\0[").replace(".", "\0.").split("\0")
        known = common.setdefault(steps[0], steps)
        same = [a == b for a, b in zip(known, steps, strict=False)]
        common[steps[0]] = known[: [*same, False].index(False)]
    return ["".join(steps) for steps in common.values()]
