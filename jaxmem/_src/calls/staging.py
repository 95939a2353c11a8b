"""Give a shrunk function the methods of `jax.jit`'s result, such as `lower`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, ItemsView, Iterator, KeysView
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.calls import wrapping
from jaxmem._src.calls.arguments import Args, Call, Kwargs

_METHODS = "trace", "lower", "eval_shape"

Prepared = Callable[[Call], wrapping.Replacement]


class _Attributes(dict[str, Any]):
    """A function's `__dict__`, from which `functools.wraps` does not copy our methods.

    If it did, `jax.jit(jax.grad(small)).lower` would be `small.lower`, and take no gradient.
    """

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if name not in _METHODS)

    def keys(self) -> Any:
        return KeysView(self)

    def items(self) -> Any:
        return ItemsView(self)


def add_methods(small: Any, fn: Callable[..., Any], prepared: Prepared) -> None:
    """Gives the methods to `small`, which stays a plain function that libraries can bind."""

    def staged(method: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(_as_jitted(fn, prepared, args, kwargs), method)(*args, **kwargs)

    methods = {name: functools.partial(staged, name) for name in _METHODS}
    small.__dict__ = _Attributes(vars(small) | methods)


def _as_jitted(
    fn: Callable[..., Any],
    prepared: Prepared,
    args: Args,
    kwargs: Kwargs,
) -> Any:
    """Returns one `jax.jit` for this call, with the plan's donation and the compiler's options.

    An argument that holds no array, such as an int, is static in it, as it is for the plan.
    """
    call = Call.of(fn, args, kwargs)
    replacement, given = prepared(call), [*enumerate(args), *kwargs.items()]
    donated = {call.owners[i] for i in replacement.donated if i < len(call.owners)}
    static = {
        at
        for at, arg in given
        if at not in call.owners and jax.tree.leaves(arg) and isinstance(arg, Hashable)
    }

    def run(*args: Any, **kwargs: Any) -> Any:
        inner = Call.of(fn, args, kwargs)
        own = prepared(inner)
        # Only the outermost `jit` may have options.
        return dataclasses.replace(own, run=own.run and inspect.unwrap(own.run))(inner)

    run.__name__ = run.__qualname__ = call.name
    options: compat.CompilerOptions = (
        replacement.program.compiler_options if replacement.program else ()
    )
    return jax.jit(
        run,
        static_argnums=[at for at in static if isinstance(at, int)],
        static_argnames=[at for at in static if isinstance(at, str)],
        donate_argnums=[at for at in donated if isinstance(at, int)],
        donate_argnames=[at for at in donated if isinstance(at, str)],
        compiler_options=dict(options) or None,
    )
