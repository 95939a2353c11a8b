"""What JAX knows of where a program runs, and does not put into its jaxpr."""

import itertools
import sys
from collections.abc import Sequence
from traceback import walk_stack
from typing import Any

import jax

_KEEP_SHARDING = "convert_element_type", "copy", "stop_gradient"


def shardings_of(values: Sequence[Any], if_hidden: Sequence[Any] = ()) -> list[Any]:
    """Returns each value's sharding, or None.

    A tracer shows one only if it stands for an argument of a `jax.jit` that is being traced. Any
    other gets its entry of `if_hidden`.
    """
    calls: dict[Any, dict[Any, Any]] = {}

    def of(x: Any, guess: Any) -> Any:
        if not isinstance(x, jax.core.Tracer):
            return getattr(x, "sharding", None)
        if hasattr(type(x), "primal"):
            return of(x.primal, guess)
        if maker := hasattr(type(x), "parent") and x.parent:
            keeps = maker.primitive.name in _KEEP_SHARDING
            return of(maker.in_tracers[0], guess) if keeps else guess
        if x._trace not in calls:
            calls[x._trace] = _arguments_of(x._trace)
        stated, argument = calls[x._trace].get(id(getattr(x, "val", None)), (None, None))
        if isinstance(stated, jax.NamedSharding):
            return stated
        return guess if argument is None else of(argument, guess)

    return [*itertools.starmap(of, itertools.zip_longest(values, if_hidden))]


def _arguments_of(trace: Any) -> dict[int, tuple[Any, Any]]:
    """Maps the id of each input of a `jax.jit`'s trace to its `in_shardings` and its argument.

    Only the frames that have begun the trace hold those.
    """
    known: dict[str, Any] = {}
    for frame, _ in walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if not known and module.endswith(".partial_eval") and frame.f_locals.get("trace") is trace:
            known["trace"] = trace
        elif known and module == "jax._src.pjit":
            known = dict(frame.f_locals) | known
            if "dynargs" in known:
                given = zip(known.get("in_shardings_flat", ()), known["dynargs"], strict=False)
                return dict(zip(map(id, trace.frame.invars), given, strict=False))
        elif known and not module.endswith(("partial_eval", "profiler", "util")):
            break
    return {}
