"""The coordinates of the page's two charts."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from jaxmem._src.reports.contents import Contents, Option, decisive_bytes
from jaxmem._src.sizes import format_size

WIDTH, LEFT, RIGHT, TOP = 720, 62, 706, 22

Tick = tuple[float, str]


@dataclasses.dataclass
class Course:
    """The chart of memory over the course of the program."""

    reserved: str  # the points of a polygon
    filled: str
    turn: float | None  # where the backward pass begins
    peak: tuple[float, float]
    budget: float | None  # None if it is far above the chart
    ticks: list[Tick]
    height: int = 210
    bottom: int = 182


def course(report: Contents) -> Course | None:
    moments, budget, bottom = report.timeline, report.budget_bytes, Course.bottom
    if not moments:
        return None
    highest = max(moments, key=lambda moment: moment.bytes)
    is_near = budget is not None and budget <= 3 * highest.bytes
    top = 1.04 * max(highest.bytes, budget if budget and is_near else 1)

    def x(position: float) -> float:
        return round(LEFT + position * (RIGHT - LEFT), 1)

    def y(size: float) -> float:
        return round(bottom - size / top * (bottom - TOP), 1)

    def polygon(sizes: Sequence[int]) -> str:
        points = (f"{x(m.position)},{y(size)}" for m, size in zip(moments, sizes, strict=True))
        return " ".join([f"{LEFT},{bottom}", *points, f"{RIGHT},{bottom}"])

    step = 2 ** max(math.ceil(math.log2(top / 4)), 0)
    return Course(
        polygon([moment.bytes for moment in moments]),
        polygon([moment.filled_bytes for moment in moments]),
        next((x(moment.position) for moment in moments if moment.is_backward), None),
        (x(highest.position), y(highest.bytes)),
        y(budget) if budget and is_near else None,
        [(y(size), format_size(size) if size else "0") for size in range(0, int(top) + 1, step)],
    )


@dataclasses.dataclass
class Tradeoffs:
    """The chart of each option's memory against its predicted time, on logarithmic scales."""

    points: list[tuple[float, float, int, Option | None]]  # None is the function as written
    budget: float | None
    sizes: list[Tick]
    times: list[Tick]
    height: int = 230
    bottom: int = 190


def tradeoffs(report: Contents) -> Tradeoffs | None:
    known: list[tuple[float, int, int, Option | None]] = [
        (option.relative_time, option.peak_bytes, number, option)
        for number, option in enumerate(report.options, 1)
        if option.peak_bytes and option.relative_time
    ]
    if not known or not (peak := decisive_bytes(report)):
        return None
    known.append((1.0, peak, 0, None))
    sizes = [math.log2(size) for _, size, _, _ in known]
    times = [math.log2(time) for time, _, _, _ in known]
    budget = math.log2(report.budget_bytes or 1)
    is_near = min(sizes) - 4 < budget < max(sizes) + 4
    sizes += [budget] * is_near
    low, high = min(sizes) - 0.7, max(sizes) + 0.7
    fast, slow = min(*times, -0.8) - 0.3, max(*times, 0.8) + 0.3

    def x(time: float) -> float:
        return round(LEFT + (time - fast) / (slow - fast) * (RIGHT - LEFT), 1)

    def y(size: float) -> float:
        return round(Tradeoffs.bottom - (size - low) / (high - low) * (Tradeoffs.bottom - TOP), 1)

    return Tradeoffs(
        [(x(math.log2(t)), y(math.log2(size)), *rest) for t, size, *rest in reversed(known)],  # type: ignore[misc]
        y(budget) if is_near else None,
        [(y(power), format_size(2**power)) for power in _powers(low, high, 5)],
        [(x(power), f"{2.0**power:g}x") for power in _powers(fast, slow, 8)],
    )


def _powers(low: float, high: float, most: int) -> list[int]:
    step = math.ceil((high - low) / most)
    powers = itertools.count(math.ceil(low / step) * step, step)
    return [*itertools.takewhile(lambda power: power <= high, powers)]
