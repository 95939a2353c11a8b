"""The memory and the time of what `shrink` makes, beside the plain program or a rewrite by hand."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxmem
from benchmarks.measuring import (
    MIB,
    best_seconds,
    compile_call,
    compile_gradient,
    in_fresh_process,
    load,
    paths,
    peak_mib,
    relative_error,
    timed,
)
from benchmarks.tables import ERROR, RATIO, TENTHS, TEXT, WHOLE, Row, benchmark

OVER_THE_HAND = 1.25  # a library's budget, over the memory of its rewrite by hand
_FIGURES = {"Budget": WHOLE, "Plain": WHOLE, "Shrunk": TENTHS, "Time": RATIO, "Error": ERROR}


def beside_the_plain(path: Path, grad: bool) -> Row:
    module, compile = load(path), compile_gradient if grad else compile_call
    fn, args = module.build()
    plain, budget = compile(fn, args), module.BUDGET_MIB
    try:
        small = compile(jaxmem.shrink(fn, budget * MIB, grad=grad), args)
    except jaxmem.BudgetError:
        return f"{path.stem} (refused)", budget, peak_mib(plain), None, None, None
    ours, theirs = best_seconds([small, plain], args, rounds=2 if grad else 3)
    got, want = (each(*args)[1] if grad else each(*args) for each in (small, plain))
    figures = peak_mib(plain), peak_mib(small), ours / theirs, relative_error(got, want)
    return path.stem, budget, *figures


@benchmark({"Workload": TEXT} | _FIGURES, averaged=["Time"])
def workloads() -> Iterator[Row]:
    return (beside_the_plain(path, grad=True) for path in paths("workloads"))


@benchmark({"Program": TEXT} | _FIGURES, averaged=["Time"])
def programs() -> Iterator[Row]:
    return (beside_the_plain(path, grad=False) for path in paths("whole_programs"))


@benchmark(
    {"Model": TEXT, "Plain": WHOLE, "Estimate": RATIO, "By hand": WHOLE, "Shrunk": WHOLE}
    | {"Planning": RATIO, "Run": RATIO},
    averaged=["Planning", "Run"],
)
def libraries() -> Iterator[Row]:
    return (in_fresh_process(of_library, path) for path in paths("libraries"))


def of_library(path: Path) -> Row:
    """The module has `build(is_full, by_hand) -> (loss, args)`. Its full size is only compiled."""
    build = load(path).build
    by_hand, (loss, args) = peak_mib(compile_gradient(*build(True, True))), build(True)
    jax.clear_caches()
    plain, compiling = timed(compile_gradient, loss, args)
    jax.clear_caches()
    plan, planning = timed(jaxmem.shrink(loss, OVER_THE_HAND * by_hand * MIB).plan, *args)
    estimate = jaxmem.inspect(loss, args, budget=10**100, confirm=False).peak_bytes / MIB
    memory = peak_mib(plain), estimate / peak_mib(plain), by_hand, plan.peak_bytes / MIB

    (hand_loss, hand_args), (loss, args) = build(False, True), build(False)
    theirs = compile_gradient(hand_loss, hand_args)
    ours = compile_gradient(jaxmem.shrink(loss, OVER_THE_HAND * peak_mib(theirs) * MIB), args)
    seconds = best_seconds([lambda: ours(*args), lambda: theirs(*hand_args)], ())
    return path.stem, *memory, planning / compiling, seconds[0] / seconds[1]


def rnn(params: dict[str, Any], xs: jax.Array) -> Any:
    h, total = jnp.zeros((16, 64)), 0.0
    for t in range(len(xs)):
        h = jnp.tanh(h @ params["hidden"] + xs[t] @ params["input"] + params["bias"])
        total += (h**2).mean()
    return total


@benchmark({"Way": TEXT, "Seconds to plan and compile": TENTHS, "Milliseconds to run": WHOLE})
def unrolled() -> Iterator[Row]:
    keys = jax.random.split(jax.random.key(0), 3)
    params = {
        "hidden": jax.random.normal(keys[0], (64, 64)) / 16,
        "input": jax.random.normal(keys[1], (8, 64)),
        "bias": jnp.zeros(64),
    }
    args = params, jax.random.normal(keys[2], (1000, 16, 8))
    for way, fn in ("shrunk", jaxmem.shrink(rnn)), ("as written", rnn):
        compiled, compiling = timed(compile_gradient, fn, args)
        yield way, compiling, 1000 * best_seconds([compiled], args)[0]
