"""Send `jax.grad` and `jax.value_and_grad` through a guard. Flax and Equinox call them too."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.calls import arguments, closures, reading, tracing, wrapping
from jaxmem._src.calls.arguments import Call
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import ValueAndGrad
from jaxmem._src.cli.guard.guard import Entry, Guard, describe
from jaxmem._src.compat import FlatFunction
from jaxmem._src.cost.device import default_device
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import source
from jaxmem._src.jaxprs.hashing import StructuralHash
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.plan import solve
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports.inspect import inspect_gradient
from jaxmem._src.reports.report import Report
from jaxmem._src.reports.spelling import Spelling, expression_for
from jaxmem._src.sizes import format_size

_MOST_VARIANTS = 8  # of one gradient that differ only in their ints


def install(guard: Guard, on_call: Callable[[], None]) -> None:
    gradients = _Gradients(guard, on_call)
    for name in "grad", "value_and_grad":
        setattr(jax, name, gradients.guarded(getattr(jax, name)))


class _Gradients:
    def __init__(self, guard: Guard, on_call: Callable[[], None]) -> None:
        self.guard, self.on_call = guard, on_call
        self._variants: dict[Hashable, set[Hashable]] = collections.defaultdict(set)
        self._rewritten: dict[int, tuple[Program, FlatFunction]] = {}

    def guarded(self, transform: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(transform)
        def guarded_transform(
            fun: Any, argnums: Any = 0, has_aux: bool = False, *more: Any, **options: Any
        ) -> Any:
            plain = transform(fun, argnums, has_aux, *more, **options)
            if source.is_own(sys._getframe(1).f_code.co_filename):
                return plain

            @functools.wraps(plain)
            def gradient(*args: Any, **kwargs: Any) -> Any:
                if self.guard.is_covered:
                    return plain(*args, **kwargs)
                self.on_call()
                task = _Task(fun, args, kwargs, argnums, has_aux, self.guard)
                entry = self.guard.admit(self._key(task), task.name, task.inspect)
                with self.guard.covering():
                    if not self.guard.needs_shrinking(entry):
                        return plain(*args, **kwargs)
                    small = functools.partial(self._shrunk, task, entry)
                    return transform(small, argnums, has_aux, *more, **options)(*args, **kwargs)

            return gradient

        return guarded_transform

    def _key(self, task: "_Task") -> Hashable:
        """A loop makes a new closure in each pass, which is no new gradient."""
        # A list is more likely a history, which grows, than data.
        reached = [value for value in closures.reached_by(task.fn) if not isinstance(value, list)]
        marks = describe((task.args, task.kwargs, reached))
        place = self.guard.user.current_stack(), task.name, task.copies
        sizes = (m.bit_length() if isinstance(m, int) else m for m in marks)
        rough = place, *(str if isinstance(each, str) else each for each in sizes)
        variants = self._variants[rough]
        if len(variants) < _MOST_VARIANTS:
            variants.add(marks)
        return rough, marks if marks in variants else next(iter(variants))

    def _shrunk(self, task: "_Task", entry: Entry, *args: Any, **kwargs: Any) -> Any:
        """Traced at each call, as the script expects: what it closes over may have changed."""
        call = Call.of(task.fn, args, kwargs, entry.name)
        program = tracing.with_arrays_as_inputs(tracing.trace(call))
        known, hashes = self._rewritten.get(id(entry)), StructuralHash(with_rules=True)
        if not known or hashes.of_jaxpr(known[0].jaxpr) != hashes.of_jaxpr(program.jaxpr):
            try:
                with self.guard.unnoticed():
                    plan, chosen, _ = solve(task.problem(call, program))
            except JaxmemError as error:
                self.guard.stop(entry, error)
            changes = "; ".join(plan.changes) or "XLA finds that it fits"
            self.guard.shrunk(entry, f"shrunk to {format_size(plan.peak_bytes)}: {changes}")
            fn = chosen.rewrite.fn if plan.remedies else program
            known = self._rewritten[id(entry)] = program, wrapping.jitted(program, fn)
        return program.finish(call, known[1](*call.arrays, *program.captured))


@dataclasses.dataclass
class _Task:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    argnums: Any
    has_aux: bool
    guard: Guard

    @property
    def name(self) -> str:
        return arguments.name_of(self.fn)

    @property
    def copies(self) -> int:
        """A `vmap` around the gradient multiplies it."""
        return max(map(compat.vmapped_size, jax.tree.leaves(self.args)), default=1)

    def problem(self, call: Call, program: Program) -> Problem:
        transform = ValueAndGrad.of(call, program, self.argnums, self.has_aux)
        allowance = Allowance(self.guard.budget_bytes, self.copies)
        return Problem(program, transform, default_device(), allowance, call=call)

    def inspect(self) -> Report:
        call = Call.of(self.fn, self.args, self.kwargs)
        spelling = Spelling(expression_for(self.fn), self.argnums, self.has_aux)
        with closures.restoring_lists(self.fn):
            program = tracing.trace(call)
            if own := _users_function(self.fn, program):
                program = dataclasses.replace(program, name=own)
                spelling = Spelling(own)
            problem = self.problem(call, program).trace_now()
        return inspect_gradient(problem, spelling, self.guard.confirms)


def _users_function(fn: Any, program: Program) -> str | None:
    """Where a library differentiates a wrapper of its own, the function inside that."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    code = getattr(fn, "__code__", None)
    is_own = code is None or program.user.owns(code.co_filename)
    return None if is_own else reading.outermost_function(program)
