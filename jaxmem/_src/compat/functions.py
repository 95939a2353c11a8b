"""Look into the functions that `jax.jit`, `jax.grad`, `jax.jacrev` and the like return."""

import contextlib
import inspect
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxmem._src.compat.aliases import (
    Equation,
    PyTree,
)
from jaxmem._src.compat.private import JAX_FOLDER, _jax, api, if_there
from jaxmem._src.compat.sources import code_locations
from jaxmem._src.hooks import Hook


def is_jitted(fn: Callable[..., Any]) -> bool:
    return hasattr(fn, "_jit_info")


def static_arguments(fn: Callable[..., Any]) -> tuple[Sequence[int], Sequence[str]]:
    """The positions and names of the arguments that a jitted function holds static."""
    info = getattr(fn, "_jit_info", None)
    if info is None:
        return (), ()
    positions = info.static_argnums
    if hasattr(fn, "__self__"):  # a method: `self` was counted, but is not passed
        positions = [i - 1 if i > 0 else i for i in positions if i != 0]
    return positions, info.static_argnames


def transformation_of(fn: Callable[..., Any]) -> tuple[str, dict[str, Any]] | None:
    """Returns the name and the arguments of the transformation that made `fn`, or None.

    It knows `jax.grad`, `value_and_grad`, `jacfwd`, `jacrev` and `vmap`.
    """
    while (code := getattr(fn, "__code__", None)) and code.co_filename.startswith(JAX_FOLDER):
        name, closure = code.co_qualname.partition(".")[0], inspect.getclosurevars(fn).nonlocals
        if name == "grad":
            return name, transformation_of(closure["value_and_grad_f"])[1]  # type: ignore[index]
        if name in ("value_and_grad", "jacfwd", "jacrev", "vmap"):
            return name, dict(closure)
        if name != "api_boundary":
            break
        fn = closure["fun"]
    return None


def _jacobian_mode(code: Any) -> str | None:
    is_jaxs = code.co_name == "jacfun" and code.co_filename.startswith(JAX_FOLDER)
    return code.co_qualname.partition(".")[0] if is_jaxs else None


def is_part_of_jacobian(eqn: Equation) -> bool:
    return any(_jacobian_mode(code) for code, _ in code_locations(eqn.source_info.traceback))


class JacobianCall(NamedTuple):
    """A call of a function made by `jax.jacrev` or `jax.jacfwd`. `mode` says which of the two."""

    mode: str
    fun: Callable[..., Any]
    argnums: Any
    has_aux: bool
    args: Sequence[Any]
    kwargs: dict[str, Any]


_making_basis = Hook(api, "_std_basis")


@contextlib.contextmanager
def observing_jacobians(observer: Callable[[JacobianCall], None]) -> Iterator[None]:
    """Call `observer` for each Jacobian that this thread traces, also in what `jit` has cached."""

    def basis(original: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
        caller = sys._getframe(2)
        if mode := _jacobian_mode(caller.f_code):
            observer(JacobianCall(mode, *map(caller.f_locals.get, JacobianCall._fields[1:])))  # type: ignore[arg-type]
        return original(tree)

    with if_there(lambda: _making_basis.around(basis)), tracing_anew():
        yield


_checking_value = Hook(api, "_check_scalar")


@contextlib.contextmanager
def observing_inner_gradients(observer: Callable[[JacobianCall], None]) -> Iterator[None]:
    """Calls `observer` for each `jax.grad` within another, if their points have the same types."""

    def call_in(frame: Any) -> JacobianCall:
        return JacobianCall("grad", *map(frame.f_locals.get, JacobianCall._fields[1:]))  # type: ignore[arg-type]

    def types(frame: Any) -> list[Any]:
        return [jax.typeof(x).shape for x in jax.tree.leaves(frame.f_locals.get("dyn_args"))]

    def check(original: Callable[[Any], None], value: Any) -> None:
        inner = sys._getframe(2)
        outer = (
            frame for frame, _ in traceback.walk_stack(inner.f_back) if frame.f_code is inner.f_code
        )
        if types(inner) and any(types(frame) == types(inner) for frame in outer):
            observer(call_in(inner))
        original(value)

    with if_there(lambda: _checking_value.around(check)), tracing_anew():
        yield


def tracing_anew() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `jit` and `scan` call their functions, whatever they have cached.

    XLA metadata is in the key of JAX's tracing caches.
    """
    return set_xla_metadata(jaxmem=uuid.uuid4().hex)


def array_type() -> Any:
    """Returns the class of JAX's concrete arrays."""
    return _jax.ArrayImpl
