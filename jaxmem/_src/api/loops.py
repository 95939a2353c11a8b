"""`scan`, `fori_loop` and `while_loop`, with gradients that keep only a few carries."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from jaxmem._src import compat
from jaxmem._src.api.checks import check_choice, count_rows
from jaxmem._src.autodiff.deferred import sized_on_use
from jaxmem._src.autodiff.second_order import with_whole_cotangents
from jaxmem._src.calls import arguments
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Array, Arrays, Equation, Indices
from jaxmem._src.cost.device import Device, default_device
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import avals, effects, primitives
from jaxmem._src.jaxprs.evaluate import bind, evaluate, jaxpr_of, retrace
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.rules import float_operands
from jaxmem._src.planning import sizing
from jaxmem._src.planning.hosts import least_budget
from jaxmem._src.rewrites.checkpoint_loop import reversal
from jaxmem._src.rewrites.sizes import Sizes
from jaxmem._src.sizes import Budget, plural

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")

_MOST_WHILE_SLOTS = 1024  # a `while_loop` allocates all its checkpoints, even if it ends early


def scan(
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    checkpoints: int | None = None,
    budget: Budget | None = None,
) -> tuple[Carry, Y]:
    """`jax.lax.scan`, whose gradient keeps a few carries and computes the other steps again.

    The backward pass follows the binomial checkpointing schedule of Griewank and Walther (2000),
    which recomputes the fewest steps for a given number of carries. Forward mode, `vmap` and
    higher derivatives work as they do on `jax.lax.scan`. The outputs are still stacked in full.

    >>> import jax, jax.numpy as jnp
    >>> def loss(rate):
    ...     step = lambda x, _: (x - rate * x, None)
    ...     return scan(step, 1.0, length=10_000, checkpoints=10)[0]
    >>> print(f"{jax.grad(loss)(1e-4):.0f}")
    -3679

    Args:
      f, init, xs, length, reverse: as for `jax.lax.scan`.
      unroll: as for `jax.lax.scan`. It has no effect under reverse mode.
      checkpoints: how many carries to keep. The default is the square root of twice the length,
        with which each step is computed once more.
      budget: in place of `checkpoints`, a bound on the peak of this loop's gradient, with its
        arguments and results: bytes, or text such as "2GiB".

    Returns:
      The last carry and the stacked outputs, as from `jax.lax.scan`.

    Raises:
      BudgetError: if the budget is too small even for the fewest checkpoints.
      JaxmemError: if `f` has a side effect, which a recomputed step would repeat.
    """
    arguments.check_callable(f, "scan")
    if length is None or jax.tree.leaves(xs):
        rows = count_rows(xs, "xs", hint=" Or give length.")
        if length is not None and length != rows:
            raise UsageError(f"length is {length}, but xs has {plural(rows, 'row')}. Leave it out.")
    return _run(lambda: lax.scan(f, init, xs, length, reverse, unroll), "scan", checkpoints, budget)


def fori_loop(
    lower: Array,
    upper: Array,
    body_fun: Callable[[Any, Carry], Carry],
    init_val: Carry,
    *,
    unroll: int | bool | None = None,
    checkpoints: int | None = None,
    budget: Budget | None = None,
) -> Carry:
    """`jax.lax.fori_loop`, whose gradient keeps a few carries, also when its bounds are traced.

    With bounds that are Python ints it is a `jaxmem.scan`, and otherwise a `jaxmem.while_loop`.

    Args:
      lower, upper, body_fun, init_val, unroll: as for `jax.lax.fori_loop`.
      checkpoints, budget: as for `jaxmem.scan`.

    Returns:
      The value after the last step.

    Raises:
      BudgetError: if the budget is too small even for the fewest checkpoints.
      JaxmemError: if `body_fun` has a side effect, which a recomputed step would repeat.
    """
    arguments.check_callable(body_fun, "fori_loop")
    plain = functools.partial(lax.fori_loop, lower, upper, body_fun, init_val, unroll=unroll)
    return _run(plain, "fori_loop", checkpoints, budget)


def while_loop(
    cond_fun: Callable[[Carry], Any],
    body_fun: Callable[[Carry], Carry],
    init_val: Carry,
    *,
    checkpoints: int | None = None,
    budget: Budget | None = None,
) -> Carry:
    """`jax.lax.while_loop` that reverse mode can differentiate, for any number of steps.

    The forward pass counts the steps. The backward pass follows the binomial schedule for that
    count, as in `jaxmem.scan`. The number of steps itself has no derivative.

    >>> import jax
    >>> def root(a):
    ...     return while_loop(lambda x: abs(x * x - a) > 1e-5, lambda x: (x + a / x) / 2, a)
    >>> print(f"{jax.grad(root)(4.0):.3f}")
    0.250

    Args:
      cond_fun, body_fun, init_val: as for `jax.lax.while_loop`.
      checkpoints: how many carries to keep. The default is 32, with which up to 6,545 steps are
        each computed at most three times more, and a million at most six.
      budget: in place of `checkpoints`, as for `jaxmem.scan`.

    Returns:
      The first value for which `cond_fun` is false.

    Raises:
      BudgetError: if the budget is too small even for the fewest checkpoints.
      JaxmemError: if a function has a side effect, which a recomputed step would repeat.
    """
    arguments.check_callable(cond_fun, "while_loop")
    arguments.check_callable(body_fun, "while_loop")
    plain = functools.partial(lax.while_loop, cond_fun, body_fun, init_val)
    return _run(plain, "while_loop", checkpoints, budget)


@compat.tracing_openly()
def _run(plain: Callable[[], Y], name: str, checkpoints: int | None, budget: Budget | None) -> Y:
    """Traces the `jax.lax` loop `plain`, and runs it with a checkpointed backward pass.

    JAX does the tracing, so its own rules and errors for carries and types apply.
    """
    check_choice("checkpoints", checkpoints, budget)
    caller, device = f"jaxmem.{name}", default_device()
    jaxpr, shapes = compat.make_jaxpr(plain)
    effects.refuse_unrepeatable(jaxpr, caller, f"jax.lax.{name}")
    here = compat.current_traceback()

    def apply(eqn: Equation, *args: Array) -> Arrays:
        if not _has_steps_to_drop(eqn):
            return bind(eqn, *args)
        if budget is not None:
            return reversal.reversible(eqn, _slots_within(eqn, budget, device, caller))(*args)
        slots = checkpoints or reversal.default_slots(Loop.of(eqn).length)
        return reversal.reversible(eqn, slots)(*args)

    # The trace above cut the caller's frames off, and a report needs them.
    eqns = [eqn.replace(source_info=eqn.source_info.replace(traceback=here)) for eqn in jaxpr.eqns]

    def run(*consts: Array) -> list[Array]:
        return evaluate(jaxpr, consts=consts, eqns=eqns, apply=apply)

    consts = with_whole_cotangents(jaxpr, compat.consts_of(jaxpr))
    if budget is None or any(map(_has_steps_to_drop, eqns)):
        return jax.tree.unflatten(jax.tree.structure(shapes), run(*consts))

    def check(perturbed: Indices) -> int:
        options = budget, device, lambda _: run, Sizes(1, 1), "no step to drop"
        return sizing.size_that_fits(whole, perturbed, *options) if perturbed else 1

    whole = Program.of_jaxpr(caller, retrace(run, avals.of(consts)))
    results = sized_on_use(lambda _: run, check, consts, is_mapped_first=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _has_steps_to_drop(eqn: Equation) -> bool:
    return primitives.is_loop(eqn) and eqn.params.get("length", 2) >= 2


def _slots_within(
    eqn: Equation, budget: Budget, device: Device, caller: str
) -> Callable[[Indices], int]:
    loop, types = Loop.of(eqn), [atom.aval for atom in eqn.invars]
    limit = least_budget(f"the carry of {caller}", types, device.budget_bytes(budget))
    least, carry = reversal.fewest_slots(loop.length), max(loop.carry_bytes, 1)
    # Once the checkpoints outgrow the device's working set, keeping a carry is slower than
    # computing it again.
    useful = max(device.working_set_bytes // carry, 2 * reversal.default_slots(loop.length))
    most = min(
        _MOST_WHILE_SLOTS if loop.length is None else loop.length - 1, useful, limit // carry
    )
    sizes = Sizes(least, max(most, least), bytes_each=carry)

    @functools.cache
    def slots(perturbed: Indices) -> int:
        whole, smallest = Program.of_jaxpr(caller, jaxpr_of(eqn)), plural(least, "checkpoint")
        build = functools.partial(reversal.reversible, eqn)
        return sizing.size_that_fits(whole, perturbed, limit, device, build, sizes, smallest)

    # The size is chosen when a derivative shows which operands are perturbed. But if the budget
    # cannot even hold the carries, raise the error now.
    if limit < (least + 1) * carry:
        slots(float_operands(eqn))
    return slots
