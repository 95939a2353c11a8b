"""`jaxmem.largest_size`: the largest batch, length or count that fits a budget."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from jaxmem._src.calls import arguments, tracing, trees
from jaxmem._src.calls.arguments import Argnums, Args, Kwargs
from jaxmem._src.cost.device import Target, default_device, planning_for
from jaxmem._src.errors import BudgetError, JaxmemError, UsageError
from jaxmem._src.planning import choice, refusal
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.threshold import MOST, Probe, largest_that_fits
from jaxmem._src.reports.inspect import check_arguments
from jaxmem._src.rewrites.registry import REMEDIES
from jaxmem._src.sizes import Budget, format_size

_FIRST_SIZE = 8
_TOLERANCE, _TOLERANCE_WHEN_SHRUNK = 0.01, 0.05  # when shrinking, each size costs a search


def largest_size(
    fn: Callable[..., Any],
    make_args: Callable[[int], Args],
    budget: Budget | None = None,
    *,
    shrink: bool = False,
    **inspect_options: Any,
) -> int:
    """The largest `n` for which `fn(*make_args(n))`, or its gradient, fits in `budget`.

    It searches on estimates, and then compiles, so that the answer fits by XLA's own figure. The
    answer is within 1% of a size that does not fit. Nothing is run. It assumes that memory grows
    with `n`.

    >>> import jax, jax.numpy as jnp
    >>> def loss(w, steps):
    ...     return jax.lax.fori_loop(0, steps, lambda i, u: jnp.sin(u * w), w).sum()
    >>> 120 < largest_size(loss, lambda n: (jnp.ones(1024), n), "1MiB") < 128
    True

    Args:
      fn: as for `jaxmem.inspect`.
      make_args: gives the tuple of arguments for a size. It is called under `jax.eval_shape`, so
        what it makes with JAX is not allocated. For multiples of eight, let it use `8 * n`.
      budget: bytes, or text such as "2GiB" or "50%" of the device. The default is 80%.
      shrink: ask what `jaxmem.shrink(fn, budget)` can be made to fit. That answer is within 5% of
        a size for which no rewrite is estimated to fit.
      **inspect_options: those of `jaxmem.inspect`, such as `device="a100-40gb"`. With
        `confirm=False` nothing is compiled. Where XLA cannot be asked, a `RuntimeWarning` says so.

    Raises:
      BudgetError: if size 1 does not fit.
      JaxmemError: if no size is too large, or if `fn` cannot be traced at some size.
    """
    arguments.check_callable(fn, "largest_size")
    if not callable(make_args):
        raise UsageError(
            "make_args is a function from a size to the arguments: lambda n: (x[:n],)."
        )
    device: Target = inspect_options.pop("device", None)
    confirm = inspect_options.pop("confirm", None)
    with planning_for(device):
        problem_at = functools.partial(_problem, fn, make_args, budget, **inspect_options)
        sizes = _Sizes(problem_at, budget, shrink, confirm)
        size = sizes.largest()
        if size == 0:
            sizes.refuse_smallest()
    if size == MOST:
        raise JaxmemError(
            f"No size is too large: {arguments.name_of(fn)} fits in {format_size(sizes.budget)} "
            f"even at size {MOST:,}. Check that make_args uses its argument."
        )
    if doubt := sizes.doubts.get(size):
        message = f"jaxmem: largest_size went by the estimate alone, because {doubt}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return size


class _Sizes:
    """The search over the sizes of one function. Each size is traced only once."""

    def __init__(
        self,
        problem_at: Callable[[int], Problem],
        budget: Budget | None,
        shrinks: bool,
        confirm: bool | None,
    ) -> None:
        self._problem_at = functools.cache(problem_at)
        self._shrinks, self._confirm, self._has_budget = shrinks, confirm, budget is not None
        self.budget = default_device().budget_bytes(budget)
        self.doubts: dict[int, str | None] = {}  # why XLA could not be asked about a size

    def largest(self) -> int:
        size = largest_that_fits(self._estimated, self.budget, _FIRST_SIZE, _TOLERANCE)
        if self._shrinks and size < MOST:
            start, tolerance = min(max(4 * size, 1), MOST), _TOLERANCE_WHEN_SHRUNK
            size = largest_that_fits(self._estimated_shrunk, self.budget, start, tolerance)
        if self._confirm is False:
            return size
        start = max(size, 1)
        if self._shrinks:
            return largest_that_fits(
                self._shrunk, self.budget, start, _TOLERANCE_WHEN_SHRUNK, start
            )
        return largest_that_fits(self._compiled, self.budget, start, _TOLERANCE)

    def refuse_smallest(self) -> NoReturn:
        problem = self._problem_at(1)
        error = refusal.over_budget(
            *choice.by_estimates(problem if self._shrinks else problem.allowing(()))
        )
        message = f"Not even size 1 fits. {error}"
        raise BudgetError(message, error.budget_bytes, error.smallest_bytes)

    def _estimated(self, size: int) -> Probe:
        problem = self._problem_at(size)
        if problem.is_runnable:
            return Probe(problem.fits(problem.unchanged), problem.unchanged.peak_bytes)
        if self._shrinks:
            return Probe(False)
        raise JaxmemError(
            f"{problem.program.name} has no gradient as it is written, because of a while_loop. "
            "Pass shrink=True, or see jaxmem.inspect for the line."
        )

    def _compiled(self, size: int) -> Probe:
        problem = self._problem_at(size)
        self._ask(size, problem.unchanged)
        return self._estimated(size)

    def _estimated_shrunk(self, size: int) -> Probe:
        least = choice.by_estimates(self._problem_at(size))[1].peak_bytes
        return Probe(True) if least <= self.budget else Probe(False, least)

    def _shrunk(self, size: int) -> Probe:
        problem = self._problem_at(size).allowing(REMEDIES, saves_anyway=not self._has_budget)
        try:
            _, chosen = choice.best_that_fits(problem)
        except BudgetError as error:
            return Probe(False, error.smallest_bytes)
        self._ask(size, chosen)
        return Probe(problem.fits(chosen))

    def _ask(self, size: int, candidate: Candidate) -> None:
        candidate.confirm(is_required=bool(self._confirm))
        self.doubts[size] = candidate.obstacle


def _problem(
    fn: Callable[..., Any],
    make_args: Callable[[int], Args],
    budget: Budget | None,
    size: int,
    *,
    kwargs: Kwargs | None = None,
    argnums: Argnums = 0,
    has_aux: bool = False,
    grad: bool | None = None,
    donate_argnums: Argnums = (),
) -> Problem:
    args = _as_shapes(functools.partial(make_args, size))
    check_arguments(args, kwargs, "make_args=lambda n: (x[:n],)")
    call = arguments.Call.of(fn, args, kwargs or {})
    try:
        program = tracing.trace(call)
    except JaxmemError as error:
        raise JaxmemError(f"At size {size:,}: {error}") from error
    return Problem.of_call(call, program, budget, argnums, has_aux, grad, donate_argnums)[0]


def _as_shapes(make: Callable[[], Args]) -> Args:
    """What `make` returns, with a shape in the place of each array that JAX would compute."""
    skeletons = []

    def arrays() -> list[Any]:
        traced, skeleton = trees.split(make(), lambda leaf: isinstance(leaf, jax.core.Tracer))
        skeletons.append(skeleton)
        return traced

    shapes = jax.eval_shape(arrays)
    return skeletons[0].fill(shapes)
