"""Find a Jacobian or a Hessian-vector product that would need less memory in another mode."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import is_users_rule
from jaxmem._src.calls import arguments, tracing
from jaxmem._src.compat import PyTree
from jaxmem._src.cost.estimate import estimate
from jaxmem._src.errors import JaxmemError, optional
from jaxmem._src.hooks import Hook
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.evaluate import restricted
from jaxmem._src.jaxprs.source import Stack
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports import options
from jaxmem._src.reports.contents import Finding, Option
from jaxmem._src.reports.spelling import Spelling
from jaxmem._src.sizes import format_size, plural

_MUCH_SMALLER, _SMALLER = 4, 0.8
_OTHER = {"jacrev": "jacfwd", "jacfwd": "jacrev"}
_PASSES = {"jacrev": ("output", "input"), "jacfwd": ("input", "output")}


def in_wrong_mode(problem: Problem) -> list[Finding]:
    """Returns a finding for each derivative that would take less memory in the other mode.

    It traces the call once more, since a jaxpr does not say which functions its Jacobians are of.
    """
    if problem.call is None or problem.transform.parameters:
        return []
    found, equations = dict[Stack, Finding](), [*walk.equations(problem.program.jaxpr)]
    is_comparing = False

    def observe(call: compat.JacobianCall) -> None:
        nonlocal is_comparing
        if not is_comparing:
            is_comparing, compare = True, _as_jvp if call.mode == "grad" else _compared
            # JAX raises these where one mode is impossible, as reverse is through a `while_loop`.
            with optional("compare the modes", TypeError, ValueError, NotImplementedError):
                if finding := compare(call, problem):
                    found.setdefault(finding.stack, finding)
            is_comparing = False

    has_jacobian = any(compat.is_part_of_jacobian(each.eqn) for each in equations)
    if has_jacobian or any(walk.order_of(each) > 1 for each in equations):
        with compat.observing_jacobians(observe), compat.observing_inner_gradients(observe):
            tracing.trace(problem.call)
    return [*found.values()]


def in_other_mode(problem: Problem, spelling: Spelling, confirm: bool | None) -> Option | None:
    """Traces the call again with its Jacobians in the other mode, and returns that if it fits.

    It reaches the function itself, and those that are made by `jax.jacrev` or `jax.jacfwd` in it.
    """
    call = problem.call
    assert call is not None
    made = compat.transformation_of(call.fn)
    for mode, other in _OTHER.items():
        changed_call, swap = call, functools.partial(_made_by, getattr(jax, other))
        how = f"jax.{other}  # in the place of jax.{mode}"
        if made and made[0] == mode:
            given = {key: made[1][key] for key in ("argnums", "has_aux")}
            changed_call = dataclasses.replace(call, fn=swap(None, made[1]["fun"], **given))
            how = spelling.name.replace(mode, other, 1) if mode in spelling.name else how
        with contextlib.suppress(JaxmemError), Hook(jax, mode).around(swap), compat.tracing_anew():
            program = tracing.trace(changed_call, problem.program.user)
            changed = problem.with_program(program)
            if not walk.find(program.jaxpr, "custom_lin") and options.fits_as_changed(
                changed, confirm
            ):
                return options.by_hand(changed, f"the Jacobian by {other}", how, problem)
    return None


def _made_by(transform: Callable[..., Any], _: Any, *args: Any, **kwargs: Any) -> Any:
    return transform(*args, **kwargs)


def _function_of(call: compat.JacobianCall) -> tuple[Callable[[PyTree], PyTree], PyTree]:
    """Returns the value as a function of what is differentiated, and the point."""
    _, fun, argnums, has_aux, args, kwargs = call
    positions = [i % len(args) for i in arguments.as_positions(argnums)]
    along = restricted(functools.partial(fun, **kwargs), args, positions)
    return lambda point: along(*point)[0] if has_aux else along(*point), [
        args[i] for i in positions
    ]


def _as_jvp(call: compat.JacobianCall, problem: Problem) -> Finding | None:
    """Both orders give the same product if the Hessian is symmetric, which a rule can prevent."""
    value, point = _function_of(call)
    if any(is_users_rule(eqn) for eqn, _ in walk.equations(compat.make_jaxpr(value, point)[0])):
        return None
    ways = (
        lambda x, v: jax.vjp(jax.grad(value), x)[1](v),
        lambda x, v: jax.jvp(jax.grad(value), (x,), (v,))[1],
    )
    jaxprs = (compat.make_jaxpr(way, point, point)[0] for way in ways)
    own, other = (estimate(jaxpr, problem.device).peak_bytes for jaxpr in jaxprs)
    if other > _SMALLER * own or 5 * own < problem.needs.peak_bytes:
        return None
    name = arguments.name_of(call.fun)
    name = name if name.isidentifier() else "f"
    message = (
        f"The gradient of jax.grad({name}) multiplies its Hessian by a vector v, in about "
        f"{format_size(own)}. jax.jvp(jax.grad({name}), (x,), (v,))[1] gives the same product in "
        f"about {format_size(other)}."
    )
    return Finding("hessian-mode", message, own, problem.program.user.current_stack())


def _compared(jacobian: compat.JacobianCall, problem: Problem) -> Finding | None:
    (mode, fun, _, _, args, _), (value, point) = jacobian, _function_of(jacobian)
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
