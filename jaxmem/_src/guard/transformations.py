"""Guard JAX's transformations as a whole where they are called outside `jax.jit`.

Flax, Equinox and NumPyro call them too.
"""

import collections
import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

import jax
import numpy as np

from jaxmem._src import compat
from jaxmem._src.api.shrink import shrink
from jaxmem._src.calls import arguments, reading, wrapping
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Arrays, FlatFunction, Jaxpr, eager
from jaxmem._src.cost.device import default_device
from jaxmem._src.errors import BudgetError
from jaxmem._src.guard import escapes, live
from jaxmem._src.guard.dispatch import Dispatch
from jaxmem._src.guard.guard import Entry, Guard
from jaxmem._src.hooks import replaced
from jaxmem._src.jaxprs import hashing, source, walk
from jaxmem._src.jaxprs.deferral import EARLY, Deferral, Deferred
from jaxmem._src.reports.inspect import inspect

_GRADIENTS = "grad", "value_and_grad"
NAMES = *_GRADIENTS, "jacrev", "jacobian", "jacfwd", "hessian", "vmap"
_ARRAYS = jax.Array, np.ndarray
_MOST_PLANS = 16


@contextlib.contextmanager
def installed(current: Callable[[], "Calls | None"]) -> Iterator[None]:
    """In this block, JAX's transformations go through the `current` guard, if there is one."""
    with contextlib.ExitStack() as stack:
        for name in NAMES:
            wrap = functools.partial(_guarded, current, name in _GRADIENTS)
            stack.enter_context(replaced(jax, name, wrap))
        yield


def _guarded(
    current: Callable[[], "Calls | None"], is_gradient: bool, transform: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(transform)
    def guarded_transform(fun: Any, *options: Any, **named: Any) -> Any:
        plain = transform(fun, *options, **named)
        if source.is_own(sys._getframe(1).f_code.co_filename):
            return plain

        @functools.wraps(plain)
        def transformed(*args: Any, **kwargs: Any) -> Any:
            if not (calls := current()):
                return plain(*args, **kwargs)
            if is_gradient:
                calls.on_step()
            try:
                if compat.is_tracing():
                    return plain(*args, **kwargs)
                return calls.eagerly(plain, fun, args, kwargs)
            except ValueError as error:
                if not (is_gradient and compat.is_while_reversal_error(error)):
                    raise
                given = dict(zip(("argnums", "has_aux"), options, strict=False))
                given |= {key: named[key] for key in ("argnums", "has_aux") if key in named}
                if (small := calls.reversible(fun, args, kwargs, given)) is None:
                    raise
            return transform(small, *options, **named)(*args, **kwargs)

        return transformed

    return guarded_transform


class Calls:
    """Passes each call of a transformation to the guard. `on_step` is told of each gradient."""

    def __init__(self, guard: Guard, on_step: Callable[[], None]) -> None:
        self._guard, self.on_step = guard, on_step
        self._seen: set[Hashable] = set()
        self._plans: _Plans = collections.OrderedDict()

    def eagerly(self, plain: Callable[..., Any], fun: Any, args: Any, kwargs: Any) -> Any:
        guard, leaves = self._guard, compat.leaves_of((args, kwargs))
        if not all(x.is_fully_addressable for x in leaves if isinstance(x, jax.Array)):
            return plain(*args, **kwargs)  # what is deferred would depend on each host's memory
        runner = _Runner(guard, self._plans, fun)
        # Recording every operation takes time, so it is done once for each call site and shape.
        caller = sys._getframe(2)
        key = caller.f_code, caller.f_lasti, *(x.shape for x in leaves if isinstance(x, _ARRAYS))
        is_new = key not in self._seen
        self._seen.add(key)
        # With `--shrink`, deferring starts early, to leave room for a rewrite. Otherwise nothing is
        # deferred until the call would go over the budget. Nor is it if JAX is to look for NaN in
        # every result, since a deferred one that nobody reads is never computed.
        starts_early = guard.shrinks and not eager.checks_every_result()
        deferral = Deferral(runner, leaves, is_new, EARLY if starts_early else 1)
        # A weak reference, since a cycle would keep the deferral's arrays alive.
        runner.deferral = cast(Deferral, weakref.proxy(deferral))
        try:
            with compat.set_current_trace(deferral), eager.fetching_values_of(Deferred):
                result = plain(*args, **kwargs)
        except Exception as error:  # the script may go on, and use what the function has stored
            if not (isinstance(error, BudgetError) or compat.is_while_reversal_error(error)):
                escapes.finish(deferral, None)
            raise
        result = escapes.finish(deferral, result)
        if is_new and runner.has_fitted:
            guard.look_at(runner.dispatch(deferral.whole()))
        return result

    def reversible(self, fun: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
        """Handles JAX's refusal to reverse a `while_loop`, which does not say which loop it is.

        With `--shrink`, returns a shrunk `fun` that can be differentiated. Otherwise it prints a
        report on `fun`, and returns None.
        """
        guard = self._guard
        entry = Entry(guard.user.current_stack(), arguments.name_of(fun))
        with guard.at_work(entry.stack, entry.name):
            if not guard.shrinks:
                entry.report = inspect(fun, args, kwargs, grad=True, budget=guard.budget, **options)
                entry.remark = "has no gradient"
                if guard.note(entry):
                    guard.show(entry.report)
                return None
            # Shrink `fun` anew at each call, since what it closes over may have changed.
            small = shrink(fun, guard.budget_on(default_device()), grad=True, **options)
            try:
                entry.remark = "; ".join(small.plan(*args, **kwargs).changes)
            except BudgetError as error:
                entry.refusal = error
            else:
                if guard.note(entry):
                    guard.say(str(entry))
                return small
        return guard.stop(entry) if entry.refusal else None


_Plans = collections.OrderedDict[Hashable, tuple[int, FlatFunction]]  # (peak bytes, function)


@dataclasses.dataclass
class _Runner:
    """Runs what one call has deferred."""

    guard: Guard
    plans: _Plans
    fun: Any
    has_fitted: bool = True  # whether everything so far has fitted without a rewrite
    deferral: Deferral = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._judged: tuple[Jaxpr | None, bool] = None, True
        self._device = default_device()
        self._budget = self.guard.budget_on(self._device)

    def room(self) -> float:
        # Counting the live arrays is slow, so use the quick bound while it is under half the
        # budget.
        if (used := live.at_most(self._device)) > self._budget / 2:
            used = live.total(live.on(self._device))
        return max(self._budget - used, 0)

    def dispatch(self, jaxpr: Jaxpr) -> Dispatch:
        name, user = arguments.name_of(self.fun), self.guard.user
        if not user.owns_function(self.fun):  # a library has wrapped the user's
            name = (
                reading.outermost_function(Program.of_jaxpr(name, jaxpr), user.current_stack())
                or name
            )
        return Dispatch(name, jaxpr, user.current_stack(), self._device, is_eager=True)

    def fits(self, jaxpr: Jaxpr) -> bool:
        if self._judged[0] is not jaxpr:
            verdict = self.guard.fits(self.dispatch(jaxpr))
            self.has_fitted &= verdict is not None
            self._judged = jaxpr, verdict is not False  # what cannot be judged runs as it is
        return self._judged[1]

    def run(self, jaxpr: Jaxpr, inputs: Arrays) -> Arrays:
        if self.fits(jaxpr):
            return compat.eval_jaxpr(jaxpr, *inputs)
        if self.deferral.records and not self.guard.shrinks:  # the report is on the whole call
            whole, made = self.deferral.leading_to(walk.variables(jaxpr.outvars))
            self.guard.stop_if_over(dataclasses.replace(self.dispatch(whole), made=made))
        self.has_fitted, key = False, hashing.exact(jaxpr, with_rules=False)
        room = self._budget - live.total(live.on(self._device, but_for=jaxpr))
        if key is None or key not in self.plans or self.plans[key][0] > room:
            if (solution := self.guard.admit(self.dispatch(jaxpr))) is None:
                return compat.eval_jaxpr(jaxpr, *inputs)
            _, rewrite, peak_bytes, problem = solution
            self.plans[key] = peak_bytes, wrapping.jitted(problem.program, rewrite.fn)
            if len(self.plans) > _MOST_PLANS:
                self.plans.popitem(last=False)
        with self.guard.unguarded():
            return self.plans[key][1](*inputs)
