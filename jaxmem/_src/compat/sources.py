"""Where an equation comes from: its traceback, and its stack of scopes and transformations."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from jaxmem._src.compat.aliases import Equation, Traceback
from jaxmem._src.compat.private import JAX_FOLDER, VERSION, source_info_util

_KEEPS_OUTER_FRAMES = VERSION < (0, 10)


def code_locations(traceback: Traceback) -> Iterator[tuple[Any, int]]:
    """Yields each frame's code object and line, from the innermost to where its trace began."""
    if traceback is not None:
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            if _KEEPS_OUTER_FRAMES and code.co_name == "trace_to_jaxpr_dynamic":
                return
            yield code, traceback.code_addr2line(code, offset)


def call_site(traceback: Traceback) -> Hashable:
    """Returns the bytecode instruction that called into JAX. It tells calls on one line apart."""
    frames = zip(*traceback.raw_frames(), strict=True) if traceback is not None else ()
    return next((at for at in frames if not at[0].co_filename.startswith(JAX_FOLDER)), None)


def calling_line(traceback: Traceback) -> Any:
    """Returns the code object and line number of the innermost frame outside JAX, or None."""
    places = code_locations(traceback)
    return next((at for at in places if not at[0].co_filename.startswith(JAX_FOLDER)), None)


def is_in_custom_rule(traceback: Traceback) -> bool:
    """Whether it comes from a call of a `custom_jvp` or a `custom_vjp`, or from its rule."""
    names = "process_custom_jvp_call", "process_custom_vjp_call"
    return any(code.co_name in names for code, _ in code_locations(traceback))


def current_traceback() -> Traceback:
    return source_info_util.current().traceback


def at_source(traceback: Traceback, name_stack: Any) -> AbstractContextManager[None]:
    """What is traced in this context gets the traceback, and these scopes inside the current."""
    names = source_info_util.current_name_stack() + name_stack
    return source_info_util.user_context(traceback, name_stack=names)


def empty_name_stack() -> Any:
    return source_info_util.new_name_stack()


def is_backward(name_stack: Any) -> bool | None:
    """Whether the outermost derivative in a name stack is transposed. None where there is none."""
    for entry in name_stack.stack:
        if isinstance(entry, source_info_util.Transform) and entry.name in ("transpose", "jvp"):
            return entry.name == "transpose"
    return None


def is_transposed(name_stack: Any) -> bool:
    """Whether any derivative in a name stack is transposed, such as the inner one of a Hessian."""
    transforms = (e for e in name_stack.stack if isinstance(e, source_info_util.Transform))
    return any(entry.name == "transpose" for entry in transforms)


def derivatives_in(name_stack: Any) -> int:
    transforms = (e for e in name_stack.stack if isinstance(e, source_info_util.Transform))
    return sum(entry.name == "jvp" for entry in transforms)


def is_vmapped(eqns: Iterable[Equation]) -> bool:
    entries = (entry for eqn in eqns for entry in eqn.source_info.name_stack.stack)
    return any(isinstance(e, source_info_util.Transform) and e.name == "vmap" for e in entries)


def scope_names(name_stack: Any) -> list[str]:
    """Returns the names given to `jax.named_scope`, outermost first, as the original objects."""
    return [entry.name for entry in name_stack.stack if isinstance(entry, source_info_util.Scope)]
