"""Find a `jacrev` that would need much less memory as a `jacfwd`, or the other way round."""

import functools

import jax

from jaxmem._src import compat
from jaxmem._src.calls import arguments, tracing
from jaxmem._src.calls.arguments import Call
from jaxmem._src.compat import PyTree
from jaxmem._src.cost.estimate import estimate
from jaxmem._src.errors import optional
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.evaluate import restricted
from jaxmem._src.jaxprs.source import Stack
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports.contents import Finding
from jaxmem._src.sizes import format_size, plural

_MUCH_SMALLER = 4
_OTHER = {"jacrev": "jacfwd", "jacfwd": "jacrev"}
_PASSES = {"jacrev": ("output", "input"), "jacfwd": ("input", "output")}


def in_wrong_mode(call: Call, problem: Problem) -> list[Finding]:
    """Returns a finding for each Jacobian that would take much less memory in the other mode.

    It traces the call once more, since a jaxpr does not say which functions its Jacobians are of.
    """
    program, found = problem.program, dict[Stack, Finding]()
    if not any(compat.is_part_of_jacobian(eqn) for eqn, _ in walk.equations(program.jaxpr)):
        return []
    is_comparing = False

    def observe(jacobian: compat.JacobianCall) -> None:
        nonlocal is_comparing
        if not is_comparing:
            is_comparing = True
            # JAX raises these where one mode is impossible, as reverse is through a `while_loop`.
            with optional("compare the modes", TypeError, ValueError, NotImplementedError):
                if finding := _compared(jacobian, problem):
                    found.setdefault(finding.stack, finding)
            is_comparing = False

    with compat.observing_jacobians(observe):
        tracing.trace(call)
    return [*found.values()]


def _compared(jacobian: compat.JacobianCall, problem: Problem) -> Finding | None:
    mode, fun, argnums, has_aux, args, kwargs = jacobian
    positions = arguments.as_positions(argnums)
    point = [args[i] for i in positions]
    along = restricted(functools.partial(fun, **kwargs), args, [i % len(args) for i in positions])

    def value(point: PyTree) -> PyTree:
        return along(*point)[0] if has_aux else along(*point)

    sides = {"input": point, "output": jax.eval_shape(value, point)}
    many, few = (
        sum(map(avals.elements, avals.of(jax.tree.leaves(sides[side])))) for side in _PASSES[mode]
    )
    if many < _MUCH_SMALLER * few:
        return None
    jaxprs = [
        compat.make_jaxpr(getattr(jax, each)(value), point)[0] for each in (mode, _OTHER[mode])
    ]
    if walk.find(jaxprs[1], "custom_lin"):  # a `custom_vjp` has no forward mode
        return None
    own, other = (estimate(jaxpr, problem.device).peak_bytes for jaxpr in jaxprs)
    copies = max(map(compat.vmapped_size, jax.tree.leaves(args)))
    if own < _MUCH_SMALLER * other or 5 * copies * own < problem.needs.peak_bytes:
        return None
    name, stack = arguments.name_of(fun), problem.program.user.current_stack()
    message = (
        f"jax.{mode}({name}) makes one pass for each of {plural(many, _PASSES[mode][0])}, all at "
        f"once, which takes {format_size(own)}. It has only {plural(few, _PASSES[mode][1])}: "
        f"jax.{_OTHER[mode]}({name}) gives the same Jacobian in {format_size(other)}."
    )
    return Finding("jacobian-mode", message, copies * own, stack)
