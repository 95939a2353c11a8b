"""`jaxmem.shrink`: a function whose gradient fits a budget."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from jaxmem._src.calls import arguments, reading, wrapping
from jaxmem._src.calls.arguments import Argnums, Call
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import ValueAndGrad
from jaxmem._src.cost.device import check_budget, default_device
from jaxmem._src.errors import UsageError
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.plan import Plan, solve
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports.train_steps import how_to_shrink_its_loss
from jaxmem._src.rewrites.registry import remedies_named
from jaxmem._src.sizes import Budget

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class ShrunkFunction(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def plan(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """What is done for arguments of these shapes. Nothing is run."""


@overload
def shrink(
    fn: Callable[P, R_co],
    budget: Budget | None = None,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    remedies: Sequence[str] | None = None,
) -> ShrunkFunction[P, R_co]: ...


@overload
def shrink(
    *,
    budget: Budget | None = None,
    argnums: Argnums = 0,
    has_aux: bool = False,
    remedies: Sequence[str] | None = None,
) -> Callable[[Callable[P, R_co]], ShrunkFunction[P, R_co]]: ...


def shrink(
    fn: Callable[..., Any] | None = None,
    budget: Budget | None = None,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    remedies: Sequence[str] | None = None,
) -> Any:
    """`fn` with the same values and derivatives, and a gradient that fits in `budget`.

    It takes the fastest rewrite that fits, and checks that with XLA. A function that already
    fits is left alone. Also a decorator: `@shrink` or `@shrink(budget="2GiB")`.

    >>> import jax, jax.numpy as jnp
    >>> def loss(w):
    ...     return jax.lax.fori_loop(0, 1000, lambda i, u: jnp.sin(u * w), w).sum()
    >>> small = shrink(loss, "4MiB")
    >>> small.plan(jnp.ones(4096)).remedies
    ('checkpoint-loop',)

    The budget is for one call of `jit(value_and_grad(small))`. An outer `vmap` multiplies it.

    Args:
      fn: a function that `jax.jit` could trace. As there, once rewritten it is traced once for
        each shape of its arguments, unless one of them is a mutable object that is no pytree. It
        may change its arguments in place. An array that it returns counts as summed.
      budget: bytes, or text such as "2GiB" or "50%" of the device. With none, it takes any large
        saving that costs little time, and stays within 80% of the device.
      argnums: the arguments that the gradient will be taken with respect to.
      has_aux: whether `fn` returns `(value, aux)`.
      remedies: which rewrites it may use: "forward-mode", "checkpoint-loop", "tile",
        "checkpoint-segments" and "roll-loop". The default is all.

    Returns:
      A function that is called as `fn` is, and that any JAX transformation accepts. Its method
      `plan` takes the same arguments, runs nothing, and returns a `jaxmem.Plan`.

    Raises:
      BudgetError: on a call, before anything large is allocated, if no rewrite fits.
      JaxmemError: on a call, if `fn` cannot be traced or differentiated.
    """
    check_budget(budget)
    allowed = remedies_named(remedies)
    arguments.as_positions(argnums)
    if fn is None:
        return functools.partial(
            shrink, budget=budget, argnums=argnums, has_aux=has_aux, remedies=remedies
        )
    if isinstance(fn, Budget):
        raise UsageError(f"As a decorator, name the budget: @jaxmem.shrink(budget={fn!r}).")
    arguments.check_callable(fn, "shrink")

    def prepare(call: Call, program: Program) -> wrapping.Replacement:
        if not has_aux and reading.is_gradient_or_step(program):
            raise UsageError(
                f"{program.name} already takes a gradient. Instead, "
                f"{how_to_shrink_its_loss(program)}."
            )
        transform, device = ValueAndGrad.of(call, program, argnums, has_aux), default_device()
        problem = Problem(
            program, transform, device, Allowance(device.budget_bytes(budget)), call=call
        )
        return solve(problem, allowed, saves_anyway=budget is None).replacement()

    prepared = wrapping.PerSignature(prepare)

    @wrapping.wraps(fn)
    def small(*args: Any, **kwargs: Any) -> Any:
        call = Call.of(fn, args, kwargs)
        return prepared(call)(call)

    small.plan = lambda *args, **kwargs: prepared(Call.of(fn, args, kwargs)).plan
    return small
