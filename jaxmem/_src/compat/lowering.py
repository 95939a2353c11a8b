"""Intercept each program that JAX lowers, for the guard."""

import contextlib
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import jax

from jaxmem._src.compat.aliases import CompilerOptions, Indices, Jaxpr
from jaxmem._src.compat.jaxprs import closed_over
from jaxmem._src.compat.private import VERSION, config, partial_eval, pjit, pxla
from jaxmem._src.hooks import replaced


class Lowering(NamedTuple):
    """A program that JAX is about to compile. `device` is None where nothing has placed it."""

    jaxpr: Jaxpr
    name: str
    donated: Indices
    shardings: tuple[Any, ...]
    device: jax.Device | None
    compiler_options: CompilerOptions


class Interceptor(Protocol):
    """Decides what JAX compiles.

    Attributes:
      may_wait: whether it only inspects programs, and so can be called late. After an explicit
        `.lower()` it is then called from `.compile()`, which can add compiler options.
    """

    may_wait: bool

    def to_lower(self, lowering: Lowering) -> Jaxpr: ...


def intercepting(current: Callable[[], Interceptor | None]) -> AbstractContextManager[None]:
    """In this block, in every thread, JAX compiles the jaxpr that the `current` one returns."""

    def lower(original: Any, jaxpr: Jaxpr, shardings: Any, *rest: Any, **options: Any) -> Any:
        if not (judge := current()) or options.get("lowering_platforms"):  # those are for export
            return original(jaxpr, shardings, *rest, **options)
        _, _, _, is_donated, _, name, *_, own = rest
        placed = [each for each in shardings if getattr(each, "_is_concrete", False)]
        local = (device for each in placed for device in each.addressable_devices)
        device = min(local, key=lambda device: device.id, default=None)
        donated = tuple(i for i, flag in enumerate(is_donated) if flag)
        lowering = Lowering(jaxpr, name, donated, tuple(shardings), device, own)
        if not (judge.may_wait and sys._getframe(2).f_code.co_name == "lower"):
            return original(judge.to_lower(lowering), shardings, *rest, **options)
        lowered = copy.copy(original(jaxpr, shardings, *rest, **options))  # JAX caches its own
        weakly = weakref.proxy(lowered)

        def compile(compiler_options: Any = None, **others: Any) -> Any:
            given = *own, *(compiler_options or {}).items()
            if current() is judge:
                judge.to_lower(lowering._replace(compiler_options=given))
            return pxla.MeshComputation.compile(weakly, compiler_options, **others)

        lowered.compile = compile
        return lowered

    return replaced(pjit, "_pjit_lower", lambda f: functools.wraps(f)(functools.partial(lower, f)))


@functools.cache
def _dispatch_key() -> Any:
    name = ["jaxmem_dispatch_key"] * (VERSION >= (0, 8))
    return config.config_ext.Config(*name, None, include_in_jit_key=True)


@contextlib.contextmanager
def dispatching_under(key: Hashable) -> Iterator[None]:
    """Makes this thread's first call of each jitted function under this key ask for its lowering.

    Nothing is traced or compiled again for that. Calls under other keys are not affected.
    """
    previous = _dispatch_key().swap_local(key)
    try:
        yield
    finally:
        _dispatch_key().set_local(previous)


def dispatch_thread_under(key: Hashable) -> None:
    """As `dispatching_under`, from now on. With None, the thread follows `dispatch_under` again."""
    _dispatch_key().set_local(config.config_ext.unset if key is None else key)


def dispatch_under(key: Hashable) -> None:
    """As `dispatching_under`, from now on, for all the threads that have no key of their own."""
    _dispatch_key().set_global(key)


def dispatch_key() -> Hashable:
    return _dispatch_key().value


def ready_to_lower(closed: Jaxpr, like: Jaxpr) -> Jaxpr:
    """Returns `closed` with high-level primitives expanded, and with the debug names of `like`."""
    lower: Any = getattr(partial_eval, "lower_jaxpr2", partial_eval.lower_jaxpr)
    closed = lower(closed) if closed.is_high else closed
    named = closed.jaxpr.replace(debug_info=like.jaxpr.debug_info)
    return closed_over(named, closed.consts)
