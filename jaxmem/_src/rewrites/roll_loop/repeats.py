"""Find the stretches of a jaxpr that repeat, and how each pass feeds the next."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxmem._src.compat import Atom, Equation, Literal, Var
from jaxmem._src.jaxprs.hashing import StructuralHash

FEWEST_PASSES = 8  # a shorter loop costs little as it is
_FEWEST_LEFT = 4  # passes that must be left after those with other zeros or wiring are set aside
_MOST_PERIODS = 24  # each costs a pass over the equations
_LONGEST_LAG = 4  # enough for the usual multistep methods and autoregressions

_Makers = dict[Var, tuple[int, int]]  # the index of an equation, and which of its results


class Earlier(NamedTuple):
    """An operand that is made `lag` passes earlier, by the body's equation at `position`."""

    position: int
    result: int
    lag: int
    firsts: tuple[Atom, ...]  # what stands in for it in the first `lag` passes


class Outside(NamedTuple):
    """An operand that comes from before the loop."""

    atoms: tuple[Atom, ...]  # one for each pass


@dataclasses.dataclass
class Repeat:
    start: int
    period: int
    passes: int
    operands: list[list[Earlier | Outside]]  # of each equation of the body

    @property
    def end(self) -> int:
        return self.start + self.period * self.passes


def find(
    eqns: Sequence[Equation], kinds: Callable[[list[Sequence[Equation]]], np.ndarray]
) -> list[Repeat]:
    """Returns the repeats that save the most equations and do not overlap, in program order.

    Args:
      kinds: takes a list of passes, and gives each a number. Passes with equal numbers may share
        a scan.
    """
    if len(eqns) < FEWEST_PASSES:
        return []
    tokens = np.array([*map(StructuralHash(with_rules=False), eqns)])
    makers = {var: (i, k) for i, eqn in enumerate(eqns) for k, var in enumerate(eqn.outvars)}
    runs = [run for gap in _likely_periods(tokens) for run in _runs(tokens, gap, FEWEST_PASSES)]
    exact, is_taken, found = StructuralHash(with_rules=True), np.zeros(len(eqns), bool), []
    # An outer Python loop covers a little more than all the runs of its inner one together.
    for start, end, period in sorted(runs, key=lambda run: (run[0] - run[1], run[2])):
        free = np.flatnonzero(~is_taken[start:end])
        if len(free) < FEWEST_PASSES * period or free[-1] - free[0] + 1 != len(free):
            continue
        firsts = range(start + int(free[0]), start + int(free[-1]) - period + 2, period)
        for first, last, group in steady(kinds([eqns[i : i + period] for i in firsts])):
            if is_taken[firsts[first] : firsts[last - 1] + period].any():
                continue
            repeat = _wired(eqns, makers, firsts[first], group * period, (last - first) // group)
            if repeat and _is_uniform(eqns, repeat, exact):
                is_taken[repeat.start : repeat.end] = True
                found.append(repeat)
    return sorted(found, key=lambda repeat: repeat.start)


def steady(kinds: np.ndarray) -> list[tuple[int, int, int]]:
    """Returns the stretches of passes whose kinds repeat, as `(first, end, period)`.

    The period is a few passes at most. The stretch with the most periods comes first.
    """
    runs = (run for n in range(1, _LONGEST_LAG + 1) for run in _runs(kinds, n, _FEWEST_LEFT))
    return sorted(runs, key=lambda run: (run[0] - run[1]) // run[2])


def _likely_periods(tokens: np.ndarray) -> list[int]:
    gaps: collections.Counter[int] = collections.Counter()
    last: dict[int, int] = {}
    for index, token in enumerate(tokens.tolist()):
        if token in last:
            gaps[index - last[token]] += 1
        last[token] = index
    frequent = (gap for gap, count in gaps.items() if count >= FEWEST_PASSES - 1)
    return sorted(frequent, key=lambda gap: -gap * gaps[gap])[:_MOST_PERIODS]


def _runs(tokens: np.ndarray, period: int, fewest: int) -> Iterator[tuple[int, int, int]]:
    matches = np.concatenate([[False], tokens[period:] == tokens[:-period], [False]])
    for first, last in np.flatnonzero(matches[1:] != matches[:-1]).reshape(-1, 2).tolist():
        if last - first >= (fewest - 1) * period:
            yield first, last + period, period


def _wired(
    eqns: Sequence[Equation], makers: _Makers, start: int, period: int, passes: int
) -> Repeat | None:
    """Returns the `Repeat` with the source of each operand, or None if the passes are irregular.

    The first few passes and the last may be wired in their own way, and then stay outside the loop.
    """
    for head, tail in itertools.product(range(_LONGEST_LAG), range(2)):
        repeat = Repeat(start + head * period, period, passes - head - tail, [])
        if repeat.passes < _FEWEST_LEFT:
            continue
        for first in range(repeat.start, repeat.start + period):
            columns = zip(*(eqn.invars for eqn in eqns[first : repeat.end : period]), strict=True)
            wires = [_wire(atoms, makers, repeat) for atoms in columns]
            if any(wire is None for wire in wires):
                break
            repeat.operands.append(wires)  # type: ignore[arg-type]
        else:
            return repeat
    return None


def _wire(atoms: tuple[Atom, ...], makers: _Makers, repeat: Repeat) -> Earlier | Outside | None:
    sources = [(-1, 0) if isinstance(a, Literal) else makers.get(a, (-1, 0)) for a in atoms]
    lag = next((t for t, (index, _) in enumerate(sources) if index >= repeat.start), None)
    if lag is None:
        return Outside(atoms)
    index, result = sources[lag]
    expected = [(index + t * repeat.period, result) for t in range(repeat.passes - lag)]
    if lag > _LONGEST_LAG or index >= repeat.start + repeat.period or sources[lag:] != expected:
        return None
    return Earlier(index - repeat.start, result, lag, atoms[:lag])


def _is_uniform(eqns: Sequence[Equation], repeat: Repeat, exact: StructuralHash) -> bool:
    for first in range(repeat.start, repeat.start + repeat.period):
        column = eqns[first : repeat.end : repeat.period]
        strides = column[0].params["strides"] if column[0].primitive.name == "slice" else None
        strided = any(stride != 1 for stride in strides or ())
        if strided and len({eqn.params["start_indices"] for eqn in column}) > 1:
            return False
        if len({*map(exact, column)}) > 1:
            return False
    return True
