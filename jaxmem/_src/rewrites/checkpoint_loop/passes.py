"""The two passes of the binomial schedule. Their code does not grow with steps or slots."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff import batching
from jaxmem._src.compat import Array, Arrays, Cotangents, Equation, FlatFunction, Jaxpr, PyTree
from jaxmem._src.jaxprs import avals, primitives, scopes
from jaxmem._src.jaxprs.evaluate import bind, evaluate
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.meshes import on_mesh_of
from jaxmem._src.jaxprs.rules import pull_back
from jaxmem._src.rewrites.checkpoint_loop import binomial


@dataclasses.dataclass(frozen=True)
class Passes:
    """The forward and the backward pass of one loop."""

    loop: Loop
    slots: int
    body: Jaxpr  # the loop's body as it runs under a derivative: see `as_differentiated`

    def _step(self, consts: Arrays, carry: Arrays, row: Arrays) -> list[Array]:
        return evaluate(self.body, *consts[self.loop.test_consts :], *carry, *row)

    def _row(self, xs: Arrays, step: Array) -> list[Array]:
        return read_rows(xs, self.loop.row_at(step))

    def _places(self) -> list[int]:
        """The steps whose carries are on the stack when the backward pass begins."""
        length = self.loop.length
        return [0] if length is None else [*binomial.first_checkpoints(length, self.slots)]

    def forward(self, wanted: Collection[int] | None, *args: Array) -> list[Array]:
        """Returns the loop's results, and then a scan's checkpoints or a `while`'s count of steps.

        Args:
          wanted: the outputs that have a cotangent, if this pass is itself to be reversed. Those
            that they do not need get a `stop_gradient`. As carries they would otherwise get a real
            zero for a cotangent, and that can turn into NaN.
        """
        loop = self.loop
        consts, init, xs = loop.split(args)
        if (test := loop.test) is not None:
            # The counter has to be on the test's mesh, and to vary between the same devices.
            zero = compat.zeros_like_aval(test.outvars[0].aval)
            length, carry = lax.while_loop(
                lambda state: evaluate(test, *consts[: loop.test_consts], *state[1])[0],
                lambda state: (state[0] + 1, self._step(consts, state[1], [])),
                (lax.convert_element_type(zero, np.int32), init),
            )
            return [*carry, length]

        count, idle = len(loop.body.outvars), set()
        if wanted is not None:
            needed = [k % count for k in wanted]  # the checkpoints of the carries come last
            reached = {i - loop.consts for i in loop.reaching(needed)} & {*range(loop.carries)}
            idle = {*range(count)} - {*needed} - reached

        def step(index: Array, state: PyTree) -> PyTree:
            results = self._step(consts, state[0], self._row(xs, index))
            results = [lax.stop_gradient(x) if k in idle else x for k, x in enumerate(results)]
            ys = write_rows(state[1], loop.row_at(index), results[loop.carries :])
            return results[: loop.carries], ys

        places = self._places()
        bounds = np.array([*places, *[loop.length] * (self.slots + 2 - len(places))], np.int32)

        def between_checkpoints(state: PyTree, ends: Array) -> PyTree:
            with scopes.in_schedule(bounds[-1] / (self.slots + 1)):
                return lax.fori_loop(ends[0], ends[1], step, state), state[0]

        ys = loop.empty_outputs()
        with scopes.in_schedule(self.slots + 1, self.slots + 1):
            ends = bounds[:-1], bounds[1:]
            (carry, ys), stack = lax.scan(between_checkpoints, (init, ys), ends)
        return [*carry, *ys, *stack]

    def _split(self, known: Arrays) -> tuple[Arrays, Arrays, Arrays, Arrays]:
        """Splits `known` into constants, first carry, `xs` and what the forward pass added."""
        operands = len(self.loop.body.invars) + self.loop.test_consts
        return *self.loop.split(known[:operands]), known[operands:]

    def _unless_ended(self, known: Arrays, index: Array, new: PyTree, old: PyTree) -> PyTree:
        if self.loop.length is not None:
            return new

        def pick(new: Array, old: Array) -> Array:
            length = batching.max_over_devices(known[-1], compat.varying_axes(jax.typeof(new)))
            is_live = index < length
            if not compat.varying_axes(jax.typeof(length)):
                is_live = batching.true_unless_vmapped(is_live)
            return lax.select(is_live, new, old)

        return jax.tree.map(pick, new, old)

    def walk_back(self, known: Arrays, visit: Callable[..., PyTree], sums: PyTree) -> PyTree:
        """Runs `sums = visit(index, carry, sums)` for each step, from the last to the first.

        Args:
          known: the loop's operands, and then what its forward pass added to the results.
        """
        loop, slots, places = self.loop, self.slots, self._places()
        consts, init, xs, stack = self._split(known)
        steps = np.int32(loop.length or 0)
        if loop.length is None:
            steps = batching.max_over_devices(batching.max_over_batch(known[-1]))
            stack = [lax.broadcast(x, (slots + 1,)) for x in init]
        else:
            # The first checkpoint is `init` already. But a second derivative is taken only by the
            # operands that this pass reads (see `transpose._reaching`), and it needs `init`.
            stack = write_rows(stack, np.int32(0), init)
        stride = binomial.stride_rule(loop.length or binomial.MOST_STEPS, slots)
        nominal = loop.length or scopes.ASSUMED_STEPS
        repeats = binomial.forward_steps(nominal, slots) / nominal - bool(loop.length)

        def advance(index: Array, carry: Arrays) -> Arrays:
            results = self._step(consts, carry, self._row(xs, index))
            # Under a `vmap`, an element that has ended stays put, since another step may give NaN.
            return self._unless_ended(known, index + 1, results[: loop.carries], carry)

        def recompute_to(index: Array, top: Array, places: Array, stack: Arrays) -> PyTree:
            """Run from the last checkpoint to step `index`, and set new ones on the way."""

            def push(state: PyTree) -> PyTree:
                here, carry, top, places, stack = state
                ahead = here + stride(index + 1 - here, slots - top)
                with scopes.in_schedule(repeats):
                    carry = lax.fori_loop(here, ahead, advance, carry)
                places, *stack = write_rows([places, *stack], top + 1, [ahead, *carry])
                return ahead, carry, top + 1, places, stack

            here, *carry = read_rows([places, *stack], top)
            with scopes.in_schedule(1, slots + 1):
                state = here, carry, top, places, stack
                return lax.while_loop(lambda state: state[0] < index, push, state)[1:]

        def reverse(state: PyTree) -> PyTree:
            left, top, places, stack, sums = state
            carry, top, places, stack = recompute_to(index := left - 1, top, places, stack)
            sums = self._unless_ended(known, index, visit(index, carry, sums), sums)
            return index, top - 1, places, stack, sums

        padded = np.array(places + [0] * (slots + 1 - len(places)), np.int32)
        with scopes.in_schedule(nominal, slots + 1):
            state = steps, np.int32(len(places) - 1), padded, [*stack], sums
            return lax.while_loop(lambda state: state[0] > 0, reverse, state)[-1]

    def backward(self, active: list[int], known: Arrays, cotangents: Cotangents) -> Arrays:
        """The cotangents of the `active` operands."""
        loop, (consts, _, xs, _) = self.loop, self._split(known)
        parts = self._split(range(len(known)))[:3]
        shared, carried, sliced = ([i for i in active if i in part] for part in parts)
        stacked = [k for k in cotangents if k >= loop.carries]
        ends_by_device = loop.length is None and bool(compat.varying_axes(jax.typeof(known[-1])))

        def step(index: Array, *operands: Array) -> Arrays:
            apply: FlatFunction = bind
            if ends_by_device:
                apply = functools.partial(_on_live_devices, index < known[-1])
            return evaluate(loop.body, *operands[loop.test_consts :], apply=apply)

        def visit(index: Array, carry: Arrays, sums: PyTree) -> PyTree:
            of_consts, of_carries, rows = sums
            inputs = [*consts, *carry, *self._row(xs, index)]
            outputs = [*(i - loop.consts for i in carried), *stacked]
            seeds = [*of_carries, *self._row([cotangents[k] for k in stacked], index)]
            if ends_by_device:
                seeds = self._unless_ended(known, index, seeds, [*map(jnp.zeros_like, seeds)])
            given = dict(zip(outputs, seeds, strict=True))
            found = pull_back(functools.partial(step, index), inputs, tuple(active), given)
            pulled = dict(zip(active, found, strict=True))
            return (
                [total + pulled[i] for total, i in zip(of_consts, shared, strict=True)],
                [pulled[i] for i in carried],
                write_rows(rows, loop.row_at(index), [pulled[i] for i in sliced]),
            )

        def zeros(indices: list[int]) -> Arrays:
            return [jnp.zeros_like(known[i]) for i in indices]

        last = [cotangents.get(i - loop.consts, jnp.zeros_like(known[i])) for i in carried]
        return [
            *itertools.chain(*self.walk_back(known, visit, (zeros(shared), last, zeros(sliced))))
        ]


def _on_live_devices(is_live: Array, eqn: Equation, *args: Array) -> list[Array]:
    """Runs `eqn`, but stops the gradient of shared values on a device whose loop has ended.

    Such a device then adds nothing, not even NaN, to the sum over the devices.
    """
    if eqn.primitive.name == "jit" and primitives.is_plain_call(eqn):
        return evaluate(
            eqn.params["jaxpr"], *args, apply=functools.partial(_on_live_devices, is_live)
        )
    results = bind(eqn, *args)
    if eqn.primitive.name != "pvary" or not avals.is_inexact(results[0]):
        return results
    own = compat.varying_axes(jax.typeof(is_live)) <= compat.varying_axes(jax.typeof(results[0]))
    return [jnp.where(is_live, x, lax.stop_gradient(x)) for x in results] if own else results


def read_rows(arrays: Arrays, index: Array) -> list[Array]:
    options = {"keepdims": False, "allow_negative_indices": False}
    return [lax.dynamic_index_in_dim(x, index, **options) for x in arrays]


def write_rows(arrays: Arrays, index: Array, rows: Arrays) -> list[Array]:
    update = functools.partial(lax.dynamic_update_index_in_dim, allow_negative_indices=False)
    pairs = zip(arrays, rows, strict=True)
    return [update(on_mesh_of(x, row), on_mesh_of(row, x), index, 0) for x, row in pairs]
