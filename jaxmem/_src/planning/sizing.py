"""Find how many checkpoints, or how large a batch, a budget has room for."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxmem._src import compat
from jaxmem._src.autodiff import opaque
from jaxmem._src.autodiff.custom import custom_jvp
from jaxmem._src.calls import arguments
from jaxmem._src.calls.transforms import restricted
from jaxmem._src.cost import device, xla
from jaxmem._src.cost.estimate import estimate
from jaxmem._src.errors import BudgetError, UsageError
from jaxmem._src.jaxprs import avals
from jaxmem._src.jaxprs.evaluate import FlatFunction, retrace
from jaxmem._src.jaxprs.rules import Indices, jvp_with_zeros, perturbed_among
from jaxmem._src.sizes import Budget, format_budget, format_size

_SAFETY = 8  # times the estimated temporaries: with that much room, XLA need not be asked
_confirm = xla.Confirmer()


def check_choice(name: str, count: object, budget: Budget | None) -> int | None:
    """A transform takes a count or a budget. Returns the bytes of the budget."""
    if count is not None and (not arguments.is_count(count) or count < 1):  # type: ignore[operator]
        raise UsageError(f"{name} is a whole number, 1 or more, not {count!r}. Or leave it out.")
    if count is not None and budget is not None:
        raise UsageError(f"Give either {name} or budget, not both: the budget sets {name}.")
    return None if budget is None else device.budget_bytes(budget)


def affordable(row_bytes: int) -> int:
    """How many such rows cost less to keep than to compute again."""
    return device.working_set_bytes() // row_bytes


@dataclasses.dataclass
class Sizer:
    """A function that comes in sizes, and whose memory grows about linearly with them.

    Attributes:
      perturbed: the inputs that are differentiated. With none, the value's memory is what counts.
      smallest: the least size in words, for the error.
    """

    build: Callable[[int], FlatFunction]
    inputs: Sequence[compat.Aval]
    perturbed: Indices
    budget: int
    caller: str
    smallest: str

    def __post_init__(self) -> None:
        self._measure = functools.cache(self._trace)

    def _trace(self, size: int) -> tuple[compat.Jaxpr, Any]:
        fn = self.build(size)
        jaxpr = retrace(_with_gradient(fn, self.perturbed) if self.perturbed else fn, self.inputs)
        return jaxpr, estimate(jaxpr)

    def estimate(self, size: int) -> int:
        return self._measure(size)[1].peak_bytes

    def peak(self, size: int) -> int:
        """XLA's figure, unless the estimate leaves no doubt."""
        jaxpr, needs = self._measure(size)
        is_safe = needs.peak_bytes + (_SAFETY - 1) * needs.temp_bytes <= self.budget
        if is_safe or not xla.can_compile(jaxpr):
            return needs.peak_bytes
        return _confirm(jaxpr, needs.constant_bytes).peak_bytes

    def check(self, size: int) -> int:
        """For a function that has no other size."""
        return self.lower_until_it_fits(size, size, min)

    def lower_until_it_fits(self, size: int, least: int, lower: Callable[[int, int], int]) -> int:
        """`lower(size, excess_bytes)` is the next size to try."""
        while (excess := self.peak(size) - self.budget) > 0:
            if size <= least:
                raise self.refusal(self.budget + excess)
            size = max(least, min(lower(size, excess), size - 1))
        return size

    def refusal(self, least: int) -> BudgetError:
        subject = f"The gradient of {self.caller}" if self.perturbed else self.caller
        message = (
            f"{subject} does not fit in {format_size(self.budget)}. With {self.smallest}, its "
            f'arguments and its results, it needs {format_size(least)}. Raise the budget to "'
            f'{format_budget(least)}" at least.'
        )
        return BudgetError(message, self.budget, least)

    def batch(self, least: int, most: int, fraction: float = 0.5) -> int:
        """A size that is large enough to be fast, and well within the budget."""
        floor = self.estimate(least)
        room = min(fraction * (self.budget - floor), device.working_set_bytes())
        size = most
        # Small sizes hide under the fixed costs, so the slope is taken from above.
        while size > least and (extra := self.estimate(size) - floor) > max(room, 0):
            size = max(least, min(int(size * max(room, 0) / extra), size * 3 // 4))
        return self.lower_until_it_fits(size, least, lambda size, _: size // 2)


def _with_gradient(fn: FlatFunction, perturbed: Indices) -> FlatFunction:
    def gradient(*inputs: Any) -> list[Any]:
        def floats(*point: Any) -> tuple[list[Any], Sequence[Any]]:
            outputs = restricted(fn, inputs, perturbed)(*point)
            return [x for x in outputs if avals.is_inexact(x)], outputs

        # The results stand in for their cotangents, which have their size.
        seeds, pull, outputs = jax.vjp(floats, *(inputs[i] for i in perturbed), has_aux=True)
        return [*outputs, *pull([2 * seed for seed in seeds])]

    return gradient


def sized_on_use(
    build: Callable[[int], FlatFunction],
    size_for: Callable[[Indices], int],
    args: Sequence[Any],
    is_mapped_first: bool,
) -> Sequence[Any]:
    """`build(size)(*args)`, where the size depends on which inputs turn out to be differentiated.

    Args:
      is_mapped_first: whether a `vmap` has to be applied before the derivative, as it must be to a
        `custom_vjp`. `shrink` then cannot reach what is inside.
    """
    size_for = functools.cache(size_for)
    if is_mapped_first:
        derivative = opaque.Derivative(for_inputs=lambda perturbed: build(size_for(perturbed)))
        return opaque.call_opaquely(retrace(build(size_for(())), avals.of(args)), derivative, *args)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        perturbed = perturbed_among(tangents)
        jaxpr = retrace(build(size_for(perturbed)), avals.of(primals))
        outputs, pushed = jvp_with_zeros(jaxpr, primals, {i: tangents[i] for i in perturbed})
        types = [jax.typeof(output).to_tangent_aval() for output in outputs]
        return outputs, [pushed.get(k, SymbolicZero(aval)) for k, aval in enumerate(types)]

    return custom_jvp(lambda *args: build(size_for(()))(*args), rule)(*args)
