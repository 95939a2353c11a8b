"""Put a guard to work, for a block in one thread or for the whole process, and take it away."""

import contextlib
import dataclasses
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import wrapt

from jaxmem._src.compat import lowering
from jaxmem._src.cost.device import check_budget
from jaxmem._src.errors import UsageError
from jaxmem._src.guard import executables, transformations
from jaxmem._src.guard.compiles import Compiles
from jaxmem._src.guard.guard import Guard
from jaxmem._src.sizes import Budget


def guard(
    budget: Budget | None = None, *, shrink: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Looks at each JAX program that this thread runs in the block, before it allocates.

    The budget covers the program together with the arrays that are already live. An inner block
    takes the place of an outer one. Afterwards JAX is as it was, and no function stays rewritten.

    >>> import jax, jax.numpy as jnp
    >>> def loss(w):
    ...     return jax.lax.fori_loop(0, 10**6, lambda i, u: jnp.sin(u * w), w).sum()
    >>> with guard("8GiB"):
    ...     jax.grad(loss)(jnp.ones(10**5))  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    BudgetError: Stopped at ..., before the allocation.

    Args:
      budget: bytes, or text such as "2GiB" or "50%" of the device. The default is 80%.
      shrink: whether to rewrite a program that is over the budget, and run that.

    Raises:
      BudgetError: in the block, where a program is over the budget and is not, or cannot be,
        shrunk. Its `report` says why.
    """
    if callable(budget):
        raise UsageError("jaxmem.guard takes a budget, and makes a block: with jaxmem.guard(): ...")
    check_budget(budget)
    return _Block(budget, shrink)


@dataclasses.dataclass(eq=False)
class _Block(contextlib.ContextDecorator):
    """What `guard` returns. Blocks may end in any order, as those of coroutines do."""

    budget: Budget | None
    shrinks: bool

    def __enter__(self) -> None:
        guarding, undo = Guarding(Guard(self.budget, self.shrinks)), contextlib.ExitStack()
        undo.enter_context(hooks.held())
        _thread.open.append(_OpenBlock(self, guarding, object(), undo))
        lowering.dispatch_thread_under(_thread.open[-1].key)

    def __exit__(self, *_: object) -> None:
        own = next(each for each in reversed(_thread.open) if each.block is self)
        _thread.open.remove(own)
        lowering.dispatch_thread_under(_thread.open[-1].key if _thread.open else None)
        own.undo.close()


class _OpenBlock(NamedTuple):
    block: _Block
    guarding: "Guarding"
    key: object
    undo: contextlib.ExitStack


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[_OpenBlock] = []


class Guarding:
    """A guard, and what it remembers of the programs that it has seen."""

    def __init__(self, guard: Guard, on_step: Callable[[], None] = lambda: None) -> None:
        self.guard, self.compiles = guard, Compiles(guard)
        self.calls = transformations.Calls(guard, on_step)
        self.executables = executables.Executables(guard)
        self.twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def in_all_threads(self) -> Iterator[None]:
        with hooks.held():
            _everywhere.append(self)
            lowering.dispatch_under(object())
            try:
                yield
            finally:
                _everywhere.remove(self)
                lowering.dispatch_under(object() if _everywhere else None)

    def look_again(self) -> None:
        """Has each program judged at its next call, if the largest may no longer have room."""
        largest = self.compiles.largest.items()
        if not all(self.guard.has_room_for(nbytes, device) for device, nbytes in largest):
            lowering.dispatch_under(object())


_thread, _everywhere = _Thread(), list[Guarding]()


def current() -> Guarding | None:
    active = _thread.open[-1].guarding if _thread.open else next(reversed(_everywhere), None)
    return None if active is None or active.guard.is_at_work else active


@dataclasses.dataclass
class _Hooks:
    """The changes to JAX and NumPyro, which are there for as long as any guard is."""

    users: int = 0
    is_installed: bool = False
    has_numpyro: bool = False
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    undo: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self.lock:
            self.users += 1
        try:
            with self.lock:
                if not self.is_installed:
                    self._install()
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.is_installed = False
                    self.undo.close()

    def _install(self) -> None:
        def part(name: str) -> Callable[[], Any]:
            return lambda: getattr(current(), name, None)

        self.undo.enter_context(lowering.intercepting(part("compiles")))
        self.undo.enter_context(transformations.installed(part("calls")))
        self.undo.enter_context(executables.installed(part("executables")))
        self.is_installed, self.has_numpyro = True, False
        self.cover_numpyro()
        _after_importing_numpyro()

    def cover_numpyro(self, *_: object) -> None:
        with self.lock:
            is_imported = hasattr(sys.modules.get("numpyro"), "infer")  # and not only begun
            if self.is_installed and is_imported and not self.has_numpyro:
                from jaxmem._src.guard import algorithms

                self.has_numpyro = True
                self.undo.enter_context(algorithms.installed(current))


hooks = _Hooks()


@functools.cache
def _after_importing_numpyro() -> None:
    wrapt.register_post_import_hook(hooks.cover_numpyro, "numpyro")
