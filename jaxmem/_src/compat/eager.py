"""Intercept the operations that JAX runs eagerly, and record them as equations."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from traceback import walk_stack
from typing import Any, NamedTuple

import jax

from jaxmem._src.compat.aliases import (
    Arrays,
    Aval,
    Equation,
    Jaxpr,
    Primitive,
    Var,
)
from jaxmem._src.compat.jaxprs import closed_over, is_jaxpr
from jaxmem._src.compat.private import Private, config, core, if_there, source_info_util, util
from jaxmem._src.compat.tracing import current_mesh, evaluating
from jaxmem._src.hooks import Hook

_TRACERS_TAKE_AVALS = "aval" in inspect.signature(core.Tracer.__init__).parameters


def is_naming_a_function() -> bool:
    """Whether JAX is working out a function's name for its debug information.

    For a pullback it does so from the function's `str`, which prints all its residuals.
    """
    frames = walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "fun_sourceinfo" for frame, _ in frames)


class BaseTracer(jax.core.Tracer):
    __slots__ = () if _TRACERS_TAKE_AVALS else ("aval",)

    def __init__(self, trace: Any, aval: Aval) -> None:
        if _TRACERS_TAKE_AVALS:
            super().__init__(trace, aval)
        else:
            super().__init__(trace)  # type: ignore[call-arg]
            self.aval = aval


class BaseTrace(core.EvalTrace):  # type: ignore[name-defined]
    """A trace that takes the place of JAX's `EvalTrace`.

    It inlines calls and custom rules, so that their operations reach the `process_primitive` of a
    subclass. A `shard_map` is run at once.
    """

    def _inline(self, fun: Any, args: Arrays) -> Arrays:
        with core.set_current_trace(self):
            return fun.call_wrapped(*args)

    def process_call(self, primitive: Any, fun: Any, args: Arrays, params: Any, /) -> Arrays:
        return self._inline(fun, args)

    def process_custom_jvp_call(
        self, _: Any, fun: Any, jvp: Any, args: Arrays, /, **__: Any
    ) -> Arrays:
        return self._inline(fun, args)

    def process_custom_vjp_call(
        self, _: Any, fun: Any, fwd: Any, bwd: Any, args: Arrays, /, **__: Any
    ) -> Arrays:
        return self._inline(fun, args)

    def process_shard_map(
        self, primitive: Any, fun: Any, args: Arrays, *rest: Any, **params: Any
    ) -> Any:
        with evaluating():
            arrays = [*map(core.full_lower, args)]
            return core.eval_trace.process_shard_map(primitive, fun, arrays, *rest, **params)


_RUN_FLAGS = [
    getattr(config, name)
    for name in """
        enable_x64 default_device default_matmul_precision debug_nans debug_infs disable_jit
        transfer_guard_host_to_device transfer_guard_device_to_device transfer_guard_device_to_host
    """.split()
    if hasattr(config, name)
]
_fetching = Hook(Private("api"), "_device_get")


def checks_every_result() -> bool:
    return bool(config.debug_nans.value or config.debug_infs.value)


def fetching_values_of(kind: type[Any]) -> AbstractContextManager[None]:
    """Makes `jax.device_get` compute a tracer of this kind. It would return that as it is."""

    def fetch(original: Callable[[Any], Any], x: Any) -> Any:
        return original(x.full_lower() if type(x) is kind else x)

    return if_there(lambda: _fetching.around(fetch))


class RunSettings(NamedTuple):
    """The settings that act when an operation is run, and that its equation does not record."""

    flags: tuple[Any, ...]
    mesh: Any

    @classmethod
    def now(cls) -> "RunSettings":
        return cls(tuple(flag.value for flag in _RUN_FLAGS), current_mesh())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for flag, value in zip(_RUN_FLAGS, self.flags, strict=True):
                if flag.value != value:
                    stack.enter_context(flag(value))
            yield


def evaluate_now(primitive: Primitive, args: Arrays, params: dict[str, Any]) -> Any:
    with core.set_current_trace(core.eval_trace):
        return core.eval_trace.process_primitive(primitive, args, params)


def pure_results(primitive: Primitive, args: Arrays, params: Any) -> list[Aval] | None:
    """Returns the avals of an operation's results.

    Returns None if it is impure, takes or returns anything but arrays, or fails `abstract_eval`.
    """
    # An operation that holds a jaxpr is not cached, as the cache would keep its constants alive.
    has_jaxpr = "branches" in params or any(map(is_jaxpr, params.values()))
    find = _pure_results if has_jaxpr else _known_pure_results
    try:
        return find(primitive, *map(core.typeof, args), **params)
    except (NotImplementedError, TypeError, ValueError):
        # It has no rule, or running it raises the error that the user is to see.
        return None


def _pure_results(primitive: Primitive, /, *operands: Aval, **params: Any) -> list[Aval] | None:
    results, effects = primitive.abstract_eval(*operands, **params)
    results = [*results] if primitive.multiple_results else [results]
    is_plain = all(type(aval) is core.ShapedArray for aval in (*operands, *results))
    return results if is_plain and not effects and primitive.name != "rng_uniform" else None


_known_pure_results = util.cache()(_pure_results)


def new_var(aval: Aval) -> Var:
    return core.Var(aval)


def new_equation(
    primitive: Primitive, operands: Sequence[Var], results: Sequence[Aval], params: Any
) -> Equation:
    """Returns an equation with new output variables, and the current traceback and name stack."""
    outputs, here = [*map(new_var, results)], source_info_util.current()
    return core.new_jaxpr_eqn([*operands], outputs, primitive, params, core.no_effects, here)


def new_jaxpr(eqns: Sequence[Equation], outputs: Sequence[Var]) -> Jaxpr:
    """Returns a closed jaxpr, whose inputs are the variables that it reads and does not define."""
    made = {var for eqn in eqns for var in eqn.outvars}
    read = [*(x for eqn in eqns for x in eqn.invars if isinstance(x, core.Var)), *outputs]
    inputs = [var for var in dict.fromkeys(read) if var not in made]
    info = core.DebugInfo("jaxmem", "deferred", None, None)
    return closed_over(core.Jaxpr([], inputs, [*outputs], [*eqns], debug_info=info), [])
