"""Run an eager transformation as JAX would, but hold back its operations once it grows large.

Outside `jax.jit`, a gradient is many small programs, none of which shows what all of them need.
Tracing it first would call the user's code twice, or hide the values that it branches on. So we
put a trace beneath JAX's own, in place of the one that evaluates. It runs each operation at once,
until the results take a set share of the room, which is the unused part of the budget. From then on
it only records the operations that are large or depend on the arguments, and returns a `Deferred`
for each result. The recorded operations form a jaxpr, whose memory is checked as a whole when a
value is needed.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Aval, Equation, Jaxpr, Var, eager
from jaxmem._src.jaxprs import avals, walk

EARLY = 1 / 8  # the share of the room to use before deferring, which leaves the rest for a rewrite
_SMALL_SHARE = 1 / 64  # of the room: a smaller array is not deferred for its size alone


class Runner(Protocol):
    def room(self) -> float:
        """The bytes of the budget that no array takes now."""

    def fits(self, jaxpr: Jaxpr) -> bool:
        """Whether the jaxpr can be run as it is. If not, only the needed values are computed."""

    def run(self, jaxpr: Jaxpr, inputs: Arrays) -> Arrays: ...


class Deferred(eager.BaseTracer):
    """An array that is computed when its value is needed, and that then acts as that array."""

    __slots__ = "array", "variable"

    def __init__(self, trace: "Deferral", var: Var) -> None:
        super().__init__(trace, var.aval)
        self.variable, self.array = var, None

    @property
    def deferral(self) -> "Deferral":
        return self._trace

    def full_lower(self) -> Array:
        if self.array is None:
            self._trace.compute([self])
        return self.array

    def to_concrete_value(self) -> Array:
        """Returns the array if it has been computed, and else this tracer. It computes nothing.

        JAX calls this at every cast, mostly only to learn whether there is a concrete value.
        """
        return self if self.array is None else self.array

    def __repr__(self) -> str:
        return "Deferred" if eager.is_naming_a_function() else repr(self.full_lower())

    def _short_repr(self) -> str:
        return str(self)


def _delegate(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.full_lower(), name)(*args, **kwargs)


for _name in """
    __array__ __bool__ __complex__ __dlpack__ __float__ __format__ __index__ __int__ __reduce__
    __str__ block_until_ready copy_to_host_async devices item tobytes tolist
    __dlpack_device__ addressable_data is_deleted is_ready on_device_size_in_bytes
    unsafe_buffer_pointer
""".split():
    setattr(Deferred, _name, _delegate(_name))
for _name in """
    addressable_shards committed device format global_shards is_fully_addressable
    is_fully_replicated sharding
""".split():
    setattr(Deferred, _name, property(lambda x, name=_name: getattr(x.full_lower(), name)))  # type: ignore[misc]


class Deferral(eager.BaseTrace):
    """The trace that runs or defers each operation of one call.

    Args:
      records: whether to write down the operations that are run at once too, for `whole`.
      eager_share: the share of the room that may be used before anything is deferred.
    """

    def __init__(
        self, runner: Runner, arguments: Iterable[Any], records: bool, eager_share: float = EARLY
    ) -> None:
        super().__init__()
        self._runner, self.records, self._settings = runner, records, eager.RunSettings.now()
        self._room = runner.room()
        self._spare = self._eager_room = eager_share * self._room
        # Arrays are known by their ids, so that none is kept alive. An id that is used again can
        # defer an operation for nothing, or misdraw an edge of `whole`, but changes no result.
        self._derived = set(map(id, arguments))
        self._vars: dict[int, Var] = {}
        self._all: list[Equation] = []
        self._pending: list[Equation] = []
        self._operands: dict[Var, Array] = {}  # the arrays that the pending equations may read
        self._deferred: weakref.WeakValueDictionary[Var, Deferred] = weakref.WeakValueDictionary()

    def process_primitive(self, primitive: Any, args: Arrays, params: dict[str, Any], /) -> Any:
        args = [x.array if type(x) is Deferred and x.array is not None else x for x in args]
        is_held_up = any(type(x) is Deferred for x in args)
        is_derived = is_held_up or not self._derived.isdisjoint(map(id, args))
        types = eager.pure_results(primitive, args, params)
        if (
            types is not None
            and (is_held_up | self._is_too_much(self.bytes_made(types, params), is_derived))
            and self._can_wait(args)
        ):
            results = self._defer(primitive, args, params, types)
            return results if primitive.multiple_results else results[0]

        if any(params.get("donated_invars", ())):  # a pending operation may read what it donates
            self.compute([*self._deferred.values()])
        result = eager.evaluate_now(primitive, args, params)
        results = result if primitive.multiple_results else [result]
        if is_derived:
            self._derived.update(map(id, results))
        if self.records:
            operands = [x.variable if type(x) is Deferred else self._var_of(x) for x in args]
            eqn = eager.new_equation(primitive, operands, avals.of(results), params)
            self._all.append(eqn)
            self._vars.update(zip(map(id, results), eqn.outvars, strict=True))
        return result

    def bytes_made(self, types: Sequence[Aval], params: dict[str, Any]) -> int:
        """Returns the bytes to count for an operation whose results have these types."""
        return sum(map(avals.nbytes, types))

    def _is_too_much(self, nbytes: int, is_derived: bool) -> bool:
        if self._spare >= 0:
            self._spare -= nbytes
            if self._spare < 0:  # measure, since some of what was made may have been freed
                used = self._room - self._runner.room() + nbytes
                self._spare = self._eager_room - used
                # With little to spare, give up: we would have to measure at every operation.
                self._spare = self._spare if self._spare > _SMALL_SHARE * self._room else -1
        return self._spare < 0 and (is_derived or nbytes > _SMALL_SHARE * self._room)

    def _can_wait(self, args: Arrays) -> bool:
        is_foreign = any(type(x) is Deferred and x._trace is not self for x in args)
        return not is_foreign and eager.RunSettings.now() == self._settings

    def _defer(
        self, primitive: Any, args: Arrays, params: dict[str, Any], types: Sequence[Aval]
    ) -> list[Deferred]:
        eqn = eager.new_equation(primitive, [*map(self._operand, args)], types, params)
        self._pending.append(eqn)
        self._all += [eqn] * self.records
        results = [Deferred(self, var) for var in eqn.outvars]
        self._deferred.update({each.variable: each for each in results})
        return results

    def _operand(self, x: Array) -> Var:
        if type(x) is Deferred:
            return x.variable
        if isinstance(x, np.ndarray) and x.ndim:  # it may be changed in place before it is read
            x = np.array(x)
        var = self._var_of(x)
        if self._operands.setdefault(var, x) is not x:
            self._operands[var := eager.new_var(jax.typeof(x))] = x
        return var

    def _var_of(self, x: Array) -> Var:
        aval, var = jax.typeof(x), self._vars.get(id(x))
        if var is None or var.aval != aval:
            var = self._vars[id(x)] = eager.new_var(aval)
        return var

    def compute(self, needed: Sequence[Deferred]) -> None:
        """Computes the `needed` arrays, and all the other deferred ones too if they fit."""
        everything = [each for each in self._deferred.values() if each.array is None]
        if not everything:
            return
        with compat.evaluating(), self._settings.restored():
            jaxpr, inputs = self._pending_for(everything)
            if not self._runner.fits(jaxpr):
                everything = [*{id(x): x for x in needed if x.array is None}.values()]
                jaxpr, inputs = self._pending_for(everything)
            for each, value in zip(everything, self._runner.run(jaxpr, inputs), strict=True):
                each.array = self._operands[each.variable] = value
                self._vars[id(value)] = each.variable
                self._derived.add(id(value))
        if all(each.array is not None for each in self._deferred.values()):
            self._pending, self._operands = [], {}

    def _pending_for(self, wanted: Sequence[Deferred]) -> tuple[Jaxpr, Arrays]:
        outputs = [each.variable for each in wanted]
        unknown = [eqn for eqn in self._pending if not self._operands.keys() >= {*eqn.outvars}]
        jaxpr = eager.new_jaxpr(walk.live_equations(unknown, outputs), outputs)
        return jaxpr, [self._operands[var] for var in jaxpr.invars]

    def finish(self, result: Any) -> Any:
        """Returns `result`, with each `Deferred` replaced by its array.

        A small `Deferred` that has escaped in another way, such as a logged metric, is computed
        too.
        """
        self._derived.clear()
        returned = [x for x in compat.leaves_of(result) if type(x) is Deferred]
        escaped = self._deferred.values()
        small = [x for x in escaped if avals.nbytes(x.aval) <= _SMALL_SHARE**2 * self._room]
        self.compute([*returned, *small])
        self._vars.clear()
        if not returned:
            return result
        return jax.tree.map(lambda x: x.array if type(x) is Deferred else x, result)

    def escaped(self) -> list[Deferred]:
        """Returns each `Deferred` that has been computed and that something still refers to."""
        return [each for each in self._deferred.values() if each.array is not None]

    def leading_to(self, outputs: Sequence[Var]) -> tuple[Jaxpr, set[int]]:
        """Returns a jaxpr of the recorded operations that `outputs` depend on, and a set of ids.

        The ids are those of the arrays that any recorded operation has made.
        """
        made = {var for eqn in self._all for var in eqn.outvars}
        ids = {key for key, var in self._vars.items() if var in made}
        return eager.new_jaxpr(walk.live_equations(self._all, outputs), outputs), ids

    def whole(self) -> Jaxpr:
        """Returns a jaxpr of all the recorded operations, and clears the record.

        The jaxpr is to be inspected, not run.
        """
        eqns, self._all = self._all, []
        return eager.new_jaxpr(eqns, walk.unread_results(eqns))
