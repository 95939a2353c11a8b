"""Put a rewritten program in the place of a function, once for each shape of its arguments."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.calls import closures, objects, statics, tracing
from jaxmem._src.calls.arguments import Call
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.updates import Updates
from jaxmem._src.compat import Array, FlatFunction
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import hashing, meshes

_MOST_SIGNATURES = 128
_MOST_VARIANTS = 8  # rewrites for one signature; few, as a custom rule can keep objects alive


@dataclasses.dataclass(frozen=True)
class Replacement:
    """What is run in place of a call of the user's function.

    Attributes:
      program: the trace of the call.
      run: a function with the inputs and outputs of `program`, or None if nothing is rewritten.
      plan: anything that the creator wants to keep with it, such as the `Plan` of `shrink`.
      is_direct: whether to call the function itself, because its trace cannot stand in for it.
      is_loss: whether to trace the function on each call, to see the current values that it closes
        over. Otherwise it is traced as seldom as under `jax.jit`.
      is_settled: whether it stands for every later call with the same signature.
      donated: the inputs that `run` donates.
    """

    program: Program | None
    run: FlatFunction | None
    plan: Any = None
    is_direct: bool = False
    is_loss: bool = False
    is_settled: bool = False
    donated: Sequence[int] = ()

    def __call__(self, call: Call) -> Any:
        if self.is_direct or (program := self.program) is None:
            return call.directly()
        if self.run is not None:
            return program.finish(call, self.run(*call.arrays, *program.captured))
        outputs = compat.eval_jaxpr(program.jaxpr, *call.arrays, *program.captured)
        return program.finish(call, [program.untraced.get(k, x) for k, x in enumerate(outputs)])


_Latest = collections.deque[tuple[Hashable, Replacement]]


def _find(latest: _Latest, key: Hashable) -> Replacement | None:
    return next((value for own, value in reversed([*latest]) if own == key), None)


def replacement(
    program: Program,
    fn: FlatFunction,
    plan: Any = None,
    donated: Sequence[int] = (),
    is_loss: bool = False,
) -> Replacement:
    """Returns a `Replacement` that runs `fn`, jitted. `fn` has the signature of `program`."""
    return Replacement(
        program, jitted(program, fn, donated), plan, is_loss=is_loss, donated=donated
    )


@dataclasses.dataclass
class _Prepared:
    """What has been prepared for the calls of one signature.

    Attributes:
      settled: the replacements that are used without tracing again. The key is `Call.ties`, or None
        if it does not matter which arguments are the same object.
      shardings: the last known sharding of each array.
      as_written: the last replacement that left the function alone.
      first: the literals of the first trace that was rewritten.
      changing: the places of those literals that have had another value in a later trace.
      by_outline: the latest pairs of `hashing.outline` and a replacement that changes nothing.
      by_fingerprint: the latest pairs of a fingerprint and a rewrite.
    """

    settled: dict[Hashable, Replacement] = dataclasses.field(default_factory=dict)
    shardings: list[Any] = dataclasses.field(default_factory=list)
    as_written: Replacement | None = None
    first: closures.Numbers | None = None
    changing: set[closures.Place] = dataclasses.field(default_factory=set)
    by_outline: _Latest = dataclasses.field(
        default_factory=lambda: _Latest(maxlen=_MOST_SIGNATURES)
    )
    by_fingerprint: _Latest = dataclasses.field(
        default_factory=lambda: _Latest(maxlen=_MOST_VARIANTS)
    )

    def matching(self, program: Program) -> Replacement | None:
        """Returns the replacement that was prepared for an equal trace, if there is one."""
        known = (
            _find(self.by_fingerprint, fingerprint := _fingerprint(program)) if self.first else None
        )
        # Check the old fingerprint again: the old program's custom rules and NumPy constants read
        # objects that may have changed since it was traced.
        if known and known.program and _fingerprint(known.program) == fingerprint:
            return _for_trace(known, program)
        return None

    def with_changing_numbers(self, program: Program) -> Program:
        """Returns the program with the literals that have changed between calls as inputs.

        A weight that is annealed then does not cost a new plan in each step.
        """
        changed = closures.Numbers(program.jaxpr).changed_since(self.first) if self.first else None
        if changed is None:
            return program
        self.changing |= changed
        return tracing.capturing(
            program, *closures.with_numbers_as_inputs(program.jaxpr, self.changing)
        )


class PerSignature:
    """Traces a call and prepares a `Replacement` for it, as often as `jax.jit` would compile.

    A call is traced each time if the function is a loss, if it has been left as it is written, or
    if the call holds an object that may have changed. It is then prepared again only if the trace
    differs by more than the values of its arrays and numbers.

    Args:
      by_contents: whether to compare mutable objects by their contents, instead of tracing again.
    """

    def __init__(self, prepare: Callable[[Call, Program], Any], by_contents: bool = False) -> None:
        self._prepare, self._by_contents = prepare, by_contents
        self._prepared_for = functools.lru_cache(_MOST_SIGNATURES)(lambda *signature: _Prepared())

    def __call__(self, call: Call, context: Hashable = None) -> Replacement:
        """Returns the call's replacement. `context` is any further key that decides the trace."""
        signature, mutables = call.signature()
        if mutables and self._by_contents:
            signature, mutables = (signature, statics.contents_of(mutables)), []
        variants, traced = self._prepared_for(signature, context), None
        if placement := _placement(call, variants):
            variants = self._prepared_for(signature, context, *placement)
        if known := variants.settled.get(None) or variants.settled.get(call.ties):
            return known

        # Keeping Python floats takes a second trace, which would advance an iterator twice.
        keeps_host_values = call.has_host_values and not mutables
        if variants.as_written:
            if (traced := _trace_as_written(call, keeps_host_values)) is None:
                return variants.as_written
            if known := _find(variants.by_outline, hashing.outline(traced.jaxpr)):
                return _for_trace(known, traced)
        program = tracing.trace(call) if traced is None or keeps_host_values else traced
        traced = traced if keeps_host_values else program

        # What a function closes over stays constant for XLA until it has been seen to change.
        is_constant = not (mutables or variants.as_written) and program.is_repeatable
        if is_constant and variants.first and (known := variants.matching(program)):
            return known
        is_constant, jaxpr = is_constant and not variants.first, program.jaxpr
        if not is_constant:
            program = tracing.with_arrays_as_inputs(variants.with_changing_numbers(program))
            if known := variants.matching(program):
                return known

        prepared = self._prepare(call, _without_objects(program))
        if prepared.run is None:
            return self._leave_as_written(call, variants, prepared, traced)
        if any(isinstance(value, jax.core.Tracer) for value in program.captured):
            pass  # a rule may close over such a tracer, which is good for this call only
        elif is_constant and not prepared.is_loss:
            prepared = dataclasses.replace(prepared, is_settled=True)
            variants.settled[call.ties if program.updates.fields else None] = _for_trace(
                prepared, program
            )
        elif (fingerprint := _fingerprint(program)) is not None:
            variants.first = variants.first or closures.Numbers(jaxpr)
            variants.by_fingerprint.append((fingerprint, prepared))
        return _for_trace(prepared, program)

    def _leave_as_written(
        self,
        call: Call,
        variants: _Prepared,
        prepared: Replacement,
        traced: Program | None,
    ) -> Replacement:
        direct = Replacement(None, None, prepared.plan, is_direct=True)
        if prepared.program and _has_leaked(call, prepared.program):
            variants.settled[None] = direct  # each further trace would leak more
            return direct
        variants.as_written = direct
        if (traced := traced or _trace_as_written(call, True)) is None:
            return direct
        is_direct = prepared.is_direct or bool(traced.compiler_options)
        is_direct = is_direct or hashing.exact(traced.jaxpr) is None
        known = dataclasses.replace(direct, is_direct=is_direct)
        variants.by_outline.append((hashing.outline(traced.jaxpr), known))
        return _for_trace(known, traced)


def _placement(call: Call, alike: _Prepared) -> list[Any]:
    """Returns the shardings that a call's types do not show, for the key of its plan.

    Where JAX hides one, the call is given that of the last call with the same types.
    """
    if any(alike.shardings):
        call.shardings[:] = meshes.shardings_of(call.arrays, alike.shardings)
    if any(call.shardings):
        alike.shardings = call.shardings
    return call.shardings if any(s and s.mesh.auto_axes for s in call.shardings) else []


def _trace_as_written(call: Call, keeps_host_values: bool) -> Program | None:
    try:
        return tracing.trace(call, keeps_host_values=keeps_host_values)
    except JaxmemError:
        return None  # calling the function itself either works, or raises the user's own error


def _for_trace(known: Replacement, program: Program) -> Replacement:
    return dataclasses.replace(known, program=program)


def _without_objects(program: Program) -> Program:
    return dataclasses.replace(program, captured=[], updates=Updates(), untraced={})


def _fingerprint(program: Program) -> Hashable | None:
    exact = hashing.exact(program.jaxpr)
    return exact and (exact, program.outputs.size, *(x.size for x in program.outputs.children))


def _has_leaked(call: Call, program: Program) -> bool:
    """Whether tracing leaked a tracer into the closure of the function, or of one it returns."""
    returned = [leaf for leaf in program.outputs.static_leaves() if callable(leaf)]
    reached = [closures.reached_by(fn) for fn in (call.fn, *returned)]
    return any(map(compat.has_escaped, objects.tracers_in(reached)))


def jitted(program: Program, fn: FlatFunction, donated: Sequence[int] = ()) -> FlatFunction:
    types = program.output_avals

    def run(*inputs: Array) -> Any:
        # Under the user's `disable_jit`, JAX would unroll the loops that we have rewritten.
        with jax.disable_jit(False), compat.tracing_openly():
            return [*map(compat.as_weak_as, fn(*inputs), types)]

    run.__name__ = run.__qualname__ = program.name
    options = dict(program.compiler_options) or None
    return jax.jit(run, donate_argnums=tuple(donated), compiler_options=options)


def wraps(fn: Callable[..., Any]) -> Callable[[Any], Any]:
    # Do not copy `__dict__`. That of a jitted function holds methods that would bypass the wrapper.
    return functools.wraps(fn, updated=())
