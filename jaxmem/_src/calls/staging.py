"""Give a shrunk function the methods of `jax.jit`'s result, such as `lower`."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.calls import wrapping
from jaxmem._src.calls.arguments import Args, Call, Kwargs


def as_jitted(
    fn: Callable[..., Any],
    prepared: Callable[[Call], wrapping.Replacement],
    args: Args,
    kwargs: Kwargs,
) -> Any:
    """Returns one `jax.jit` for this call, with the plan's donation and the compiler's options.

    An argument that holds no array, such as an int, is static in it, as it is for the plan.
    """
    call = Call.of(fn, args, kwargs)
    replacement, given = prepared(call), [*enumerate(args), *kwargs.items()]
    donated = {call.owners[i] for i in replacement.donated if i < len(call.owners)}
    static = {at for at, arg in given if at not in call.owners and jax.tree.leaves(arg)}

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
