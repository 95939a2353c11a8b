"""Reverse a loop of any length, known or not, in a fixed number of carries, and to any order."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.batching import max_over_devices, where_rows
from jaxmem._src.autodiff.hoisting import shielded
from jaxmem._src.autodiff.opaque import mapped_first
from jaxmem._src.autodiff.recompute import as_differentiated, checkpoint_in_loop, recomputed
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.autodiff.transpose import custom_transpose
from jaxmem._src.compat import Array, Arrays, Equation, FlatFunction, Indices, Jaxpr, PyTree
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import avals, primitives
from jaxmem._src.jaxprs.evaluate import as_function, bind, evaluate, jaxpr_of, retrace
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.rules import Jvp, pull_back
from jaxmem._src.rewrites.checkpoint_loop import binomial
from jaxmem._src.rewrites.checkpoint_loop.nested import Nesting, nested_scan
from jaxmem._src.rewrites.checkpoint_loop.passes import Passes
from jaxmem._src.rewrites.keeping import Keep
from jaxmem._src.rewrites.tile.calls import Splitter

WHILE_SLOTS = 32  # with these, a million steps are each run at most six times more
_LONG_WHILE = 100_000  # a `while` always gets enough slots for this many steps
_MOST_REPEATS = 40  # how often one step may be run
_USUAL_WHILE, _REPEATS_IF_SELDOM = 10_000, 8


def default_slots(length: int | None) -> int:
    """Returns the slots to use by default. With them, no step of a scan is recomputed twice."""
    return WHILE_SLOTS if length is None else max(1, math.isqrt(2 * length))


def fewest_slots(length: int | None) -> int:
    """Returns the fewest slots worth using. With fewer, the time grows far more than they save."""
    return binomial.fewest_slots(length or _LONG_WHILE, _MOST_REPEATS)


def reversible(eqn: Equation, slots: int | Callable[[Indices], int]) -> FlatFunction:
    """Returns a loop's equation as a function whose backward pass keeps `slots` carries.

    Args:
      slots: a number, or a function from the indices of the perturbed operands to a number.
    """
    loop = Loop.of(eqn)
    if loop.test is not None and loop.test.outvars[0].aval.shape:
        return _with_batched_test(eqn, slots)

    def apply(eqn: Equation, *args: Array) -> Arrays:
        return _scheduled(eqn, slots)(*args) if primitives.is_loop(eqn) else bind(eqn, *args)

    return mapped_first(
        jaxpr_of(eqn), lambda jaxpr: functools.partial(evaluate, jaxpr, apply=apply)
    )


def _scheduled(eqn: Equation, slots: int | Callable[[Indices], int]) -> FlatFunction:
    loop = Loop.of(eqn)

    def forward_pass(args: Arrays, perturbed: Indices, nonzero_outputs: Indices) -> Any:
        count = slots(perturbed) if callable(slots) else slots
        count = min(count, max((loop.length or count + 1) - 1, 1))
        carries = range(loop.consts, loop.consts + loop.carries)
        reached = {carries[k] for k in nonzero_outputs if k < loop.carries}
        has_tangent = {*perturbed} - {*carries} | reached
        in_body = sorted(i - loop.test_consts for i in has_tangent if i >= loop.test_consts)
        passes = Passes(loop, count, as_differentiated(loop.body, in_body))
        types = avals.of(args)

        def forward(wanted: Collection[int] | None = None) -> Jaxpr:
            return retrace(functools.partial(passes.forward, wanted), types)

        outputs = shielded(in_both_modes(forward(), for_outputs=forward), *args)

        def backward(known: Arrays, cotangents: compat.Cotangents) -> list[Array]:
            # What has no derivative is left out, since zero times an infinite slope is NaN.
            active, given = sorted(has_tangent & loop.reaching([*cotangents])), [*cotangents]
            first = len(known)

            def run(*args: Array) -> Arrays:
                seeds = dict(zip(given, args[first:], strict=True))
                return passes.backward(active, args[:first], seeds)

            def in_blocks(*args: Array) -> Arrays:
                """Reversing `run` itself would keep many copies of all its checkpoints."""
                blocks = Nesting(math.isqrt(loop.length or 1))
                step = checkpoint_in_loop(as_function(loop.body))
                fn = functools.partial(nested_scan, loop, step, blocks, Keep())
                seeds = dict(zip(given, args[first:], strict=True))
                return pull_back(fn, args[: len(eqn.invars)], tuple(active), seeds)

            def to_reverse(outputs: Collection[int]) -> Jaxpr:
                return retrace(in_blocks, own_types)

            own_types = avals.of(inputs := [*known, *cotangents.values()])
            jaxpr = retrace(run, own_types)
            pulled = in_both_modes(jaxpr, for_outputs=to_reverse if loop.length else None)(*inputs)
            found = dict(zip(active, pulled, strict=True))
            return [found.get(i) for i in perturbed]

        return outputs[: len(eqn.outvars)], outputs[len(eqn.outvars) :], backward

    return custom_transpose(jaxpr_of(eqn), forward_pass, in_both_modes)


def _with_batched_test(eqn: Equation, slots: Any) -> FlatFunction:
    """As `reversible`, for a `while` whose condition a `vmap` has batched.

    It runs until the whole batch has ended, and masks the elements that ended earlier.
    """
    loop, devices = Loop.of(eqn), compat.varying_axes(eqn.params["cond_jaxpr"].outvars[0].aval)
    if not all(devices <= compat.varying_axes(var.aval) for var in eqn.outvars):
        raise JaxmemError(
            "a while_loop under vmap ends at another step on each device, but has a carry whose "
            "type says that all devices share it. Cast that to varying with jax.lax.pcast"
        )

    def run(*args: Array) -> list[Array]:
        consts, init, _ = loop.split(args)

        def test(carry: Arrays) -> PyTree:
            return evaluate(eqn.params["cond_jaxpr"], *consts[: loop.test_consts], *carry)[0]

        safe_consts, safe_init, _ = loop.split(_as_if_all_started(eqn, args, test(init)))

        def pick(is_live: Array, new: PyTree, old: PyTree) -> list[Array]:
            return [where_rows(is_live, x, y) for x, y in zip(new, old, strict=True)]

        def step(state: PyTree) -> PyTree:
            carry, safe = state
            is_live = test(carry)
            # An element that has ended repeats its last step, since one more might make NaN.
            safe = pick(is_live, carry, lax.stop_gradient(safe))
            results = evaluate(loop.body, *safe_consts[loop.test_consts :], *safe)
            return pick(is_live, results, carry), safe

        def plain() -> list[Array]:
            return lax.while_loop(lambda state: test(state[0]).any(), step, (init, safe_init))[0]

        count = slots if isinstance(slots, int) else WHILE_SLOTS
        return evaluate(retrace(plain, []), apply=functools.partial(_reversibly, count))

    return run


def _as_if_all_started(eqn: Equation, operands: Arrays, has_started: Array) -> Arrays:
    """Returns `operands`, in which a batch element that takes no step borrows another's values.

    The body runs on such an element all the same, and may be singular at that element's own values.
    The NaN would then reach the gradient of what all the elements share.
    """
    splitter, axes = Splitter(), range(has_started.ndim)
    for axis in axes:
        if (split := splitter.giving(eqn, eqn.outvars[0], axis)) is None:
            continue
        flags = has_started.any([other for other in axes if other != axis])
        pairs = zip(operands, split.operands, strict=True)
        operands = [x if at is None else _borrowing(x, at, flags) for x, at in pairs]
    return operands


def _borrowing(x: Array, axis: int, has_own: Array) -> Array:
    # What the devices of a `shard_map` share has to stay the same on all of them.
    has_own = max_over_devices(has_own.astype(jnp.int32), compat.varying_axes(jax.typeof(x))) > 0
    sources = jnp.where(
        has_own, lax.iota(jnp.int32, len(has_own)), lax.argmax(has_own, 0, jnp.int32)
    )
    rows = jnp.moveaxis(x, axis, 0)
    chosen = where_rows(has_own, rows, lax.stop_gradient(rows)[sources])
    return compat.as_weak_as(jnp.moveaxis(chosen, 0, axis), jax.typeof(x))


def _reversibly(slots: int, eqn: Equation, *args: Array) -> Arrays:
    return reversible(eqn, slots)(*args) if eqn.primitive.name == "while" else bind(eqn, *args)


# Derivatives of the schedule itself, for second and higher orders.


def in_both_modes(
    jaxpr: Jaxpr,
    jvp: Jvp = compat.jvp_jaxpr,
    for_outputs: Callable[[Collection[int]], Jaxpr] | None = None,
) -> FlatFunction:
    """Returns `jaxpr` as a function that both modes can differentiate, to any order.

    Forward mode takes the jaxpr as it is. Reverse mode first gives its `while` loops and its long
    scans the binomial schedule.

    Args:
      for_outputs: makes the jaxpr again, for a reverse pass from only these outputs.
    """

    def pullback(args: Arrays, perturbed: Indices, cotangents: compat.Cotangents) -> list[Array]:
        own = for_outputs(cotangents) if for_outputs else jaxpr
        return pull_back(_EveryLoop().replacing_targets(own), args, perturbed, cotangents)

    again = functools.partial(in_both_modes, jvp=jvp)
    fn: FlatFunction = recomputed(jaxpr, pullback, again, lambda _: fn, keeps_axes=True, jvp=jvp)
    return fn


def with_few_checkpoints(jaxpr: Jaxpr) -> Jaxpr:
    """Returns `jaxpr` with few checkpoints in each loop, for a backward pass that seldom runs.

    That pass is slow, but needs little memory.
    """

    def slots(length: int | None) -> int:
        return binomial.fewest_slots(length or _USUAL_WHILE, _REPEATS_IF_SELDOM)

    return _EveryLoop(slots, shortest=2).jaxpr(jaxpr)


class _EveryLoop(Rewriter):
    def __init__(
        self,
        slots: Callable[[int | None], int] = default_slots,
        shortest: int = 2 * WHILE_SLOTS + 1,
    ) -> None:
        super().__init__()
        self._slots, self._shortest = slots, shortest

    def is_target(self, eqn: Equation) -> bool:
        return primitives.is_loop(eqn) and eqn.params.get("length", math.inf) >= self._shortest

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        return reversible(self.within(eqn), self._slots(eqn.params.get("length")))(*args)
