"""jaxmem.scan at the bytes that Equinox uses, and pairwise_sum beside the whole table.

Compile time includes tracing, and for jaxmem the search for how many checkpoints fit.
"""

import functools
import math
import statistics

import equinox.internal
import jax
import jax.numpy as jnp
from common import MIB, best_seconds, compile_gradient, peak_bytes, timed
from jax import lax
from loop_bodies import BODIES

import jaxmem


def by_hand(step, init, xs, length):
    block = max(size for size in range(1, math.isqrt(length) + 1) if length % size == 0)
    rows = jax.tree.map(lambda x: x.reshape(-1, block, *x.shape[1:]), xs)
    inner = jax.checkpoint(lambda carry, x: lax.scan(jax.checkpoint(step), carry, x, block))
    return lax.scan(inner, init, rows, length // block)


def build(body, scan):
    loss, args = body(scan)
    jax.clear_caches()
    return timed(compile_gradient, loss, args)


def show(name, way, compiled, seconds, compiling):
    memory = peak_bytes(compiled) / MIB
    print(
        f"{name:9} {way:24} {memory:7.1f} MiB {1000 * seconds:6.0f} ms  compile {compiling:.2f} s"
    )


def compare(body):
    built = {"jax.grad": build(body, lax.scan), "nested by hand": build(body, by_hand)}
    for count in None, 32, 12:
        theirs = functools.partial(equinox.internal.scan, kind="checkpointed", checkpoints=count)
        built[f"Equinox, {count or 'default'}"] = compiled, _ = build(body, theirs)
        ours = functools.partial(jaxmem.scan, budget=peak_bytes(compiled))
        built[f"jaxmem, as for {count or 'default'}"] = build(body, ours)
    programs, compiling = zip(*built.values(), strict=True)
    times = best_seconds(programs, body(lax.scan)[1], rounds=5)
    for row in zip(built, programs, times, compiling, strict=True):
        show(body.__name__, *row)
    return [[each[i + 1] / each[i] for i in (2, 4, 6)] for each in (times, compiling)]


def compare_pairs(count=8000):
    def term(a, b):
        return jnp.exp(-((a - b) ** 2).sum())

    def table(x):
        return jnp.triu(jax.vmap(jax.vmap(term, (None, 0)), (0, None))(x, x), 1).sum()

    points = (jax.random.normal(jax.random.key(0), (count, 3)),)
    ways = {"the table": table, "pairwise_sum": lambda x: jaxmem.pairwise_sum(term, x, pairs="i<j")}
    programs, compiling = zip(
        *(timed(compile_gradient, f, points) for f in ways.values()), strict=True
    )
    for row in zip(ways, programs, best_seconds(programs, points), compiling, strict=True):
        show("pairs", *row)
    large = compile_gradient(ways["pairwise_sum"], (jax.ShapeDtypeStruct((100_000, 3), "float32"),))
    print(f"pairwise_sum over 100,000 points compiles to {peak_bytes(large) / MIB:.1f} MiB")


if __name__ == "__main__":
    print("jax", jax.__version__)
    results = [compare(body) for body in BODIES]
    for index, what in enumerate(["time", "compile time"]):
        ratios = [ratio for each in results for ratio in each[index]]
        listed = " ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{what} over Equinox's: mean {statistics.mean(ratios):.2f}x ({listed})")
    compare_pairs()
