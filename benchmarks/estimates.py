"""How close the estimate is to XLA's figure, on this machine's device and for a named card."""

import statistics
from collections.abc import Iterator
from typing import Any

import jax

import jaxmem
from benchmarks.measuring import compile_gradient, load, paths, timed
from benchmarks.subjects.small_programs import PROGRAMS
from benchmarks.tables import RATIO, SHARE, TEXT, WHOLE, Row, benchmark

CARD = "a100-40gb"
UNLIMITED = 10**100
_COLUMNS = {"Programs": TEXT, "Count": WHOLE, "Median error": SHARE}
_COLUMNS |= {"Lowest": RATIO, "Highest": RATIO, "Furthest off": TEXT}


def built(folder: str, *options: Any) -> Iterator[tuple[str, Any]]:
    return ((path.stem, load(path).build(*options)) for path in paths(folder))


def summary(title: str, ratios: dict[str, float]) -> Row:
    values = ratios.values()
    furthest = max(ratios, key=lambda name: max(ratios[name], 1 / ratios[name]))
    error = statistics.median(abs(ratio - 1) for ratio in values)
    return title, len(ratios), error, min(values), max(values), furthest


@benchmark(_COLUMNS | {"Time": RATIO})
def estimates() -> Iterator[Row]:
    for title, programs in ("workloads", built("workloads")), ("small programs", PROGRAMS.items()):
        ratios, times = {}, []
        for name, (fn, args) in programs:
            jax.clear_caches()
            report, inspecting = timed(lambda *call: jaxmem.inspect(*call, confirm=False), fn, args)
            jax.clear_caches()
            compiled, compiling = timed(compile_gradient, fn, args)
            ratios[name] = report.temp_bytes / compiled.memory_analysis().temp_size_in_bytes
            times.append(inspecting / compiling)
        yield *summary(title, ratios), statistics.geometric_mean(times)


@benchmark(_COLUMNS)
def cards() -> Iterator[Row]:
    groups = {
        "workloads": built("workloads"),
        "small programs": PROGRAMS.items(),
        "whole programs": built("whole_programs"),
        "libraries": built("libraries", True),
    }
    for title, programs in groups.items():
        ratios, options = {}, {"grad": title != "whole programs", "device": CARD}
        for name, (fn, args) in programs:
            plan = jaxmem.shrink(fn, UNLIMITED, remedies=[], **options).plan(*args)
            if not plan.confirmed:
                raise SystemExit(f"XLA has not compiled for the card.\n{plan}")
            report = jaxmem.inspect(fn, args, budget=UNLIMITED, confirm=False, **options)
            ratios[name] = report.peak_bytes / plan.peak_bytes
        yield summary(title, ratios)
