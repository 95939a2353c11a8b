"""Intercept calls of a library's function, where the library offers no hook of its own."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


class PerThread(threading.local):
    """A value for one thread. A `ContextVar` would follow `asyncio.to_thread` into another."""

    value: Any = None

    @contextlib.contextmanager
    def set_to(self, value: Any) -> Iterator[None]:
        previous, self.value = self.value, value
        try:
            yield
        finally:
            self.value = previous


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Puts `wrap(owner.name)` in the place of `owner.name` for all threads, during the block."""
    original = getattr(owner, name)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


class Hook:
    """Intercepts calls of the function `owner.name`, or `owner[name]` if `owner` is a dict.

    The function is replaced only while some thread is inside `around`.
    """

    def __init__(self, owner: Any, name: Any) -> None:
        get, put = (dict.get, dict.__setitem__) if type(owner) is dict else (getattr, setattr)
        self._get: Callable[..., Any] = functools.partial(get, owner, name)
        self._put: Callable[..., Any] = functools.partial(put, owner, name)
        self._wrapper = PerThread()
        self._lock = threading.Lock()
        self._users = 0
        self._original: Any = None

    @contextlib.contextmanager
    def around(self, wrapper: Callable[..., Any] | None) -> Iterator[None]:
        """Sends this thread's calls in the block to `wrapper(original, *args, **kwargs)`.

        If `wrapper` is None, they go to the original function.
        """
        with self._lock:
            if not self._users:
                self._original = self._get()
                self._put(self._stand_in(self._original))
            self._users += 1
        try:
            with self._wrapper.set_to(wrapper):
                yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._put(self._original)

    def _stand_in(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if wrapper := self._wrapper.value:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        return stand_in
