"""Tell which loops are alike, and write one function for them all.

Loops are alike if they differ only in their operands, in the constants and the slices within them,
and in their lengths. A Python loop's index ends up in all of those.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Atom, Equation, FlatFunction, Jaxpr, Literal, PyTree
from jaxmem._src.jaxprs import primitives, walk
from jaxmem._src.jaxprs.evaluate import bind, checkpoint_as, evaluate
from jaxmem._src.jaxprs.hashing import StructuralHash, constant_key
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.rewrites.batch_loops.mapping import holds_while
from jaxmem._src.rewrites.roll_loop import rows


class Likeness(StructuralHash):
    """Gives equations that are alike the same key."""

    def __init__(self) -> None:
        super().__init__(with_rules=True)
        self._exact = StructuralHash(with_rules=True)

    def of_loop(self, eqn: Equation) -> Hashable:
        """The types of a scan's operands follow from its body, so its length can be left out."""
        if eqn.primitive.name == "scan" and not holds_while(eqn):
            return self.of_operation(eqn, skipped=("length",))
        return self.of_operation(eqn)

    def of_operation(
        self, eqn: Equation, depth: int = 0, skipped: tuple[str, ...] = ()
    ) -> Hashable:
        if _start_of(eqn) is not None:
            return eqn.primitive, eqn.outvars[0].aval.shape
        if _can_be_entered(eqn):
            return super().of_operation(eqn, depth, skipped)
        return self._exact.of_operation(eqn, depth)

    def _constant(self, value: Any) -> Hashable:
        return compat.without_weak_type(jax.typeof(value))


def _start_of(eqn: Equation) -> tuple[int, ...] | None:
    """Returns where a plain slice begins, or a pad, which is its transpose. Otherwise None."""
    if eqn.primitive.name == "slice" and {*(eqn.params["strides"] or ())} <= {1}:
        return eqn.params["start_indices"]
    widths = eqn.params.get("padding_config") if eqn.primitive.name == "pad" else None
    if widths and all(min(low, high) >= 0 and not between for low, high, between in widths):
        return tuple(low for low, _, _ in widths)
    return None


def _can_be_entered(eqn: Equation) -> bool:
    name = eqn.primitive.name
    if name == "while":  # `lax.while_loop` cannot make one whose test a `vmap` has batched
        return not eqn.params["cond_jaxpr"].outvars[0].aval.shape
    if name in ("jit", "remat2"):
        return primitives.is_plain_call(eqn) and not eqn.params.get("differentiated")
    return name in primitives.CONTROL_FLOW and not eqn.params.get("branches_platforms")


def one_of(alike: Sequence[Equation], row: Array) -> FlatFunction:
    """Returns the function of `alike[row]`, where `row` is traced.

    What differs between the equations is looked up now, and so not in each step of a loop. A scan
    takes and gives as many rows as the longest one has.
    """
    first = alike[0]
    starts: list[Any] = [*map(_start_of, alike)]
    if len({*starts}) > 1:
        at = [_picked([*map(np.int32, each)], row) for each in zip(*starts, strict=True)]
        shape = first.outvars[0].aval.shape
        if first.primitive.name == "slice":
            return lambda x: [lax.dynamic_slice(x, at, shape)]
        return lambda x, fill: [lax.dynamic_update_slice(lax.broadcast(fill, shape), x, at)]
    if not _can_be_entered(first):
        return functools.partial(bind, first)
    if not primitives.is_loop(first):
        columns = zip(*map(walk.inner_jaxprs, alike), strict=True)
        bodies = [_one_of_jaxprs(column, row) for column in columns]
        if first.primitive.name == "cond":
            return lambda index, *args: lax.switch(index, bodies, *args)
        return checkpoint_as(first, bodies[0]) if first.primitive.name == "remat2" else bodies[0]
    loops = [*map(Loop.of, alike)]
    loop, body = loops[0], _one_of_jaxprs([each.body for each in loops], row)
    if loop.test is None:
        return functools.partial(_scan, loop, body, [each.length or 0 for each in loops], row)
    test = _one_of_jaxprs([each.params["cond_jaxpr"] for each in alike], row)
    return lambda *args: lax.while_loop(
        lambda carry: test(*args[: loop.test_consts], *carry)[0],
        lambda carry: [*body(*args[loop.test_consts : loop.consts], *carry)],
        [*args[loop.consts :]],
    )


def _scan(loop: Loop, body: FlatFunction, lengths: list[int], row: Array, *args: Array) -> Arrays:
    consts, init, xs = loop.split(args)
    step = loop.stepping(body, consts)

    def idle(carry: Arrays, _: Arrays) -> PyTree:
        return carry, [compat.zeros_like_aval(y.aval) for y in loop.body.outvars[loop.carries :]]

    if len({*lengths}) == 1:
        carry, ys = loop.scan(step, loop.length, init, xs)
    else:
        # Under `vmap`, a `cond` keeps the NaN of a step that is not taken out of the gradient.
        is_taken = lax.iota(np.int32, max(lengths)) < _picked([*map(np.int32, lengths)], row)
        carry, ys = loop.scan(
            lambda carry, x: lax.cond(x[0], step, idle, carry, x[1]), None, init, (is_taken, xs)
        )
    return [*carry, *ys]


def _one_of_jaxprs(jaxprs: Sequence[Jaxpr], row: Array) -> FlatFunction:
    def literals(atoms: Sequence[Sequence[Atom]]) -> dict[int, Array]:
        columns: list[Any] = [*zip(*atoms, strict=True)]
        return {
            i: _picked([atom.val for atom in column], row)
            for i, column in enumerate(columns)
            if isinstance(column[0], Literal)
        }

    def filled(values: Arrays, given: dict[int, Array]) -> list[Array]:
        return [given.get(i, x) for i, x in enumerate(values)]

    consts = [_picked(each, row) for each in zip(*map(compat.consts_of, jaxprs), strict=True)]
    outputs = literals([each.outvars for each in jaxprs])
    own = {
        id(alike[0]): (one_of(alike, row), literals([each.invars for each in alike]))
        for alike in zip(*(each.eqns for each in jaxprs), strict=True)
    }

    def apply(eqn: Equation, *args: Array) -> Arrays:
        fn, given = own[id(eqn)]
        return fn(*filled(args, given))

    return lambda *args: filled(evaluate(jaxprs[0], *args, consts=consts, apply=apply), outputs)


def are_same(values: Sequence[Any]) -> bool:
    return len({*map(constant_key, values)}) == 1


def _picked(constants: Sequence[Any], row: Array) -> Array:
    if are_same(constants):
        return constants[0]
    aval = jax.typeof(constants[0])
    table = jnp.asarray(rows.stacked(constants, aval.dtype))
    return compat.as_weak_as(lax.dynamic_index_in_dim(table, row, keepdims=False), aval)
