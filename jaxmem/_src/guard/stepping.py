"""Tell a watcher of the steps of a script that does not know it is watched."""

import collections
import functools
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.hooks import replaced
from jaxmem._src.jaxprs.source import Stack, UserCode
from jaxmem._src.watch.watch import Watcher


class Stepper:
    """Is called for each call of a jitted function or a gradient, and tells the watcher of steps.

    A step is a call from whichever of the user's lines makes such calls most often.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._user = watcher, UserCode()
        self._calls: collections.Counter[Stack] = collections.Counter()
        self._steps = 0

    def __call__(self) -> None:
        if compat.is_tracing() or not (stack := self._user.current_stack()):
            return
        self._calls[stack] += 1
        if self._calls[stack] > self._steps:
            self._steps += 1
            self._watcher.step()


def counting_jitted_calls(on_call: Callable[[], None]) -> AbstractContextManager[None]:
    """Makes what `jax.jit` returns in this block tell `on_call` of each of its calls."""

    def counting(jit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(jit)
        def counting_jit(*args: Any, **options: Any) -> Any:
            if not args and "fun" not in options:
                return functools.partial(counting_jit, **options)
            return _Counted(jit(*args, **options), on_call)

        return counting_jit

    return replaced(jax, "jit", counting)


class _Counted:
    def __init__(self, jitted: Any, on_call: Callable[[], None]) -> None:
        functools.update_wrapper(self, jitted, updated=())
        self._jitted, self._on_call = jitted, on_call
        self.__wrapped__ = jitted.__wrapped__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._jitted(*args, **kwargs)
        self._on_call()
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._jitted.__reduce_ex__(protocol)
