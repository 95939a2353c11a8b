"""Guard what `.compile()` has returned. It has no jaxpr any more, so it can only be stopped."""

import functools
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import jax

from jaxmem._src.compat.lowering import dispatch_key
from jaxmem._src.cost.device import default_device
from jaxmem._src.errors import BudgetError
from jaxmem._src.guard import live
from jaxmem._src.guard.guard import Entry, Guard
from jaxmem._src.hooks import replaced
from jaxmem._src.sizes import format_need, format_size


def installed(current: Callable[[], "Executables | None"]) -> AbstractContextManager[None]:
    def guarded(call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def checked(compiled: jax.stages.Compiled, /, *args: Any, **kwargs: Any) -> Any:
            if executables := current():
                executables.check(compiled)
            return call(compiled, *args, **kwargs)

        return checked

    return replaced(jax.stages.Compiled, "__call__", guarded)


class Executables:
    def __init__(self, guard: Guard) -> None:
        self._guard, self._passed = guard, weakref.WeakKeyDictionary[Any, Hashable]()

    def check(self, compiled: jax.stages.Compiled) -> None:
        if self._passed.get(compiled) == dispatch_key() or not (
            memory := compiled.memory_analysis()
        ):
            return
        guard, device = self._guard, default_device()
        own = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        if not guard.has_room_for(own, device):
            peak, budget = own + live.total(live.on(device)), guard.budget_on(device)
            message = (
                f"With the live arrays it needs {format_need(peak, budget)}. The budget is "
                f"{format_size(budget)}. For a report or a cure, call the jitted function itself."
            )
            refusal = BudgetError(message, budget, peak)
            guard.stop(Entry(guard.user.current_stack(), "a compiled program", refusal=refusal))
        self._passed[compiled] = dispatch_key()
