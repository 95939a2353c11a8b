"""`scan`, `fori_loop` and `while_loop`, with gradients that keep only a few carries."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import source_info_util

from jaxmem._src import compat
from jaxmem._src.calls import arguments
from jaxmem._src.compat import Equation
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import avals, effects
from jaxmem._src.jaxprs.evaluate import bind, evaluate
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.rules import Indices
from jaxmem._src.planning import sizing
from jaxmem._src.rewrites.checkpoint_loop import reversal
from jaxmem._src.sizes import Budget, plural

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")

_MOST_WHILE_SLOTS = 1024  # they are allocated however few steps there turn out to be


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

    Raises:
      BudgetError: if the budget is too small even for the fewest checkpoints.
    """
    arguments.check_callable(f, "scan")
    if length is None or jax.tree.leaves(xs):
        rows = count_rows(xs, "xs", hint=" Or give length.")
        if length is not None and length != rows:
            raise UsageError(f"length is {length}, but xs has {plural(rows, 'row')}. Leave it out.")
    return _run(lambda: lax.scan(f, init, xs, length, reverse, unroll), "scan", checkpoints, budget)


def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, Carry], Carry],
    init_val: Carry,
    *,
    unroll: int | bool | None = None,
    checkpoints: int | None = None,
    budget: Budget | None = None,
) -> Carry:
    """`jax.lax.fori_loop`, whose gradient keeps a few carries, also when its bounds are traced.

    See `jaxmem.scan` for `checkpoints` and `budget`, and `jaxmem.while_loop` for traced bounds.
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

    >>> import jax
    >>> def root(a):
    ...     return while_loop(lambda x: abs(x * x - a) > 1e-5, lambda x: (x + a / x) / 2, a)
    >>> print(f"{jax.grad(root)(4.0):.3f}")
    0.250

    `checkpoints` and `budget` are as for `jaxmem.scan`. The default is 32 carries, with which up
    to 6,545 steps are each computed at most three times more, and a million at most six.
    """
    arguments.check_callable(cond_fun, "while_loop")
    arguments.check_callable(body_fun, "while_loop")
    plain = functools.partial(lax.while_loop, cond_fun, body_fun, init_val)
    return _run(plain, "while_loop", checkpoints, budget)


def count_rows(tree: Any, name: str, hint: str = "") -> int:
    """The length of the leading axis that all the arrays share."""
    shapes: dict[str, tuple[int, ...]] = {
        name + jax.tree_util.keystr(path): getattr(leaf, "shape", ())
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    if not shapes:
        raise UsageError(f"{name} holds no array to loop over.{hint}")
    if len({shape[:1] for shape in shapes.values()}) > 1 or () in shapes.values():
        found = ", ".join(f"{path} has shape {shape}" for path, shape in [*shapes.items()][:6])
        raise UsageError(
            f"Every array in {name} needs a leading axis of the same length, but {found}. Stack a "
            "list with jnp.stack, pad what is ragged, and close over what all the rows share."
        )
    return next(iter(shapes.values()))[0]


def _run(plain: Callable[[], Y], name: str, checkpoints: int | None, budget: Budget | None) -> Y:
    """JAX traces the loop, so that every rule about carries and types is its own."""
    caller, budget_bytes = f"jaxmem.{name}", sizing.check_choice("checkpoints", checkpoints, budget)
    with jax.disable_jit(False):
        jaxpr, shapes = jax.make_jaxpr(lambda: plain(), return_shape=True)()
    effects.refuse_unrepeatable(jaxpr, caller, f"jax.lax.{name}")
    here = source_info_util.current().traceback

    def apply(eqn: Equation, *args: Any) -> Sequence[Any]:
        if not _has_steps_to_drop(eqn):
            return bind(eqn, *args)
        if budget_bytes is None:
            slots: Any = checkpoints or reversal.default_slots(Loop.of(eqn).length)
        else:
            slots = _slots_within(eqn, budget_bytes, caller)
        return reversal.reversible(eqn, slots)(*args)

    # The trace above cut the caller's frames off, and a report needs them.
    eqns = [eqn.replace(source_info=eqn.source_info.replace(traceback=here)) for eqn in jaxpr.eqns]

    def run(*consts: Any) -> list[Any]:
        return evaluate(jaxpr, consts=consts, eqns=eqns, apply=apply)

    consts = compat.consts_of(jaxpr)
    if budget_bytes is None or any(map(_has_steps_to_drop, eqns)):
        return jax.tree.unflatten(jax.tree.structure(shapes), run(*consts))

    def check(perturbed: Indices) -> int:
        sizer = sizing.Sizer(lambda _: run, inputs, perturbed, budget_bytes, caller, "no step to drop")
        return sizer.check(1) if perturbed else 1

    inputs = avals.of(consts)
    results = sizing.sized_on_use(lambda _: run, check, consts, is_mapped_first=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _has_steps_to_drop(eqn: Equation) -> bool:
    return primitives.is_loop(eqn) and eqn.params.get("length", 2) >= 2


def _slots_within(eqn: Equation, budget: int, caller: str) -> Callable[[Indices], int]:
    loop, inputs = Loop.of(eqn), [atom.aval for atom in eqn.invars]
    least, carry = reversal.fewest_slots(loop.length), max(loop.carry_bytes, 1)
    most = _MOST_WHILE_SLOTS if loop.length is None else loop.length - 1
    most = min(most, max(sizing.affordable(carry), 2 * reversal.default_slots(loop.length)))

    @functools.cache
    def slots(perturbed: Indices) -> int:
        build = functools.partial(reversal.reversible, eqn)
        sizer = sizing.Sizer(build, inputs, perturbed, budget, caller, plural(least, "checkpoint"))
        guess = max(least, min(most, budget // carry))
        guess = max(least, min(guess, guess + (budget - sizer.estimate(guess)) // carry))
        return sizer.lower_until_it_fits(guess, least, lambda size, over: size + -over // carry)

    # Which operands move is known only under a derivative. A hopeless budget need not wait.
    if budget < (least + 1) * carry:
        slots(tuple(i for i, aval in enumerate(inputs) if avals.is_inexact(aval)))
    return slots
