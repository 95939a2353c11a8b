"""Run a forward and a backward scan under one schedule, without the stacks between them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Equation, Jaxpr, PyTree
from jaxmem._src.jaxprs import effects
from jaxmem._src.jaxprs.evaluate import as_function, evaluate, function_of, input_avals, retrace
from jaxmem._src.jaxprs.loop import Loop, scan_in_blocks
from jaxmem._src.jaxprs.meshes import on_mesh_of
from jaxmem._src.rewrites.checkpoint_loop.ladder import Binomial, Schedule
from jaxmem._src.rewrites.checkpoint_loop.nested import EACH_STEP
from jaxmem._src.rewrites.checkpoint_loop.passes import Passes, read_rows, write_rows

Tidy = Callable[[Jaxpr], Jaxpr]  # rewrites the loops within a step


class Checkpoints(NamedTuple):
    """What the forward scan leaves for the backward one."""

    operands: Arrays
    carries: PyTree


class Forward:
    """A forward scan that returns its checkpoints, and only the results at the indices `kept`.

    Args:
      saved: equations of the body that are not to be recomputed. Their results are stacked, and
        become further `xs` of the loop that recomputes the rest.
    """

    def __init__(
        self,
        loop: Loop,
        kept: Sequence[int],
        schedule: Schedule,
        tidy: Tidy,
        saved: Sequence[Equation],
    ) -> None:
        self.loop, self.schedule, self.tidy, self._count = loop, schedule, tidy, len(kept)
        saving, reading = _saving(loop.body, saved) if saved else (loop.body, loop.body)
        outputs = [*kept, *range(len(loop.body.outvars), len(saving.outvars))]
        self._kept = dataclasses.replace(loop, body=tidy(_only(saving, outputs)))
        self._silent = effects.without_prints(reading)

    def again(self, outputs: Sequence[int]) -> Loop:
        """Returns the loop for recomputing. It stacks only `outputs`, and does not print again."""
        body = _only(self._silent, [*range(self.loop.carries), *outputs])
        return dataclasses.replace(self.loop, body=body)

    def run(self, *args: Array) -> list[Any]:
        loop, schedule = self._kept, self.schedule
        consts, init, xs = loop.split(args)
        if isinstance(schedule, Binomial):
            results = Passes(loop, schedule.slots, loop.body).forward(None, *args)
            count = len(loop.body.outvars)
            return [Checkpoints(args, results[count:]), *results[:count]]

        step = loop.stepping(as_function(loop.body), consts)

        def block(size: int, carry: Arrays, rows: Arrays, _: None) -> tuple[Arrays, Arrays]:
            return loop.scan(step, size, carry, rows) if size else step(carry, rows)

        carry, ys, carries = _in_blocks(loop, schedule.block, block, init, xs, (None, None))
        results = [*carry, *ys]
        return [Checkpoints([*args, *results[self._count :]], carries), *results[: self._count]]


class Backward:
    """A backward scan that recomputes its operands at `links`, the forward scan's residuals."""

    def __init__(
        self, loop: Loop, links: Mapping[int, tuple[int, Sequence[int]]], forward: Forward
    ) -> None:
        loop, refs = _without_rows_of_refs(loop)
        self._forward, self._loop = forward, loop
        self._refs = [i - sum(link < i for link in links) for i in refs]  # `run` gets no links
        stacks = sorted({k for k, _ in links.values()})
        self._again = again = forward.again(stacks)

        def step(*args: Array) -> Arrays:
            """Runs one backward step. It takes a row of each residual, then the other operands."""
            rows, own = dict(zip(stacks, args, strict=False)), iter(args[len(stacks) :])
            linked = {i: lax.transpose(rows[k], axes) for i, (k, axes) in links.items()}
            operands = (
                linked[i] if i in linked else next(own) for i in range(len(loop.body.invars))
            )
            return evaluate(loop.body, *operands)

        def both(*args: Array) -> Arrays:
            first = len(again.body.invars)
            return step(*evaluate(again.body, *args[:first])[again.carries :], *args[first:])

        own = [aval for i, aval in enumerate(input_avals(loop.body)) if i not in links]
        if forward.schedule == EACH_STEP or isinstance(forward.schedule, Binomial):
            # With both steps in one body, an inner loop and its backward scan can be paired too.
            body = compat.without_dead_code(retrace(both, input_avals(again.body) + own))
            self._again = forward.again([])
        else:
            body = retrace(step, [atom.aval for atom in again.body.outvars[again.carries :]] + own)
        self._body = forward.tidy(body)
        self._again = dataclasses.replace(self._again, body=forward.tidy(self._again.body))

    def run(self, checkpoints: Checkpoints, *args: Array) -> Arrays:
        values = (x[...] if i in self._refs else x for i, x in enumerate(args))
        results = self._run(checkpoints, *values)
        count = len(results) - len(self._refs)
        for i, value in zip(self._refs, results[count:], strict=True):
            args[i][...] = value
        return results[:count]

    def _run(self, checkpoints: Checkpoints, *args: Array) -> Arrays:
        loop, again, schedule = self._loop, self._again, self._forward.schedule
        (consts, init, xs), (its_consts, _, its_xs) = (
            loop.split(args),
            again.split(checkpoints.operands),
        )

        def step(first: Arrays, carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
            return loop.stepping(as_function(self._body), [*first, *consts])(carry, row)

        def one_step(its_carry: Arrays, carry: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
            first = len(its_xs)
            return step([*its_consts, *its_carry, *rows[:first]], carry, rows[first:])

        def visit(index: Array, its_carry: Arrays, state: PyTree) -> PyTree:
            place = again.row_at(index)
            carry, rows = one_step(its_carry, state[0], read_rows([*its_xs, *xs], place))
            return carry, write_rows(state[1], place, rows)

        def block(size: int, carry: Arrays, rows: Arrays, its_carry: Arrays) -> PyTree:
            if schedule == EACH_STEP:
                return one_step(its_carry, carry, rows)
            forwards = again.stepping(as_function(again.body), its_consts)
            _, residuals = again.scan(forwards, size, its_carry, rows[: len(its_xs)])
            rows = residuals, rows[len(its_xs) :]
            return loop.scan(lambda c, x: step(x[0], c, x[1]), size, carry, rows)

        if isinstance(schedule, Binomial):
            known = [*checkpoints.operands, *checkpoints.carries]
            passes = Passes(again, schedule.slots, again.body)
            carry, ys = passes.walk_back(known, visit, (init, loop.empty_outputs()))
        else:
            rows = [*its_xs, *xs]
            carry, ys, _ = _in_blocks(loop, schedule.block, block, init, rows, checkpoints.carries)
        return [*carry, *ys]


def _without_rows_of_refs(loop: Loop) -> tuple[Loop, list[int]]:
    """Returns the scan with arrays for the refs among its `xs`, and the indices of those.

    It stacks their new values after its `ys`. A ref, as of `vjp.with_refs`, has no blocks of rows.
    """
    types = input_avals(loop.body)
    refs = [i for i in loop.split(range(len(types)))[2] if compat.is_ref(types[i])]

    def body(*args: Array) -> Arrays:
        own = [jax.new_ref(x) if i in refs else x for i, x in enumerate(args)]
        return [*evaluate(loop.body, *own), *(own[i][...] for i in refs)]

    values = [aval.inner_aval if i in refs else aval for i, aval in enumerate(types)]
    return dataclasses.replace(loop, body=retrace(body, values)) if refs else loop, refs


def _saving(body: Jaxpr, saved: Sequence[Equation]) -> tuple[Jaxpr, Jaxpr]:
    """Returns the body with the results of `saved` as further outputs, and as further inputs."""
    made, inputs = [var for eqn in saved for var in eqn.outvars], input_avals(body)
    others = [eqn for eqn in body.eqns if not any(eqn is each for each in saved)]
    saving = function_of(body.eqns, [*body.constvars, *body.invars], [*body.outvars, *made])
    reading = function_of(others, [*body.constvars, *body.invars, *made], body.outvars)
    consts = compat.consts_of(body)
    return (
        retrace(functools.partial(saving, *consts), inputs),
        retrace(functools.partial(reading, *consts), inputs + [var.aval for var in made]),
    )


def _only(jaxpr: Jaxpr, outputs: Sequence[int]) -> Jaxpr:
    def some(*args: Array) -> Arrays:
        results = evaluate(jaxpr, *args)
        return [results[k] for k in outputs]

    return compat.without_dead_code(retrace(some, input_avals(jaxpr)))


def _in_blocks(
    loop: Loop, size: int, block: Callable[..., PyTree], init: Arrays, xs: Arrays, given: PyTree
) -> tuple[Arrays, Arrays, PyTree]:
    """Runs a scan in blocks of `size` steps, with a shorter block for any steps left over.

    Each block is `block(size, carry, rows, own)`, where `own` is its part of `given`. That is a
    pair: values stacked for the whole blocks, and a value for the shorter block. Blocks of one
    step are given a `size` of zero, and rows with no leading axis.

    Returns the last carry, the outputs, and the carry before each block as a pair of that form.
    """
    length = loop.length
    assert length is not None
    if size == 1:

        def one(carry: Arrays, item: PyTree) -> PyTree:
            new, ys = block(0, carry, *item)
            return new, (ys, carry)

        carry, (ys, carries) = loop.scan(one, loop.length, init, (xs, given[0]))
        return carry, ys, (carries, None)

    # We slice and update, since a reshape would copy `xs` and `ys` unless the blocks divide them.
    def run(size: int, state: PyTree, index: Array | None, own: PyTree) -> PyTree:
        (carry, ys), start = state, np.int32(length - size) if index is None else size * index
        new, rows = block(size, carry, [lax.dynamic_slice_in_dim(x, start, size) for x in xs], own)
        pairs = ((on_mesh_of(y, row), on_mesh_of(row, y)) for y, row in zip(ys, rows, strict=True))
        return (new, [lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in pairs]), carry

    first = init, loop.empty_outputs()
    (carry, ys), carries = scan_in_blocks(run, first, length, size, loop.reverse, given)
    return carry, ys, carries
