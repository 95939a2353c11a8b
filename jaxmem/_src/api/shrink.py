"""`jaxmem.shrink`: a function that fits a budget, or whose gradient does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import jax

from jaxmem._src.api import refusals
from jaxmem._src.calls import arguments, staging, wrapping
from jaxmem._src.calls.arguments import Argnums, Call
from jaxmem._src.calls.shortcuts import Shortcuts
from jaxmem._src.calls.tracing import Program
from jaxmem._src.cost.device import Target, check_budget, check_target, planning_for
from jaxmem._src.errors import BudgetError, UsageError
from jaxmem._src.planning import programs
from jaxmem._src.planning.plan import Plan, solve
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports.spelling import Spelling
from jaxmem._src.rewrites.registry import remedies_named
from jaxmem._src.sizes import Budget

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class ShrunkFunction(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def plan(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """Returns the plan for arguments of these shapes. Nothing is run."""

    def trace(self, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Traced: ...

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Lowered: ...

    def eval_shape(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...


@overload
def shrink(
    fn: Callable[P, R_co],
    budget: Budget | None = None,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    remedies: Sequence[str] | None = None,
    grad: bool | None = None,
    donate_argnums: Argnums = (),
    device: Target = None,
    measure: bool = False,
) -> ShrunkFunction[P, R_co]: ...


@overload
def shrink(
    *,
    budget: Budget | None = None,
    argnums: Argnums = 0,
    has_aux: bool = False,
    remedies: Sequence[str] | None = None,
    grad: bool | None = None,
    donate_argnums: Argnums = (),
    device: Target = None,
    measure: bool = False,
) -> Callable[[Callable[P, R_co]], ShrunkFunction[P, R_co]]: ...


def shrink(
    fn: Callable[..., Any] | None = None,
    budget: Budget | None = None,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    remedies: Sequence[str] | None = None,
    grad: bool | None = None,
    donate_argnums: Argnums = (),
    device: Target = None,
    measure: bool = False,
) -> Any:
    """`fn` with the same values and derivatives, rewritten to fit in `budget`.

    For a loss, the budget bounds one call of `jit(value_and_grad(small))`. For a train step, a
    sampler, a Jacobian or any other program, it bounds one call of `small` itself, with all its
    arguments and results. An outer `vmap` multiplies either.

    It takes the fastest rewrite that fits, and checks that with XLA. A loss that already fits is
    left alone, and any other program is only jitted. Also a decorator: `@shrink(budget="2GiB")`.

    >>> import jax, jax.numpy as jnp
    >>> def loss(w):
    ...     return jax.lax.fori_loop(0, 1000, lambda i, u: jnp.sin(u[::-1] * w), w).sum()
    >>> small = shrink(loss, "4MiB")
    >>> small.plan(jnp.ones(4096)).remedies
    ('checkpoint-loop',)
    >>> step = shrink(lambda w: w - 0.1 * jax.grad(loss)(w), "4MiB")
    >>> step.plan(jnp.ones(4096)).grad
    False

    Args:
      fn: a function that `jax.jit` could trace. A loss is traced on each call, and so sees what it
        closes over as it is then. Any other program is traced as seldom as under `jax.jit`. It may
        change its arguments in place. If a loss returns an array, its sum is differentiated.
      budget: bytes, or text such as "2GiB" or "50%" of the device. With none, it takes any large
        saving of memory or of time, and stays within 80% of the device.
      argnums: the arguments that the gradient will be taken with respect to.
      has_aux: whether `fn` returns `(value, aux)`.
      remedies: which rewrites it may use: "forward-mode", "checkpoint-loop", "tile",
        "checkpoint-segments", "roll-loop", "batch-loops" and "unroll". The default is all.
      grad: whether the budget is for the gradient of `fn`. The guess is that of `jaxmem.inspect`.
        If `fn` is differentiated after all, the derivatives are still JAX's own.
      donate_argnums: the arguments whose memory the results may take over, as for `jax.jit`. A
        jitted `fn` keeps its own. For a loss they only affect the planned figure: donate them
        yourself where you jit its gradient.
      device: the device to plan for, as in `jaxmem.inspect`. The result still runs wherever JAX
        would run `fn`.
      measure: whether to run the best few plans that fit, `fn` as written among them, and keep the
        fastest. That takes up to about a minute. It fires no effect and spends no argument.
    Returns:
      A function that is called as `fn` is, and that any JAX transformation accepts. Its method
      `plan` takes the same arguments, runs nothing, and returns a `jaxmem.Plan`. It has `lower`,
      `trace` and `eval_shape` as a jitted function does, and `jax.export` takes it.
    Raises:
      BudgetError: on a call, before anything large is allocated, if no rewrite fits.
      JaxmemError: on a call, if `fn` cannot be traced or differentiated.
    """
    check_budget(budget)
    check_target(device)
    allowed = remedies_named(remedies)
    arguments.as_positions(argnums)
    arguments.as_positions(donate_argnums, "donate_argnums")
    if fn is None:
        given: Any = {"argnums": argnums, "has_aux": has_aux, "donate_argnums": donate_argnums}
        given |= {"remedies": remedies, "grad": grad, "device": device, "measure": measure}
        return functools.partial(shrink, budget=budget, **given)
    if isinstance(fn, Budget):
        raise UsageError(f"As a decorator, name the budget: @jaxmem.shrink(budget={fn!r}).")
    arguments.check_callable(fn, "shrink")
    name = arguments.name_of(fn) if arguments.name_of(fn).isidentifier() else "loss"

    def prepare(call: Call, program: Program) -> wrapping.Replacement:
        problem = Problem.of_call(call, program, budget, argnums, has_aux, grad, donate_argnums)
        problem = problem.changing(remedies=allowed, saves_anyway=budget is None, is_timed=measure)
        try:
            solution = solve(problem)
        except BudgetError as error:
            spelling = Spelling(name, argnums, has_aux, None, donate_argnums, device)
            raise refusals.explained(error, problem, call, spelling, grad is None) from None
        if problem.transform.parameters:
            return programs.for_loss(solution)
        return programs.for_program(solution, is_guess=grad is None)

    per_signature = wrapping.PerSignature(prepare)

    def prepared(call: Call) -> wrapping.Replacement:
        with planning_for(device):
            return per_signature(call)

    shortcuts = Shortcuts(fn)

    @wrapping.wraps(fn)
    def small(*args: Any, **kwargs: Any) -> Any:
        if repeat := shortcuts.find(args, kwargs):
            return repeat()
        replacement = prepared(call := Call.of(fn, args, kwargs))
        shortcuts.add(call, replacement)
        return replacement(call)

    small.plan = lambda *args, **kwargs: prepared(Call.of(fn, args, kwargs)).plan
    staging.add_methods(small, fn, prepared)
    return small
