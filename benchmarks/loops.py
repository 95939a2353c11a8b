"""`jaxmem.scan` in the bytes that Equinox's scan takes, and `pairwise_sum` beside a whole table."""

import functools
from collections.abc import Iterator
from typing import Any

import equinox.internal
import jax
import jax.numpy as jnp

import jaxmem
from benchmarks.measuring import MIB, Function, best_seconds, compile_gradient, peak_mib, timed
from benchmarks.subjects.loop_bodies import BODIES
from benchmarks.tables import RATIO, TENTHS, TEXT, WHOLE, Row, benchmark


def build(body: Function, scan: Function) -> tuple[Any, float]:
    loss, args = body(scan)
    jax.clear_caches()
    return timed(compile_gradient, loss, args)


@benchmark(
    {"Body, and Equinox's checkpoints": TEXT, "Plain": WHOLE, "Equinox": TENTHS, "jaxmem": TENTHS}
    | {"Run": RATIO, "Compile": RATIO},
    averaged=["Run", "Compile"],
)
def scans() -> Iterator[Row]:
    for body in BODIES:
        plain, args = peak_mib(build(body, jax.lax.scan)[0]), body(jax.lax.scan)[1]
        for count in None, 32, 12:
            scan = functools.partial(equinox.internal.scan, kind="checkpointed", checkpoints=count)
            theirs, their_compile = build(body, scan)
            ours, compile = build(
                body, functools.partial(jaxmem.scan, budget=peak_mib(theirs) * MIB)
            )
            seconds, their_seconds = best_seconds([ours, theirs], args)
            memory = plain, peak_mib(theirs), peak_mib(ours)
            times = seconds / their_seconds, compile / their_compile
            yield f"{body.__name__}, {count or 'default'}", *memory, *times


@benchmark({"Way": TEXT, "MiB": TENTHS, "Seconds": TENTHS})
def pairs() -> Iterator[Row]:
    def term(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.exp(-((a - b) ** 2).sum())

    def table(x: jax.Array) -> jax.Array:
        return jnp.triu(jax.vmap(jax.vmap(term, (None, 0)), (0, None))(x, x), 1).sum()

    tiled = functools.partial(jaxmem.pairwise_sum, term, pairs="i<j")
    points = (jax.random.normal(jax.random.key(0), (8000, 3)),)
    for way, fn in ("one table", table), ("pairwise_sum", tiled):
        compiled = compile_gradient(fn, points)
        yield f"8,000 points, {way}", peak_mib(compiled), best_seconds([compiled], points)[0]
    large = compile_gradient(tiled, (jax.ShapeDtypeStruct((100_000, 3), "float32"),))
    yield "100,000 points, pairwise_sum", peak_mib(large), None
