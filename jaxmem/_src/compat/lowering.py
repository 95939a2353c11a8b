"""Intercept each program that JAX lowers, for `jaxmem run`."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxmem._src.compat.aliases import CompilerOptions, Indices, Jaxpr
from jaxmem._src.compat.jaxprs import closed_over
from jaxmem._src.compat.private import partial_eval, pjit, pxla


class Lowering(NamedTuple):
    """A program that JAX is about to compile. `device` is None where nothing has placed it."""

    jaxpr: Jaxpr
    name: str
    donated: Indices
    shardings: tuple[Any, ...]
    device: jax.Device | None
    compiler_options: CompilerOptions


def intercept_lowering(replace: Callable[[Lowering], Jaxpr], may_wait: bool) -> None:
    """From now on, in every thread, JAX compiles the jaxpr that `replace` returns.

    Args:
      may_wait: whether `replace` only inspects the program, and so can be called late. After an
        explicit `.lower()` it is then called from `.compile()`, which can add compiler options.
    """
    original = pjit._pjit_lower

    @functools.wraps(original)
    def lower(jaxpr: Jaxpr, shardings: Any, *rest: Any, **options: Any) -> Any:
        if options.get("lowering_platforms"):  # it is for export
            return original(jaxpr, shardings, *rest, **options)
        _, _, _, is_donated, _, name, *_, own = rest
        placed = [each for each in shardings if getattr(each, "_is_concrete", False)]
        local = (device for each in placed for device in each.addressable_devices)
        device = min(local, key=lambda device: device.id, default=None)
        donated = tuple(i for i, flag in enumerate(is_donated) if flag)
        lowering = Lowering(jaxpr, name, donated, tuple(shardings), device, own)
        if not (may_wait and sys._getframe(2).f_code.co_name == "lower"):
            return original(replace(lowering), shardings, *rest, **options)
        lowered = original(jaxpr, shardings, *rest, **options)
        weakly = weakref.proxy(lowered)

        def compile(compiler_options: Any = None, **others: Any) -> Any:
            replace(lowering._replace(compiler_options=(*own, *(compiler_options or {}).items())))
            return pxla.MeshComputation.compile(weakly, compiler_options, **others)

        lowered.compile = compile  # type: ignore[method-assign]
        return lowered

    pjit._pjit_lower = lower


def ready_to_lower(closed: Jaxpr, like: Jaxpr) -> Jaxpr:
    """Returns `closed` with high-level primitives expanded, and with the debug names of `like`."""
    lower: Any = getattr(partial_eval, "lower_jaxpr2", partial_eval.lower_jaxpr)
    closed = lower(closed) if closed.is_high else closed
    named = closed.jaxpr.replace(debug_info=like.jaxpr.debug_info)
    return closed_over(named, closed.consts)
