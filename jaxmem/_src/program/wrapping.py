"""Put a rewritten program in the place of a function, once for each shape of its arguments."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax

from jaxmem._src.errors import JaxmemError
from jaxmem._src.program import tracing
from jaxmem._src.program.arguments import Call
from jaxmem._src.program.evaluate import FlatFunction
from jaxmem._src.program.tracing import Program

T = TypeVar("T")

_MOST_SIGNATURES = 128


class PerSignature(Generic[T]):
    """Traces a call and prepares something from it, as often as `jax.jit` would compile."""

    def __init__(self, prepare: Callable[[Call, Program], T]) -> None:
        self._prepare = prepare
        self._known: collections.OrderedDict[Hashable, T] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, call: Call) -> T:
        signature = call.signature()
        with self._lock:
            if signature in self._known:
                self._known.move_to_end(signature)
                return self._known[signature]
        program = tracing.trace(call)
        prepared = self._prepare(call, program)
        # A captured tracer is good for this call only.
        if signature is not None and not program.captured:
            with self._lock:
                self._known[signature] = prepared
                if len(self._known) > _MOST_SIGNATURES:
                    self._known.popitem(last=False)
        return prepared


def replacement(program: Program, fn: FlatFunction) -> Callable[[Call], Any]:
    """Answers a call with `fn`, which takes and returns what `program` does."""
    refuse_updates(program)
    run = jitted(program, fn)
    return lambda call: program.outputs.fill(run(*call.arrays, *program.captured))


def refuse_updates(program: Program) -> None:
    if len(program.result_avals) < len(program.output_avals):
        raise JaxmemError(
            f"{program.name} changes its arguments in place, which a rewritten function would not "
            "do. Return the new state with has_aux=True; for Flax NNX, use nnx.split and nnx.merge."
        )


def jitted(program: Program, fn: FlatFunction) -> FlatFunction:
    def run(*inputs: Any) -> Any:
        with jax.disable_jit(False):  # it would unroll the loops whose rewriting is the point
            return fn(*inputs)

    run.__name__ = run.__qualname__ = program.name
    return jax.jit(run)


def wraps(fn: Callable[..., Any]) -> Callable[[Any], Any]:
    # Not `__dict__`: a jitted function's holds methods that would bypass the wrapper.
    return functools.wraps(fn, updated=())
