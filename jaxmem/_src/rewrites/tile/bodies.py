"""How the jaxprs of a call, a loop, a branch or a linear solve are wired to its operands.

Each operand and each result has a number, which we call its slot. A loop's carry is both an operand
and a result, and has one slot.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Aval, Equation, FlatFunction, Jaxpr, PyTree
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.evaluate import bind, retrace
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.splits import SUMMED, Axis


class Port(NamedTuple):
    """An input or an output of a body. If it `is_stacked`, it is one row of its slot's array."""

    slot: int
    is_stacked: bool = False

    def inside(self, axis: Axis) -> Axis:
        return axis - 1 if self.is_stacked and axis not in (None, SUMMED) else axis  # type: ignore[operator]


class Body(NamedTuple):
    jaxpr: Jaxpr
    inputs: list[Port]
    outputs: list[Port]


class Wiring(NamedTuple):
    """An equation's bodies, and the slots of its `results`. Operand `i` has slot `i`."""

    bodies: list[Body]
    results: list[int]

    @property
    def slots(self) -> int:
        ports = (port for body in self.bodies for port in (*body.inputs, *body.outputs))
        return 1 + max(port.slot for port in ports)


def is_call(eqn: Equation) -> bool:
    return primitives.is_plain_call(eqn) or eqn.primitive.name in primitives.CUSTOM_CALLS


def wiring_of(eqn: Equation) -> Wiring | None:
    """Returns how the bodies of `eqn` are wired, or None if tiles cannot enter the equation."""
    name, count = eqn.primitive.name, len(eqn.invars)
    operands = [*map(Port, range(count))]
    results = [*map(Port, range(count, count + len(eqn.outvars)))]
    if is_call(eqn) or name == "cond":
        bodies = [
            Body(each, operands[name == "cond" :], results) for each in walk.inner_jaxprs(eqn)
        ]
    elif name == "scan":
        loop = Loop.of(eqn)
        consts, carries, xs = loop.split(operands)
        xs, ys = (
            [Port(port.slot, True) for port in part] for part in (xs, results[loop.carries :])
        )
        results = carries + ys
        bodies = [Body(loop.body, consts + carries + xs, results)]
    elif name == "while":
        loop, going_on = Loop.of(eqn), Port(count)
        consts, results, _ = loop.split(operands)
        bodies = [
            Body(eqn.params["cond_jaxpr"], consts[: loop.test_consts] + results, [going_on]),
            Body(loop.body, consts[loop.test_consts :] + results, results),
        ]
    elif name == "custom_linear_solve" and count - sum(eqn.params["const_lengths"]) == len(results):
        ends = [0, *itertools.accumulate(eqn.params["const_lengths"])]
        results = operands[ends[-1] :]
        parts = zip(eqn.params["jaxprs"], itertools.pairwise(ends), strict=True)
        bodies = [Body(f, operands[i:j] + results, results) for f, (i, j) in parts if f is not None]
    else:
        return None
    return Wiring(bodies, [port.slot for port in results]) if results else None


def with_bodies(
    eqn: Equation,
    bodies: Sequence[FlatFunction],
    types: Sequence[list[Aval]],
    start: Array,
    args: Arrays,
) -> Arrays:
    """Runs a loop, a branch or a linear solve with `bodies` in place of its own jaxprs.

    Each body takes the tile's start, and then inputs of its `types`.
    """
    name, params = eqn.primitive.name, dict(eqn.params)
    if name == "scan":
        loop = Loop.of(eqn)
        consts, init, xs = loop.split(args)

        def step(carry: Arrays, row: Arrays) -> PyTree:
            results = bodies[0](start, *consts, *carry, *row)
            return [*map(compat.as_weak_as, results, avals.of(carry))], results[loop.carries :]

        carry, ys = lax.scan(step, init, xs, loop.length, loop.reverse, loop.unroll)
        return [*carry, *ys]

    start = jnp.asarray(start)
    pairs = zip(bodies, types, strict=True)
    jaxprs = [retrace(body, [jax.typeof(start), *inputs]) for body, inputs in pairs]
    if name == "cond":
        params["branches"], operands = tuple(jaxprs), [args[0], start, *args[1:]]
    elif name == "while":
        first = params["cond_nconsts"]
        params |= {"cond_jaxpr": jaxprs[0], "cond_nconsts": first + 1}
        params |= {"body_jaxpr": jaxprs[1], "body_nconsts": params["body_nconsts"] + 1}
        operands = [start, *args[:first], start, *args[first:]]
    else:
        old, lengths, supply, new = (
            params["jaxprs"],
            params["const_lengths"],
            iter(args),
            iter(jaxprs),
        )
        parts = [
            [] if f is None else [start, *itertools.islice(supply, n)]
            for f, n in zip(old, lengths, strict=True)
        ]
        params["jaxprs"] = type(old)(*(None if f is None else next(new) for f in old))
        params["const_lengths"] = type(lengths)(*map(len, parts))
        operands = [*itertools.chain(*parts), *supply]
    return bind(eqn.replace(params=params), *operands)
