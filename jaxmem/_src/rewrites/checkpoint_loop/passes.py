"""The two passes of the binomial schedule. Their code does not grow with steps or slots."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff import batching
from jaxmem._src.compat import Jaxpr
from jaxmem._src.jaxprs import avals, meshes, primitives, scopes
from jaxmem._src.jaxprs.evaluate import bind, evaluate
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.rules import pull_back
from jaxmem._src.rewrites.checkpoint_loop import binomial


@dataclasses.dataclass(frozen=True)
class Passes:
    """The forward and the backward pass of one loop."""

    loop: Loop
    slots: int
    body: Jaxpr  # as it runs under a derivative

    def _step(self, consts: Sequence[Any], carry: Sequence[Any], row: Sequence[Any]) -> list[Any]:
        return evaluate(self.body, *consts[self.loop.test_consts :], *carry, *row)

    def _row(self, xs: Sequence[Any], step: Any) -> list[Any]:
        return _read(xs, self.loop.row_at(step))

    def _places(self) -> list[int]:
        """The steps whose carries are on the stack when the backward pass begins."""
        length = self.loop.length
        return [0] if length is None else [*binomial.first_checkpoints(length, self.slots)]

    def forward(self, wanted: Collection[int] | None, *args: Any) -> list[Any]:
        """The loop's results, and then its checkpoints or, for a `while`, its length.

        Args:
          wanted: the outputs that have a cotangent, if this is to be reversed. The others would
            get a real zero, since they are all carried here, and that can turn into NaN.
        """
        loop = self.loop
        consts, init, xs = loop.split(args)
        if loop.length is None:
            length, carry = lax.while_loop(
                lambda state: evaluate(loop.test, *consts[: loop.test_consts], *state[1])[0],
                lambda state: (state[0] + 1, self._step(consts, state[1], [])),
                (_counter(loop.test.outvars[0].aval), init),  # type: ignore[union-attr]
            )
            return [*carry, length]

        count, idle = len(loop.body.outvars), set()
        if wanted is not None:
            needed = [k % count for k in wanted]  # the checkpoints of the carries come last
            reached = {i - loop.consts for i in loop.reaching(needed)} & {*range(loop.carries)}
            idle = {*range(count)} - {*needed} - reached

        def step(index: Any, state: Any) -> Any:
            results = self._step(consts, state[0], self._row(xs, index))
            results = [lax.stop_gradient(x) if k in idle else x for k, x in enumerate(results)]
            ys = _write(state[1], loop.row_at(index), results[loop.carries :])
            return results[: loop.carries], ys

        places = self._places()
        bounds = np.array([*places, *[loop.length] * (self.slots + 2 - len(places))], np.int32)

        def between_checkpoints(state: Any, ends: Any) -> Any:
            with scopes.in_schedule(bounds[-1] / (self.slots + 1)):
                return lax.fori_loop(ends[0], ends[1], step, state), state[0]

        ys = [_zeros(atom.aval, loop.length) for atom in loop.body.outvars[loop.carries :]]
        with scopes.in_schedule(self.slots + 1, self.slots + 1):
            (carry, ys), stack = lax.scan(
                between_checkpoints, (init, ys), (bounds[:-1], bounds[1:])
            )
        return [*carry, *ys, *stack]

    def backward(
        self, active: list[int], known: Sequence[Any], cotangents: dict[int, Any]
    ) -> list[Any]:
        """The cotangents of the `active` operands."""
        loop, slots = self.loop, self.slots
        operands = len(loop.body.invars) + loop.test_consts
        (consts, init, xs), residuals = loop.split(known[:operands]), known[operands:]
        shared, carried, sliced = (
            [i for i in active if i in part] for part in loop.split(range(operands))
        )
        stacked = [k for k in cotangents if k >= loop.carries]
        places = self._places()
        if loop.length is None:
            steps = _max_over_devices(batching.max_over_batch(residuals[0]), frozenset())
            stack = [lax.broadcast(x, (slots + 1,)) for x in init]
        else:
            steps, stack = np.int32(loop.length), list(residuals)
        stride = binomial.stride_rule(loop.length or binomial.MOST_STEPS, slots)
        nominal = loop.length or scopes.ASSUMED_STEPS

        ends_by_device = loop.length is None and bool(compat.varying_axes(jax.typeof(residuals[0])))

        def step(index: Any, *operands: Any) -> list[Any]:
            apply = (
                functools.partial(_unless_ended, index < residuals[0]) if ends_by_device else bind
            )
            return evaluate(loop.body, *operands[loop.test_consts :], apply=apply)

        def unless_ended(index: Any, new: Any, old: Any) -> Any:
            if loop.length is not None:
                return new

            def pick(new: Any, old: Any) -> Any:
                length = _max_over_devices(residuals[0], compat.varying_axes(jax.typeof(new)))
                is_live = index < length
                if not compat.varying_axes(jax.typeof(length)):
                    is_live = batching.true_unless_vmapped(is_live)
                return lax.select(is_live, new, old)

            return jax.tree.map(pick, new, old)

        def advance(index: Any, carry: Any) -> Any:
            results = self._step(consts, carry, self._row(xs, index))
            # A lane that has ended stays at its last step, since one more might make NaN.
            return unless_ended(index + 1, results[: loop.carries], carry)

        def recompute_to(index: Any, top: Any, places: Any, stack: Any) -> Any:
            """Run from the last checkpoint to step `index`, and set new ones on the way."""

            def push(state: Any) -> Any:
                here, carry, top, places, stack = state
                ahead = here + stride(index + 1 - here, slots - top)
                with scopes.in_schedule(
                    binomial.forward_steps(nominal, slots) / nominal - bool(loop.length)
                ):
                    carry = lax.fori_loop(here, ahead, advance, carry)
                places, *stack = _write([places, *stack], top + 1, [ahead, *carry])
                return ahead, carry, top + 1, places, stack

            here, *carry = _read([places, *stack], top)
            with scopes.in_schedule(1, slots + 1):
                state = here, carry, top, places, stack
                return lax.while_loop(lambda state: state[0] < index, push, state)[1:]

        def reverse(state: Any) -> Any:
            left, top, places, stack, (of_consts, of_carries, rows) = state
            index = left - 1
            carry, top, places, stack = recompute_to(index, top, places, stack)
            inputs = [*consts, *carry, *self._row(xs, index)]

            outputs = [*(i - loop.consts for i in carried), *stacked]
            seeds = [*of_carries, *self._row([cotangents[k] for k in stacked], index)]
            if ends_by_device:
                seeds = unless_ended(index, seeds, [*map(jnp.zeros_like, seeds)])
            found = pull_back(
                functools.partial(step, index),
                inputs,
                tuple(active),
                dict(zip(outputs, seeds, strict=True)),
            )
            pulled = dict(zip(active, found, strict=True))
            new = (
                [total + pulled[i] for total, i in zip(of_consts, shared, strict=True)],
                [pulled[i] for i in carried],
                _write(rows, loop.row_at(index), [pulled[i] for i in sliced]),
            )
            return index, top - 1, places, stack, unless_ended(index, new, state[-1])

        def zeros(indices: list[int]) -> list[Any]:
            return [jnp.zeros_like(known[i]) for i in indices]

        last = [
            cotangents.get(i - loop.consts, zero)
            for i, zero in zip(carried, zeros(carried), strict=True)
        ]
        padded = np.array(places + [0] * (slots + 1 - len(places)), np.int32)
        top = np.int32(len(places) - 1)
        with scopes.in_schedule(nominal, slots + 1):
            state = steps, top, padded, stack, (zeros(shared), last, zeros(sliced))
            of_consts, of_carries, rows = lax.while_loop(
                lambda state: state[0] > 0, reverse, state
            )[-1]
        return [*of_consts, *of_carries, *rows]


def _max_over_devices(count: Any, but: frozenset[Any]) -> Any:
    """The largest under a `shard_map`, along all its axes but these.

    The devices go backwards in step, because the gradient of what they share is summed in each.
    """
    axes = compat.varying_axes(jax.typeof(count)) - but
    return lax.pmax(count, tuple(axes)) if axes else count


def _unless_ended(is_live: Any, eqn: compat.Equation, *args: Any) -> list[Any]:
    """A device that has ended adds nothing, not even NaN, to the gradient of what all share."""
    if eqn.primitive.name == "jit" and primitives.is_plain_call(eqn):
        return evaluate(eqn.params["jaxpr"], *args, apply=functools.partial(_unless_ended, is_live))
    results = bind(eqn, *args)
    if eqn.primitive.name != "pvary" or not avals.is_inexact(results[0]):
        return results
    own = compat.varying_axes(jax.typeof(is_live)) <= compat.varying_axes(jax.typeof(results[0]))
    return [jnp.where(is_live, x, lax.stop_gradient(x)) for x in results] if own else results


def _read(arrays: Sequence[Any], index: Any) -> list[Any]:
    options = {"keepdims": False, "allow_negative_indices": False}
    return [lax.dynamic_index_in_dim(x, index, **options) for x in arrays]


def _write(arrays: Sequence[Any], index: Any, rows: Sequence[Any]) -> list[Any]:
    return [
        lax.dynamic_update_index_in_dim(
            meshes.on_mesh_of(x, row),
            meshes.on_mesh_of(row, x),
            index,
            0,
            allow_negative_indices=False,
        )
        for x, row in zip(arrays, rows, strict=True)
    ]


def _zeros(aval: compat.Aval, rows: int) -> Any:
    return lax.broadcast(compat.zeros_like_aval(aval), (rows,))


def _counter(test: compat.Aval) -> Any:
    """Zero, on the same mesh as a loop's test, and varying between the same devices."""
    return lax.convert_element_type(compat.zeros_like_aval(test), np.int32)
