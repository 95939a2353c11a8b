"""How good the clock's choice is, and how many passes of loops a plan for a GPU makes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax

import jaxmem
from benchmarks.measuring import MIB, in_fresh_process, load, paths, timed
from benchmarks.subjects.launch_bound import LOSSES
from benchmarks.tables import RATIO, TEXT, WHOLE, Row, benchmark
from jaxmem._src.cost import clock
from jaxmem._src.cost.device import default_device
from jaxmem._src.jaxprs import scopes, walk

_CLOSE = 1.5  # a candidate that is slower than this many times the best is timed only once more


@benchmark(
    {"Program": TEXT, "Plans timed": WHOLE, "Seconds to plan": WHOLE}
    | {"Over the fastest": RATIO, "Over the predicted": RATIO},
    averaged=["Over the fastest", "Over the predicted"],
)
def measured() -> Iterator[Row]:
    for folder in "workloads", "whole_programs":
        for path in paths(folder):
            yield in_fresh_process(timed_again, path, folder == "workloads")


def timed_again(path: Path, grad: bool) -> Row:
    module, stopwatch, seen = load(path), clock.stopwatch, {}
    fn, args = module.build()

    def watched(*given: Any) -> Any:
        seen[run := stopwatch(*given)] = (seconds := [])
        return lambda: seconds.append(run()) or seconds[-1]

    small = jaxmem.shrink(fn, module.BUDGET_MIB * MIB, grad=grad, measure=True)
    try:
        with mock.patch.object(clock, "stopwatch", watched):
            plan, planning = timed(small.plan, *args)
    except jaxmem.BudgetError:
        return f"{path.stem} (refused)", None, None, None, None
    if not plan.measured:
        return path.stem, 0, planning, None, None
    predicted, chosen = next(iter(seen)), min(seen, key=lambda run: min(seen[run]))
    with clock.running_on(default_device()):  # they would be compiled again outside it
        again = {run: run() for run in seen}
        for _ in range(2):
            bar = _CLOSE * min(again.values())
            again |= {run: min(best, run()) for run, best in again.items() if best <= bar}
    ratios = again[chosen] / min(again.values()), again[chosen] / again[predicted]
    return path.stem, len(seen), planning, *ratios


def passes(jaxpr: Any) -> float:
    def of_equation(eqn: Any) -> float:
        inner = [*map(passes, walk.inner_jaxprs(eqn))]
        if eqn.primitive.name == "cond":
            return (min if scopes.is_seldom_dear(eqn) else max)(inner)
        if eqn.primitive.name in ("scan", "while"):
            return scopes.steps_of(eqn) * (1 / eqn.params.get("unroll", 1) + sum(inner))
        return sum(inner)

    return sum(map(of_equation, jaxpr.eqns))


@benchmark(
    {"Loss": TEXT, "Passes as written": WHOLE, "Shrunk": WHOLE, "MiB": WHOLE, "Remedies": TEXT}
)
def on_paper() -> Iterator[Row]:
    for name, (loss, arg, budget) in LOSSES.items():
        small = jaxmem.shrink(loss, budget * MIB, device="h100")
        plan = small.plan(arg)
        counts = (passes(jax.make_jaxpr(jax.value_and_grad(f))(arg)) for f in (loss, small))
        yield name, *counts, plan.peak_bytes / MIB, ", ".join(plan.remedies)
