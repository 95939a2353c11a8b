"""`jaxmem.largest_size`: the largest batch, length or count that fits a budget."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxmem._src.calls import arguments, tracing, trees
from jaxmem._src.calls.arguments import Args
from jaxmem._src.cost.device import default_device, planning_for
from jaxmem._src.errors import BudgetError, JaxmemError, UsageError
from jaxmem._src.planning import choice, refusal
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.threshold import MOST, Probe, largest_that_fits
from jaxmem._src.reports.inspect import check_arguments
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
    confirm, kwargs = inspect_options.pop("confirm", None), inspect_options.pop("kwargs", None)
    device = inspect_options.pop("device", None)
    if unknown := inspect_options.keys() - {"argnums", "has_aux", "grad", "donate_argnums"}:
        raise UsageError(f"Neither largest_size nor inspect has an option {min(unknown)!r}.")

    @functools.cache
    def problem_at(size: int) -> Problem:
        args = _as_shapes(functools.partial(make_args, size))
        check_arguments(args, kwargs, "make_args=lambda n: (x[:n],)")
        call = arguments.Call.of(fn, args, kwargs or {})
        try:
            program = tracing.trace(call)
        except JaxmemError as error:
            raise JaxmemError(f"At size {size:,}: {error}") from error
        problem = Problem.of_call(call, program, budget, **inspect_options)
        return problem if shrink else problem.changing(remedies=())

    with planning_for(device):
        limit = default_device().budget_bytes(budget)
        size, chosen = _largest(problem_at, limit, confirm)
        if size == 0:
            over = refusal.over_budget(*choice.choose(problem_at(1), confirm=False))
            raise BudgetError(f"Not even size 1 fits. {over}", limit, over.smallest_bytes)
    if size == MOST:
        raise JaxmemError(
            f"No size is too large: {arguments.name_of(fn)} fits in {format_size(limit)} "
            f"even at size {MOST:,}. Check that make_args uses its argument."
        )
    if chosen and chosen.why_unconfirmed:
        message = (
            f"jaxmem: largest_size went by the estimate alone, because {chosen.why_unconfirmed}."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return size


def _largest(
    problem_at: Callable[[int], Problem], budget: int, confirm: bool | None
) -> tuple[int, Candidate | None]:
    """Returns the largest size that fits, and the candidate that XLA was asked about there.

    It searches on estimates first, and then compiles near their answer.
    """
    shrinks, asked = bool(problem_at(_FIRST_SIZE).remedies), dict[int, Candidate]()

    def as_written(size: int) -> Probe:
        if (problem := problem_at(size)).is_runnable:
            return Probe(problem.fits(problem.unchanged), problem.unchanged.peak_bytes)
        if shrinks:
            return Probe(False)
        raise JaxmemError(
            f"{problem.program.name} has no gradient as it is written, because of a while_loop. "
            "Pass shrink=True, or see jaxmem.inspect for the line."
        )

    def shrunk(size: int) -> Probe:
        least = choice.choose(problem_at(size), confirm=False)[1].peak_bytes
        return Probe(True) if least <= budget else Probe(False, least)

    def compiled(size: int) -> Probe:
        problem = problem_at(size)
        try:
            asked[size] = choice.best_that_fits(problem)[1] if shrinks else problem.unchanged
        except BudgetError as error:
            return Probe(False, error.smallest_bytes)
        asked[size].confirm(is_required=bool(confirm))
        return Probe(problem.fits(asked[size])) if shrinks else as_written(size)

    size, tolerance = largest_that_fits(as_written, budget, _FIRST_SIZE, _TOLERANCE), _TOLERANCE
    if shrinks and size < MOST:
        tolerance = _TOLERANCE_WHEN_SHRUNK
        size = largest_that_fits(shrunk, budget, min(max(4 * size, 1), MOST), tolerance)
    if confirm is not False:
        start = max(size, 1)
        size = largest_that_fits(compiled, budget, start, tolerance, start if shrinks else MOST)
    return size, asked.get(size)


def _as_shapes(make: Callable[[], Args]) -> Args:
    """What `make` returns, with a shape in the place of each array that JAX would compute."""
    skeletons = []

    def arrays() -> list[Any]:
        traced, skeleton = trees.split(make(), lambda leaf: isinstance(leaf, jax.core.Tracer))
        skeletons.append(skeleton)
        return traced

    shapes = jax.eval_shape(arrays)
    return skeletons[0].fill(shapes)
