"""Find attention whose scores hold much of the memory, and name the kernel that stores none."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.calls import tracing
from jaxmem._src.cost import holders
from jaxmem._src.cost.estimate import Computation
from jaxmem._src.cost.graph import Node
from jaxmem._src.errors import JaxmemError
from jaxmem._src.hooks import Hook
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.avals import elements
from jaxmem._src.jaxprs.source import place
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports import options
from jaxmem._src.reports.contents import Finding, Option
from jaxmem._src.reports.report import Report
from jaxmem._src.sizes import format_size

_LINE = 'jax.nn.dot_product_attention(q, k, v, implementation="cudnn")'
_MUCH = 0.2  # of the peak
_WIDEST_HEAD = 256  # that cuDNN takes


def with_fused_kernel(report: Report, problem: Problem, confirm: bool | None) -> Report:
    """Returns the report with a finding on attention's scores, if they hold much of the peak."""
    products = {
        elements(node.outputs[0].aval): (node, trail) for node, trail in _scores(problem.needs.main)
    }
    shares = problem.unchanged.shares() if products else []
    held = sum(share.nbytes for share in shares if elements(share.value.aval) in products)
    if not held or held < _MUCH * problem.unchanged_peak:
        return report
    stack = holders.stack_of(*products[max(products)], problem.program.user)
    option = _tried(problem, confirm)
    message = (
        f"The scores of the attention at {place(stack)} hold {format_size(held)}. On an "
        f"NVIDIA GPU, with 16-bit floats, a fused kernel never stores them: {_LINE}."
        + " That has not been tried here."
        * (option is None)
    )
    findings = *report.findings, Finding("attention-scores", message, held, stack)
    advice = options.in_order([*report.options, *filter(None, [option])])
    return dataclasses.replace(report, findings=findings, options=tuple(advice))


def _scores(
    code: Computation, trail: tuple[Node, ...] = ()
) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    yield from ((node, trail) for node in code.graph.nodes if _makes_scores(node))
    for node, inner in code.inner.items():
        yield from (found for each in inner for found in _scores(each, (*trail, node)))


def _makes_scores(node: Node) -> bool:
    """Whether it multiplies narrow heads, and the exponentials of that go into another product."""
    if node.op != "dot_general" or node.origin.backward:
        return False
    ((inner, _), (heads, _)), left = (
        node.origin.eqn.params["dimension_numbers"],
        node.origin.eqn.invars[0].aval,
    )
    size = elements(node.outputs[0].aval)
    if not heads or size < 2 * elements(left) or any(left.shape[d] > _WIDEST_HEAD for d in inner):
        return False
    reached = {(node.outputs[0], False): None}
    pending = [*reached]
    for value, is_exponential in pending:
        for user in value.users:
            if user.op == "dot_general" and is_exponential:
                return True
            made = ((v, is_exponential or user.op == "exp") for v in user.outputs)
            new = [key for key in made if elements(key[0].aval) == size and key not in reached]
            reached |= dict.fromkeys(new)
            pending += new
    return False


def _tried(problem: Problem, confirm: bool | None) -> Option | None:
    """Traces the call again with cuDNN's kernel in JAX's function. That needs the card itself."""
    device, call = problem.device, problem.call
    if not (call and device.is_present and "cuda" in device.platforms):
        return None

    def fused(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"implementation": "cudnn"})

    # cuDNN refuses some types and shapes, and the function may not use JAX's attention at all.
    with contextlib.suppress(JaxmemError):
        with Hook(jax.nn, "dot_product_attention").around(fused), compat.tracing_anew():
            changed = problem.with_program(tracing.trace(call, problem.program.user))
        if walk.Tally()(changed.program.jaxpr) != walk.Tally()(problem.program.jaxpr):
            why_not = None if options.fits_as_changed(changed, confirm) else "still over the budget"
            fields = {
                "summary": "without jaxmem: fused attention",
                "how": _LINE,
                "why_not": why_not,
            }
            return options.of_candidate(problem, changed.unchanged, relative_time=None, **fields)
    return None
