"""Refuse a program that is too long to analyse, and name the Python loop that made it so."""

import collections
import contextlib
from collections.abc import Iterator

from jaxmem._src import compat
from jaxmem._src.compat import Jaxpr, Traceback
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import source, walk
from jaxmem._src.jaxprs.python_loops import enclosing_loop

MANY_EQUATIONS = 2000  # compiling takes seconds from here on
MAX_EQUATIONS = 300_000
_SAMPLE_EVERY = 97  # a prime, so that the samples do not keep step with a loop's body


def is_long(jaxpr: Jaxpr) -> bool:
    return walk.Tally()(jaxpr) >= MANY_EQUATIONS


class _TooLong(BaseException):
    """Not an `Exception`, so that it passes through any handler in the traced code."""


@contextlib.contextmanager
def limiting_equations(name: str, user: source.UserCode) -> Iterator[None]:
    """Stop the tracing in this block as soon as it passes the limit."""
    count = 0
    samples: list[Traceback] = []

    def observe(traceback: Traceback) -> None:
        nonlocal count
        count += 1
        if count % _SAMPLE_EVERY == 0:
            samples.append(traceback)
        if count > MAX_EQUATIONS:
            raise _TooLong

    try:
        with compat.observing_equations(observe):
            yield
    except _TooLong:
        raise _refusal(name, collections.Counter(map(user.stack, samples))) from None


def check_inlined_length(jaxpr: Jaxpr, name: str, user: source.UserCode) -> None:
    """Raises if the jaxpr would have too many equations with all its calls inlined.

    `limiting_equations` misses this case: a jitted step is traced once, but is compiled once for
    each call.
    """
    tally = walk.Tally()
    if tally(jaxpr) <= MAX_EQUATIONS:
        return
    weights: collections.Counter[source.Stack] = collections.Counter()
    callers: list[Traceback] = []
    while (largest := max(jaxpr.eqns, key=tally.within)) and tally.within(largest) > MAX_EQUATIONS:
        callers.insert(0, largest.source_info.traceback)
        jaxpr = max(walk.inner_jaxprs(largest), key=tally)
    for eqn in jaxpr.eqns:
        weights[user.stack(eqn.source_info.traceback, *callers)] += tally.within(eqn)
    raise _refusal(name, weights)


def _refusal(name: str, weights: collections.Counter[source.Stack]) -> JaxmemError:
    ((stack, _),) = weights.most_common(1)
    loop = enclosing_loop(stack)
    return JaxmemError(
        f"{name} traces to more than {MAX_EQUATIONS:,} operations, which is more than jaxmem "
        f"analyses. Tracing unrolls this Python loop:{source.quote((loop,) if loop else stack)}\n"
        "Write it as jax.lax.scan or jax.lax.fori_loop, which trace their body once."
    )
