"""Guard each program at the point where JAX compiles it.

There the jaxpr is complete, and the user's code has already been traced.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import jax

from jaxmem._src import compat
from jaxmem._src.compat import Jaxpr
from jaxmem._src.compat.lowering import Lowering, dispatch_key, ready_to_lower
from jaxmem._src.cost import xla
from jaxmem._src.cost.device import Device, default_device, of_handle
from jaxmem._src.guard import live
from jaxmem._src.guard.dispatch import Dispatch
from jaxmem._src.guard.guard import Guard
from jaxmem._src.hooks import PerThread
from jaxmem._src.jaxprs import meshes
from jaxmem._src.jaxprs.evaluate import input_avals, retrace


class Seen(NamedTuple):
    """A program that the guard has let run, and a peak that it stays under."""

    dispatch: Dispatch  # without its jaxpr, which would keep the jaxpr's constants alive
    all_bytes: float
    replacement: Jaxpr | None
    at_most: float
    key: Hashable  # the `dispatch_key` under which it was last judged


class Compiles:
    """Passes each program that JAX compiles to the guard.

    Attributes:
      also: an extra check for this thread, which sees each new `Dispatch` before the guard.
      seen: its decisions, since a program with effects is lowered again at each call.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard, self.also, self.may_wait = guard, PerThread(), not guard.shrinks
        self.seen: weakref.WeakKeyDictionary[Jaxpr, dict[object, Seen]]
        self.seen = weakref.WeakKeyDictionary()
        self.largest: dict[Device, float] = {}  # the highest `at_most` on each device

    def to_lower(self, lowering: Lowering) -> Jaxpr:
        if xla.is_being_asked():
            return lowering.jaxpr
        variants = self.seen.setdefault(lowering.jaxpr, {})
        key = lowering.donated, lowering.shardings, lowering.compiler_options
        if not (key in variants and self._still_holds(variants[key], lowering.jaxpr)):
            variants[key] = self._judge(self._dispatch(lowering))
        seen = variants[key] = variants[key]._replace(key=dispatch_key())
        return seen.replacement or lowering.jaxpr

    def _still_holds(self, seen: Seen, jaxpr: Jaxpr) -> bool:
        device = seen.dispatch.device
        if seen.key == dispatch_key() or jax.process_count() > 1:  # all have to decide alike
            return True
        return seen.at_most + live.total(live.on(device, jaxpr)) <= self._guard.budget_on(device)

    def _judge(self, dispatch: Dispatch) -> Seen:
        check: Callable[[Dispatch], None] | None = self.also.value
        if check:
            check(dispatch)
        replacement, jaxpr, device = None, dispatch.jaxpr, dispatch.device
        if solution := self._guard.admit(dispatch):
            with self._guard.stopping_on_failure(dispatch):
                rewritten = retrace(solution.rewrite.fn, input_avals(jaxpr))
                replacement = ready_to_lower(rewritten, like=jaxpr)
        at_most = solution.peak_bytes if solution else dispatch.known_bound
        self.largest[device] = max(self.largest.get(device, 0), at_most)
        bare = dataclasses.replace(dispatch, jaxpr=cast(Jaxpr, None))
        return Seen(bare, dispatch.all_bytes, replacement, at_most, None)

    def _dispatch(self, lowering: Lowering) -> Dispatch:
        user, handle = self._guard.user, lowering.device
        # In a backward pass, JAX knows the line of the operation that is being transposed.
        stack = user.stack(compat.current_traceback()) or user.current_stack()
        device = of_handle(handle) if handle else default_device()
        shardings = [*map(meshes.if_spread, lowering.shardings)]
        dispatch = Dispatch(
            lowering.name, lowering.jaxpr, stack, device, lowering.donated, shardings
        )
        return dataclasses.replace(dispatch, compiler_options=lowering.compiler_options)
